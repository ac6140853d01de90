"""A call to one of our losses from inside a fused function, whose kernel it joins."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rotloss.formula import op
from rotloss.formula.elementary import nan_if_nonfinite, saturate
from rotloss.formula.gradients import gradient
from rotloss.formula.kernel import Formula, column_terms
from rotloss.formula.op import Row, Value
from rotloss.formula.tracing.errors import here


def inlined(
    formula: Formula, options: tuple[Any, ...], pred: Row, target: Row, anchor: Row | None, numbers: Row
) -> Value:
    """It gives what its own kernel would, and its gradient goes to pred alone."""
    own = [op.detach(number) for number in pred]
    value = formula(own, target, anchor, *numbers, *options)
    nan = nan_if_nonfinite([*pred, *target, *(anchor or ())])
    if anchor:
        nan = op.where((anchor[2] > 0) & (anchor[3] > 0), nan, float("nan"))
    return op.with_grads(saturate(value) + nan, pred, [saturate(grad) + nan for grad in gradient(value, own)])


@cache
def _one_term(terms: Callable[..., Row], column: int) -> Formula:
    return lambda *arguments: terms(*arguments)[column]


def weighted_parts(
    formula: Formula, pred: Tensor, weight: Tensor | None
) -> list[tuple[Formula, Tensor | None]]:
    """Return the formulas whose weighted values add up to the loss, each with its weight."""
    if weight is not None and weight.ndim == pred.ndim and (terms := column_terms(formula, weight.shape[-1])):
        return [(_one_term(terms, column), each) for column, each in enumerate(weight.unbind(-1))]
    return [(formula, weight)]


def weigh_in_trace(name: str, values: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    """The rest of the call."""
    if reduction != "none":
        raise here(name).refusal(f'its {reduction} mixes different pairs; pass reduction="none"')
    if weight is None:
        return values
    weight = weight.mean(-1) if weight.ndim > values.ndim else weight
    return torch.where(weight == 0, 0, values * weight)
