"""Boxes as corners, and RSDet's order of corners."""

import math
from functools import cmp_to_key

import numpy

from rotref.common import Array, Namespace, columns

# A box this close to upright is upright, so that `math.pi / 2` has two leftmost corners as π/2 does.
UPRIGHT = 1e-13


def ordered_corners(
    x: Array, y: Array, w: Array, h: Array, theta: Array, xp: Namespace
) -> tuple[Array, Array]:
    """Return the x and y of a box's corners in the order of RSDet's Algorithm 1, on a new first axis."""
    # With the angle rewritten into (0, π/2], the corner at (-w/2, +h/2) is the leftmost.
    turns = xp.floor((theta - UPRIGHT) / (math.pi / 2))
    odd = turns % 2 == 1
    a, b = xp.where(odd, h, w) / 2, xp.where(odd, w, h) / 2
    angle = theta - turns * (math.pi / 2)
    cos, sin = xp.cos(angle), xp.sin(angle)
    ux, uy, vx, vy = a * cos, a * sin, -b * sin, b * cos
    x0, y0, x1, y1 = vx - ux, vy - uy, vx + ux, vy + uy
    return xp.stack([x + x0, x + x1, x - x0, x - x1]), xp.stack([y + y0, y + y1, y - y0, y - y1])


def as_corners(rows: Array, xp: Namespace) -> tuple[Array, Array]:
    """Return the x and y of (..., 8) corners, or of the corners of (..., 5) boxes."""
    numbers = columns(rows, xp)
    if len(numbers) == 8:
        return xp.stack(numbers[0::2]), xp.stack(numbers[1::2])
    x, y, w, h, theta = numbers
    return ordered_corners(x, y, xp.where(w < 0, -w, w), xp.where(h < 0, -h, h), theta, xp)


def box_corners(boxes: Array, xp: Namespace = numpy) -> Array:
    """Convert boxes of shape (..., 5) to ordered corners of shape (..., 8)."""
    x, y, w, h, theta = columns(boxes, xp)
    xs, ys = ordered_corners(x, y, abs(w), abs(h), theta, xp)
    return xp.stack([axis[i] for i in range(4) for axis in (xs, ys)], -1)


def _ordered(quad: list[list[float]]) -> list[list[float]]:
    first, *rest = sorted(quad)

    def turn(p: list[float], q: list[float]) -> float:
        return (p[0] - first[0]) * (q[1] - first[1]) - (p[1] - first[1]) * (q[0] - first[0])

    def before(p: list[float], q: list[float]) -> int:
        return int(numpy.sign(turn(p, q)))

    # The sort is stable, so of two corners in line with the first, the nearer stays ahead.
    second, third, fourth = sorted(rest, key=cmp_to_key(before))
    if turn(third, fourth) == 0 and turn(second, fourth) != 0:  # the way back passes the farther one first
        third, fourth = fourth, third
    return [first, second, third, fourth]


def order_corners(quads: Array) -> Array:
    """Order (..., 8) or (..., 4, 2) corners by RSDet's Algorithm 1: leftmost first, then clockwise.

    The y axis points up. The algorithm looks for the diagonal, which a triangle lacks. Sorting by direction
    from the first corner gives the same order on convex quadrilaterals, and one fixed order on all others.
    """
    quads = numpy.array(quads, dtype=numpy.float64, order="C")
    for quad in quads.reshape(-1, 4, 2):
        if numpy.isfinite(quad).all():
            quad[:] = _ordered(quad.tolist())
    return quads
