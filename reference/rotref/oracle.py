"""Exact IoU of rectangles, quadrilaterals and 3D boxes, on Shapely."""

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from rotref.common import as_rows, choose

# In floating point, Shapely's overlay now and then returns nothing for polygons with collinear
# edges. Snapped to a grid it is robust, so each pair is stretched to fill a unit square first.
GRID = 2.0**-42
_SQUARE = np.array([[1.0, 1.0], [-1.0, 1.0], [-1.0, -1.0], [1.0, -1.0]]) / 2


def _rotated(points: NDArray, angle: NDArray) -> NDArray:
    cos, sin = np.cos(angle)[:, None], np.sin(angle)[:, None]
    x, y = points[..., 0], points[..., 1]
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def _rings(a: NDArray, b: NDArray) -> tuple[NDArray, NDArray]:
    """Return the corners of both shapes, relative to a point of b and in axes along b."""
    if a.shape[1] == b.shape[1] == 5:
        centre = _rotated(a[:, None, :2] - b[:, None, :2], -b[:, 4])
        return centre + _rotated(_SQUARE * a[:, None, 2:4], a[:, 4] - b[:, 4]), _SQUARE * b[:, None, 2:4]
    ring_a, ring_b = (
        box.reshape(-1, 4, 2) - b[:, None, :2]
        if box.shape[1] == 8
        else box[:, None, :2] - b[:, None, :2] + _rotated(_SQUARE * box[:, None, 2:4], box[:, 4])
        for box in (a, b)
    )
    x, y = ring_b[np.arange(len(b)), abs(ring_b).sum(2).argmax(1)].T
    return _rotated(ring_a, -np.arctan2(y, x)), _rotated(ring_b, -np.arctan2(y, x))


def _polygons(box: NDArray, ring: NDArray) -> NDArray:
    """Make Shapely polygons. Corners that form an invalid one, such as a bow tie, give their convex hull."""
    polygons = np.asarray(shapely.convex_hull(shapely.linestrings(ring)))
    if box.shape[1] == 8:
        valid = shapely.is_valid(shapely.polygons(box.reshape(-1, 4, 2)))
        polygons[valid] = shapely.make_valid(shapely.polygons(ring[valid]), method="structure")
    return polygons


def _has_area(box: NDArray) -> NDArray[np.bool_]:
    if box.shape[1] == 5:
        return np.asarray(box[:, 2:4].all(1))
    return np.asarray(
        shapely.get_dimensions(shapely.convex_hull(shapely.linestrings(box.reshape(-1, 4, 2)))) == 2
    )


def _bounds(box: NDArray) -> tuple[NDArray, NDArray]:
    if box.shape[-1] == 8:
        corners = box.reshape(-1, 4, 2)
        return corners.min(1), corners.max(1)
    radius = np.hypot(box[:, 2:3], box[:, 3:4]) / 2
    return box[:, :2] - radius, box[:, :2] + radius


def _areas(a: NDArray, b: NDArray) -> NDArray:
    """Return the areas of the overlap, of a and of b, as (3, N).

    Each pair has its own unit. All three areas are 0 if the shapes do not overlap.
    """
    with np.errstate(invalid="ignore"):
        (low, high), (other_low, other_high) = _bounds(a), _bounds(b)
    live = np.flatnonzero(_finite(a, b) & ((low <= other_high) & (other_low <= high)).all(1))
    live = live[_has_area(a[live]) & _has_area(b[live])]
    areas = np.zeros((3, len(a)))
    a, b = a[live], b[live]
    ring_a, ring_b = _rings(a, b)
    # Stretching an axis leaves a ratio of areas as it is.
    extent = np.maximum(abs(ring_a), abs(ring_b)).max(axis=1, keepdims=True).clip(min=1e-300)
    first, second = _polygons(a, ring_a / extent), _polygons(b, ring_b / extent)
    areas[:, live] = shapely.area([shapely.intersection(first, second, grid_size=GRID), first, second])
    areas[0] = areas.min(0)
    return areas


def _finite(a: NDArray, b: NDArray) -> NDArray[np.bool_]:
    return np.isfinite(a).all(1) & np.isfinite(b).all(1)


