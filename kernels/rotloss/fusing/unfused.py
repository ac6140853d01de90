"""A fused loss in plain PyTorch, with the same treatment of weights and NaN as its kernel.

This serves an empty batch, a fused function inside another, and PyTorch's own compilers and tracers.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rotloss import reductions, torch_internals
from rotloss.formula.tracing.errors import Place
from rotloss.fusing.batches import Batch
from rotloss.fusing.calling import Rest, divisor_of


def finish(values: Tensor, weight: Tensor | None, rest: Rest, batch: Batch) -> Tensor:
    """Apply the weight and the reduction to one result, whose first axis numbers the pairs."""
    if rest.reduction is not None:
        values = values.squeeze(1) if values.ndim == 2 and values.size(1) == 1 else values
        values = reductions.weigh(values if values.is_floating_point() else values.to(batch.dtype), weight, 1)
    if (divisor := divisor_of(rest, batch.rows)) is None:
        return values if len(batch.shape) == 1 else values.reshape((*batch.shape, *values.shape[1:]))
    if rest.reduction == "mean" and rest.avg_factor is None and not rest.is_divided and batch.rows:
        return (values if rest.usage.averages_terms or values.ndim == 1 else values.flatten(1).sum(1)).mean()
    return values.sum() if rest.reduction == "sum" else reductions.divide(values.sum(), divisor)


def _without_dead_rows(boxes: Tensor, live: Tensor, offset: int) -> Tensor:
    """Replace the rows of zero weight by a harmless box, so that they add no NaN to any gradient."""
    if not boxes.is_floating_point():
        return boxes
    harmless = torch.arange(boxes.shape[-1], dtype=boxes.dtype, device=boxes.device) + offset
    return torch.where(live[(..., *[None] * (boxes.ndim - 1))], boxes, harmless)


_POWERS = (Tensor.__pow__, Tensor.pow, torch.pow)


def _varies(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # It is slow to import.

    return isinstance(value, float) and not has_static_value(value)


class _TensorExponents(TorchFunctionMode):
    """Turns an exponent that varies into a tensor. TorchDynamo would compile again for each of its values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _POWERS and len(args) == 2 and _varies(args[1]) and args[0].is_floating_point():
            args = args[0], args[0].new_ones(()) * args[1]
        return function(*args, **(kwargs or {}))


def _no_pairs(rest: Rest, batch: Batch) -> Tensor:
    return finish(batch.boxes[0].flatten().to(batch.dtype), None, rest, batch)


def call_without_pairs(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    rest: Rest,
    batch: Batch,
    place: Place,
) -> Any:
    """Call the function on an empty batch, whose loss is zero if the function cannot handle it."""
    try:
        return call_unfused(function, args, kwargs, rest, batch, place)
    except (RuntimeError, IndexError):  # For example, `x.view(len(x), -1)` is ambiguous.
        return _no_pairs(rest._replace(reduction=rest.reduction or "sum"), batch)


def call_unfused(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    rest: Rest,
    batch: Batch,
    place: Place,
) -> Any:
    def flat(name: str, value: Any) -> Any:
        if not batch.has_rows(name, value):
            return value
        value = value if len(batch.shape) == 1 else value.reshape(batch.flat_shape(value))
        return value.to(batch.dtype) if value.is_floating_point() or name == "anchor" else value

    weight, boxes = flat("weight", rest.weight), list(args[:2])
    has_plain_boxes = isinstance(boxes[0], Tensor) and isinstance(boxes[1], Tensor)
    if has_plain_boxes:
        boxes = [x.reshape(batch.flat_shape(x)).to(batch.dtype_of(x)) for x in boxes]
    if has_plain_boxes and weight is not None:
        live = weight != 0 if weight.ndim == 1 else (weight != 0).any(1)
        boxes = [_without_dead_rows(x, live, i + 1) for i, x in enumerate(boxes)]
    keywords = {name: flat(name, value) for name, value in kwargs.items()}
    checked = [x.detach() * 0 for x in boxes] if has_plain_boxes else []
    if batch.is_anchor("anchor", kwargs.get("anchor")):
        anchor = keywords["anchor"].detach()
        checked += [anchor * 0, torch.where(anchor[:, 2:4] > 0, 0, torch.nan)]
    is_scheduled = torch.compiler.is_dynamo_compiling() and any(map(_varies, (*args[2:], *kwargs.values())))
    exponents = _TensorExponents() if is_scheduled else nullcontext()
    with torch.autocast(batch.device.type, enabled=False), exponents:
        result = function(*boxes, *[flat("", value) for value in args[2:]], **keywords)

    def finished(values: Tensor) -> Tensor:
        if values.ndim == 0 and batch.rows == 1 and rest.reduction == "none":  # It was squeezed.
            values = values[None]
        if values.ndim == 0 or values.size(0) != batch.rows:
            if batch.rows == 0 and (terms := rest.for_total("mean", place)):
                return _no_pairs(terms, batch)
            rest.for_total(None, place)  # This raises if anything is left to apply.
            return values
        if rest.reduction is not None and checked:
            factor: Any = 1 + sum([x.flatten(1).sum(1) if x.ndim > 1 else x for x in checked])
            values = values * factor[(..., *[None] * (values.ndim - 1))]
        return finish(values, weight, rest, batch)

    if isinstance(result, Tensor):
        return finished(result)
    return torch_internals.tree_map_only(Tensor, finished, result)
