"""A formula, wrapped in the contract that every row obeys, as the programs that a launcher runs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import saturate, total
from rotloss.formula.op import Value
from rotloss.formula.program import Program, ancestry, invariants, record

Row = Sequence[Value]
# (pred, target, anchor or None, *numbers, *options) -> (value, gradient with respect to pred)
Formula = Callable[..., tuple[Value, Row]]


class Variant(NamedTuple):
    """All that a compiled kernel depends on. A width of 0 stands for an input that is absent."""

    formula: Formula
    options: tuple[str | bool, ...]
    numbers: int
    kind: op.Kind
    pred: int
    target: int
    anchor: int
    weight: int
    gradient: bool


class Plan(NamedTuple):
    """Below, `row` is (*pred, *target, *anchor, weight, scale, *numbers)."""

    weigh: Program  # (present, *weights) -> weight
    setup: Program | None  # row -> (count, *state)
    step: Program | None  # (index, *state, *sums) -> sums
    finish: Program  # (*row, *sums) -> (weighted value, *weighted and scaled gradient)


def poison(numbers: Row) -> Value:
    """0 if all the numbers are finite, else NaN."""
    return total([number * 0 for number in numbers])


def _weigh(variant: Variant) -> Program:
    present, *weights = op.inputs(1 + variant.weight, variant.kind)
    weight = op.where(present > 0, total(weights) * (1 / len(weights)), 0) if weights else present
    return record([present, *weights], [weight])


@cache
def plan(variant: Variant) -> Plan:
    widths = (variant.pred, variant.target, variant.anchor, 2, variant.numbers)
    pred, target, anchor, (weight, scale), numbers = (op.inputs(width, variant.kind) for width in widths)
    row = [*pred, *target, *anchor, weight, scale, *numbers]
    value, gradient = variant.formula(pred, target, anchor or None, *numbers, *variant.options)

    # Formulas clamp freely, which would swallow a NaN. It is put back here, through the weight.
    factor = weight + poison([*pred, *target, *anchor, weight])
    if anchor:
        factor = op.where((anchor[2] > 0) & (anchor[3] > 0), factor, float("nan"))
    dead = op.equal(weight, 0)
    outputs = [op.where(dead, 0, saturate(value) * factor)]
    if variant.gradient:
        factor = factor * scale
        outputs += [op.where(dead, 0, saturate(slope) * factor) for slope in gradient]

    values = ancestry(outputs)
    sums = [value for value in values if value.name == "sum"]
    if not sums:
        return Plan(_weigh(variant), None, None, record(row, outputs))
    (index,) = (value for value in values if value.name == "index")
    terms = [value.operands[0] for value in sums]
    state, running = invariants(terms, [index]), op.inputs(len(sums), variant.kind)
    count = op.where(abs(factor) > 0, sums[0].operands[1], 0)  # dead and poisoned rows take no steps
    return Plan(
        _weigh(variant),
        record(row, [count, *state]),
        record([index, *state, *running], [a + b for a, b in zip(running, terms, strict=True)]),
        record([*row, *sums], outputs),
    )
