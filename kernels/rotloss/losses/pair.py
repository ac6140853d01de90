"""What the formulas share: a pair in units of its own size, smooth-L1 and the centre term."""

from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import Angle, saturate, signed, split_angle, tiny, unit_for
from rotloss.formula.op import Number, Value
from rotloss.formula.rows import Row

SIDE_FLOOR = 1e-6


def measure(lengths: Row) -> tuple[Value, Value]:
    """The factor that brings the largest of some lengths near 1, and the side floor in those units."""
    size = op.maximum(*map(abs, lengths))
    size = op.where(size > 0, op.maximum(size, tiny(size)), 1)
    unit = unit_for(size)
    return unit, size * unit * SIDE_FLOOR


class Pair(NamedTuple):
    """The target is at the origin, and lengths are multiplied by `unit`. Capitals are the target's."""

    x: Value
    y: Value
    w: Value
    h: Value
    W: Value
    H: Value
    unit: Value
    pred: Row
    target: Row

    def turn(self) -> Angle:
        """From the target's angle to the prediction's."""
        return split_angle(op.wide(self.pred[4]) - op.wide(self.target[4]), self.x.kind)

    def gradient(self, slopes: Row, factor: Value | None = None) -> Row:
        """From slopes along (x, y, w, h, θ) in these units, times `factor`, to the gradient of `pred`."""
        x, y, w, h, theta = slopes if factor is None else (slope * factor for slope in slopes)
        x, y, w, h = x * self.unit, y * self.unit, w * self.unit, h * self.unit
        return x, y, signed(w, self.pred[2]), signed(h, self.pred[3]), theta


def make_pair(pred: Row, target: Row, *, floored: bool = True) -> Pair:
    dx, dy = saturate(pred[0] - target[0]), saturate(pred[1] - target[1])
    sides = (pred[2], pred[3], target[2], target[3])
    unit, floor = measure((*sides, dx, dy))
    w, h, W, H = (op.maximum(abs(side) * unit, floor) if floored else abs(side) * unit for side in sides)
    return Pair(dx * unit, dy * unit, w, h, W, H, unit, pred, target)


def smooth(x: Value, beta: Value) -> tuple[Value, Value]:
    """Smooth-L1 and its slope; |x| and its sign if beta is 0."""
    slope = op.clamp(x * (1 / op.maximum(beta, tiny(beta))), -1, 1)
    return slope * (x - slope * (0.5 * beta)), slope


def per_length(unit: Value, side: Value, anchor: Row | None, relative: bool) -> tuple[Value, Value]:
    """1/ux and 1/uy for lengths that were multiplied by `unit`. `side` is the default, in those units."""
    if not relative:
        return 1 / unit, 1 / unit
    if anchor is None:
        return 1 / side, 1 / side
    return 1 / op.maximum(anchor[2] * unit, tiny(unit)), 1 / op.maximum(anchor[3] * unit, tiny(unit))


def centre(p: Pair, anchor: Row | None, beta: Value, relative: bool = True) -> tuple[Value, Value, Value]:
    """The centre term, and its slopes along x and y."""
    per_x, per_y = per_length(p.unit, op.sqrt(p.W * p.H), anchor, relative)
    (along_x, slope_x), (along_y, slope_y) = smooth(p.x * per_x, beta), smooth(p.y * per_y, beta)
    return along_x + along_y, slope_x * per_x, slope_y * per_y


def pick(test: Value, first: Row, second: "Row | tuple[Number, ...]") -> list[Value]:
    return [op.where(test, a, b) for a, b in zip(first, second, strict=True)]
