"""The pixel grid of `eel` and `piou`: where the boxes lie on it, and which pixels are worth a visit."""

from collections.abc import Callable
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import cos_sin
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import Pair

EMPTY = 1e-9  # guards the sum of a mask that covers no pixel


class Placed(NamedTuple):
    """A box with half sides a and b, in pixels. Pixel centres are at whole numbers."""

    x: Value
    y: Value
    a: Value
    b: Value
    cos: Value
    sin: Value

    def reach(self, margin: Value | float = 0.0) -> tuple[Value, Value]:
        """Half the sides of the upright rectangle around this box, grown by `margin`."""
        a, b, cos, sin = self.a + margin, self.b + margin, abs(self.cos), abs(self.sin)
        return a * cos + b * sin, a * sin + b * cos

    def axes(self, x: Value, y: Value, per_a: Value, per_b: Value) -> tuple[Value, Value]:
        """A pixel in this box's axes, scaled; grouped so that each costs two multiply-adds per pixel."""
        ux, uy, vx, vy = self.cos * per_a, self.sin * per_a, -self.sin * per_b, self.cos * per_b
        u0, v0 = -(self.x * ux + self.y * uy), -(self.x * vx + self.y * vy)
        return x * ux + (y * uy + u0), x * vx + (y * vy + v0)


def _bounds(boxes: tuple[Placed, Placed], reaches: tuple[Row, Row]) -> Row:
    """Left, top, right and bottom of two upright rectangles together."""
    (p, t), ((px, py), (tx, ty)) = boxes, reaches
    left, top = op.minimum(p.x - px, t.x - tx), op.minimum(p.y - py, t.y - ty)
    return left, top, op.maximum(p.x + px, t.x + tx), op.maximum(p.y + py, t.y + ty)


def place(p: Pair, tsize: Value) -> tuple[Placed, Placed, Value]:
    """The prediction and the target on the grid, and the pixels per unit. The frame gets no gradient."""
    zero = op.constant(0, tsize.dtype)
    pred = Placed(p.x, p.y, 0.5 * p.w, 0.5 * p.h, *cos_sin(p.pred[4]))
    target = Placed(zero, zero, 0.5 * p.W, 0.5 * p.H, *cos_sin(p.target[4]))
    left, top, right, bottom = _bounds((pred, target), (pred.reach(), target.reach()))
    zoom = tsize / op.maximum(right - left, bottom - top)

    def placed(box: Placed) -> Placed:
        x, y = (box.x - left) * zoom - 0.5, (box.y - top) * zoom - 0.5
        return Placed(x, y, box.a * zoom, box.b * zoom, box.cos, box.sin)

    return placed(pred), placed(target), zoom


def pixel_sums(
    boxes: tuple[Placed, Placed],
    reach: Callable[[Placed], Row],
    tsize: Value,
    terms: Callable[[Value, Value, Value], Row],
) -> Row:
    """Sum terms(x, y, present) over the pixels within `reach` of either box's centre.

    The terms must be 0 for a pixel beyond that, and for one that is not `present`.
    """
    left, top, right, bottom = _bounds(boxes, (reach(boxes[0]), reach(boxes[1])))
    left, top = (op.clamp(op.floor(edge) + 1, 0, tsize) for edge in (left, top))
    right, bottom = (op.clamp(op.floor(edge) + 1, 0, tsize) for edge in (right, bottom))
    width = right - left
    count, per_row = width * (bottom - top), 1 / op.maximum(width, 1)

    def at(index: Value) -> Row:
        y = op.floor(index * per_row + (top + 0.5 * per_row))
        return terms(index + (left + top * width) - y * width, y, index < count)

    return op.loop_sums(count, at)
