"""A formula, wrapped in the contract that every row obeys, as the programs that a launcher runs."""

from functools import cache
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import nan_if_nonfinite, saturate, total
from rotloss.formula.gradients import gradient
from rotloss.formula.kernel import Kernel, column_terms
from rotloss.formula.loops import Loops, split_loops
from rotloss.formula.program import Program, record


class Variant(NamedTuple):
    """A kernel, and what else an elementwise launch is compiled for."""

    kernel: Kernel
    anchor: int  # the numbers in a row of each; 0 if there is none
    weight: int
    gradient: bool


class Plan(NamedTuple):
    """Below, `row` is (*pred, *target, *anchor, weight, *column weights, scale, *parameters).

    Only a formula with a term per column has column weights. `weight` is then 0 if all are 0, else 1.
    """

    weigh: Program  # (present, *weights) -> (weight, *column weights)
    loops: Loops | None  # row -> sums over pixels
    finish: Program  # (*row, *sums) -> (weighted value, *weighted and scaled gradient)


def _weigh(variant: Variant) -> Program:
    present, *weights = op.inputs(1 + variant.weight, variant.kernel.dtype)
    if column_terms(variant.kernel.formula, variant.weight):
        unweighted = op.equal(total([abs(weight) for weight in weights]), 0)
        return record([present, *weights], [op.where(unweighted, 0, present), *weights])
    weight = op.where(present > 0, total(weights) * (1 / len(weights)), 0) if weights else present
    return record([present, *weights], [weight])


@cache
def plan(variant: Variant) -> Plan:
    kernel, weigh = variant.kernel, _weigh(variant)
    widths = (*kernel.widths, variant.anchor, len(weigh.outputs), 1, kernel.parameters)
    pred, target, anchor, (weight, *column_weights), (scale,), parameters = (
        op.inputs(width, kernel.dtype) for width in widths
    )
    row = [*pred, *target, *anchor, weight, *column_weights, scale, *parameters]
    if terms_of := column_terms(kernel.formula, variant.weight):
        terms = terms_of(pred, target, anchor or None, *parameters, *kernel.options)
        value = total([saturate(term) * each for term, each in zip(terms, column_weights, strict=True)])
    else:
        value = kernel(pred, target, anchor or None, parameters)

    # Formulas clamp freely, which would swallow a NaN. It is put back here, through the weight.
    factor = weight + nan_if_nonfinite([*pred, *target, *anchor, weight, *column_weights])
    if anchor:
        factor = op.where((anchor[2] > 0) & (anchor[3] > 0), factor, float("nan"))
    dead = op.equal(weight, 0)
    bounded = saturate if kernel.finite else lambda x: x
    outputs = [op.where(dead, 0, bounded(value) * factor)]
    if variant.gradient:
        factor = factor * scale
        outputs += [op.where(dead, 0, bounded(grad) * factor) for grad in gradient(value, pred)]

    loops, sums = split_loops(row, outputs, live=abs(factor) > 0)  # neither dead nor NaN
    return Plan(weigh, loops, record([*row, *sums], outputs))
