"""One kernel gives value and gradient; these hand them to autograd and to torch.compile."""

from ast import literal_eval
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rotloss.backends import launcher
from rotloss.formula.elementwise import Variant
from rotloss.formula.kernel import Formula, Kernel
from rotloss.formula.op import DType
from rotloss.formula.tracing import tracer
from rotloss.formula.tracing.trace import Signature
from rotloss.formula.tracing.traced import Traced, find
from rotloss.tensors import is_traced, working_dtype


def describe(
    formula: Formula | Traced,
    numbers: tuple[float, ...],
    options: tuple[Any, ...],
    pred: Tensor,
    target: Tensor,
    anchor: Tensor | None,
) -> tuple[Kernel, tuple[float, ...]]:
    """The kernel for a call, and its parameters."""
    dtype: DType = "float32" if working_dtype(pred, target) is torch.float32 else "float64"
    widths = pred.shape[-1], target.shape[-1]
    if isinstance(formula, Traced):
        call = Signature(options, dtype, widths if anchor is None else (*widths, 5), pred.device)
        return formula.kernel(call, numbers, pred.numel() // widths[0])
    return Kernel(formula, dtype, widths, len(numbers), options), numbers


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
    """The values, or their sum over `divisor`, and on request the gradient of that in `pred`'s shape."""
    shape = pred.shape
    if 0 in shape:
        dtype = working_dtype(pred, target)
        out = pred.new_zeros(shape[:-1] if divisor is None else (), dtype=dtype)
        return out, pred.new_zeros(shape, dtype=dtype) if gradient else None
    if weight is not None and weight.ndim < len(shape):
        weight = weight.unsqueeze(-1)
    matrices: Any = (pred, target, anchor, weight)
    if len(shape) != 2:
        matrices = tuple(x if x is None else x.reshape(-1, x.shape[-1]) for x in matrices)
    kernel, numbers = describe(formula, numbers, options, pred, target, anchor)
    variant = Variant(kernel, 0 if anchor is None else 5, 0 if weight is None else weight.shape[-1], gradient)
    out, grads = launcher(backend, "elementwise")(variant, numbers, matrices, divisor)
    if len(shape) != 2:  # detached, or autograd would take them for views and forbid `loss *= 2`
        out = out.view(shape[:-1]).detach() if divisor is None else out
        grads = grads.view(shape).detach() if gradient else None
    return out, grads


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
        if (
            torch.is_grad_enabled()
            or torch._C._autograd._get_current_graph_task_keep_graph()
            or torch._C._functorch.is_legacy_batchedtensor(upstream)  # several gradients at once
        ):
            return _chain(grads, upstream, pred), None
        # This is the last use of `grads`, so it may be scaled in place and handed over.
        if upstream.ndim:
            upstream = upstream.unsqueeze(-1)
        elif upstream.is_cpu and upstream.item() == 1:
            return grads, None
        if grads.is_cuda and pred.dtype is not grads.dtype:  # one launch for the product and the cast
            return torch.mul(grads, upstream, out=torch.empty_like(grads, dtype=pred.dtype)), None
        return grads.mul_(upstream), None


# `Function.apply` spends microseconds on the transforms of torch.func, which have been refused by now.
eager = super(torch.autograd.Function, _Eager).apply  # type: ignore[misc]


@torch.library.custom_op("rotloss::evaluate", mutates_args=())
def traceable(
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


@traceable.register_fake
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


traceable.register_autograd(_backward, setup_context=_save)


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
    return traceable(pred, target, anchor, weight, divisor, fixed, varying, recipe, backend, gradient)[0]
