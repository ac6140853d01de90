"""The exact overlap of two quadrilaterals, convex or dented, with no sorting of vertices and no branch.

The first is cut into two triangles, and an integral around the second gives its overlap with each.
A quadrilateral's own work is in float64. A pair's is in the kernel's type, but for distances across
a triangle, where float32 would lose a thin one's width.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_, xor
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import into_axes, out_of_axes, pick, reciprocal, signed, square, total
from rotloss.formula.kernel import Outline
from rotloss.formula.op import DType, Row, Value
from rotloss.formula.pair import measure, offset
from rotloss.geometry.overlap import Overlap, epsilon, negligible
from rotloss.geometry.rectangles import Rectangle


class Point(NamedTuple):
    x: Value
    y: Value

    def __sub__(self, other: "Point") -> "Point":
        return Point(self.x - other.x, self.y - other.y)

    def cross(self, other: "Point") -> Value:
        return self.x * other.y - self.y * other.x

    def dot(self, other: "Point") -> Value:
        return self.x * other.x + self.y * other.y

    def cast(self, dtype: DType) -> "Point":
        return Point(op.cast(self.x, dtype), op.cast(self.y, dtype))


Ring = Sequence[Point]


def _rolled(ring: Ring, steps: int = 1) -> Ring:
    return [*ring[steps:], *ring[:steps]]


def _edges(ring: Ring) -> list[Point]:
    return [end - start for start, end in zip(ring, _rolled(ring), strict=True)]


def _pick(test: Value, first: Ring, second: Ring) -> Ring:
    return [p if p is q else Point(*pick(test, p, q)) for p, q in zip(first, second, strict=True)]


def _twice_area(ring: Ring) -> Value:
    """Return twice the area of a triangle or quadrilateral. It is positive if the ring is anticlockwise."""
    if len(ring) == 3:
        return (ring[1] - ring[0]).cross(ring[2] - ring[0])
    return (ring[2] - ring[0]).cross(ring[3] - ring[1])


def _longest_edge_first(ring: Ring) -> Ring:
    best, (longest, *others) = ring, (edge.dot(edge) for edge in _edges(ring))
    for steps, length in enumerate(others, 1):
        best, longest = _pick(longest < length, _rolled(ring, steps), best), op.maximum(longest, length)
    return best


def _dented(ring: Ring) -> Value:
    """Return whether the ring turns one way at three corners and the other way at the fourth."""
    edges = _edges(ring)
    # The products are compared: their fused difference need not be 0 for corners in line.
    products = [(u.x * v.y, u.y * v.x) for u, v in zip(edges, _rolled(edges), strict=True)]
    return reduce(and_, (~op.equal(p, q) for p, q in products)) & reduce(xor, (p < q for p, q in products))


def _untangled(ring: Ring) -> tuple[Ring, Value]:
    """Return the corners in anticlockwise order, and their area.

    The shape is the corners' convex hull, unless they form a dented quadrilateral. The hull is the order with
    the largest area.
    """
    (p, q, r, s), dented = ring, _dented(ring)
    area = _twice_area(ring)
    for other in ((p, q, s, r), (p, r, q, s)):
        larger = ~dented & (abs(area) < abs(_twice_area(other)))
        ring, area = _pick(larger, other, ring), op.where(larger, _twice_area(other), area)
    p, q, r, s = ring
    return _pick(area < 0, (p, s, r, q), ring), 0.5 * signed(area, area)


class Quadrilateral(NamedTuple):
    """A quadrilateral in float64.

    Its corners are offsets from `origin`, multiplied by `unit`, and its area uses the same unit.
    """

    origin: Point
    unit: Value
    corners: Ring
    area: Value

    @staticmethod
    def of(box: Row) -> "Quadrilateral":
        """Build a quadrilateral from eight numbers, or from the five numbers of a rectangle."""
        numbers = [op.wide(number) for number in box]
        origin = Point(*map(op.detach, numbers[:2]))
        points = [Point(*map(offset, numbers[i : i + 2], origin)) for i in range(0, len(box) - 1, 2)]
        if len(box) == 5:
            own, signs = Rectangle.of(numbers), ((0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5), (0.5, -0.5))
            points = [
                points[0] - Point(*out_of_axes(i * own.long, j * own.short, own.cos, own.sin))
                for i, j in signs
            ]
        unit, _ = measure([number for point in points for number in point])
        return Quadrilateral(origin, unit, *_untangled([Point(x * unit, y * unit) for x, y in points]))

    def halves(self) -> tuple[Ring, Ring]:
        """Split it into two anticlockwise triangles.

        They share the edge from their last corner to their first.
        """

        def cut(ring: Ring) -> tuple[Ring, Ring]:
            return ring[:3], _rolled(ring, 2)[:3]

        # The diagonal across a dent leaves a triangle of negative area.
        ring, rolled = self.corners, _rolled(self.corners)
        smaller, other = (op.minimum(*map(_twice_area, cut(corners))) for corners in (ring, rolled))
        return cut(_pick(smaller < other, rolled, ring))


def outline(box: Row) -> Outline:
    """Return the enclosing rectangle along the longest edge, which also fits a thin shape tightly."""
    quad, dtype = Quadrilateral.of(box), box[0].dtype
    edge = _edges(_longest_edge_first(quad.corners))[0]
    length = op.sqrt(edge.dot(edge))
    cos, sin = pick(length > 0, (edge.x / length, edge.y / length), (1, 0))
    spans = list(zip(*(into_axes(*corner, cos, sin) for corner in quad.corners), strict=True))
    half = 0.5 / quad.unit
    u, v = ((op.maximum(*span) + op.minimum(*span)) * half for span in spans)
    x, y = (start + step for start, step in zip(quad.origin, out_of_axes(u, v, cos, sin), strict=True))
    rounding = epsilon(box[0]) * abs(x) + epsilon(box[0]) * abs(y)  # of the centre
    a, b = ((op.maximum(*span) - op.minimum(*span)) * half + rounding for span in spans)
    return Outline(
        *(op.cast(number, dtype) for number in (x, y, a, b, cos, sin, quad.area * half * half * 4))
    )


class _View(NamedTuple):
    """One quadrilateral in the unit of another, and from the first corner of that one's halves."""

    halves: Sequence[Ring]  # of the other
    corners: Ring
    scale: Value  # of its lengths, from its own unit to this
    shift: Point

    @staticmethod
    def of(quad: Quadrilateral, other: Quadrilateral, dtype: DType) -> "_View":
        halves = other.halves()
        start = halves[0][0]
        far = 1e9 if dtype == "float32" else 1e50  # beyond it no overlap counts, and products would overflow
        scale = op.minimum(other.unit * (1 / quad.unit), far)
        shift = Point(*(distance * other.unit for distance in quad.origin - other.origin)) - start
        shift = Point(*(op.clamp(distance, -far, far) for distance in shift))
        corners = [Point(x * scale + shift.x, y * scale + shift.y) for x, y in quad.corners]
        return _View([[corner - start for corner in half] for half in halves], corners, scale, shift)


