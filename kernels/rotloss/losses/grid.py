"""The pixel grid of `eel` and `piou`: where the boxes lie on it, and which pixels are worth a visit."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import cos_sin
from rotloss.formula.loops import sum_columns, sum_rows
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import Pair

EMPTY = 1e-9  # guards the sum of a mask that covers no pixel
Interval = tuple[Value, Value]  # a middle and a half length, which is negative if it is empty


class Placed(NamedTuple):
    """A box with half sides a and b, in pixels. Pixel centres are at whole numbers."""

    x: Value
    y: Value
    a: Value
    b: Value
    cos: Value
    sin: Value

    def reach(self) -> tuple[Value, Value]:
        """Return the half sides of the upright rectangle around this box."""
        cos, sin = abs(self.cos), abs(self.sin)
        return self.a * cos + self.b * sin, self.a * sin + self.b * cos


def place(p: Pair, tsize: Value) -> tuple[Placed, Placed, Value]:
    """Return the prediction and the target on the grid, and the pixels per unit of length.

    The position and scale of the grid get no gradient.
    """
    zero = op.constant(0, tsize.dtype)
    pred = Placed(p.x, p.y, 0.5 * p.w, 0.5 * p.h, *cos_sin(p.pred[4]))
    target = Placed(zero, zero, 0.5 * p.W, 0.5 * p.H, *cos_sin(p.target[4]))
    (dx, dy), (DX, DY) = pred.reach(), target.reach()
    left, top = op.minimum(p.x - dx, -DX), op.minimum(p.y - dy, -DY)
    zoom = tsize / op.maximum(op.maximum(p.x + dx, DX) - left, op.maximum(p.y + dy, DY) - top)

    def placed(box: Placed) -> Placed:
        x, y = (box.x - left) * zoom - 0.5, (box.y - top) * zoom - 0.5
        return Placed(x, y, box.a * zoom, box.b * zoom, box.cos, box.sin)

    return placed(pred), placed(target), zoom


def _covering(intervals: Sequence[Interval], tsize: Value) -> tuple[Value, Value]:
    """Return the first of the pixels that cover the intervals, and their number."""
    low = op.minimum(*(middle - half for middle, half in intervals))
    high = op.maximum(*(middle + half for middle, half in intervals))
    # The slack keeps a pixel that a shape thinner than its own rounding passes through.
    first, stop = (op.clamp(op.floor(edge), 0, tsize) for edge in (low + 0.999, high + 1.001))
    return first, op.maximum(stop - first, 0)


class GridRow(NamedTuple):
    y: Value
    present: Value
    tsize: Value

    def sums(self, chords: Sequence[Interval], sample: Callable[..., Row], terms: Callable[..., Row]) -> Row:
        """Sum terms(*sample(left, i, present)) over the pixels at x = left + i that cover the chords.

        The terms must be 0 for a pixel that is not `present`.
        """
        left, count = _covering(chords, self.tsize)
        count = op.where(self.present, count, 0)
        return sum_columns(count, lambda i: sample(left, i, i < count), terms)


def grid_sums(heights: Sequence[Interval], tsize: Value, terms: Callable[[GridRow], Row]) -> Row:
    """Sum terms(row) over the rows that cover some intervals of y."""
    top, count = _covering(heights, tsize)
    return sum_rows(count, lambda i: terms(GridRow(top + i, i < count, tsize)))
