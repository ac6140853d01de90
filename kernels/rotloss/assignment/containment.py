"""The formulas that decide whether a point lies inside a box or a quadrilateral."""

from functools import cache, reduce
from operator import and_

from rotloss.formula import op
from rotloss.formula.elementary import cos_sin, into_axes, pick
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Row, Value
from rotloss.formula.pairwise import Interval, upright
from rotloss.formula.search import Search
from rotloss.geometry.iou import outline


def _in_box(box: Row, point: Row) -> Value:
    u, v = into_axes(point[0] - box[0], point[1] - box[1], *cos_sin(box[4]))
    return (abs(u) <= 0.5 * abs(box[2])) & (abs(v) <= 0.5 * abs(box[3]))


def _side(start: Row, end: Row, point: Row) -> Value:
    """Return 1 or -1 for the side of the line that the point is on, and 0 if it is on the line."""
    left = op.rounded((end[0] - start[0]) * (point[1] - start[1]))
    right = op.rounded((end[1] - start[1]) * (point[0] - start[0]))
    one = op.constant(1, left.dtype)
    return op.where(left > right, one, op.where(left < right, -one, 0))


def _in_triangle(a: Row, b: Row, c: Row, point: Row) -> Value:
    # The two triangles on a diagonal both take it from `a` to `c`, so rounding leaves no gap between them.
    sides = _side(a, b, point), _side(b, c, point), -_side(a, c, point)
    on_one_side = (op.minimum(*sides) >= 0) | (op.maximum(*sides) <= 0)
    # The sides alone would give a triangle with no area its whole line.
    in_bounds = [
        (point[i] >= op.minimum(a[i], b[i], c[i])) & (point[i] <= op.maximum(a[i], b[i], c[i]))
        for i in (0, 1)
    ]
    return reduce(and_, in_bounds, on_one_side)


def _in_quadrilateral(corners: Row, point: Row) -> Value:
    """Cut the shape along each diagonal. For a dented shape, one of the two cuts covers the hull."""
    a, b, c, d = (corners[i : i + 2] for i in (0, 2, 4, 6))
    first_cut = _in_triangle(a, b, c, point) | _in_triangle(a, d, c, point)
    second_cut = _in_triangle(b, c, d, point) | _in_triangle(b, a, d, point)
    dented = _side(a, b, c) * _side(b, c, d) * _side(c, d, a) * _side(d, a, b) < 0
    return (first_cut & second_cut) | (~dented & (first_cut | second_cut))


def _along(start: Row, end: Row, other: Row, point: Row) -> Value:
    """Return whether the point projects onto an edge. No product is fused, so all devices agree.

    An edge of no length runs at right angles to the other edge from `start`, which ends at `other`.
    """
    collapsed = op.equal(start[0], end[0]) & op.equal(start[1], end[1])
    direction = pick(
        collapsed, (start[1] - other[1], other[0] - start[0]), (end[0] - start[0], end[1] - start[1])
    )

    def projected(p: Row) -> Value:
        x, y = (op.rounded((p[i] - start[i]) * direction[i]) for i in (0, 1))
        return x + y

    return (projected(point) >= 0) & (projected(point) <= projected(end))


def _inside(box: Row, point: Row, anchor: None, mode: str) -> Value:
    if len(box) == 5:
        inside = _in_box(box, point)
    elif mode == "projected":
        first, second = box[2:4], box[6:]
        inside = _along(box[:2], first, second, point) & _along(box[:2], second, first, point)
    else:
        inside = _in_quadrilateral(box, point)
    return op.where(inside, op.constant(1, box[0].dtype), 0)


def _rectangle_bounds(box: Row, threshold: Value) -> list[Interval]:
    """Return the upright bounds of a box, or of corners with room for their rounding."""
    if len(box) == 5:
        return upright(outline(box))
    room = op.by_dtype(threshold, 2e-6, 4e-15) * op.maximum(*map(abs, box))
    return [(op.minimum(*box[i::2]) - room, op.maximum(*box[i::2]) + room) for i in (0, 1)]


def _point_bounds(point: Row, threshold: Value) -> list[Interval]:
    return [(x, x) for x in point]


@cache
def point_search(dtype: op.DType, width: int, mode: str) -> Search:
    """Describe the search for points in boxes.

    `mode` is "inside", or "projected" for the corners of rectangles.
    """
    return Search(Kernel(_inside, dtype, (width, 2), options=(mode,)), _rectangle_bounds, _point_bounds)