def _mean_above_zero(start: Value, end: Value) -> Value:
    """Return twice the mean of max(x, 0) as x runs from start to end."""
    above = op.maximum(start, 0) + op.maximum(end, 0)
    return above * (above / (abs(start) + abs(end) + negligible(start)))


def _inside_triangle(triangle: Ring, ring: Ring, dtype: DType) -> tuple[Value, Value]:
    """Return the area of an anticlockwise ring that lies inside a triangle, and the triangle's height.

    Let x run along the triangle's longest edge, and y from its apex (0) to that edge (1). The area is the
    integral, around the ring, of the triangle's width to the left of x. It is continuous where edges
    coincide.
    """
    start, end, apex = _longest_edge_first(triangle)
    base, twice_area = end - start, _twice_area(triangle)
    per_area, per_base = (
        reciprocal(x, negligible(op.constant(0, dtype))) for x in (twice_area, base.dot(base))
    )
    along, down = Point(base.x * per_base, base.y * per_base), Point(base.y * per_area, -base.x * per_area)
    left, apex_x = op.cast(along.dot(apex - start), dtype), op.cast(along.dot(apex), dtype)
    along, apex_y = along.cast(dtype), down.dot(apex)
    xs = [p.x * along.x + (p.y * along.y - apex_x) for p in (corner.cast(dtype) for corner in ring)]
    ys = [op.cast(p.x * down.x + (p.y * down.y - apex_y), dtype) for p in ring]
    heights = [op.clamp(y, 0, 1) for y in ys]
    terms = []
    for i, j in ((0, 1), (1, 2), (2, 3), (3, 0)):
        rise = ys[j] - ys[i]
        run = (xs[j] - xs[i]) / op.where(abs(rise) > negligible(rise) ** 0.5, rise, 1)
        # Slide each end along the edge into the strip 0 ≤ y ≤ 1, and measure it from the left side.
        x0, x1 = (xs[k] + (heights[k] - ys[k]) * run + left * heights[k] for k in (i, j))
        width = _mean_above_zero(x0, x1) - _mean_above_zero(x0 - heights[i], x1 - heights[j])
        terms.append((heights[i] - heights[j]) * width)  # y runs down
    return op.cast(0.5 * twice_area, dtype) * total(terms), op.cast(twice_area * op.sqrt(per_base), dtype)


