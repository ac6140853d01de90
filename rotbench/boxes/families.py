"""Seeded pairs of boxes: ordinary ones, and the kinds on which implementations go wrong."""

import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike, NDArray

Boxes = NDArray[np.floating]


class Pairs(NamedTuple):
    pred: Boxes
    target: Boxes


def generator(seed: int, purpose: str) -> Generator:
    """Return a separate generator for each purpose, so that a loss gets the same pairs in every run."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])


def log_uniform(rng: Generator, low: float, high: float, count: int) -> NDArray:
    return np.exp(rng.uniform(math.log(low), math.log(high), count))


def boxes(rng: Generator, count: int, aspect: tuple[float, float] = (1, 6)) -> Boxes:
    """Return random boxes in a 1024-pixel image, at any angle and with either side the longer one."""
    short = log_uniform(rng, 8, 80, count)
    sides = rng.permuted(np.stack([short, short * log_uniform(rng, *aspect, count)], 1), axis=1)
    return np.column_stack(
        [rng.uniform(0, 1024, (count, 2)), sides, rng.uniform(-math.pi / 2, math.pi / 2, count)]
    )


def shifted(box: Boxes, along: NDArray | float, across: NDArray | float) -> Boxes:
    """Move each box along its own w and h axes."""
    moved, cos, sin = box.copy(), np.cos(box[:, 4]), np.sin(box[:, 4])
    moved[:, 0] += along * cos - across * sin
    moved[:, 1] += along * sin + across * cos
    return moved


def jittered(rng: Generator, target: Boxes, amount: NDArray | float = 0.3) -> Boxes:
    """Return predictions whose errors are proportional to the target's shape."""
    noise = rng.uniform(-1, 1, (5, len(target))) * amount
    sides = abs(target[:, 2:4])
    slender = np.divide(sides.min(1), sides.max(1), out=np.ones(len(target)), where=sides.all(1))
    pred = shifted(target, noise[0] * sides[:, 0], noise[1] * sides[:, 1])
    pred[:, 2:4] *= np.exp(noise[2:4].T)
    pred[:, 4] += noise[4] * np.minimum(1, 3 * slender)
    return pred


def rewritten(box: Boxes, quarter_turns: NDArray | int) -> Boxes:
    """Return the same boxes, written with a number of quarter turns added to their angles."""
    odd = np.broadcast_to(quarter_turns, len(box)) % 2 == 1
    other = box.copy()
    other[odd, 2:4] = box[odd, 3:1:-1]
    other[:, 4] += quarter_turns * (math.pi / 2)
    return other


def _near(rng: Generator, target: Boxes) -> Pairs:
    return Pairs(jittered(rng, target), target)


def _often_upright(rng: Generator, count: int) -> Boxes:
    """Make every fourth box upright with whole numbers, so that edges coincide exactly."""
    target = boxes(rng, count)
    target[::4] = np.round(target[::4] / 2) * 2
    target[::4, 4] = rng.integers(-1, 2, len(target[::4])) * (math.pi / 2)
    return target


def _dota_like(rng: Generator, count: int) -> Pairs:
    """Draw sizes from the quantiles of 2,753 boxes of DOTA (Xia et al., 2018), 22% of them near upright."""
    levels = (0.01, 0.1, 0.5, 0.9, 0.99)
    short = np.interp(rng.random(count), levels, (8, 11, 20, 30, 124))
    aspect = np.interp(rng.random(count), levels, (1, 1.2, 2.9, 7, 12))
    upright = rng.integers(-1, 2, count) * 90 + rng.uniform(-2, 2, count)
    degrees = np.where(rng.random(count) < 0.22, upright, rng.uniform(-90, 90, count))
    return _near(
        rng, np.column_stack([rng.uniform(0, 5000, (count, 2)), short * aspect, short, np.radians(degrees)])
    )


def _identical(rng: Generator, target: Boxes) -> Pairs:
    return Pairs(target.copy(), target)


def _swapped(rng: Generator, target: Boxes) -> Pairs:
    pred = jittered(rng, target, rng.choice([0, 0.1], len(target)))
    return Pairs(rewritten(pred, rng.choice([-1, 1, 2], len(target))), target)


def _collinear(rng: Generator, target: Boxes) -> Pairs:
    pred = shifted(target, rng.choice([0, 0, 0.125, 1 / 3, -0.25], len(target)) * target[:, 2], 0)
    pred[:, 2] *= rng.choice([0.5, 0.8, 0.99, 1, 1.25], len(target))
    return Pairs(pred, target)


