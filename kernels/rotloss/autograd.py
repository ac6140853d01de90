"""One kernel gives value and gradient; these hand them to autograd and to torch.compile."""

from ast import literal_eval
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rotloss import shapes
from rotloss.backends import launcher
from rotloss.formula.elementwise import ANCHOR, PRED, TARGET, Variant
from rotloss.formula.kernel import Formula, Kernel, moves_pred_only
from rotloss.tensors import is_traced, precision, working_dtype
from rotloss.torch_internals import graph_is_retained, is_batched_gradient, is_exporting, plain_apply


def moving_boxes(pred: Tensor, target: Tensor, anchor: Tensor | None) -> int:
    """Return the flags of the boxes that require a gradient."""
    boxes = ((PRED, pred), (TARGET, target), (ANCHOR, anchor))
    return sum([flag for flag, box in boxes if box is not None and box.requires_grad])


def _flagged(flags: int, pred: Tensor, target: Tensor, anchor: Any) -> list[Tensor]:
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
        width = sum(box.shape[-1] for box in _flagged(gradient, pred, target, anchor))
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
    """Ties a gradient to `pred`, so that differentiating it is an error and not a silent zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, pred: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("rotloss has no second derivative: use the rotref loss with xp=torch for one")


def _final(gradient: Tensor, tensor: Tensor) -> Tensor:
    return _NoSecondDerivative.apply(gradient, tensor) if torch.is_grad_enabled() else gradient


def _chain(grads: Tensor, upstream: Tensor, pred: Tensor) -> Tensor:
    return _final(grads * upstream.unsqueeze(-1), pred)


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
        _final((g.sum(0) if is_shared else g).reshape(x.shape).to(x.device), x) for g, x, is_shared in parts
    ]


class _Eager(torch.autograd.Function):
    """A fraction of the cost of a custom operator, which matters at a few hundred boxes."""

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
            return _chain(grads, upstream, pred), None, None
        # This is the last use of `grads`, so it may be scaled in place and handed over.
        if upstream.ndim:
            upstream = upstream.unsqueeze(-1)
        elif upstream.is_cpu and upstream.item() == 1:
            return grads, None, None
        if grads.is_cuda and pred.dtype is not grads.dtype:  # one launch for the product and the cast
            return torch.mul(grads, upstream, out=torch.empty_like(grads, dtype=pred.dtype)), None, None
        return grads.mul_(upstream), None, None


class _EagerWithSeveral(torch.autograd.Function):
    """The same for gradients to any inputs."""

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
    boxes = _flagged(flags, *arguments[3:6])
    return eager_with_several(evaluate, (*arguments, flags), [False] * len(boxes), *boxes)


@cache
def _read_recipe(recipe: str) -> tuple[Formula, tuple[Any, ...], int]:
    """Return a recipe's formula, its options, and the flags of the boxes whose gradients it asks for.

    A recipe is the repr of the formula's module, its name, its options and, optionally, those flags.
    """
    module, name, options, *flags = literal_eval(recipe)
    if "#" in name:
        raise RuntimeError(
            "this program holds a fused loss, and was exported by rotloss 0.2.0: export it again"
        )
    return getattr(import_module(module), name), options, flags[0] if flags else PRED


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
    """`evaluate` as an operator. A recorded program may be given other shapes, so they are checked again."""
    target = shapes.as_partner("target", target, (5, 7, 8), "pred", pred)
    anchor = None if anchor is None else shapes.as_partner("anchor", anchor, (5,), "pred", pred)
    weight = None if weight is None else shapes.as_weight(weight, pred)
    return _evaluate_compiled(
        pred, target, anchor, weight, divisor, numbers, varying, recipe, backend, gradient
    )


def _evaluate_compiled(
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
    fixed_divisor: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`evaluate` as an operator inside a compiled function, whose guards have checked the shapes."""
    formula, options, flags = _read_recipe(recipe)
    parameters = tuple(numbers if varying is None else varying.tolist())
    inputs = pred, target, anchor, weight, fixed_divisor if divisor is None else divisor
    out, grads = evaluate(formula, parameters, options, *inputs, backend, flags if gradient else 0)
    return out, out.new_empty(0) if grads is None else grads