def _area_grads(quad: Quadrilateral, other: Quadrilateral) -> list[Value]:
    """Return the derivatives of the overlap with respect to the corners of `quad`, in its own unit.

    An edge that moves sweeps the part of it that is inside the other quadrilateral.
    """
    view = _View.of(quad, other, "float64")
    zero = op.constant(0, "float64")

    def parts(start: Point, end: Point) -> list[tuple[Row, Row]]:
        """Split each edge into the part to the left of a line and the rest.

        Each part is given by two fractions of the edge's length.
        """
        sides = [(end - start).cross(corner - start) for corner in view.corners]
        cuts: list[tuple[Row, Row]] = []
        for here, there in zip(sides, [*sides[1:], sides[0]], strict=True):
            at = op.where((here > 0) ^ (there > 0), here / (here - there), 1)
            before, after = (zero, at), (at, zero + 1)
            cuts.append((pick(here > 0, before, after), pick(here > 0, after, before)))
        return cuts

    # One test of the diagonal serves both halves, so that an edge along it is counted once.
    diagonal = parts(view.halves[0][2], view.halves[0][0])
    to_start, to_end = [zero] * 4, [zero] * 4
    for side, (p, q, r) in enumerate(view.halves):
        for i, (first, second) in enumerate(zip(parts(p, q), parts(q, r), strict=True)):
            starts, ends = zip(first[0], second[0], diagonal[i][side], strict=True)
            start, end = op.maximum(*starts), op.minimum(*ends)
            length = op.maximum(end - start, 0)
            moment = 0.5 * length * (start + end)
            to_start[i], to_end[i] = to_start[i] + (length - moment), to_end[i] + moment
    edges, grads = _edges(quad.corners), []
    for i in range(4):
        leaving, arriving = edges[i], edges[i - 1]
        grads.append(to_start[i] * leaving.y + to_end[i - 1] * arriving.y)
        grads.append(-(to_start[i] * leaving.x + to_end[i - 1] * arriving.x))
    return grads


def overlap(first: Row, second: Row) -> Overlap:
    """Compute the overlap of two shapes, each given as eight corners' coordinates or as a rectangle."""
    own, other, dtype = Quadrilateral.of(first), Quadrilateral.of(second), first[0].dtype
    view = _View.of(other, own, dtype)
    (lower, height), (upper, other_height) = (
        _inside_triangle(half, view.corners, dtype) for half in view.halves
    )
    scale, shift = op.cast(view.scale, dtype), view.shift.cast(dtype)
    areas = op.cast(own.area, dtype), op.cast(other.area, dtype) * (scale * scale)
    # The integral's terms cancel, and leave a residue where the two are apart.
    extent = op.maximum(abs(shift.x), abs(shift.y)) + scale + 1
    rounding = extent * (epsilon(scale) * (height + other_height) + 4 * epsilon(own.area))
    shared = op.minimum(lower + upper, *areas)
    corners = [number for corner in (*own.corners, *other.corners) for number in corner]
    grads = _area_grads(own, other) + [g * square(view.scale) for g in _area_grads(other, own)]
    shared = op.where(shared > rounding, shared, 0)
    shared = op.with_backward(shared, corners, lambda upstream: [op.wide(upstream) * g for g in grads])
    return Overlap(shared, *areas, 2 * rounding)
