"""The programs that find the pairs whose value is above a threshold, without an N×M matrix."""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import and_
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import nan_if_nonfinite
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Row, Value
from rotloss.formula.pairwise import Interval, Split, indicator, split
from rotloss.formula.program import Program, record

# (box, threshold) -> an interval along each axis: x, y, and any other by which pairs are ruled out
Bounds = Callable[[Row, Value], Sequence[Interval]]


class Search(NamedTuple):
    """A pair is found if its bounds meet along every axis, and its value is above the threshold."""

    kernel: Kernel  # It must have no parameters.
    first: Bounds
    second: Bounds


class Plan(NamedTuple):
    # (*box, threshold) -> (*negated lows, *highs), so that maxima enclose; all −∞ unless the box is finite
    first_bounds: Program
    second_bounds: Program
    meet: Program  # (*first bounds, *second bounds) -> 1 or 0
    value: Split  # Each box is followed by the threshold.
    exceeds: Program  # (value, threshold) -> 1 or 0


def _bounds(bounds: Bounds, width: int, dtype: op.DType) -> Program:
    *box, threshold = op.inputs(width + 1, dtype)
    lows, highs = zip(*bounds(box, threshold), strict=True)
    edges = [edge + nan_if_nonfinite(box) for edge in (*(-low for low in lows), *highs)]
    return record([*box, threshold], [op.where(op.equal(edge, edge), edge, -math.inf) for edge in edges])


def _meet(axes: int, dtype: op.DType) -> Program:
    a, b = op.inputs(2 * axes, dtype), op.inputs(2 * axes, dtype)
    tests = [edge + opposite >= 0 for edge, opposite in zip(a, b[axes:] + b[:axes], strict=True)]
    return record([*a, *b], [indicator(reduce(and_, tests))])


@cache
def plan(search: Search) -> Plan:
    kernel, dtype = search.kernel, search.kernel.dtype
    first, second = (_bounds(f, width, dtype) for f, width in zip(search[1:], kernel.widths, strict=True))
    values = split(lambda a, b, _: kernel(a, b, None, ()), dtype, kernel.widths, 1)
    value, threshold = op.inputs(2, dtype)
    exceeds = record([value, threshold], [indicator(value > threshold)])
    return Plan(first, second, _meet(len(first.outputs) // 2, dtype), values, exceeds)