def _shared_edge(rng: Generator, target: Boxes) -> Pairs:
    along, across = rng.choice([-1, 1], len(target)), rng.choice([0, 0, 0.5, 1], len(target))
    return Pairs(shifted(target, along * target[:, 2], across * target[:, 3]), target)


def _contained(rng: Generator, count: int) -> Pairs:
    outer = boxes(rng, count)
    inner = shifted(outer, *(rng.uniform(-0.15, 0.15, (2, count)) * outer[:, 2:4].T))
    inner[:, 2:4] = outer[:, 2:4].min(1, keepdims=True) * rng.uniform(0.03, 0.45, (count, 2))
    inner[:, 4] = rng.uniform(-math.pi, math.pi, count)
    flip = rng.random((count, 1)) < 0.5
    return Pairs(np.where(flip, outer, inner), np.where(flip, inner, outer))


def apart(rng: Generator, pred: Boxes, target: Boxes, gap: tuple[float, float]) -> Pairs:
    """Move the prediction to `gap` times the distance at which the circumcircles of the boxes touch."""
    reach = (np.hypot(pred[:, 2], pred[:, 3]) + np.hypot(target[:, 2], target[:, 3])) / 2
    offset = reach * log_uniform(rng, *gap, len(pred)) * np.exp(1j * rng.uniform(0, 2 * math.pi, len(pred)))
    return Pairs(
        np.column_stack([target[:, 0] + offset.real, target[:, 1] + offset.imag, pred[:, 2:]]), target
    )


def _square(rng: Generator, count: int) -> Pairs:
    pred, target = _near(rng, boxes(rng, count, (1, 1)))
    pred[::2, 3] = pred[::2, 2]
    pred[:, 4] += rng.uniform(-1, 1, count)
    return Pairs(pred, target)


def _thin(rng: Generator, count: int, most_aspect: float = 1000) -> Pairs:
    target = boxes(rng, count, (most_aspect / 20, most_aspect))
    target[:, 2:4] /= 20
    pred = jittered(rng, target)
    pred[:, 2:4] = np.maximum(pred[:, 2:4], pred[:, 2:4].max(1, keepdims=True) / most_aspect)
    pred[::4, 4] += rng.uniform(-1, 1, len(pred[::4]))  # some cross
    return Pairs(pred, target)


def _tiny(rng: Generator, count: int) -> Pairs:
    """Draw boxes as small as they are in normalised coordinates."""
    return _near(rng, boxes(rng, count) * [1e-3, 1e-3, 4e-5, 4e-5, 1])


def _far(rng: Generator, count: int) -> Pairs:
    target = boxes(rng, count)
    target[:, :2] += rng.choice([2e4, 1e6, -1e6], (count, 2))
    return _near(rng, target)


def _large_angle(rng: Generator, count: int) -> Pairs:
    pairs = _near(rng, boxes(rng, count))
    for box in pairs:
        box[:, 4] += rng.integers(-100, 101, count) * rng.integers(0, 2, count) * math.pi
    return pairs


def _zero_sided(rng: Generator, count: int) -> Pairs:
    pred, target = _near(rng, boxes(rng, count))
    which = rng.permutation(count) % 15 + 1  # each nonempty set of the four sides
    for bit, (box, side) in enumerate([(pred, 2), (pred, 3), (target, 2), (target, 3)]):
        box[which >> bit & 1 == 1, side] = 0
    pred[::3, :2] = target[::3, :2]
    return Pairs(pred, target)


def _negative_side(rng: Generator, count: int) -> Pairs:
    """Make predictions with a negative side, as a head that regresses the sides directly can give."""
    pred, target = _near(rng, boxes(rng, count))
    pred[:, 2:4] *= np.resize([[-1, 1], [1, -1], [-1, -1]], (count, 2))
    return Pairs(pred, target)


def _nearly_right(rng: Generator, count: int) -> Pairs:
    """Make errors of every size down to the last digits, where a series takes the place of a formula."""
    target = boxes(rng, count, (1, 30))
    target[:, :4] *= log_uniform(rng, 1e-3, 1e3, count)[:, None]
    return Pairs(jittered(rng, target, log_uniform(rng, 1e-5, 0.3, count)), target)


