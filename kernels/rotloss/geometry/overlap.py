"""The exact overlap of two boxes, with no sorting of vertices and no branch."""

from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import (
    cos_sin,
    into_axes,
    out_of_axes,
    pick,
    reciprocal,
    saturate,
    signed,
    total,
)
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import Pair, make_pair


def negligible(like: Value) -> float:
    """In a pair's units, an area or length that counts as 0, so that dividing by the rest is safe."""
    return op.by_dtype(like, 1e-24, 1e-200)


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

    def reach(self) -> tuple[Value, Value]:
        cos, sin = abs(self.cos), abs(self.sin)
        return self.a * cos + self.b * sin, self.a * sin + self.b * cos

    def apart(self) -> Value:
        """Whether an edge of the upright box separates the two."""
        x, y = self.reach()
        return (abs(self.x) >= self.A + x) | (abs(self.y) >= self.B + y)


class Overlap(NamedTuple):
    pair: Pair
    pose: Pose  # of the prediction, seen from the target
    axes: tuple[Value, Value]  # cos and sin of the target's angle
    area: Value
    union: Value
    per_union: Value

    @property
    def iou(self) -> Value:
        return op.where(
            self.area < self.union,
            self.area * self.per_union,
            op.where(self.per_union > 0, 1, self.per_union),
        )


def _area(p: Pose) -> Value:
    """∮ clamp(x, ±A) d clamp(y, ±B) around the turned box. It is continuous through coincident edges."""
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


def _wide_offset(a: Value, b: Value) -> Value:
    return op.wide(a) - op.wide(b) if a.dtype == "float32" else saturate(a - b)


def overlap(pred: Row, target: Row) -> Overlap:
    p = make_pair(pred, target, floored=False)
    # Turning the offset is the one step in float64: along a thin box, float32 would lose its width.
    (cos, sin), (Cos, Sin) = cos_sin(pred[4], "float64"), cos_sin(target[4], "float64")
    dx, dy = (_wide_offset(pred[i], target[i]) * op.wide(p.unit) for i in (0, 1))
    turned = (
        *into_axes(dx, dy, Cos, Sin),
        *into_axes(dx, dy, cos, sin),
        *into_axes(cos, sin, Cos, Sin),
        Cos,
        Sin,
    )
    X, Y, x, y, cos, sin, Cos, Sin = (op.cast(number, p.x.dtype) for number in turned)
    sin = op.where(op.equal(pred[4], target[4]), 0, sin)  # a fused multiply-add leaves a residue
    a, b, A, B = 0.5 * p.w, 0.5 * p.h, 0.5 * p.W, 0.5 * p.H
    pose, reverse = Pose(X, Y, cos, sin, a, b, A, B), Pose(-x, -y, cos, -sin, A, B, a, b)
    own, goal = p.w * p.h, p.W * p.H
    # Rounding errors scale with the upright box, so the smaller one takes that part.
    area = _area(Pose(*pick(own < goal, reverse, pose)))
    area = op.where(pose.apart() | reverse.apart(), 0, op.clamp(area, 0, op.minimum(own, goal)))
    union = op.maximum(own, goal) + (op.minimum(own, goal) - area)
    return Overlap(p, pose, (Cos, Sin), area, union, reciprocal(union, negligible(union)))


def area_grads(p: Pose) -> Row:
    """The overlap's derivatives along (x, y, w, h, θ): an edge that moves sweeps the part of it that is inside."""
    least = negligible(p.x) ** 0.5
    per_cos, per_sin = (1 / signed(op.maximum(abs(x), least), x) for x in (p.cos, p.sin))

    def inside(x: Value, y: Value, per_x: Value, per_y: Value, half: Value) -> tuple[Value, Value]:
        """The length of that part, and its moment about the edge's middle at (x, y)."""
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
    x, y = out_of_axes(right - left, top - bottom, p.cos, p.sin)
    turn = (left_moment - right_moment) + (top_moment - bottom_moment)
    return x, y, 0.5 * (right + left), 0.5 * (top + bottom), turn