def _rows(a: ArrayLike, b: ArrayLike, widths: tuple[int, ...]) -> tuple[NDArray, NDArray, tuple[int, ...]]:
    """Broadcast both arguments, and return them as matrices together with the shape of the result."""
    boxes = [np.asarray(as_rows(box), dtype=np.float64) for box in (a, b)]
    for box in boxes:
        if box.ndim == 0 or box.shape[-1] not in widths:
            shapes = " or ".join(f"(..., {width})" for width in widths)
            raise ValueError(f"a and b must have shape {shapes}, not {box.shape}")
    shape = np.broadcast_shapes(*(box.shape[:-1] for box in boxes))
    a, b = (np.broadcast_to(box, (*shape, box.shape[-1])).reshape(-1, box.shape[-1]) for box in boxes)
    return a, b, shape


def _ratio(shared: NDArray, first: NDArray, second: NDArray, mode: str, finite: NDArray) -> NDArray:
    whole = choose("mode", mode, {"iou": first + second - shared, "iof": first})
    return np.divide(shared, whole, out=np.where(finite, 0.0, np.nan), where=finite & (shared > 0))


def skew_iou(a: ArrayLike, b: ArrayLike, mode: str = "iou") -> NDArray[np.float64]:
    """Compute the exact IoU of each box of `a` with the box in the same row of `b`.

    Args:
        a: Boxes of shape (..., 5), or corners of shape (..., 8). The sign of a side is ignored.
        b: Boxes or corners with the same leading shape.
        mode: With "iof", the overlap is divided by the area of `a`, and not by the union.

    Returns:
        One float64 value per row. Two shapes with no area have an IoU of 0.

    Examples:
        >>> rotref.skew_iou([[0, 0, 4, 2, 0]], [[0, 0, 2, 2, 0]])
        array([0.5])
    """
    a, b, shape = _rows(a, b, (5, 8))
    shared, first, second = _areas(a, b)
    return _ratio(shared, first, second, mode, _finite(a, b)).reshape(shape)


def skew_iou_3d(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """Compute the IoU of (..., 7) boxes (cx, cy, cz, w, h, depth, θ) row by row, as `rotloss` does."""
    a, b, shape = _rows(a, b, (7,))
    shared, first, second = _areas(a[:, [0, 1, 3, 4, 6]], b[:, [0, 1, 3, 4, 6]])
    with np.errstate(invalid="ignore"):
        z, own, other = a[:, 2] - b[:, 2], abs(a[:, 5]), abs(b[:, 5])
        height = np.minimum(z + own / 2, other / 2) - np.maximum(z - own / 2, -other / 2)
        return _ratio(shared * height, first * own, second * other, "iou", _finite(a, b)).reshape(shape)


def pairwise_skew_iou(a: ArrayLike, b: ArrayLike, mode: str = "iou") -> NDArray[np.float64]:
    """Compute the (N, M) IoUs of N boxes with M boxes. The arguments are those of `skew_iou`."""
    first, second = (np.asarray(as_rows(boxes)) for boxes in (a, b))
    return skew_iou(first[..., :, None, :], second[..., None, :, :], mode)


def pairwise_skew_iou_3d(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """Compute the (N, M) IoUs of (N, 7) boxes with (M, 7) boxes."""
    return skew_iou_3d(np.asarray(a)[..., :, None, :], np.asarray(b)[..., None, :, :])


def nms(
    boxes: ArrayLike, scores: ArrayLike, threshold: float, groups: ArrayLike | None = None
) -> NDArray[np.int64]:
    """Return the indices that greedy suppression keeps. The arguments are those of `rotloss.nms`."""
    boxes = np.asarray(as_rows(boxes))
    groups = np.zeros(len(boxes)) if groups is None else np.asarray(groups)
    waiting, kept = np.argsort(-np.asarray(scores, dtype=np.float64), kind="stable"), []
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        waiting = waiting[
            ~((skew_iou(boxes[best], boxes[waiting]) > threshold) & (groups[waiting] == groups[best]))
        ]
    return np.array(kept, dtype=np.int64)
