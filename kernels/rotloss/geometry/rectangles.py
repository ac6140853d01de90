"""The exact overlap of two rectangles, with no sorting of vertices and no branch."""

from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import (
    into_axes,
    out_of_axes,
    pick,
    saturate,
    signed,
    small_cos_sin,
    split_angle,
    total,
)
from rotloss.formula.kernel import Outline
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import measure, offset
from rotloss.geometry.overlap import Overlap, epsilon, negligible


def _length(side: Value) -> Value:
    """Return the absolute value of a side. A side of 0 still has a gradient, so that it can grow."""
    return op.with_backward(abs(side), [side], lambda upstream: [signed(upstream, side)])


class Rectangle(NamedTuple):
    """The quantities that are computed once per box: its sides, and the long side's direction in float64."""

    long: Value
    short: Value
    cos: Value
    sin: Value

    @staticmethod
    def of(box: Row) -> "Rectangle":
        w, h, angle = _length(box[2]), _length(box[3]), split_angle(box[4], "float64")
        cos, sin = small_cos_sin(angle.rest)
        # Half a turn leaves a rectangle as it is, so only the parity of its quarter turns counts.
        return Rectangle(*pick(w < h, (h, w), (w, h)), *pick(angle.odd ^ (w < h), (-sin, cos), (cos, sin)))

    @property
    def axis(self) -> tuple[Value, Value]:
        return op.cast(self.cos, self.long.dtype), op.cast(self.sin, self.long.dtype)


def outline(box: Row) -> Outline:
    own = Rectangle.of(box)
    return Outline(box[0], box[1], 0.5 * own.long, 0.5 * own.short, *own.axis, own.long * own.short)


class Pose(NamedTuple):
    """A box of half sides (a, b), seen from one of half sides (A, B) that is upright at the origin."""

    x: Value
    y: Value
    cos: Value
    sin: Value
    a: Value
    b: Value
    A: Value
    B: Value

    def reversed(self) -> "Pose":
        x, y = into_axes(self.x, self.y, self.cos, self.sin)
        return Pose(-x, -y, self.cos, -self.sin, self.A, self.B, self.a, self.b)

    def reach(self) -> tuple[Value, Value]:
        cos, sin = abs(self.cos), abs(self.sin)
        return self.a * cos + self.b * sin, self.a * sin + self.b * cos

    def apart(self) -> Value:
        """Return whether an edge of the upright box separates the two boxes."""
        x, y = self.reach()
        return (abs(self.x) >= self.A + x) | (abs(self.y) >= self.B + y)


def _area(p: Pose) -> Value:
    """Compute the overlap as ∮ clamp(x, ±A) d clamp(y, ±B) around the rotated box.

    This integral is continuous where edges coincide.
    """
    ax, ay, bx, by = p.a * p.cos, p.a * p.sin, -p.b * p.sin, p.b * p.cos
    offsets = ((ax - bx, ay - by), (ax + bx, ay + by))
    corners = [(p.x + dx, p.y + dy) for dx, dy in offsets] + [(p.x - dx, p.y - dy) for dx, dy in offsets]
    heights = [op.clamp(y, -p.B, p.B) for _, y in corners]
    least = negligible(p.x) ** 0.5
    runs = (
        -p.sin / signed(op.maximum(abs(p.cos), least), p.cos),
        p.cos / signed(op.maximum(abs(p.sin), least), p.sin),
    )
    terms = []
    for start in range(4):
        end = (start + 1) % 4
        # Slide each end along the edge into the strip |y| ≤ B, then average clamp(x) between them.
        x0, x1 = (corners[i][0] + (heights[i] - corners[i][1]) * runs[start % 2] for i in (start, end))
        c0, c1 = op.clamp(x0, -p.A, p.A), op.clamp(x1, -p.A, p.A)
        inside = abs(c1 - c0) / op.maximum(abs(x1 - x0), negligible(x0))
        beyond = (x0 - c0) + (x1 - c1)
        terms.append((heights[end] - heights[start]) * (c0 + c1 + inside * beyond))
    return 0.5 * total(terms)


