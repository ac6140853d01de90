"""One kernel gives value and gradient; these hand them to autograd and to torch.compile."""

from ast import literal_eval
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rotloss.backends import launcher
from rotloss.formula.elementwise import Variant
from rotloss.formula.kernel import Formula, Kernel
from rotloss.formula.tracing import tracer
from rotloss.formula.tracing.trace import Signature
from rotloss.formula.tracing.traced import Traced, find
from rotloss.tensors import is_traced, precision, working_dtype
from rotloss.torch_internals import graph_is_retained, is_batched_gradient, plain_apply


@cache
def _variant(
    formula: Formula,
    options: tuple[Any, ...],
    parameters: int,
    dtype: torch.dtype,
    widths: tuple[int, int],
    anchor_width: int = 0,
    weight_width: int = 0,
    gradient: bool = False,
) -> Variant:
    kernel = Kernel(formula, precision(dtype), widths, parameters, options)
    return Variant(kernel, anchor_width, weight_width, gradient)


def describe(
    formula: Formula | Traced,
    numbers: tuple[float, ...],
    options: tuple[Any, ...],
    pred: Tensor,
    target: Tensor,
    anchor: Tensor | None,
) -> tuple[Kernel, tuple[float, ...]]:
    """Return the kernel for a call, and its parameters."""
    dtype, widths = working_dtype(pred, target), (pred.shape[-1], target.shape[-1])
    if isinstance(formula, Traced):
        call = Signature(options, precision(dtype), widths if anchor is None else (*widths, 5), pred.device)
        return formula.kernel(call, numbers, pred.numel() // widths[0])
    return _variant(formula, options, len(numbers), dtype, widths).kernel, numbers


def evaluate(
    formula: Formula | Traced,
    numbers: tuple[float, ...],
    options: tuple[Any, ...],
    pred: Tensor,
    target: Tensor,
    anchor: Tensor | None,
    weight: Tensor | None,
    divisor: float | Tensor | None,
    backend: str,
    gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the values, or their sum over `divisor`, and on request its gradient in `pred`'s shape."""
    shape, dtype = pred.shape, working_dtype(pred, target)
    if 0 in shape:
        out = pred.new_zeros(shape[:-1] if divisor is None else (), dtype=dtype)
        return out, pred.new_zeros(shape, dtype=dtype) if gradient else None
    if weight is not None and weight.ndim < len(shape):
        weight = weight.unsqueeze(-1)
    anchor_width, weight_width = 0 if anchor is None else 5, 0 if weight is None else weight.shape[-1]
    if isinstance(formula, Traced):
        kernel, numbers = describe(formula, numbers, options, pred, target, anchor)
        variant = Variant(kernel, anchor_width, weight_width, gradient)
    else:
        widths = shape[-1], target.shape[-1]
        variant = _variant(
            formula, options, len(numbers), dtype, widths, anchor_width, weight_width, gradient
        )
    launch, inputs = launcher(backend, "elementwise"), (pred, target, anchor, weight)
    if len(shape) == 2:
        return launch(variant, numbers, inputs, divisor)
    matrices = tuple(x if x is None else x.reshape(-1, x.shape[-1]) for x in inputs)
    out, grads = launch(variant, numbers, matrices, divisor)
    # The results are detached, or autograd would take them for views and forbid `loss *= 2`.
    out = out.view(shape[:-1]).detach() if divisor is None else out
    return out, grads.view(shape).detach() if gradient else None


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to `pred`, so that differentiating it is an error and not a silent zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, pred: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("rotloss has no second derivative: use the rotref loss with xp=torch for one")


def _chain(grads: Tensor, upstream: Tensor, pred: Tensor) -> Tensor:
    gradient = grads * upstream.unsqueeze(-1)
    return _NoSecondDerivative.apply(gradient, pred) if torch.is_grad_enabled() else gradient


class _Eager(torch.autograd.Function):
    """A fraction of the cost of a custom operator, which matters at a few hundred boxes."""

    @staticmethod
    def forward(ctx: Any, pred: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        out, grads = evaluate(*arguments, True)  # type: ignore[call-arg]
        ctx.save_for_backward(grads, pred)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        grads, pred = ctx.saved_tensors
        if torch.is_grad_enabled() or graph_is_retained() or is_batched_gradient(upstream):
            return _chain(grads, upstream, pred), None
        # This is the last use of `grads`, so it may be scaled in place and handed over.
        if upstream.ndim:
            upstream = upstream.unsqueeze(-1)
        elif upstream.is_cpu and upstream.item() == 1:
            return grads, None
        if grads.is_cuda and pred.dtype is not grads.dtype:  # one launch for the product and the cast
            return torch.mul(grads, upstream, out=torch.empty_like(grads, dtype=pred.dtype)), None
        return grads.mul_(upstream), None


eager = plain_apply(_Eager)  # `is_traced` has refused the transforms of torch.func by now.


def _evaluate_recipe(
    pred: Tensor,
    target: Tensor,
    anchor: Tensor | None,
    weight: Tensor | None,
    divisor: Tensor | None,
    numbers: list[float],
    varying: Tensor | None,
    recipe: str,
    backend: str,
    gradient: bool,
) -> tuple[Tensor, Tensor]:
    """`evaluate` as an operator. `recipe` is the repr of (the formula's module, its name, its options)."""
    numbers = numbers if varying is None else varying.tolist()
    module, name, options = literal_eval(recipe)
    formula = find(module, name) if "#" in name else getattr(import_module(module), name)
    arguments = (tuple(numbers), options, pred, target, anchor, weight, divisor, backend, gradient)
    out, grads = evaluate(formula, *arguments)
    return out, out.new_empty(0) if grads is None else grads


def _shapes(
    pred: Tensor, target: Tensor, anchor: Any, weight: Any, divisor: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    dtype = working_dtype(pred, target)
    out = pred.new_empty(pred.shape[:-1] if divisor is None else (), dtype=dtype)
    return out, pred.new_empty(pred.shape if rest[-1] else (0,), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.rest = inputs[5], inputs[7:]
    ctx.save_for_backward(output[1], *(inputs[:1] if inputs[-1] else (*inputs[:5], inputs[6])))


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    if any(ctx.needs_input_grad[1:]):  # a recorded program has left the checks of its arguments behind
        raise ValueError("target, anchor, weight or avg_factor requires a gradient, but only pred gets one")
    grads, pred, *others = ctx.saved_tensors
    if others:  # it was recorded from inputs that needed no gradient, so that is computed now
        numbers, (recipe, backend, _) = ctx.rest
        grads = traceable(pred.detach(), *others[:4], numbers, others[4], recipe, backend, True)[1]
    return _chain(grads, upstream, pred), *(None,) * 9


def _operator(name: str, tags: tuple[torch.Tag, ...]) -> Any:
    operator = torch.library.custom_op(f"rotloss::{name}", _evaluate_recipe, mutates_args=(), tags=tags)
    operator.register_fake(_shapes)
    operator.register_autograd(_backward, setup_context=_save)
    return operator


# A CUDA graph replays a launch with the numbers that it captured, so it must leave out a call that reads
# numbers on the host. The second operator is for calls whose numbers are all constants or on the GPU.
traceable = _operator("evaluate", (torch.Tag.cudagraph_unsafe,))
_capturable = _operator("evaluate_capturable", ())


def may_need_gradient(tensor: Tensor) -> bool:
    """An exported or traced program may later get inputs that need one. A compiled one is compiled again."""
    if torch.compiler.is_exporting() or (tensor.requires_grad and torch.is_grad_enabled()):
        return True
    return not torch.compiler.is_compiling() and is_traced() and not tracer.active()


def trace(
    formula: Formula | Traced,
    numbers: tuple[float, ...],
    options: tuple[Any, ...],
    pred: Tensor,
    target: Tensor,
    anchor: Tensor | None,
    weight: Tensor | None,
    divisor: float | Tensor | None,
    backend: str,
    gradient: bool,
) -> Tensor:
    """`evaluate` under torch.compile. An operator's floats are compiled in, so varying ones go as tensors."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    if divisor is not None and not isinstance(divisor, Tensor):
        divisor = pred.new_ones((), dtype=working_dtype(pred, target)) * divisor
    fixed, varying = list(numbers), None
    if any(isinstance(number, Tensor) or not has_static_value(number) for number in numbers):
        one = torch.ones((), dtype=torch.float64, device="cpu")
        fixed, varying = [], torch.stack([one * number for number in numbers])
    module, name = formula.key if isinstance(formula, Traced) else (formula.__module__, formula.__name__)
    recipe = f"{(module, name, options)}"
    # A fused function reads Python's state at each call.
    reads_host = varying is not None or isinstance(formula, Traced)
    reads_host = reads_host or (divisor is not None and divisor.device != pred.device)
    operator = traceable if reads_host else _capturable
    return operator(pred, target, anchor, weight, divisor, fixed, varying, recipe, backend, gradient)[0]
