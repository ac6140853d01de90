"""The IoU of every box of one set with every box of another."""

from typing import Any

import torch
from torch import Tensor

from rotloss import backends, tensors
from rotloss.arguments import Backend, choice
from rotloss.formula.elementwise import Variant
from rotloss.formula.kernel import Kernel
from rotloss.geometry.iou import FLAT, FORMULAS, MODES, SOLID, Mode, iou_kernel

IOU = {torch.float64: iou_kernel(torch.float64, (5, 5))}
_PAIRS_AT_A_TIME = 1 << 18  # in the backward pass, which copies both boxes of each


def _matrix(a: Tensor, b: Tensor, backend: str, mode: str = "iou") -> Tensor:
    if not (a.shape[0] and b.shape[0]):
        return a.new_zeros(a.shape[0], b.shape[0])
    kernel = iou_kernel(a.dtype, (a.shape[1], b.shape[1]), mode)
    return backends.launcher(backend, "pairwise")(kernel, (), a, b)


_operator = torch.library.custom_op("rotloss::pairwise_skew_iou", _matrix, mutates_args=())
_operator.register_fake(lambda a, b, *_: a.new_empty(a.shape[0], b.shape[0]))


@torch.library.custom_op("rotloss::pairwise_skew_iou_backward", mutates_args=())
def _gradient(upstream: Tensor, moving: Tensor, fixed: Tensor, backend: str, mode: str, side: int) -> Tensor:
    """Of a (side 0) or b (side 1), which has a row of `upstream` for each box. Its zeros are skipped."""
    precision = iou_kernel(moving.dtype, (5, 5)).dtype
    kernel = Kernel(FORMULAS[mode][side], precision, (moving.shape[1], fixed.shape[1]))
    total, step = moving.new_zeros(moving.shape), _PAIRS_AT_A_TIME
    pairs = upstream.nonzero()
    for start in range(0, len(pairs), step):
        rows, columns = pairs[start : start + step].unbind(1)
        matrices = (moving[rows], fixed[columns], None, upstream[rows, columns][:, None])
        _, grads = backends.launcher(backend, "elementwise")(Variant(kernel, 0, 1, True), (), matrices, None)
        total.index_add_(0, rows, grads)
    return total


@_gradient.register_fake
def _(upstream: Tensor, moving: Tensor, *rest: Any) -> Tensor:
    return moving.new_empty(moving.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, *ctx.settings = inputs
    ctx.save_for_backward(a, b, output != 0)  # not the output, which the caller may change in place


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    a, b, overlapping = ctx.saved_tensors
    upstream = torch.where(overlapping, upstream, 0)
    of_a = _gradient(upstream, a, b, *ctx.settings, 0) if ctx.needs_input_grad[0] else None
    of_b = _gradient(upstream.T, b, a, *ctx.settings, 1) if ctx.needs_input_grad[1] else None
    return of_a, of_b, None, None


def _no_second_derivative(*_: Any) -> None:
    raise RuntimeError("rotloss has no second derivative: use rotref.iou.clipped_iou with xp=torch for one")


_operator.register_autograd(_backward, setup_context=_save)
_gradient.register_autograd(_no_second_derivative)


def _all_pairs(a: Tensor, b: Tensor, mode: str, widths: tuple[int, ...], backend: Backend | None) -> Tensor:
    for name, boxes in (("a", a), ("b", b)):
        tensors.check_boxes(name, boxes, widths)
        if boxes.ndim != 2:
            raise ValueError(f"{name} must have shape (N, {boxes.shape[-1]}), not {tuple(boxes.shape)}")
    tensors.check_device("b", b, "a", a)
    tensors.refuse_tangents(a, b)
    chosen, dtype = backends.choose(backend, a), tensors.working_dtype(a, b)
    device = "cpu" if chosen == "cpu" else a.device
    recorded = tensors.is_traced() or (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))
    matrix = _operator if recorded else _matrix
    return matrix(a.to(device, dtype), b.to(device, dtype), chosen, mode).to(a.device)


def pairwise_skew_iou(a: Tensor, b: Tensor, mode: Mode = "iou", *, backend: Backend | None = None) -> Tensor:
    """The (N, M) exact IoU of N boxes with M, differentiable in both. Each set is (…, 5) or (…, 8) corners.

    With mode="iof" the overlap is divided by the area of the box of `a`, in place of the union.
    """
    return _all_pairs(a, b, choice("mode", mode, MODES), FLAT, backend)


def pairwise_skew_iou_3d(a: Tensor, b: Tensor, *, backend: Backend | None = None) -> Tensor:
    """The (N, M) exact IoU of (N, 7) and (M, 7) boxes, which are written as for `skew_iou_3d`."""
    return _all_pairs(a, b, "iou", SOLID, backend)
