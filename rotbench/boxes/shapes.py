"""Seeded difficult pairs for the geometry functions: quadrilaterals, 3D boxes, and very different sizes."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike, NDArray

from rotbench.boxes.families import FAMILIES, Boxes, Pairs, boxes, family, generator, log_uniform, shifted
from rotref import box_corners

# Until they are returned, corners are complex numbers in (N, 4).
Corners = NDArray[np.complexfloating]
_SQUARE = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2


def _noise(rng: Generator, count: int, amount: float) -> Corners:
    return rng.uniform(-amount, amount, (count, 8)).view(complex)


def _convex(rng: Generator, count: int) -> Corners:
    """Draw convex quadrilaterals near the unit square."""
    return _SQUARE + _noise(rng, count, 0.24)


def _dented(rng: Generator, count: int) -> Corners:
    """Draw concave quadrilaterals, from a slight dent to a thin V."""
    quads = _convex(rng, count)
    middle = (quads[:, 1] + quads[:, 3]) / 2
    quads[:, 0] = quads[:, 2] + (middle - quads[:, 2]) * log_uniform(rng, 1e-3, 1, count) ** rng.choice(
        [0.2, 1], count
    )
    return quads


def _crossed(rng: Generator, count: int) -> Corners:
    return _convex(rng, count)[:, [0, 1, 3, 2]]


def _triangles(rng: Generator, count: int) -> Corners:
    """Draw triangles, which repeat a corner or have one in the middle of a side."""
    quads = _convex(rng, count)
    quads[:, 1] = np.where(rng.random(count) < 0.5, quads[:, 0], (quads[:, 0] + quads[:, 2]) / 2)
    return quads


def _any(rng: Generator, count: int) -> Corners:
    kinds = np.stack([kind(rng, count) for kind in (_convex, _convex, _dented, _crossed, _triangles)])
    return kinds[rng.integers(0, len(kinds), count), np.arange(count)]


Both = tuple[Corners, Corners]


def _near(kind: Callable[[Generator, int], Corners]) -> Callable[[Generator, int], Both]:
    def pairs(rng: Generator, count: int) -> Both:
        target = kind(rng, count)
        moved = target + _noise(rng, count, 0.1) * log_uniform(rng, 1e-3, 1, count)[:, None]
        other = kind(rng, count) + _noise(rng, count, 0.3)[:, :1]
        return np.where(rng.random((count, 1)) < 0.5, moved, other), target

    return pairs


def _identical(rng: Generator, count: int) -> Both:
    quads = _any(rng, count)
    return quads.copy(), quads


def _shared_edge(rng: Generator, count: int) -> Both:
    """Draw pairs that share an edge, and lie on the same side of it or on opposite sides."""
    pred, target = _convex(rng, count), _convex(rng, count)
    pred[::2, 2:] -= 2j
    pred[:, :2] = target[:, :2]
    return pred, target


def _collinear(rng: Generator, count: int) -> Both:
    """Make pairs in which one side is shifted along the two sides that it joins."""
    target = _convex(rng, count)
    pred = target.copy()
    pred[:, [0, 3]] += (target[:, [1, 2]] - target[:, [0, 3]]) * rng.choice(
        [-0.25, 0, 0.125, 0.5], (count, 2)
    )
    return pred, target


def _small_and_large(rng: Generator, count: int) -> Both:
    """Make pairs in which a small shape lies on the edge of a large one, or inside it."""
    large = _convex(rng, count)
    place = (large[:, :1] + large[:, 1:2]) / 2 * rng.choice([1, 1, 0.3], (count, 1))
    small = place + _any(rng, count) * log_uniform(rng, 1e-3, 0.3, count)[:, None]
    flip = rng.random((count, 1)) < 0.3
    return np.where(flip, large, small), np.where(flip, small, large)


def _disjoint(rng: Generator, count: int) -> Both:
    away = log_uniform(rng, 2.2, 20, count) * np.exp(1j * rng.uniform(0, 2 * math.pi, count))
    return _any(rng, count) + away[:, None], _any(rng, count)


def _lattice(rng: Generator, count: int) -> Both:
    """Choose corners among 16 points, so that corners coincide and edges overlap or follow a diagonal."""
    pred, target = rng.integers(0, 4, (2, count, 8)).astype(float).view(complex)
    return pred, target


def _lines(rng: Generator, count: int) -> Both:
    """Make pairs in which the prediction, the target or both have no area."""
    pred, target = _lattice(rng, count)
    for start, quads in enumerate((pred, target)):
        rows = np.arange(count) % 3 != start
        quads[rows] = (quads[:, :1] + (quads[:, 1:2] - quads[:, :1]) * rng.integers(-1, 2, (count, 4)))[rows]
    return pred, target


_QUADS: dict[str, Callable[[Generator, int], Both]] = {
    "ordinary": _near(_convex),
    "dented": _near(_dented),
    "self-crossing": _near(_crossed),
    "triangles": _near(_triangles),
    "lines": _lines,
    "lattice": _lattice,
    "identical": _identical,
    "shared edge": _shared_edge,
    "collinear edges": _collinear,
    "small and large": _small_and_large,
    "disjoint": _disjoint,
    "thin": _near(_any),
    "tiny": _near(_any),
    "far from the origin": _near(_any),
}
QUAD_FAMILIES = tuple(_QUADS)


def relisted(rng: Generator, quads: Boxes) -> Boxes:
    """Return the same (N, 8) quadrilaterals, starting at any corner and going in either direction."""
    count = len(quads)
    order = (rng.integers(0, 4, (count, 1)) + rng.choice([-1, 1], (count, 1)) * np.arange(4)) % 4
    return quads.reshape(count, 4, 2)[np.arange(count)[:, None], order].reshape(count, 8)


def quad_family(
    name: str, count: int, seed: int = 0, dtype: DTypeLike = np.float64, most_aspect: float = 1000
) -> Pairs:
    """Draw pairs of (N, 8) corners. Both shapes of a pair are stretched, turned and moved in the same way."""
    rng = generator(seed, f"quadrilaterals, {name}")
    pair = np.stack(_QUADS[name](rng, count))
    x, y, w, h, theta = boxes(rng, count, (most_aspect / 20, most_aspect) if name == "thin" else (1, 6)).T
    centre, turn = x + 1j * y, np.exp(1j * theta) * np.ones((2, 1))
    if name in ("lines", "lattice"):  # whole numbers keep corners in line
        centre, w, h, turn = centre.round(), w.round(), h.round(), rng.choice([1, 1j, 1 + 1j, 2 - 1j], count)
    elif name == "thin":
        w, h = w / 20, h / 20
        turn[0, ::4] *= np.exp(1j * rng.uniform(-1, 1, len(w[::4])))  # some cross
    elif name == "tiny":
        centre, w, h = centre * 1e-3, w * 4e-5, h * 4e-5
    elif name == "far from the origin":
        centre += rng.choice([2e4, 1e6, -1e6], (count, 2)).view(complex)[:, 0]
    placed = centre[:, None] + (pair.real * w[:, None] + 1j * pair.imag * h[:, None]) * turn[..., None]
    return Pairs(*(relisted(rng, np.ascontiguousarray(quads).view(float)).astype(dtype) for quads in placed))


def as_quadrilaterals(rng: Generator, rectangles: Boxes) -> Boxes:
    """Return corners as an annotator would click them: near those of the rectangles, in any order."""
    short = abs(rectangles[:, 2:4]).min(1, keepdims=True)
    return relisted(rng, box_corners(rectangles) + rng.uniform(-0.1, 0.1, (len(short), 8)) * short)


RECTANGLE_FAMILIES = (*FAMILIES, "small and large")


def rectangle_family(name: str, count: int, seed: int = 0, dtype: DTypeLike = np.float64) -> Pairs:
    """Draw from the losses' families, or a small box across a large one's edge, which is hard for IoF."""
    if name in FAMILIES:
        return family(name, count, seed, dtype)
    rng = generator(seed, name)
    large, small = boxes(rng, count), boxes(rng, count)
    small[:, 2:4] *= log_uniform(rng, 2e-3, 0.1, count)[:, None]
    small[:, :2] = shifted(large, large[:, 2] * rng.uniform(-0.5, 0.5, count), large[:, 3] / 2)[:, :2]
    return Pairs(small.astype(dtype), large.astype(dtype))


def with_height(rectangles: Boxes, z: NDArray, depth: NDArray) -> Boxes:
    """Return 3D boxes as (cx, cy, cz, w, h, depth, θ)."""
    return np.insert(rectangles, [2, 4], np.column_stack([z, depth]), axis=1)


SOLID_FAMILIES = (*FAMILIES, "stacked", "flat")


def solid_family(name: str, count: int, seed: int = 0, dtype: DTypeLike = np.float64) -> Pairs:
    """Draw pairs of (N, 7) boxes. Their footprints come from a family, and their heights are as difficult."""
    rng = generator(seed, f"3D, {name}")
    pred, target = family(name if name in FAMILIES else "ordinary", count, seed, dtype)
    scale = {"tiny": 1e-4, "flat": 1e-3}.get(name, 1)
    depth, z = rng.integers(4, 80, count) * scale, rng.integers(-20, 20, count) * scale
    if name == "far from the origin":
        z = z + 1e6
    own_depth, rise = depth * rng.uniform(0.3, 2, count), depth * rng.uniform(-0.7, 0.7, count)
    if name in ("identical", "one ulp apart", "sides swapped"):
        own_depth, rise = depth, 0 * rise
    elif name == "stacked":  # one on the other, or both on one floor
        own_depth = own_depth.round()
        rise = (own_depth + depth * rng.choice([-1, 1], count)) / 2
    elif name == "zero-sided":
        own_depth[::4] = 0
    return Pairs(with_height(pred, z + rise, own_depth), with_height(target, z, depth))
