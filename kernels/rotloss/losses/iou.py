"""The losses on exact SkewIoU."""

from typing import Literal

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import log_ratio, reciprocal, saturate, square
from rotloss.formula.gradients import gradient
from rotloss.formula.op import Row, Value
from rotloss.geometry import rectangles
from rotloss.geometry.iou import FLAT, iou
from rotloss.geometry.overlap import negligible
from rotloss.losses.five_parameter import smooth_l1

_LEAST_IOU = 1e-6
_ON_RECTANGLES = ("giou", "diou")  # their enclosing rectangle lies along the target's sides


def _minus_log(value: Value) -> Value:
    return log_ratio(op.constant(1, value.dtype), op.maximum(value, _LEAST_IOU))


def _with_penalty(pred: Row, target: Row, mode: str) -> Value:
    shapes, p = rectangles.overlap(pred, target)
    width, height = (
        op.maximum(reach + centre, half) + op.maximum(reach - centre, half)
        for centre, reach, half in zip((p.x, p.y), p.reach(), (p.A, p.B), strict=True)
    )
    if mode == "giou":  # the share of the enclosing rectangle that neither box covers
        part, whole = width * height - shapes.union, width * height
    else:  # the squared distance of the centres, over its squared diagonal
        part, whole = square(p.x) + square(p.y), square(width) + square(height)
    value = 1 - shapes.iou + part * reciprocal(whole, negligible(whole))
    return shapes.at_rest(op.where(shapes.iou < 1, value, 0))


def skew_iou(pred: Row, target: Row, anchor: None, mode: str) -> Value:
    if mode in _ON_RECTANGLES:
        return _with_penalty(pred, target, mode)
    value = iou(pred, target, None)
    return _minus_log(value) if mode == "log" else 1 - (square(value) if mode == "square" else value)


def iou_smooth_l1(pred: Row, target: Row, anchor: Row | None, beta: Value) -> Value:
    value = _minus_log(iou(pred, target, None))
    u = smooth_l1(pred, target, anchor, beta, True, "plain")
    boxes, factor = [*pred, *target, *(anchor or ())], value / op.maximum(u, 1e-6)
    return op.with_backward(value, boxes, lambda g: [g * (saturate(x) * factor) for x in gradient(u, boxes)])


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
    """1 − IoU, 1 − IoU², −ln IoU, GIoU or DIoU, on the exact overlap and with its exact gradient.

    The first three also take (..., 8) corners, as prediction, target or both.
    """
    options = (choice("mode", mode, ("linear", "square", "log", "giou", "diou")),)
    if mode in _ON_RECTANGLES and any(isinstance(x, Tensor) and x.shape[-1:] == (8,) for x in (pred, target)):
        raise ValueError(f"mode={mode!r} needs (..., 5) boxes; corners take 'linear', 'square' or 'log'")
    return run_loss(skew_iou, (), options, pred, target, None, weight, reduction, avg_factor, backend, FLAT)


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
