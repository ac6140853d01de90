"""A function of two boxes, split so that an N×M launcher does each box's own work once."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.op import Value
from rotloss.formula.program import Program, invariants, record
from rotloss.formula.rows import Formula, Row, poison


class PairVariant(NamedTuple):
    formula: Formula
    screen: Callable[[Row, Row], Value]  # a cheap test; where it is false, the value is 0
    kind: op.Kind


class PairPlan(NamedTuple):
    first: Program  # a box -> its state
    second: Program
    screen: Program  # (*first state, *second state) -> 1 or 0
    value: Program  # the same -> the value


@cache
def plan(variant: PairVariant) -> PairPlan:
    a, b = op.inputs(5, variant.kind), op.inputs(5, variant.kind)
    near = op.where(variant.screen(a, b), op.constant(1, variant.kind), 0)
    value = variant.formula(a, b, None)[0] + poison(a) + poison(b)
    of_a, of_b = invariants([near, value], b), invariants([near, value], a)
    return PairPlan(
        record(a, of_a), record(b, of_b), record(of_a + of_b, [near]), record(of_a + of_b, [value])
    )