def _shapes(
    pred: Tensor, target: Tensor, anchor: Any, weight: Any, divisor: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    _, _, recipe, _, gradient, *fixed_divisor = rest
    dtype = working_dtype(pred, target)
    is_reduced = divisor is not None or fixed_divisor not in ([], [None])
    out = pred.new_empty(() if is_reduced else pred.shape[:-1], dtype=dtype)
    width = sum(box.shape[-1] for box in _flagged(_read_recipe(recipe)[2], pred, target, anchor))
    return out, pred.new_empty((*pred.shape[:-1], width) if gradient else (0,), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.rest = inputs[5], inputs[7:]
    has_gradient = inputs[-1] and moving_boxes(*inputs[:3]) <= PRED
    ctx.save_for_backward(output[1], *(inputs[:1] if has_gradient else (*inputs[:5], inputs[6])))


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    if any(ctx.needs_input_grad[3:]):  # A recorded program has left the checks of its arguments behind.
        raise ValueError(
            "weight or avg_factor requires a gradient, but did not when this program was recorded"
        )
    grads, pred, *others = ctx.saved_tensors
    if not others:
        return _chain(grads, upstream, pred), *(None,) * 9
    # The forward pass did not compute the gradients that are needed.
    numbers, (recipe, backend, _) = ctx.rest
    needed, boxes = ctx.needs_input_grad[:3], (pred, *others[:2])
    flags = sum(flag for flag, is_needed in zip((PRED, TARGET, ANCHOR), needed, strict=True) if is_needed)
    constants = [box if box is None else box.detach() for box in boxes]
    recipe = repr((*literal_eval(recipe), flags))
    grads = traceable(*constants, *others[2:4], numbers, others[4], recipe, backend, True)[1]
    moving = _flagged(flags, *boxes)
    parts = (grads * upstream.unsqueeze(-1)).split([box.shape[-1] for box in moving], -1)
    gradients = iter(map(_final, parts, moving))
    return *(next(gradients) if is_needed else None for is_needed in needed), *(None,) * 7


# A CUDA graph replays a launch with the numbers that it captured, so it must leave out a call that reads
# numbers on the host.
_READS_HOST = (torch.Tag.cudagraph_unsafe,)
traceable = torch.library.custom_op("rotloss::evaluate", _evaluate_recipe, mutates_args=(), tags=_READS_HOST)
traceable.register_fake(_shapes)
traceable.register_autograd(_backward, setup_context=_save)

# torch.compile traces the backward pass in advance, so its graphs can call operators that know nothing of
# autograd. Those cost a fraction as much per call. `evaluate_in_graph` decomposes into one of them.
_LIBRARY = torch.library.Library("rotloss", "FRAGMENT")
_SCHEMA = torch.library.infer_schema(_evaluate_compiled, mutates_args=())
for _name, _tags in (("launch", _READS_HOST), ("launch_capturable", ())):
    _LIBRARY.define(_name + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag, *_tags))
    _LIBRARY.impl(_name, _evaluate_compiled, "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"rotloss::{_name}", _shapes, lib=_LIBRARY)


class _InGraph(torch.autograd.Function):
    """Takes the arguments of `_evaluate_compiled`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        pred, divisor, varying = inputs[0], inputs[4], inputs[6]
        reads_host = varying is not None or (divisor is not None and divisor.device != pred.device)
        output = (torch.ops.rotloss.launch if reads_host else torch.ops.rotloss.launch_capturable)(*inputs)
        _save(ctx, inputs[:10], output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, *upstream), None


_LIBRARY.define("evaluate_in_graph" + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.impl("evaluate_in_graph", _InGraph.apply, "CompositeImplicitAutograd")


def may_need_gradient(tensor: Tensor) -> bool:
    """An exported or traced program may later get inputs that need one. A compiled one is compiled again."""
    if is_exporting() or (tensor.requires_grad and torch.is_grad_enabled()):
        return True
    return not torch.compiler.is_compiling() and is_traced()


def trace(
    formula: Formula,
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

    in_graph = torch.compiler.is_dynamo_compiling() and not is_exporting()
    fixed_divisor = None
    if divisor is not None and not isinstance(divisor, Tensor):
        if in_graph and gradient and isinstance(divisor, int) and has_static_value(divisor):
            fixed_divisor, divisor = float(divisor), None
        else:
            divisor = pred.new_ones((), dtype=working_dtype(pred, target)) * divisor
    fixed, varying = list(numbers), None
    if any(isinstance(number, Tensor) or not has_static_value(number) for number in numbers):
        one = torch.ones((), dtype=torch.float64, device="cpu")
        fixed, varying = [], torch.stack([one * number for number in numbers])
    module, name = formula.__module__, formula.__name__
    recipe = f"{(module, name, options)}"
    arguments = pred, target, anchor, weight, divisor, fixed, varying, recipe, backend, gradient
    if in_graph:
        return torch.ops.rotloss.evaluate_in_graph(*arguments, fixed_divisor)[0]
    return traceable(*arguments)[0]
