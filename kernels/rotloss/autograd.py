"""Eager calls of a loss. One kernel computes the value and the gradient, and autograd keeps the gradient."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rotloss.backends import launcher
from rotloss.formula.elementwise import ANCHOR, PRED, TARGET, Variant
from rotloss.formula.kernel import Formula, Kernel, moves_pred_only
from rotloss.tensors import precision, working_dtype
from rotloss.torch_internals import graph_is_retained, is_batched_gradient, plain_apply


def moving_boxes(pred: Tensor, target: Tensor, anchor: Tensor | None) -> int:
    """Return the flags of the boxes that require a gradient."""
    boxes = ((PRED, pred), (TARGET, target), (ANCHOR, anchor))
    return sum([flag for flag, box in boxes if box is not None and box.requires_grad])


def flagged_boxes(flags: int, pred: Tensor, target: Tensor, anchor: Any) -> list[Tensor]:
    return [box for flag, box in ((PRED, pred), (TARGET, target), (ANCHOR, anchor)) if flags & flag]


def check_gradients(formula: Formula, flags: int) -> None:
    if flags > PRED and moves_pred_only(formula):
        name = "target" if flags & TARGET else "anchor"
        raise ValueError(
            f"{name} requires a gradient, but in {formula.__name__} only pred gets one: pass {name}.detach()"
        )


@cache
def _variant(
    formula: Formula,
    options: tuple[Any, ...],
    parameters: int,
    dtype: torch.dtype,
    widths: tuple[int, int],
    anchor_width: int = 0,
    weight_width: int = 0,
    gradient: int = 0,
) -> Variant:
    check_gradients(formula, gradient)
    kernel = Kernel(formula, precision(dtype), widths, parameters, options)
    return Variant(kernel, anchor_width, weight_width, gradient)


def describe(
    formula: Formula,
    numbers: tuple[float, ...],
    options: tuple[Any, ...],
    pred: Tensor,
    target: Tensor,
) -> tuple[Kernel, tuple[float, ...]]:
    """Return the kernel for a call, and its parameters."""
    dtype, widths = working_dtype(pred, target), (pred.shape[-1], target.shape[-1])
    return _variant(formula, options, len(numbers), dtype, widths).kernel, numbers


def evaluate(
    formula: Formula,
    numbers: tuple[float, ...],
    options: tuple[Any, ...],
    pred: Tensor,
    target: Tensor,
    anchor: Tensor | None,
    weight: Tensor | None,
    divisor: float | Tensor | None,
    backend: str,
    gradient: int,
) -> tuple[Tensor, Tensor | None]:
    """Return the values, or their sum over `divisor`, and the gradients of the boxes that `gradient` flags.

    The gradients lie side by side along the last axis.
    """
    shape, dtype = pred.shape, working_dtype(pred, target)
    if 0 in shape:
        out = pred.new_zeros(shape[:-1] if divisor is None else (), dtype=dtype)
        width = sum(box.shape[-1] for box in flagged_boxes(gradient, pred, target, anchor))
        return out, pred.new_zeros((*shape[:-1], width), dtype=dtype) if gradient else None
    if weight is not None and weight.ndim < len(shape):
        weight = weight.unsqueeze(-1)
    anchor_width, weight_width = 0 if anchor is None else 5, 0 if weight is None else weight.shape[-1]
    widths = shape[-1], target.shape[-1]
    variant = _variant(formula, options, len(numbers), dtype, widths, anchor_width, weight_width, gradient)
    launch, inputs = launcher(backend, "elementwise"), (pred, target, anchor, weight)
    if len(shape) == 2:
        return launch(variant, numbers, inputs, divisor)
    matrices = tuple(x if x is None else x.reshape(-1, x.shape[-1]) for x in inputs)
    out, grads = launch(variant, numbers, matrices, divisor)
    # The results are detached, or autograd would take them for views and forbid `loss *= 2`.
    out = out.view(shape[:-1]).detach() if divisor is None else out
    return out, grads.view(*shape[:-1], -1).detach() if gradient else None


class _NoSecondDerivative(torch.autograd.Function):
    """Attach a gradient to `pred`, so that differentiating it raises an error instead of giving zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, pred: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("rotloss has no second derivative: use the rotref loss with xp=torch for one")


