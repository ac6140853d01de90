"""The marginalised GIoU (Le et al. 2025): GIoU in one dimension, along the normals of both boxes."""

from functools import reduce

import numpy

from rotref.common import Array, Namespace, make_pair
from rotref.corners import as_corners, ordered_corners


def _giou(own: Array, goal: Array, xp: Namespace) -> Array:
    """Compute the GIoU of the intervals that two sets of points span.

    Two coinciding points count as a match.
    """
    (low, high), (Low, High) = ((reduce(xp.minimum, x), reduce(xp.maximum, x)) for x in (own, goal))
    # The overlap, or minus the gap: overlap/union − (hull − union)/hull is this over the hull in both cases.
    shared = xp.minimum(high, High) - xp.maximum(low, Low)
    hull = xp.maximum(high, High) - xp.minimum(low, Low)
    return xp.where(hull == 0, 1.0, shared / xp.where(hull == 0, 1.0, hull))


def mgiou_loss(
    pred: Array, target: Array, *, anchor: Array = None, held: Array = None, xp: Namespace = numpy
) -> Array:
    """Compute (1 − the mean GIoU)/2 along the normals of the two edges at each box's first corner."""
    if numpy.shape(pred)[-1] == numpy.shape(target)[-1] == 5:
        p = make_pair(pred, target, held, xp)
        own, goal = (
            ordered_corners(p.x, p.y, p.w, p.h, p.theta, xp),
            ordered_corners(0.0, 0.0, p.W, p.H, p.Theta, xp),
        )
        normals = [n for t in (p.theta, p.Theta) for n in ((xp.cos(t), xp.sin(t)), (-xp.sin(t), xp.cos(t)))]
    else:
        own, goal = as_corners(pred, xp), as_corners(target, xp)
        normals = [(ys[0] - ys[i], xs[i] - xs[0]) for xs, ys in (own, goal) for i in (1, 3)]
    gious = [_giou(own[0] * x + own[1] * y, goal[0] * x + goal[1] * y, xp) for x, y in normals]
    return (1 - sum(gious) / 4) / 2
