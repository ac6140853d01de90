"""The programs that compute one value per pair.

They wrap a formula in the rules that all losses share for weights and for invalid boxes.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Protocol

from rotloss.formula import op
from rotloss.formula.elementary import nan_if_nonfinite, saturate, total
from rotloss.formula.gradients import gradient
from rotloss.formula.kernel import Kernel, column_terms
from rotloss.formula.loops import Loops, split_loops
from rotloss.formula.op import Row, Value
from rotloss.formula.program import Program, record

# The flags of `Variant.gradient`
PRED, TARGET, ANCHOR = 1, 2, 4


class Plan(NamedTuple):
    """Everything that an elementwise launch is compiled for.

    A launch reads some matrices with one row per pair, the last of which holds the weights. It writes one
    value per pair, or their sum, and a matrix of further columns, which usually hold the gradient.

    Below, `row` is (*a row of each matrix but the last, weight, *column weights, scale, *parameters).
    Only a formula with a term per column has column weights. `weight` is then 0 if all are 0, else 1.
    """

    name: str
    dtype: op.DType
    widths: tuple[int, ...]  # The numbers in a row of each matrix, or 0 if it is absent.
    parameters: int
    weigh: Program  # (present, *weights) -> (weight, *column weights)
    loops: Loops | None  # row -> sums over pixels
    finish: Program  # (*row, *sums) -> (weighted value, *weighted and scaled columns)

    @property
    def columns(self) -> int:
        return len(self.finish.outputs) - 1


class Planned(Protocol):
    """The description of a launch that a launcher receives. It must be quick to hash."""

    def plan(self) -> Plan: ...

    def __hash__(self) -> int: ...


class Rows:
    """The inputs of a launch for one pair."""

    def __init__(
        self, dtype: op.DType, matrices: Sequence[Row], weights: int, parameters: Row, by_column: bool = False
    ) -> None:
        self._dtype, self._matrices, self._parameters = dtype, matrices, parameters
        self._widths = (*map(len, matrices), weights)
        present, *given = op.inputs(1 + weights, dtype)
        if by_column:
            outputs = [op.where(op.equal(total([abs(weight) for weight in given]), 0), 0, present), *given]
        else:
            outputs = [op.where(present > 0, total(given) * (1 / weights), 0) if given else present]
        self._weigh = record([present, *given], outputs)
        self._weight, *self.column_weights = op.inputs(len(outputs), dtype)

    def plan(self, name: str, value: Value, columns: Row, boxes: Sequence[Row]) -> Plan:
        """Make a plan in which a row is NaN unless its `boxes` (pred, target and any anchor) are valid."""
        weight, (scale,) = self._weight, op.inputs(1, self._dtype)
        inputs = [number for matrix in self._matrices for number in matrix]
        row = [*inputs, weight, *self.column_weights, scale, *self._parameters]
        # The clamps in a formula can remove a NaN, so it is restored here through the weight.
        factor = weight + nan_if_nonfinite([*(x for box in boxes for x in box), weight, *self.column_weights])
        if len(boxes) > 2 and (anchor := boxes[2]):
            factor = op.where((anchor[2] > 0) & (anchor[3] > 0), factor, float("nan"))
        is_ignored = op.equal(weight, 0)
        outputs = [op.where(is_ignored, 0, value * factor)]
        if columns:
            factor = factor * scale
            scaled = [column * factor for column in columns]
            # Without weights, only the lanes past the last row have weight 0, and they are not stored.
            outputs += [op.where(is_ignored, 0, column) for column in scaled] if self._widths[-1] else scaled
        loops, sums = split_loops(row, outputs, is_needed=abs(factor) > 0)  # The weight is neither 0 nor NaN.
        finish = record([*row, *sums], outputs)
        return Plan(name, self._dtype, self._widths, len(self._parameters), self._weigh, loops, finish)


class Variant(NamedTuple):
    """A built-in kernel, together with the other settings that its launch is compiled for."""

    kernel: Kernel
    anchor: int  # The number of columns of the anchors, or 0 if there are none.
    weight: int  # The number of columns of the weights, or 0 if there are none.
    gradient: int  # The flags of the boxes whose gradients are written, side by side.

    def plan(self) -> Plan:
        return _plan(self)


@cache
def _plan(variant: Variant) -> Plan:
    kernel = variant.kernel
    *boxes, parameters = (
        op.inputs(n, kernel.dtype) for n in (*kernel.widths, variant.anchor, kernel.parameters)
    )
    (pred, target, anchor), terms_of = boxes, column_terms(kernel.formula, variant.weight)
    rows = Rows(kernel.dtype, boxes, variant.weight, parameters, by_column=terms_of is not None)
    if terms_of:
        terms = terms_of(pred, target, anchor or None, *parameters, *kernel.options)
        value = total([saturate(term) * each for term, each in zip(terms, rows.column_weights, strict=True)])
    else:
        value = kernel(pred, target, anchor or None, parameters)
    flags = zip((PRED, TARGET, ANCHOR), boxes, strict=True)
    moving = [number for flag, box in flags if variant.gradient & flag for number in box]
    grads = [saturate(grad) for grad in gradient(value, moving)] if moving else []
    return rows.plan(kernel.name, saturate(value), grads, boxes)
