"""The programs that an N×M launcher runs. Work that depends on only one box is done once per box."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import nan_if_nonfinite
from rotloss.formula.kernel import Kernel, Outline
from rotloss.formula.op import Row, Value
from rotloss.formula.program import Program, invariants, record

# Outlines grow by this fraction, so that rounding never separates two boxes that touch.
MARGIN = 1e-5
Interval = tuple[Value, Value]


class Split(NamedTuple):
    """A function of two boxes, in three parts."""

    first: Program  # (*box, *parameters) -> its state
    second: Program
    pair: Program  # (*first state, *second state) -> the result


class Plan(NamedTuple):
    prefilter: Split  # The result is 0 where the value is known to be 0, and 1 otherwise.
    value: Split


def split(
    function: Callable[[Row, Row, Row], Value], dtype: op.DType, widths: tuple[int, int], parameters: int
) -> Split:
    """Split a function of (first box, second box, parameters) into the work per box and the work per pair."""
    a, b, shared = (op.inputs(width, dtype) for width in (*widths, parameters))
    result = function(a, b, shared)
    of_a = invariants([result], b) or [a[0]]
    of_b = [value for value in invariants([result], a) if value not in of_a] or [b[0]]
    return Split(record([*a, *shared], of_a), record([*b, *shared], of_b), record(of_a + of_b, [result]))


def indicator(test: Value) -> Value:
    return op.where(test, op.constant(1, "float32"), 0)


def upright(box: Outline) -> list[Interval]:
    """Return the x and y intervals of the upright rectangle around an outline."""
    a, b, cos, sin = box.a * (1 + MARGIN), box.b * (1 + MARGIN), abs(box.cos), abs(box.sin)
    dx, dy = a * cos + b * sin, a * sin + b * cos
    return [(box.x - dx, box.x + dx), (box.y - dy, box.y + dy)]


def bounds_apart(kernel: Kernel, first: Row, second: Row) -> Value:
    """Return whether the upright rectangles around two finite boxes are disjoint.

    Rounding keeps the order of numbers, so float32 serves for the comparisons whatever the kernel's type.
    """

    def bounds(box: Row) -> Row:
        outline, nan = kernel.outline(box), nan_if_nonfinite(box)
        intervals = upright(outline._replace(x=outline.x + nan, y=outline.y + nan))
        return [op.cast(edge, "float32") for interval in intervals for edge in interval]

    (left, right, top, bottom), (Left, Right, Top, Bottom) = bounds(first), bounds(second)
    return (right < Left) | (Right < left) | (bottom < Top) | (Bottom < top)


def pair_value(kernel: Kernel, first: Row, second: Row, parameters: Row) -> Value:
    return kernel(first, second, None, parameters) + nan_if_nonfinite(first) + nan_if_nonfinite(second)


@cache
def plan(kernel: Kernel, transposed: bool = False) -> Plan:
    """Return the programs of a kernel. If `transposed`, they take the kernel's second box first."""

    def near(a: Row, b: Row, _: Row) -> Value:
        return indicator(~bounds_apart(kernel, a, b))

    def value(a: Row, b: Row, parameters: Row) -> Value:
        first, second = (b, a) if transposed else (a, b)
        return pair_value(kernel, first, second, parameters)

    a_width, b_width = reversed(kernel.widths) if transposed else kernel.widths
    return Plan(*(split(f, kernel.dtype, (a_width, b_width), kernel.parameters) for f in (near, value)))
