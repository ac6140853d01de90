"""The PyTorch operators through which torch.compile, torch.export and torch.jit.trace call a loss."""

from ast import literal_eval
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rotloss import shapes
from rotloss.autograd import (
    apply_chain_rule,
    evaluate,
    flagged_boxes,
    forbid_second_derivative,
    moving_boxes,
)
from rotloss.formula.elementwise import ANCHOR, PRED, TARGET
from rotloss.formula.kernel import Formula
from rotloss.tensors import is_traced, working_dtype
from rotloss.torch_internals import is_exporting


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
    """Check the shapes and call `evaluate`. An exported or traced program may be given any shapes."""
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
    """Call `evaluate` from a compiled function, whose guards have already checked the shapes."""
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
    width = sum(box.shape[-1] for box in flagged_boxes(_read_recipe(recipe)[2], pred, target, anchor))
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
        return apply_chain_rule(grads, upstream, pred), *(None,) * 9
    # The forward pass did not compute the gradients that are needed.
    numbers, (recipe, backend, _) = ctx.rest
    needed, boxes = ctx.needs_input_grad[:3], (pred, *others[:2])
    flags = sum(flag for flag, is_needed in zip((PRED, TARGET, ANCHOR), needed, strict=True) if is_needed)
    constants = [box if box is None else box.detach() for box in boxes]
    recipe = repr((*literal_eval(recipe), flags))
    grads = traceable(*constants, *others[2:4], numbers, others[4], recipe, backend, True)[1]
    moving = flagged_boxes(flags, *boxes)
    parts = (grads * upstream.unsqueeze(-1)).split([box.shape[-1] for box in moving], -1)
    gradients = iter(map(forbid_second_derivative, parts, moving))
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
    """The function that torch.compile traces through. It takes the arguments of `_evaluate_compiled`."""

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
    """Return whether the tensor requires a gradient now, or may require one when a recorded program runs.

    A function under torch.compile is not such a program, because it is compiled again for those inputs.
    """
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
    """Record a call of `evaluate` in the graph that is being traced.

    The floats of an operator become constants of the graph, so numbers that vary are passed as tensors.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value  # This is slow to import.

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
