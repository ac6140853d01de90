"""A pair as two sets of four corners (x0, y0, ..., y3), with the target at the origin and in common units."""

from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import pick, saturate, signed, small_cos_sin, split_angle
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import make_pair, measure

# A box this close to upright has two leftmost corners, so that `math.pi / 2` counts as π/2.
_UPRIGHT = 1e-13


class Corners(NamedTuple):
    own: Row
    goal: Row
    unit: Value  # lengths have been multiplied by it
    side: Value  # the root of the target's area


def _of_box(x: Value, y: Value, w: Value, h: Value, theta: Value) -> Row:
    """Return a box's corners, starting with the leftmost and going clockwise with y up."""
    angle = split_angle(theta, theta.dtype)
    cos, sin = small_cos_sin(angle.rest)
    # Write the box with an angle in (0, π/2]; its corner at (−a, +b) is then the leftmost.
    behind = angle.rest < _UPRIGHT
    cos, sin = pick(behind, (-sin, cos), (cos, sin))
    a, b = pick(angle.odd ^ behind, (0.5 * h, 0.5 * w), (0.5 * w, 0.5 * h))
    x0, y0, x1, y1 = -a * cos - b * sin, b * cos - a * sin, a * cos - b * sin, a * sin + b * cos
    return x + x0, y + y0, x + x1, y + y1, x - x0, y - y0, x - x1, y - y1


def _from_origin(row: Row, origin: Row) -> Row:
    if len(row) == 8:
        return [saturate(number - origin[i % 2]) for i, number in enumerate(row)]
    x, y, w, h, theta = row
    return [saturate(n) for n in _of_box(x - origin[0], y - origin[1], signed(w, w), signed(h, h), theta)]


def make_corners(pred: Row, target: Row) -> Corners:
    """Return the corners of a pair. The prediction and the target may each be a box or its corners."""
    if len(pred) == len(target) == 5:
        p, zero = make_pair(pred, target), op.constant(0, pred[0].dtype)
        own, goal = _of_box(p.x, p.y, p.w, p.h, pred[4]), _of_box(zero, zero, p.W, p.H, target[4])
        return Corners(own, goal, p.unit, op.sqrt(p.W * p.H))
    own, goal = _from_origin(pred, target), _from_origin(target, target)
    spread = [saturate(number - goal[i % 2]) for i, number in enumerate((*own, *goal))]
    unit, floor = measure(spread if len(target) == 5 else (*own, *goal[2:]))
    t = [number * unit for number in goal]
    area = 0.5 * abs((t[4] - t[0]) * (t[7] - t[3]) - (t[5] - t[1]) * (t[6] - t[2]))
    return Corners([number * unit for number in own], t, unit, op.maximum(op.sqrt(area), floor))
