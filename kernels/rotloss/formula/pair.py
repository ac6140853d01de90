"""A pair of rectangles in units of its own size, in which no product overflows."""

from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import (
    Angle,
    pick,
    saturate,
    signed,
    small_cos_sin,
    split_angle,
    tiny,
    unit_for,
)
from rotloss.formula.op import Row, Value

SIDE_FLOOR = 1e-6


def measure(lengths: Row) -> tuple[Value, Value]:
    """Return the factor that scales the largest length to about 1, and the minimum side in those units."""
    size = op.maximum(*map(abs, lengths))
    size = op.where(size > 0, op.maximum(size, tiny(size)), 1)
    unit = unit_for(size)
    return unit, op.detach(size * unit * SIDE_FLOOR)


class Pair(NamedTuple):
    """A pair with its target moved to the origin and its lengths multiplied by `unit`.

    The sides of the prediction are `w` and `h`, and those of the target are `W` and `H`.
    """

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
        """Return the prediction's angle minus the target's."""
        return split_angle(op.wide(self.pred[4]) - op.wide(self.target[4]), self.x.dtype)


def offset(a: Value, b: Value) -> Value:
    """Return a − b, or the largest finite number where that overflows."""
    return saturate(a - b)


def _side(side: Value, unit: Value, floor: Value | None) -> Value:
    """Scale a side and raise it to the floor.

    The gradient ignores the floor, so that a collapsed side can recover.
    """
    length = abs(side) * unit if floor is None else op.maximum(abs(side) * unit, floor)
    return op.with_backward(length, [side], lambda g: [signed(g * unit, side)])


def make_pair(pred: Row, target: Row, *, floored: bool = True) -> Pair:
    dx, dy = offset(pred[0], target[0]), offset(pred[1], target[1])
    sides = (pred[2], pred[3], target[2], target[3])
    unit, floor = measure((*sides, dx, dy))
    w, h, W, H = (_side(side, unit, floor if floored else None) for side in sides)
    return Pair(dx * unit, dy * unit, w, h, W, H, unit, pred, target)


def aligned(pred: Row, target: Row) -> tuple[Pair, Value, Value]:
    """Return the pair and the cosine and sine of the angle between its boxes.

    The target's sides are exchanged where that brings its angle to within 45° of the prediction's.
    """
    p = make_pair(pred, target)
    turn = p.turn()
    W, H = pick(turn.odd, (p.H, p.W), (p.W, p.H))
    return p._replace(W=W, H=H), *small_cos_sin(turn.rest)