def _area_grads(p: Pose) -> Row:
    """Return the overlap's derivatives for the rotated box's position, half sides and angle.

    The position is measured along the box's own axes. An edge that moves sweeps the part of it that is inside
    the other box.
    """
    least = negligible(p.x) ** 0.5
    per_cos, per_sin = (1 / signed(op.maximum(abs(x), least), x) for x in (p.cos, p.sin))

    def inside(x: Value, y: Value, per_x: Value, per_y: Value, half: Value) -> tuple[Value, Value]:
        """Return an edge's length inside the other box, and its moment about the edge's middle."""
        A, B = signed(p.A, per_x), signed(p.B, per_y)
        start = op.maximum((-A - x) * per_x, (-B - y) * per_y, -half)
        end = op.minimum((A - x) * per_x, (B - y) * per_y, half)
        length = op.maximum(end - start, 0)
        return length, 0.5 * length * (start + end)

    ax, ay, bx, by = p.a * p.cos, p.a * p.sin, -p.b * p.sin, p.b * p.cos
    right, right_moment = inside(p.x + ax, p.y + ay, -per_sin, per_cos, p.b)
    left, left_moment = inside(p.x - ax, p.y - ay, -per_sin, per_cos, p.b)
    top, top_moment = inside(p.x + bx, p.y + by, per_cos, per_sin, p.a)
    bottom, bottom_moment = inside(p.x - bx, p.y - by, per_cos, per_sin, p.a)
    turn = (left_moment - right_moment) + (top_moment - bottom_moment)
    return right - left, top - bottom, right + left, top + bottom, turn


def _refined(rough: Value, exact: Value) -> Value:
    """Return the value of `exact` with the gradient of `rough`."""
    return op.with_grads(exact, [rough], [1])


def _rewritten(first: Row, second: Row, p: Pose) -> Value:
    """Return whether two boxes differ only by quarter turns, whose rounding could separate thin boxes."""
    same = op.equal(first[0], second[0]) & op.equal(first[1], second[1])
    same = same & op.equal(p.a, p.A) & op.equal(p.b, p.B)
    return same & (abs(p.sin) <= op.by_dtype(p.sin, 2.0**-22, 1e-14) * abs(first[4] - second[4]))


def overlap(first: Row, second: Row) -> tuple[Overlap, Pose]:
    """Return the overlap of two boxes, and the pose of the first as seen from the second."""
    own, other, dtype = Rectangle.of(first), Rectangle.of(second), first[0].dtype
    dx, dy = offset(first[0], second[0]), offset(first[1], second[1])
    unit, _ = measure((own.long, other.long, dx, dy))
    x, y = into_axes(dx * unit, dy * unit, *other.axis)
    cos, sin = into_axes(*own.axis, *other.axis)
    # Across the long side, float32 would lose a thin box's width. These are a pair's only float64 steps.
    if dtype == "float32":
        wide_dx, wide_dy = (op.wide(first[i]) - op.wide(second[i]) for i in (0, 1))
        y = _refined(y, saturate(op.cast(wide_dy * other.cos - wide_dx * other.sin, dtype)) * unit)
    exact = op.cast(own.sin * other.cos - own.cos * other.sin, dtype)
    sin = _refined(sin, op.where(abs(exact) < 1e-16, 0, exact))  # a fused multiply-add leaves a residue
    halves = (side * (0.5 * unit) for side in (own.long, own.short, other.long, other.short))
    pose = Pose(x, y, cos, sin, *halves)
    reverse = pose.reversed()

    areas = 4 * pose.a * pose.b, 4 * pose.A * pose.B
    smaller = op.minimum(*areas)
    # Rounding errors scale with the upright box, so the smaller one takes that part.
    shared = _area(Pose(*pick(areas[0] < areas[1], reverse, pose)))
    shared = op.where(pose.apart() | reverse.apart(), 0, op.clamp(shared, 0, smaller))
    along, across, *of_own = _area_grads(pose)
    shared = op.with_grads(
        shared,
        (dx * unit, dy * unit, pose.a, pose.b, first[4], pose.A, pose.B, second[4]),
        (*out_of_axes(along, across, *own.axis), *of_own, *_area_grads(reverse)[2:]),
    )
    return Overlap(shared, *areas, 8 * epsilon(shared) * smaller, _rewritten(first, second, pose)), pose


def footprint(box: Row) -> Row:
    """Return the rectangle under a 3D box (cx, cy, cz, w, h, depth, θ)."""
    return box[0], box[1], box[3], box[4], box[6]


def overlap_3d(first: Row, second: Row) -> Overlap:
    """Compute the overlap of 3D boxes, as that of their footprints times the height that they share."""
    flat, _ = overlap(footprint(first), footprint(second))
    depths = [_length(box[5]) for box in (first, second)]
    unit, _ = measure(depths)
    own, other = (depth * unit for depth in depths)
    apart = abs(first[2] - second[2]) * unit
    height = op.maximum(op.minimum(own, other, 0.5 * (own + other) - apart), 0)
    assert flat.rewritten is not None
    rewritten = flat.rewritten & op.equal(own, other) & op.equal(apart, 0)
    return Overlap(
        flat.shared * height, flat.first * own, flat.second * other, flat.rounding * height, rewritten
    )
