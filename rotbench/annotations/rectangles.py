"""The least-area rectangle around a quadrilateral."""

from itertools import combinations

import numpy as np

from rotbench.annotations.records import Floats

_CHUNK = 8192  # keeps the temporaries in the cache
_ROUNDING = 16 * np.finfo(np.float64).eps
_FROM, _TO = np.array(list(combinations(range(4), 2))).T


def _rectangles(quads: Floats) -> Floats:
    x, y = (np.ascontiguousarray((quads[:, axis::2] - quads[:, axis, None]).T) for axis in (0, 1))
    # The rectangle lies along an edge of the hull, which joins two of the corners whatever their order.
    dx, dy = x[_TO] - x[_FROM], y[_TO] - y[_FROM]
    length = np.sqrt(dx * dx + dy * dy)
    cos = np.divide(dx, length, out=np.ones_like(dx), where=length > 0)
    sin = np.divide(dy, length, out=np.zeros_like(dy), where=length > 0)
    along = x[:, None] * cos + y[:, None] * sin
    across = y[:, None] * cos - x[:, None] * sin
    area = np.ptp(along, axis=0) * np.ptp(across, axis=0)
    # A triangle's edges can tie. Take the longest, so that rounding and corner order do not choose.
    best = np.where(area <= area.min(axis=0) * (1 + 1e-9), length, -1).argmax(axis=0)
    rows = np.arange(len(quads))
    cos, sin, along, across = cos[best, rows], sin[best, rows], along[:, best, rows], across[:, best, rows]

    u, v = ((side.min(axis=0) + side.max(axis=0)) / 2 for side in (along, across))
    w, h = np.ptp(along, axis=0), np.ptp(across, axis=0)
    long, short = np.maximum(w, h), np.minimum(w, h)
    short[short <= _ROUNDING * np.abs(quads).max(axis=1)] = 0  # collinear corners
    theta = np.where(h > w, np.arctan2(cos, -sin), np.arctan2(sin, cos))
    theta = (theta + np.pi / 2) % np.pi - np.pi / 2
    return np.stack(
        [quads[:, 0] + u * cos - v * sin, quads[:, 1] + u * sin + v * cos, long, short, theta], axis=1
    )


def least_area_rectangles(quads: Floats) -> Floats:
    """(N, 8) corners in any order to (N, 5) boxes, with w the long side and theta from -π/2 to π/2."""
    boxes = np.empty((len(quads), 5))
    for start in range(0, len(quads), _CHUNK):
        boxes[start : start + _CHUNK] = _rectangles(quads[start : start + _CHUNK])
    return boxes
