"""Exact SkewIoU, and the losses built on it."""

from typing import Literal

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import (
    cos_sin,
    log_ratio,
    out_of_axes,
    reciprocal,
    saturate,
    signed,
    square,
)
from rotloss.formula.gradients import gradient
from rotloss.formula.kernel import Outline
from rotloss.formula.op import Row, Value
from rotloss.geometry.overlap import Overlap, Pose, area_grads, negligible, overlap
from rotloss.losses.five_parameter import smooth_l1
from rotloss.tensors import refuse_tangents

_LEAST_IOU = 1e-6

# Until `_with_grads`, derivatives along x and y are in the target's axes.


def _with_grads(value: Value, o: Overlap, grads: Row) -> Value:
    # A perfect match is a kink, at which the right step is none.
    perfect = (o.area >= o.union) & (o.area > 0)
    x, y, w, h, theta = (op.where(perfect, 0, grad) for grad in grads)
    return op.with_grads(value, o.pair.pred, o.pair.gradient((*out_of_axes(x, y, *o.axes), w, h, theta)))


def _grads(o: Overlap) -> tuple[Row, Row]:
    """Of the IoU, and of the union."""
    x, y, w, h, theta = area = area_grads(o.pose)
    union = (-x, -y, o.pair.h - w, o.pair.w - h, -theta)
    return [(a - o.iou * u) * o.per_union for a, u in zip(area, union, strict=True)], union


def _hull(p: Pose) -> tuple[Value, Row, Value, Row]:
    """The width and height of the upright rectangle around both boxes, each with its derivatives."""
    zero = op.constant(0, p.x.dtype)
    cos, sin = abs(p.cos), abs(p.sin)
    cos_turn, sin_turn = -signed(p.sin, p.cos), signed(p.cos, p.sin)

    def span(at: Value, reach: Value, half: Value, by_a: Value, by_b: Value, turn: Value) -> Row:
        high, low = (op.where(end > half, zero + 1, 0) for end in (reach + at, reach - at))
        ends = high + low
        length = op.maximum(reach + at, half) + op.maximum(reach - at, half)
        return length, high - low, 0.5 * ends * by_a, 0.5 * ends * by_b, ends * turn

    reach_x, reach_y = p.reach()
    width, x, *of_width = span(p.x, reach_x, p.A, cos, sin, p.a * cos_turn + p.b * sin_turn)
    height, y, *of_height = span(p.y, reach_y, p.B, sin, cos, p.a * sin_turn + p.b * cos_turn)
    return width, (x, zero, *of_width), height, (zero, y, *of_height)


def _unfilled(o: Overlap, of_union: Row) -> tuple[Value, Row]:
    """GIoU's penalty: the share of the hull that neither box covers."""
    width, of_width, height, of_height = _hull(o.pose)
    per_hull = reciprocal(width * height, negligible(width))
    filled = o.union * per_hull
    grads = zip(of_width, of_height, of_union, strict=True)
    return (width * height - o.union) * per_hull, [
        (filled * (w * height + h * width) - u) * per_hull for w, h, u in grads
    ]


def _distance(o: Overlap) -> tuple[Value, Row]:
    """DIoU's penalty: the squared offset over the hull's squared diagonal."""
    width, of_width, height, of_height = _hull(o.pose)
    per_diagonal = reciprocal(square(width) + square(height), negligible(width))
    share = (square(o.pose.x) + square(o.pose.y)) * per_diagonal
    grads = zip(of_width, of_height, (o.pose.x, o.pose.y, 0, 0, 0), strict=True)
    return share, [2 * (offset - share * (w * width + h * height)) * per_diagonal for w, h, offset in grads]


def _minus_log(iou: Value) -> Value:
    return log_ratio(op.constant(1, iou.dtype), op.maximum(iou, _LEAST_IOU))


def iou(pred: Row, target: Row, anchor: None) -> Value:
    o = overlap(pred, target)
    return _with_grads(o.iou, o, _grads(o)[0])


def outline(box: Row) -> Outline:
    w, h = abs(box[2]), abs(box[3])
    return Outline(box[0], box[1], 0.5 * w, 0.5 * h, *cos_sin(box[4]), w * h)


def iou_loss(pred: Row, target: Row, anchor: None, mode: str) -> Value:
    o = overlap(pred, target)
    of_iou, of_union = _grads(o)
    if mode == "square":
        return _with_grads(1 - square(o.iou), o, [-2 * o.iou * grad for grad in of_iou])
    if mode == "log":
        return _with_grads(_minus_log(o.iou), o, [-reciprocal(o.iou, _LEAST_IOU) * grad for grad in of_iou])
    if mode == "linear":
        return _with_grads(1 - o.iou, o, [-grad for grad in of_iou])
    penalty, of_penalty = _unfilled(o, of_union) if mode == "giou" else _distance(o)
    return _with_grads(1 - o.iou + penalty, o, [p - i for p, i in zip(of_penalty, of_iou, strict=True)])


def iou_smooth_l1(pred: Row, target: Row, anchor: Row | None, beta: Value) -> Value:
    value = _minus_log(overlap(pred, target).iou)
    u = smooth_l1(pred, target, anchor, beta, True, "plain")
    grads = [saturate(grad) * (value / op.maximum(u, 1e-6)) for grad in gradient(u, pred)]
    return op.with_grads(value, pred, grads)


def skew_iou(a: Tensor, b: Tensor, *, backend: Backend | None = None) -> Tensor:
    """The exact IoU of (..., 5) boxes, row by row, differentiable in both."""

    def towards(moving: Tensor, fixed: Tensor, names: tuple[str, str]) -> Tensor:
        fixed = fixed.detach() if isinstance(fixed, Tensor) else fixed
        return run_loss(iou, (), (), moving, fixed, None, None, "none", None, backend, names=names)

    refuse_tangents(b)
    value = towards(a, b, ("a", "b"))
    if b.requires_grad:  # IoU is symmetric, so b's gradient is a's with the two exchanged
        mirrored = towards(b, a, ("b", "a"))
        value = value + (mirrored - mirrored.detach())
    return value


def skew_iou_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    mode: Literal["linear", "square", "log", "giou", "diou"] = "linear",
) -> Tensor:
    """1 − IoU, 1 − IoU², −ln IoU, GIoU or DIoU, on the exact overlap and with its exact gradient."""
    options = (choice("mode", mode, ("linear", "square", "log", "giou", "diou")),)
    return run_loss(iou_loss, (), options, pred, target, None, weight, reduction, avg_factor, backend)


def iou_smooth_l1_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    beta: float = 1 / 9,
) -> Tensor:
    """SCRDet's loss (Yang et al. 2019): the value is −ln IoU, the gradient has smooth-L1's direction."""
    numbers = (number("beta", beta),)
    return run_loss(iou_smooth_l1, numbers, (), pred, target, anchor, weight, reduction, avg_factor, backend)
