"""The built-in losses as a careful user would write them: closed forms, with no guards for degenerate boxes.

The references are slower, because they handle zero sides and avoid cancellation. Timing against them would
flatter the kernels. These functions are for default parameters, and take `numpy`, `torch` or `jax.numpy`.
The losses on pixels and on the exact overlap have none, because guards are a negligible part of their time.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

from rotbench.losses.loss import Loss, defaults
from rotref.common import Array, Namespace, Pair, columns, into_axes, rolled, smooth
from rotref.corners import ordered_corners

Formula = Callable[[Array, Array, Namespace], Array]  # of (pred, target, xp), with one value per pair
_BETA, _TINY = 1 / 9, 1e-12


def _pair(pred: Array, target: Array, xp: Namespace) -> Pair:
    (x, y, w, h, theta), (X, Y, W, H, Theta) = columns(pred, xp), columns(target, xp)
    return Pair(x - X, y - Y, w, h, theta, W, H, Theta)


def _centre(p: Pair, beta: float, xp: Namespace) -> Array:
    unit = xp.sqrt(p.W * p.H)
    return smooth(p.x / unit, beta, xp) + smooth(p.y / unit, beta, xp)


def _five_numbers(beta: float, pred: Array, target: Array, xp: Namespace) -> Array:
    p = _pair(pred, target, xp)
    errors = xp.log(p.w / p.W), xp.log(p.h / p.H), p.theta - p.Theta
    return sum((smooth(error, beta, xp) for error in errors), _centre(p, beta, xp))


def modulated_5p(pred: Array, target: Array, xp: Namespace) -> Array:
    p = _pair(pred, target, xp)
    turn = abs((p.theta - p.Theta + math.pi / 2) % math.pi - math.pi / 2)
    direct = abs(xp.log(p.w / p.W)) + abs(xp.log(p.h / p.H)) + turn
    swapped = abs(xp.log(p.w / p.H)) + abs(xp.log(p.h / p.W)) + (math.pi / 2 - turn)
    return _centre(p, 0, xp) + xp.minimum(direct, swapped)


def _corners(beta: float, shifts: tuple[int, ...], pred: Array, target: Array, xp: Namespace) -> Array:
    p = _pair(pred, target, xp)
    unit = xp.sqrt(p.W * p.H)
    xs, ys = ordered_corners(p.x / unit, p.y / unit, p.w / unit, p.h / unit, p.theta, xp)
    goal = ordered_corners(0.0, 0.0, p.W / unit, p.H / unit, p.Theta, xp)
    pairings = [goal, *([rolled(axis, shift, xp) for axis in goal] for shift in shifts)]
    return reduce(
        xp.minimum, [(smooth(xs - X, beta, xp) + smooth(ys - Y, beta, xp)).sum(0) for X, Y in pairings]
    )


def gwd(pred: Array, target: Array, xp: Namespace) -> Array:
    p = _pair(pred, target, xp)
    along, across = (p.w * p.W + p.h * p.H) ** 2, (p.w * p.H + p.h * p.W) ** 2
    cross = xp.sqrt(along + (across - along) * xp.sin(p.theta - p.Theta) ** 2)
    squared = p.x**2 + p.y**2 + (p.w**2 + p.h**2 + p.W**2 + p.H**2) / 4 - cross / 2
    return xp.log1p(xp.sqrt((squared / xp.sqrt(p.w * p.h * p.W * p.H)).clip(min=_TINY)))


def kld(pred: Array, target: Array, xp: Namespace) -> Array:
    p = _pair(pred, target, xp)
    u, v = into_axes(p.x, p.y, xp.cos(p.theta), xp.sin(p.theta))
    W2, H2 = p.W**2, p.H**2
    moved = (H2 - W2) * xp.sin(p.theta - p.Theta) ** 2
    trace = (4 * u**2 + W2 + moved) / p.w**2 + (4 * v**2 + H2 - moved) / p.h**2
    return xp.log1p(xp.sqrt((trace / 2 + xp.log(p.w * p.h / (p.W * p.H)) - 1).clip(min=_TINY)))


def kfiou(pred: Array, target: Array, xp: Namespace) -> Array:
    p = _pair(pred, target, xp)
    w2, h2, W2, H2, area, Area = p.w**2, p.h**2, p.W**2, p.H**2, p.w * p.h, p.W * p.H
    determinant = (w2 + W2) * (h2 + H2) + (w2 - h2) * (W2 - H2) * xp.sin(p.theta - p.Theta) ** 2
    overlap = area * Area / xp.sqrt(determinant)
    return _centre(p, _BETA, xp) + 1 - overlap / (area + Area - overlap)


def _bhattacharyya(p: Pair, divisor: float, xp: Namespace) -> Array:
    """Compute the Bhattacharyya distance.

    The sum of the two covariances, times `divisor`, is [[a, c], [c, b]] in the target's axes.
    """
    u, v = into_axes(p.x, p.y, xp.cos(p.Theta), xp.sin(p.Theta))
    w2, h2, turn = p.w**2, p.h**2, 2 * (p.theta - p.Theta)
    mean, half = (w2 + h2) / 2, (w2 - h2) / 2
    tilt, c = half * xp.cos(turn), half * xp.sin(turn)
    a, b = p.W**2 + mean + tilt, p.H**2 + mean - tilt
    determinant = a * b - c**2
    offset = (b * u**2 + a * v**2 - 2 * c * u * v) / determinant
    return (divisor / 4 * offset + xp.log(determinant / (4 * p.W * p.H * p.w * p.h)) / 2).clip(min=1e-7)


def probiou(pred: Array, target: Array, xp: Namespace) -> Array:
    return xp.sqrt(1 - xp.exp(-_bhattacharyya(_pair(pred, target, xp), 12, xp)))


def bcd(pred: Array, target: Array, xp: Namespace) -> Array:
    return 1 - 1 / (1 + xp.sqrt(_bhattacharyya(_pair(pred, target, xp), 4, xp)))


def mgiou(pred: Array, target: Array, xp: Namespace) -> Array:
    p = _pair(pred, target, xp)
    cos, sin = abs(xp.cos(p.theta - p.Theta)), abs(xp.sin(p.theta - p.Theta))
    total = 0
    for angle, (w, h), (W, H) in ((p.theta, (p.w, p.h), (p.W, p.H)), (p.Theta, (p.W, p.H), (p.w, p.h))):
        offsets = into_axes(p.x, p.y, xp.cos(angle), xp.sin(angle))
        for offset, own, other in zip(offsets, (w, h), (W * cos + H * sin, W * sin + H * cos), strict=True):
            both, apart = own + other, xp.maximum(2 * abs(offset), abs(own - other))
            total = total + (both - apart) / (both + apart)
    return (1 - total / 4) / 2


_FORMULAS: dict[str, Formula] = {
    "l1": partial(_five_numbers, 0),
    "smooth_l1": partial(_five_numbers, _BETA),
    "smooth_l1_8p": partial(_corners, _BETA, ()),
    "modulated_8p": partial(_corners, 0, (1, -1)),
    **{formula.__name__: formula for formula in (modulated_5p, gwd, kld, kfiou, probiou, bcd, mgiou)},
}


def formula_of(loss: Loss) -> Formula | None:
    """Return the plain formula of a loss, if it has one for these parameters."""
    return _FORMULAS[loss.name] if loss.name in _FORMULAS and loss.parameters == defaults(loss.name) else None