def _badly_predicted(rng: Generator, count: int) -> Pairs:
    target = boxes(rng, count, (1, 30))
    pred = shifted(
        target, *(rng.normal(size=(2, count)) * target[:, 2:4].T * log_uniform(rng, 0.1, 100, count))
    )
    pred[:, 2:4] = boxes(rng, count, (1, 30))[:, 2:4] * log_uniform(rng, 0.01, 100, count)[:, None]
    pred[:, 4] = rng.uniform(-math.pi, math.pi, count)
    return Pairs(pred, target)


def _any_numbers(rng: Generator, count: int) -> Pairs:
    """Give each number any sign and size, so that it is sometimes the largest and sometimes negligible."""
    numbers = rng.choice([-1, 1], (2, count, 5)) * 10 ** (
        rng.uniform(-1, 1, (2, count, 5)) * rng.uniform(2, 15, (count, 1))
    )
    numbers[..., 4] = rng.uniform(-math.pi, math.pi, (2, count))
    return Pairs(*numbers)


# Ways to put a prediction beside any target.
PLACEMENTS: dict[str, Callable[[Generator, Boxes], Pairs]] = {
    "ordinary": _near,
    "identical": _identical,
    "one ulp apart": _identical,  # moved once its dtype is known
    "sides swapped": _swapped,
    "collinear edges": _collinear,
    "shared edge": _shared_edge,
    "disjoint": lambda rng, target: apart(rng, rng.permutation(target), target, (1.01, 20)),
}
# Families that need targets of their own.
_SHAPES: dict[str, Callable[[Generator, int], Pairs]] = {
    "DOTA-like": _dota_like,
    "contained": _contained,
    "square": _square,
    "thin": _thin,
    "tiny": _tiny,
    "far from the origin": _far,
    "large angle": _large_angle,
    "zero-sided": _zero_sided,
    "negative side": _negative_side,
}
FAMILIES = (*PLACEMENTS, *_SHAPES)
# A loss in plain PyTorch may reasonably lose digits on these, so it is not audited on them.
_STRICT = {"nearly right": _nearly_right, "badly predicted": _badly_predicted, "any numbers": _any_numbers}
STRICT_FAMILIES = tuple(_STRICT)
DEGENERATE = ("zero-sided", "negative side")  # these hold no proper boxes


def _sample(rng: Generator, targets: Boxes, count: int) -> Boxes:
    """Choose the extreme boxes first, because they are what breaks training, and then others."""
    if len(targets) <= count:
        return targets[np.arange(count) % len(targets)]
    short, long = np.sort(abs(targets[:, 2:4]), axis=1).T
    slender = np.divide(short, long, out=np.zeros(len(short)), where=long > 0)
    keys = (short, long, -long, slender, -slender, -abs(targets[:, :2]).max(1), -abs(targets[:, 4]))
    each = count // (2 * len(keys)) + 1
    extremes = [np.argpartition(key, each - 1)[:each] for key in keys]
    return targets[np.concatenate([*extremes, rng.choice(len(targets), count, replace=False)])[:count]]


def family(
    name: str,
    count: int,
    seed: int = 0,
    dtype: DTypeLike = np.float64,
    most_aspect: float = 1000,
    targets: Boxes | None = None,
) -> Pairs:
    """Draw the pairs of a family. For those in PLACEMENTS, `targets` replaces the generated targets."""
    rng = generator(seed, name)
    if name in _SHAPES:
        pairs = _thin(rng, count, most_aspect) if name == "thin" else _SHAPES[name](rng, count)
    elif name in _STRICT:
        pairs = _STRICT[name](rng, count)
    elif targets is not None:
        pairs = PLACEMENTS[name](rng, _sample(rng, targets, count))
    else:
        pairs = PLACEMENTS[name](rng, (boxes if name == "ordinary" else _often_upright)(rng, count))
    pred, target = (box.astype(dtype) for box in pairs)
    if name == "one ulp apart":
        steps = rng.integers(-1, 2, pred.shape)
        steps[::2, :4] = 0  # half differ in the angle alone
        steps[~steps.any(1), 4] = 1
        pred += (steps * np.spacing(np.where(pred == 0, 1, pred))).astype(dtype)
    return Pairs(pred, target)


def around(targets: Boxes, count: int, seed: int = 0, dtype: DTypeLike = np.float64) -> Pairs:
    """Return pairs whose targets are a random sample of the given boxes."""
    rng = generator(seed, "boxes")
    target = targets[rng.choice(len(targets), count, replace=count > len(targets))]
    return Pairs(jittered(rng, target).astype(dtype), target.astype(dtype))
