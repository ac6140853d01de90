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
    """Compute a loss from the exact IoU of rotated boxes (SkewIoU), with its exact gradient.

    The modes "linear", "square" and "log" also accept corners of shape (..., 8) or (..., 4, 2). They give no
    gradient to boxes that do not overlap, whereas "giou" and "diou" pull such boxes together.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        mode: "linear" for `1 − IoU`, "square" for `1 − IoU²`, "log" for `−ln max(IoU, 1e-6)`, "giou" for
            `1 − GIoU` (Rezatofighi et al., 2019), or "diou" for `1 − DIoU` (Zheng et al., 2020).

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.skew_iou_loss(pred, target)
        tensor(0.3711)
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
    """Compute the IoU-smooth L1 loss of SCRDet (Yang et al., 2019).

    The value is `F = −ln max(IoU, 1e-6)`. The gradient is `F ∇u / max(u, 1e-6)`, where `u` is
    `smooth_l1_loss`. By design, this gradient is not the derivative of the value.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        beta: Error at which smooth L1 changes from quadratic to linear. With 0, it is plain L1.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.iou_smooth_l1_loss(pred, target)
        tensor(0.4637)
    """
    numbers = (number("beta", beta),)
    return run_loss(iou_smooth_l1, numbers, (), pred, target, anchor, weight, reduction, avg_factor, backend)
