"""The tests by which NMS decides whether one box suppresses another, from the cheapest to the exact one.

Here a box has its group as one more number, and the threshold comes before the kernel's parameters.
"""

from functools import cache
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import into_axes, nan_if_nonfinite
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Row, Value
from rotloss.formula.pairwise import MARGIN, Split, bounds_apart, indicator, pair_value, split

_SHRINK = 2.0**-8  # Lengths are multiplied by this, so that their sums do not overflow.
ROUNDING = 1e-14  # A region grows by this fraction of its coordinates and sides.


class Region(NamedTuple):
    """A rectangle around one box or several, with the least and greatest of their areas and groups."""

    x: Value
    y: Value
    a: Value
    b: Value
    cos: Value
    sin: Value
    least_area: Value
    least_group: Value
    greatest_area: Value
    greatest_group: Value


class Plan(NamedTuple):
    prefilter: Split
    may_exceed: Split
    exceeds: Split


def _group(kernel: Kernel, box: Row) -> Value:
    """Return the group of a box, or NaN (which equals no group) if the box cannot overlap anything."""
    outline = kernel.outline(box[:-1])
    # The outline of four corners at one point, or in line, has some room for rounding, but no area.
    has_area = (outline.area > 0) | (outline.a * outline.b < 1e-290)  # A tiny area underflows.
    solid = (outline.a > 0) & (outline.b > 0) & has_area
    return op.where(solid, box[-1] + nan_if_nonfinite(box[:-1]), float("nan"))


def region(kernel: Kernel, box: Row) -> Region:
    outline, group = kernel.outline(box[:-1]), _group(kernel, box)
    x, y, a, b = (length * _SHRINK for length in outline[:4])
    rounding = ROUNDING * (abs(x) + abs(y) + a + b) + 1e-300
    a, b, area = a * (1 + MARGIN) + rounding, b * (1 + MARGIN) + rounding, outline.area * _SHRINK**2
    return Region(x, y, a, b, outline.cos, outline.sin, area, group, area, group)


def may_exceed(box: Region, others: Region, threshold: Value) -> Value:
    """Return False only if the box's IoU with each of the others is at most the threshold."""
    cos, sin = map(abs, into_axes(box.cos, box.sin, others.cos, others.sin))

    def shared(p: Region, q: Region) -> Row:
        """Return the length of each of p's sides that the projection of q covers."""
        offsets = into_axes(others.x - box.x, others.y - box.y, p.cos, p.sin)
        reaches = q.a * cos + q.b * sin, q.a * sin + q.b * cos
        return [
            op.minimum(half + reach - abs(offset), 2 * op.minimum(half, reach))
            for half, reach, offset in zip((p.a, p.b), reaches, offsets, strict=True)
        ]

    (w, h), (W, H) = shared(box, others), shared(others, box)
    most = op.minimum(w * h, W * H, box.greatest_area, others.greatest_area)
    needed = threshold * (box.least_area + others.least_area)
    # Areas that have overflowed or underflowed prove nothing.
    too_small = (most * (1.001 + threshold) < needed) & (needed > 1e-290) & (needed < 1e290)
    same_group = (others.least_group <= box.least_group) & (box.least_group <= others.greatest_group)
    return same_group & (op.minimum(w, h, W, H) >= 0) & ~too_small


@cache
def plan(kernel: Kernel) -> Plan:
    def near(a: Row, b: Row, _: Row) -> Value:
        first, second = (op.cast(_group(kernel, box), "float32") for box in (a, b))
        return indicator(op.equal(first, second) & ~bounds_apart(kernel, a[:-1], b[:-1]))

    def possible(a: Row, b: Row, numbers: Row) -> Value:
        return indicator(may_exceed(region(kernel, a), region(kernel, b), numbers[0]))

    def exceeds(a: Row, b: Row, numbers: Row) -> Value:
        return indicator(pair_value(kernel, a[:-1], b[:-1], numbers[1:]) > numbers[0])

    width, numbers = kernel.widths[0] + 1, kernel.parameters + 1
    return Plan(*(split(test, "float64", (width, width), numbers) for test in (near, possible, exceeds)))
