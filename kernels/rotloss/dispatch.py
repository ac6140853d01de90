"""The path that every loss takes from its public function to a kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rotloss import backends, reductions, shapes, tensors
from rotloss.arguments import choice
from rotloss.autograd import (
    check_gradients,
    describe,
    eager,
    eager_with_partners,
    evaluate,
    moving_boxes,
)
from rotloss.formula.elementwise import PRED
from rotloss.formula.kernel import Formula, Kernel, column_terms
from rotloss.formula.op import DType, Row
from rotloss.fusing.functions import BuiltIn
from rotloss.fusing.recorder import Recorder, active
from rotloss.operators import trace
from rotloss.torch_internals import empty_on_cpu, forward_mode_is_active

_DESCRIBE: Any = object()  # as a backend, it makes a loss return its kernel and not run it
_REDUCTIONS = ("none", "mean", "sum")


@cache
def _one_term(terms: Callable[..., Row], column: int, name: str) -> Formula:
    def formula(*arguments: Any) -> Any:
        return terms(*arguments)[column]

    formula.__name__ = name
    return formula


def _record(
    recorder: Recorder,
    loss: BuiltIn,
    arguments: tuple[Any, ...],
    weight: Any,
    reduction: str,
    avg_factor: Any,
) -> Tensor:
    """Put a call from inside a fused function on its tape. The boxes are checked when that is rehearsed."""
    pred, target = (shapes.flat_corners(boxes, loss.widths) for boxes in arguments[:2])
    arguments, anchor = (pred, target, *arguments[2:]), arguments[2]
    for name, boxes in zip(loss.names, (pred, target), strict=True):
        if not isinstance(boxes, Tensor):
            tensors.check_boxes(name, boxes)
    if torch.is_grad_enabled():
        check_gradients(loss.formula, moving_boxes(pred, target, anchor))
    if avg_factor is not None:
        tensors.check_avg_factor(avg_factor, reduction, pred)
    if weight is not None:
        weight = shapes.as_weight(weight, pred)
    terms = weight is not None and weight.ndim == pred.ndim and column_terms(loss.formula, weight.size(-1))
    if terms:
        formulas = [_one_term(terms, column, loss.formula.__name__) for column in range(weight.size(-1))]
        columns = torch.stack(
            [recorder.record(loss._replace(formula=x), arguments, None) for x in formulas], -1
        )
        values = reductions.weigh(columns, weight, pred.ndim - 1).sum(-1)
    else:
        values = reductions.weigh(recorder.record(loss, arguments, None), weight, pred.ndim - 1)
    if choice("reduction", reduction, _REDUCTIONS) != "mean":
        return values if reduction == "none" else values.sum()
    if avg_factor is None and not recorder.is_selection(values):
        return values.mean()
    return reductions.divide(
        values.sum(), torch.ones_like(values).sum() if avg_factor is None else avg_factor
    )


def _with_moving_weight(
    loss: Callable[[Tensor | None], Tensor], formula: Formula, pred: Tensor, weight: Any, divisor: Any
) -> Tensor:
    """Apply a weight or a divisor that requires a gradient. `loss` gives the values for a constant weight."""
    if weight is None:
        values = loss(None)
    elif weight.ndim == pred.ndim and column_terms(formula, weight.shape[-1]):
        selectors = torch.eye(weight.shape[-1], device=weight.device)
        terms = torch.stack([loss((weight != 0) * selector) for selector in selectors], -1)
        values = reductions.weigh(terms, weight, pred.ndim - 1).sum(-1)
    else:
        weight = weight.mean(-1) if weight.ndim == pred.ndim and weight.requires_grad else weight
        values = (
            reductions.weigh(loss(weight != 0), weight, weight.ndim) if weight.requires_grad else loss(weight)
        )
    return values if divisor is None else reductions.divide(values.sum(), divisor)


def run_loss(
    formula: Formula,
    numbers: tuple[float, ...],
    options: tuple[Any, ...],
    pred: Tensor,
    target: Tensor,
    anchor: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    avg_factor: float | Tensor | None,
    backend: str | None,
    widths: tuple[int, ...] = (5,),
    names: tuple[str, str] = ("pred", "target"),
) -> Tensor:
    """Check a built-in loss's arguments, and launch its formula.

    `numbers` reach the kernel as arguments, whereas each set of `options` is compiled separately.
    """
    if recorder := active():
        loss = BuiltIn(formula, options, widths, names)
        return _record(recorder, loss, (pred, target, anchor, *numbers), weight, reduction, avg_factor)
    pred, target = shapes.as_pair(names, pred, target, widths)
    if anchor is not None:
        anchor = shapes.as_partner("anchor", anchor, (5,), "pred", pred)
    if weight is not None:
        weight = shapes.as_weight(weight, pred)
    if avg_factor is not None:
        tensors.check_avg_factor(avg_factor, reduction, pred)
    if forward_mode_is_active():
        tensors.refuse_tangents(pred, target, anchor, weight, avg_factor)
    divisor: float | Tensor | None
    if reduction == "mean":
        divisor = pred.numel() // pred.shape[-1] if avg_factor is None else avg_factor
    else:
        divisor = 1 if choice("reduction", reduction, _REDUCTIONS) == "sum" else None

    if backend is _DESCRIBE:
        return describe(formula, numbers, options, pred, target)  # type: ignore[return-value]
    traced, grad_enabled = tensors.is_traced(), torch.is_grad_enabled()
    if (weight is not None or avg_factor is not None) and tensors.needs_gradient(weight, divisor):
        boxes = (formula, numbers, options, pred, target, anchor)
        return _with_moving_weight(
            lambda x: run_loss(*boxes, x, "none", None, backend, widths, names),
            formula,
            pred,
            weight,
            divisor,
        )

    home = None
    if backend is None and pred.is_cpu:
        backend = "cpu"
    elif (backend := backends.choose(backend, pred)) == "cpu" and not pred.is_cpu:
        home, pred, target = pred.device, pred.cpu(), target.cpu()
        anchor, weight = (x if x is None else x.cpu() for x in (anchor, weight))

    arguments = (formula, numbers, options, pred, target, anchor, weight, divisor, backend)
    if grad_enabled and (target.requires_grad or (anchor is not None and anchor.requires_grad)):
        check_gradients(formula, flags := moving_boxes(pred, target, anchor))
        out = trace(*arguments, False) if traced else eager_with_partners(arguments, flags)
    elif traced:
        out = trace(*arguments, grad_enabled and pred.requires_grad)
    elif grad_enabled and pred.requires_grad:
        out = eager(pred, evaluate, (*arguments, PRED))
    else:
        out = evaluate(*arguments, 0)[0]
    return out if home is None else out.to(home)


def kernel_of(
    loss: Callable[..., Any], dtype: DType, widths: tuple[int, int] = (5, 5), /, **parameters: Any
) -> tuple[Kernel, tuple[float, ...]]:
    """Return the description of a built-in loss that every launcher works from, and its numbers."""
    pred, target = (empty_on_cpu((0, width), (width, 1), getattr(torch, dtype)) for width in widths)
    return loss(pred, target, backend=_DESCRIBE, **parameters)