def forbid_second_derivative(gradient: Tensor, tensor: Tensor) -> Tensor:
    return _NoSecondDerivative.apply(gradient, tensor) if torch.is_grad_enabled() else gradient


def apply_chain_rule(grads: Tensor, upstream: Tensor, pred: Tensor) -> Tensor:
    return forbid_second_derivative(grads * upstream.unsqueeze(-1), pred)


def split_gradient(grads: Tensor, inputs: Sequence[Tensor], shared: Sequence[bool]) -> list[Tensor]:
    """Cut a matrix with one row per pair into the gradients of the inputs.

    An input that all pairs share gets the sum of its rows.
    """
    rows = grads.shape[:-1].numel()
    widths = [
        x.numel() if is_shared else x.numel() // rows if rows else x.shape[-1]
        for x, is_shared in zip(inputs, shared, strict=True)
    ]
    parts = zip(grads.split(widths, -1), inputs, shared, strict=True)
    return [
        forbid_second_derivative((g.sum(0) if is_shared else g).reshape(x.shape).to(x.device), x)
        for g, x, is_shared in parts
    ]


class _Eager(torch.autograd.Function):
    """The function for a loss in which only `pred` requires a gradient.

    It costs far less per call than a custom operator, which matters for a few hundred boxes.
    """

    @staticmethod
    def forward(ctx: Any, pred: Tensor, compute: Callable[..., Any], arguments: tuple[Any, ...]) -> Tensor:
        out, grads = compute(*arguments)
        # `save_for_backward` is slower, and not needed: nobody else holds `grads`, and `pred` is not read.
        ctx.kept = grads, pred
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        if ctx.kept is None:
            raise RuntimeError("a second backward pass through a loss needs retain_graph=True in the first")
        grads, pred = ctx.kept
        if not (is_retained := graph_is_retained()):
            ctx.kept = None
        if is_retained or torch.is_grad_enabled() or is_batched_gradient(upstream):
            return apply_chain_rule(grads, upstream, pred), None, None
        # This is the last use of `grads`, so it may be scaled in place and handed over.
        if upstream.ndim:
            upstream = upstream.unsqueeze(-1)
        elif upstream.is_cpu and upstream.item() == 1:
            return grads, None, None
        if grads.is_cuda and pred.dtype is not grads.dtype:  # Multiply and cast in one launch.
            return torch.mul(grads, upstream, out=torch.empty_like(grads, dtype=pred.dtype)), None, None
        return grads.mul_(upstream), None, None


class _EagerWithSeveral(torch.autograd.Function):
    """The function for a loss in which other inputs also require a gradient."""

    @staticmethod
    def forward(
        ctx: Any, compute: Callable[..., Any], arguments: Any, shared: Any, *inputs: Tensor
    ) -> Tensor:
        out, grads = compute(*arguments)
        ctx.shared = shared
        ctx.save_for_backward(grads, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads, *inputs = ctx.saved_tensors
        return None, None, None, *split_gradient(grads * upstream.unsqueeze(-1), inputs, ctx.shared)


# `is_traced` has refused the transforms of torch.func by now.
eager, eager_with_several = plain_apply(_Eager), plain_apply(_EagerWithSeveral)


def eager_with_partners(arguments: tuple[Any, ...], flags: int) -> Tensor:
    """Call `evaluate` for boxes among which the target or the anchor requires a gradient."""
    boxes = flagged_boxes(flags, *arguments[3:6])
    return eager_with_several(evaluate, (*arguments, flags), [False] * len(boxes), *boxes)
