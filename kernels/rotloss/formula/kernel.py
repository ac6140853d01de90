"""The description of a kernel that the launchers of both backends use."""

from collections.abc import Callable
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.op import Row, Value

# (first box, second box, anchor or None, *parameters, *options) -> the value
Formula = Callable[..., Value]


def sum_of_columns(width: int, terms: Callable[..., Row]) -> Callable[[Formula], Formula]:
    """Mark a formula that, for a prediction of `width` numbers, is a sum with one term per number.

    `terms` takes the formula's arguments and returns those terms. A weight of that width applies to each.
    """

    def mark(formula: Formula) -> Formula:
        vars(formula)["column_terms"] = {width: terms}
        return formula

    return mark


def column_terms(formula: object, weight_width: int) -> Callable[..., Row] | None:
    """Return the function that gives the formula's terms, if a weight of this width applies to each."""
    return getattr(formula, "column_terms", {}).get(weight_width)


def gradient_to_pred_only(formula: Formula) -> Formula:
    """Mark a formula whose hand-written gradient covers the prediction alone."""
    vars(formula)["pred_only"] = True
    return formula


def moves_pred_only(formula: object) -> bool:
    return getattr(formula, "pred_only", False)


class Outline(NamedTuple):
    """A rectangle around a box, with half sides a and b, and the box's own area."""

    x: Value
    y: Value
    a: Value
    b: Value
    cos: Value
    sin: Value
    area: Value


class Kernel(NamedTuple):
    formula: Formula
    dtype: op.DType
    widths: tuple[int, int] = (5, 5)  # The number of columns of each set of boxes.
    parameters: int = 0  # The number of floats that are passed at each launch.
    options: tuple[str | bool, ...] = ()  # Each combination is compiled separately.
    symmetric: bool = False  # Whether exchanging the two boxes leaves the value unchanged.
    # A measure of overlap is 0 for two boxes whose outlines do not meet, so such pairs are skipped.
    prefilter: Callable[[Row], Outline] | None = None

    @property
    def name(self) -> str:
        return self.formula.__name__

    def outline(self, box: Row) -> Outline:
        """Return the outline of a box. Without a prefilter, all outlines meet and no pair is skipped."""
        if self.prefilter:
            return self.prefilter(box)
        return Outline(*(op.constant(x, self.dtype) for x in (0, 0, 1, 1, 1, 0, float("inf"))))

    def __call__(self, first: Row, second: Row, anchor: Row | None, parameters: Row) -> Value:
        return self.formula(first, second, anchor, *parameters, *self.options)
