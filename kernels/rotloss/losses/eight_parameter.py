"""Losses on the four corners: smooth-L1 and RSDet's modulated form."""

from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import NamedTuple

from torch import Tensor

from rotloss.arguments import Backend, Reduction, flag, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import into_axes, pick, saturate, signed, small_cos_sin, split_angle, total
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import make_pair, measure
from rotloss.losses.terms import per_length, smooth

# A box this close to upright has two leftmost corners, so that `math.pi / 2` counts as π/2.
_UPRIGHT = 1e-13


class _Corners(NamedTuple):
    xy: Row  # x0, y0, ..., y3
    chain: Callable[
        [Row], Row
    ]  # from derivatives along those to derivatives along the numbers they came from


def _of_box(x: Value, y: Value, w: Value, h: Value, theta: Value) -> _Corners:
    """The leftmost corner first, then clockwise with y up."""
    angle = split_angle(theta, theta.dtype)
    cos, sin = small_cos_sin(angle.rest)
    # Write the box with an angle in (0, π/2]; its corner at (−a, +b) is then the leftmost.
    behind = angle.rest < _UPRIGHT
    cos, sin = pick(behind, (-sin, cos), (cos, sin))
    swapped = angle.odd ^ behind
    a, b = pick(swapped, (0.5 * h, 0.5 * w), (0.5 * w, 0.5 * h))
    x0, y0, x1, y1 = -a * cos - b * sin, b * cos - a * sin, a * cos - b * sin, a * sin + b * cos

    def chain(g: Row) -> Row:
        gx0, gy0, gx1, gy1 = g[0] - g[4], g[1] - g[5], g[2] - g[6], g[3] - g[7]  # opposite corners
        along_a = 0.5 * into_axes(gx1 - gx0, gy1 - gy0, cos, sin)[0]
        along_b = 0.5 * into_axes(gx1 + gx0, gy1 + gy0, cos, sin)[1]
        sides = pick(swapped, (along_b, along_a), (along_a, along_b))
        return total(g[0::2]), total(g[1::2]), *sides, gy0 * x0 - gx0 * y0 + gy1 * x1 - gx1 * y1

    return _Corners((x + x0, y + y0, x + x1, y + y1, x - x0, y - y0, x - x1, y - y1), chain)


def _two_boxes(pred: Row, target: Row) -> tuple[_Corners, Row, Value, Value]:
    """The corners of both in common units, that unit, and the root of the target's area."""
    p = make_pair(pred, target)
    zero = op.constant(0, p.x.dtype)
    own, goal = _of_box(p.x, p.y, p.w, p.h, pred[4]), _of_box(zero, zero, p.W, p.H, target[4])
    return _Corners(own.xy, lambda g: p.gradient(own.chain(g))), goal.xy, p.unit, op.sqrt(p.W * p.H)


def _from_origin(row: Row, origin: Row) -> _Corners:
    if len(row) == 8:
        return _Corners([saturate(number - origin[i % 2]) for i, number in enumerate(row)], lambda g: g)
    box = _of_box(row[0] - origin[0], row[1] - origin[1], abs(row[2]), abs(row[3]), row[4])

    def chain(g: Row) -> Row:
        x, y, w, h, theta = box.chain(g)
        return x, y, signed(w, row[2]), signed(h, row[3]), theta

    return _Corners([saturate(number) for number in box.xy], chain)


def _two_quads(pred: Row, target: Row) -> tuple[_Corners, Row, Value, Value]:
    """As `_two_boxes`, where one or both are given as corners."""
    own, goal = _from_origin(pred, target), _from_origin(target, target).xy
    spread = [saturate(number - goal[i % 2]) for i, number in enumerate((*own.xy, *goal))]
    unit, floor = measure(spread if len(target) == 5 else (*own.xy, *goal[2:]))
    t = [number * unit for number in goal]
    area = 0.5 * abs((t[4] - t[0]) * (t[7] - t[3]) - (t[5] - t[1]) * (t[6] - t[2]))
    scaled = _Corners([number * unit for number in own.xy], lambda g: own.chain([grad * unit for grad in g]))
    return scaled, t, unit, op.maximum(op.sqrt(area), floor)


def corner_distance(
    pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool, modulated: bool
) -> Value:
    own, goal, unit, side = (_two_boxes if len(pred) == len(target) == 5 else _two_quads)(pred, target)
    per: Row = per_length(unit, side, anchor, relative)
    if len(pred) == len(target) == 5:
        # Fused multiply-adds may round two equal boxes' corners apart, and L1 has its full derivative there.
        per = pick(~reduce(and_, map(op.equal, pred, target)), per, (0, 0))

    def cost(shift: int) -> Row:
        terms = [smooth((own.xy[i] - goal[(i + 2 * shift) % 8]) * per[i % 2], beta) for i in range(8)]
        return total([value for value, _ in terms]), *(grad for _, grad in terms)

    best = cost(0)
    for shift in (-1, 1) if modulated else ():
        other = cost(shift)
        # Under L1, pairings tie exactly where boxes lie side by side, and the shifted one is then at a
        # kink. Rounding must not hand it the gradient.
        best = pick(other[0] < best[0] * op.by_dtype(beta, 1 - 5e-7, 1 - 1e-15), other, best)
    return op.with_grads(best[0], pred, own.chain([grad * per[i % 2] for i, grad in enumerate(best[1:])]))


def smooth_l1_8p_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    beta: float = 1 / 9,
    relative: bool = True,
) -> Tensor:
    """Smooth-L1 between corners of the same rank. Takes (..., 5) boxes or (..., 8) corners."""
    numbers, options = (number("beta", beta),), (flag("relative", relative), False)
    return run_loss(
        corner_distance,
        numbers,
        options,
        pred,
        target,
        anchor if relative else None,
        weight,
        reduction,
        avg_factor,
        backend,
        widths=(5, 8),
    )


def modulated_8p_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    beta: float = 0.0,
    relative: bool = True,
) -> Tensor:
    """RSDet's eight-parameter modulated loss (Eq. 6). Takes (..., 5) boxes or (..., 8) corners."""
    numbers, options = (number("beta", beta),), (flag("relative", relative), True)
    return run_loss(
        corner_distance,
        numbers,
        options,
        pred,
        target,
        anchor if relative else None,
        weight,
        reduction,
        avg_factor,
        backend,
        widths=(5, 8),
    )
