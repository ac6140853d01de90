"""Convert between boxes, corners and polygons, and test whether rows of numbers look like boxes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rotbench.errors import InputError
from rotref.corners import box_corners

FULL_TURN = 2 * math.pi + 0.02  # with room for rounding
MAX_HULL_POINTS = 2048
_MOST_OF_A_DIAGONAL = 0.85
# This matrix maps x1, y1 … x4, y4 to the x and y of the two sides that meet at each corner.
_TRIANGLE_SIDES = np.concatenate(
    [np.kron(np.roll(np.eye(4), step, axis=1) - np.eye(4), axis) for step in (1, -1) for axis in np.eye(2)]
)


def upright_corners(left: float, top: float, right: float, bottom: float) -> list[float]:
    return [left, top, right, top, right, bottom, left, bottom]


def as_corners(shapes: NDArray) -> NDArray:
    """Convert (N, 8) rows, each of which is four corners or a box padded with NaN, to corners."""
    is_box = np.isnan(shapes[:, 7])
    if is_box.any():
        shapes = shapes.copy()
        shapes[is_box] = box_corners(shapes[is_box, :5])
    return shapes


def as_boxes(shapes: NDArray) -> NDArray:
    """Convert (N, 8) rows to (N, 5) boxes. Corners become their least-area rectangle; boxes are kept."""
    boxes, is_quad = shapes[:, :5].copy(), ~np.isnan(shapes[:, 7])
    if is_quad.any():
        from rotloss.conventions import convert  # here, since it loads PyTorch

        boxes[is_quad] = convert(shapes[is_quad], "corners", "le90")
    return boxes


def boxes_around(polygons: Sequence[NDArray], where: object) -> NDArray:
    """Return the least-area rectangle around each (K, 2) array of points. `where` is used in errors."""
    import shapely
    import torch

    from rotloss.conventions import convert
    from rotloss.rectangles import least_area_rectangles

    owners = np.repeat(np.arange(len(polygons)), [len(points) for points in polygons])
    hulls = shapely.convex_hull(shapely.linestrings(np.concatenate(polygons), indices=owners))
    points, counts = shapely.get_coordinates(hulls), shapely.get_num_coordinates(hulls)
    if counts.max() > MAX_HULL_POINTS + 1:  # a ring repeats its first point
        raise InputError(f"{where}: a polygon's hull has more than the limit of {MAX_HULL_POINTS:,} corners")
    starts, boxes = np.cumsum(counts) - counts, np.empty((len(polygons), 5))
    for count in np.unique(counts):
        rows = np.flatnonzero(counts == count)
        boxes[rows] = least_area_rectangles(torch.from_numpy(points[starts[rows, None] + np.arange(count)]))
    return convert(boxes, "radians", "le90")


def is_degenerate(boxes: NDArray) -> NDArray[np.bool_]:
    """Return whether each box has a side that is negative, zero, or so short that the losses clamp it."""
    return boxes[:, 2:4].min(axis=1) <= 1e-6 * boxes[:, 2:4].max(axis=1)


def is_plausible(shapes: NDArray) -> NDArray[np.bool_]:
    """Return whether each row could be an object's box. Columns with another meaning seldom pass.

    A box is plausible if its sides are positive and its angle is within a full turn. Four corners, in any
    order, are plausible if two diagonals cross well away from their ends.
    """
    if shapes.shape[1] == 5:
        return ~is_degenerate(shapes) & (np.abs(shapes[:, 4]) <= FULL_TURN)
    # Any three corners form a triangle. If the diagonals cross at a fraction s of one diagonal's length, two
    # triangles have s and 1 − s of the area. If the outline is concave, one triangle has all of the area.
    ax, ay, bx, by = (_TRIANGLE_SIDES @ shapes.T).reshape(4, 4, -1)
    triangles = np.abs(ax * by - ay * bx)
    return triangles.max(axis=0) < _MOST_OF_A_DIAGONAL / 2 * triangles.sum(axis=0)


def _share_of_rectangles(points: NDArray) -> float:
    """Return the share of (N, 4, 2) outlines whose diagonals have the same midpoint and length."""
    a, b, c, d = (points[..., 0] + 1j * points[..., 1]).T
    return float(np.mean(abs(a + c - b - d) + abs(abs(a - c) - abs(b - d)) < 0.1 * abs(a - c)))


def has_xs_first(shapes: NDArray) -> bool:
    """Return whether the rows form rectangles only when they are read as x1 … x4 y1 … y4."""
    rows = shapes[:100]
    if rows.shape[1] != 8 or not len(rows):
        return False
    xs_first, in_pairs = rows.reshape(-1, 2, 4).swapaxes(1, 2), rows.reshape(-1, 4, 2)
    return _share_of_rectangles(xs_first) > 0.5 and _share_of_rectangles(in_pairs) < 0.5


def are_fractions(corners: NDArray, margin: float = 1) -> bool:
    """Return whether the corners look like fractions of the image's size.

    A box may extend beyond the image, so values up to `margin` outside [0, 1] are accepted.
    """
    inside = corners.size > 0 and corners.max() <= 1 + margin and -margin <= corners.min()
    return bool(inside and (corners % 1).any())
