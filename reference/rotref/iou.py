"""Losses on the exact overlap of two boxes, found by Sutherland-Hodgman clipping."""

import numpy

from rotref import quadrilaterals
from rotref.common import Array, Namespace, Pair, choose, columns, constant, into_axes, make_pair, rolled
from rotref.regression import smooth_l1_loss


def _ratio(top: Array, bottom: Array, xp: Namespace) -> Array:
    return xp.where(bottom == 0, 0.0, top / xp.where(bottom == 0, 1.0, bottom))


def _clip_to_strip(xs: Array, ys: Array, limit: Array, xp: Namespace) -> tuple[Array, Array]:
    """Clip a polygon (vertices on the first axis) to |x| ≤ limit.

    Each edge gives the points at which it enters and leaves the strip. An edge that misses the
    strip gives points on its border, which add no area, so the vertex count is the same for all.
    """
    dx, dy = rolled(xs, -1, xp) - xs, rolled(ys, -1, xp) - ys
    reach = xp.where(dx < 0, -limit, limit)
    parallel = abs(dx) <= 1e-14 * limit
    run = xp.where(parallel, 1.0, dx)
    enter = xp.where(parallel, 0.0, ((-reach - xs) / run).clip(0, 1))
    leave = xp.where(parallel, 1.0, ((reach - xs) / run).clip(0, 1))
    t = xp.stack([enter, leave], 1)
    shape = (2 * xs.shape[0], *xs.shape[1:])
    new_xs, new_ys = xs[:, None] + t * dx[:, None], ys[:, None] + t * dy[:, None]
    return new_xs.reshape(shape).clip(-limit, limit), new_ys.reshape(shape)


def _corners_in_target_axes(p: Pair, xp: Namespace) -> tuple[Array, Array]:
    x, y = into_axes(p.x, p.y, xp.cos(p.Theta), xp.sin(p.Theta))
    cos, sin = xp.cos(p.theta - p.Theta) / 2, xp.sin(p.theta - p.Theta) / 2
    ux, uy, vx, vy = p.w * cos, p.w * sin, -p.h * sin, p.h * cos
    return x + xp.stack([ux + vx, vx - ux, -ux - vx, ux - vx]), y + xp.stack(
        [uy + vy, vy - uy, -uy - vy, uy - vy]
    )


def _overlap(p: Pair, xs: Array, ys: Array, xp: Namespace) -> Array:
    xs, ys = _clip_to_strip(xs, ys, p.W / 2, xp)
    ys, xs = _clip_to_strip(ys, xs, p.H / 2, xp)
    return (xs * (rolled(ys, -1, xp) - rolled(ys, 1, xp))).sum(0) / 2


def _span(points: Array, side: Array, xp: Namespace) -> Array:
    return xp.maximum(xp.amax(points, 0), side / 2) - xp.minimum(xp.amin(points, 0), -side / 2)


def _areas(a: Array, b: Array, held: Array, xp: Namespace) -> tuple[Array, Array, Array]:
    """Return the areas of the overlap, of a and of b. For 3D boxes, they are volumes."""
    first, second = columns(a, xp), columns(b, xp)
    if len(first) == 7:
        footprints = (xp.stack([box[i] for i in (0, 1, 3, 4, 6)], -1) for box in (first, second))
        shared, own, other = _areas(next(footprints), next(footprints), None, xp)
        z, depth, Depth = first[2] - second[2], abs(first[5]), abs(second[5])
        height = xp.minimum(z + depth / 2, Depth / 2) - xp.maximum(z - depth / 2, -Depth / 2)
        return shared * height.clip(min=0), own * depth, other * Depth
    if len(first) == 8 or len(second) == 8:
        return quadrilaterals.areas(first, second, xp)
    p = make_pair(a, b, held, xp, floor=0.0)
    return _overlap(p, *_corners_in_target_axes(p, xp), xp), p.w * p.h, p.W * p.H


def clipped_iou(a: Array, b: Array, mode: str = "iou", *, xp: Namespace = numpy) -> Array:
    """Compute the IoU of rectangles, corners or 3D boxes in a form that autograd can differentiate."""
    shared, own, other = _areas(a, b, None, xp)
    return _ratio(shared, choose("mode", mode, {"iou": own + other - shared, "iof": own}), xp)


def skew_iou_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    mode: str = "linear",
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute 1 − IoU or a related loss.

    The rectangle that encloses both boxes is aligned with the target.
    """
    overlap, own, other = _areas(pred, target, held, xp)
    union = own + other - overlap
    iou = _ratio(overlap, union, xp)

    def enclosing() -> tuple[Pair, Array, Array]:
        if len(columns(pred, xp)) == 8 or len(columns(target, xp)) == 8:
            raise ValueError(f"mode={mode!r} needs (..., 5) boxes, not corners")
        p = make_pair(pred, target, held, xp, floor=0.0)
        xs, ys = _corners_in_target_axes(p, xp)
        return p, _span(xs, p.W, xp), _span(ys, p.H, xp)

    def giou() -> Array:
        _, width, height = enclosing()
        return 1 - iou + _ratio(width * height - union, width * height, xp)

    def diou() -> Array:
        p, width, height = enclosing()
        return 1 - iou + _ratio(p.x**2 + p.y**2, width**2 + height**2, xp)

    modes = {
        "linear": lambda: 1 - iou,
        "square": lambda: 1 - iou**2,
        "log": lambda: -xp.log(iou.clip(min=1e-6)),
        "giou": giou,
        "diou": diou,
    }
    return choose("mode", mode, modes)()


def iou_smooth_l1_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    beta: float = 1 / 9,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute SCRDet's loss (Yang et al., 2019).

    Its value is −ln IoU, and its gradient has the direction of smooth L1's.
    """
    u = smooth_l1_loss(pred, target, anchor=anchor, beta=beta, held=held, xp=xp)
    u0 = u if held is None else smooth_l1_loss(held, target, anchor=anchor, beta=beta, xp=xp)
    F = skew_iou_loss(pred if held is None else held, target, mode="log", xp=xp)
    F, u0 = constant(F), constant(u0)  # The gradient comes from u alone.
    return F * (1 + (u - u0) / u0.clip(min=1e-6))
