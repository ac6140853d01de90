"""Exact SkewIoU, on Shapely."""

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

# In floating point, Shapely's overlay now and then returns nothing for polygons with collinear
# edges. Snapped to a grid it is robust, so each pair is stretched to fill a unit square first.
GRID = 2.0**-42
_SQUARE = np.array([[1.0, 1.0], [-1.0, 1.0], [-1.0, -1.0], [1.0, -1.0]]) / 2


def _rotated(points: NDArray, angle: NDArray) -> NDArray:
    cos, sin = np.cos(angle)[:, None], np.sin(angle)[:, None]
    x, y = points[..., 0], points[..., 1]
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def _iou(a: NDArray, b: NDArray) -> NDArray:
    """For finite boxes with area, in b's axes. Stretching an axis leaves a ratio of areas as it is."""
    sides_a, sides_b = abs(a[:, None, 2:4]), abs(b[:, None, 2:4])
    ring_a = _rotated(a[:, None, :2] - b[:, None, :2], -b[:, 4]) + _rotated(
        _SQUARE * sides_a, a[:, 4] - b[:, 4]
    )
    extent = np.maximum(abs(ring_a).max(axis=1, keepdims=True), sides_b)
    first, second = (
        shapely.convex_hull(shapely.linestrings(ring / extent)) for ring in (ring_a, _SQUARE * sides_b)
    )
    overlap = shapely.area(shapely.intersection(first, second, grid_size=GRID))
    areas = (sides_a / extent).prod(axis=(1, 2)), (sides_b / extent).prod(axis=(1, 2))
    overlap = np.minimum(overlap, np.minimum(*areas))
    return np.divide(overlap, areas[0] + areas[1] - overlap, out=np.zeros_like(overlap), where=overlap > 0)


def skew_iou(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """The IoU of (..., 5) boxes, row by row. Sides count by their size, and 0/0 is 0."""
    a, b = np.broadcast_arrays(np.asarray(a, dtype=np.float64), np.asarray(b, dtype=np.float64))
    if a.shape[-1:] != (5,):
        raise ValueError(f"a and b must have shape (..., 5), not {a.shape}")
    finite = np.isfinite(a).all(-1) & np.isfinite(b).all(-1)
    with np.errstate(invalid="ignore"):
        reach = (np.hypot(a[..., 2], a[..., 3]) + np.hypot(b[..., 2], b[..., 3])) / 2
        near = np.hypot(a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]) < reach
    live = finite & near & a[..., 2:4].all(-1) & b[..., 2:4].all(-1)
    iou = np.where(finite, 0.0, np.nan)
    iou[live] = _iou(a[live], b[live])
    return iou


def pairwise_skew_iou(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """The IoU of each of N boxes with each of M."""
    return skew_iou(np.asarray(a)[..., :, None, :], np.asarray(b)[..., None, :, :])


def nms(
    boxes: ArrayLike, scores: ArrayLike, threshold: float, groups: ArrayLike | None = None
) -> NDArray[np.int64]:
    """Greedy suppression: keep the best box, drop those of its group that overlap it too much, and repeat."""
    boxes = np.asarray(boxes)
    groups = np.zeros(len(boxes)) if groups is None else np.asarray(groups)
    waiting, kept = np.argsort(-np.asarray(scores, dtype=np.float64), kind="stable"), []
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        waiting = waiting[
            ~((skew_iou(boxes[best], boxes[waiting]) > threshold) & (groups[waiting] == groups[best]))
        ]
    return np.array(kept, dtype=np.int64)
