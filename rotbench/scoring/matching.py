"""For each detection, the label that it overlaps most.

A Shapely intersection costs about as much as a hundred bounds in NumPy, so bounds discard most pairs first.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from rotbench.annotations.records import Floats
from rotbench.annotations.rectangles import least_area_rectangles

Indices = NDArray[np.intp]

_MAX_PAIRS = 4_000_000  # held at a time, were each detection to touch every label of its image
_MAX_DETECTIONS = 50_000
_SLACK = 1 + 1e-6  # rounding must not put a bound below the area that it bounds


class _Shapes(NamedTuple):
    polygons: np.ndarray
    area: Floats
    frame: Floats  # (6, N), of the rectangle around each: cx, cy, half w, half h, cos, sin


def _shapes(quads: Floats) -> _Shapes:
    polygons = np.asarray(shapely.polygons(quads.reshape(-1, 4, 2)))
    invalid = ~shapely.is_valid(polygons)
    polygons[invalid] = shapely.convex_hull(polygons[invalid])
    x, y, w, h, theta = least_area_rectangles(quads).T
    return _Shapes(
        polygons, shapely.area(polygons), np.stack([x, y, w / 2, h / 2, np.cos(theta), np.sin(theta)])
    )


def _overlap_in_axes(a: Floats, b: Floats) -> Floats:
    """The area that rectangle a shares with the rectangle around b that has a's axes."""
    (ax, ay, aw, ah, ac, as_), (bx, by, bw, bh, bc, bs) = a, b
    cos, sin = np.abs(ac * bc + as_ * bs), np.abs(ac * bs - as_ * bc)
    dx, dy = bx - ax, by - ay

    def shared(half: Floats, other: Floats, offset: Floats) -> Floats:
        return np.maximum(np.minimum(half, offset + other) - np.maximum(-half, offset - other), 0)

    return shared(aw, bw * cos + bh * sin, dx * ac + dy * as_) * shared(
        ah, bw * sin + bh * cos, dy * ac - dx * as_
    )


def _intersection(a: np.ndarray, b: np.ndarray, most: Floats) -> Floats:
    area = shapely.area(shapely.intersection(a, b))
    # With edges that are collinear up to rounding, plain Shapely can return nothing or a whole polygon.
    # On a grid it does not, but takes over three times as long.
    for i in np.flatnonzero((area == 0) | (area > most)):
        grid = 1e-12 * np.abs(shapely.bounds(a[i])).max()
        area[i] = shapely.intersection(a[i], b[i], grid_size=grid).area
    return area


def _best(found: _Shapes, true: _Shapes, i: Indices, j: Indices, floor: float) -> tuple[Indices, Floats]:
    """Among the pairs (found[i], true[j])."""
    most = np.minimum(found.area[i], true.area[j]) * _SLACK
    for flip in (1, -1):
        keep = most * (1 + floor) > floor * (found.area[i] + true.area[j])
        i, j = i[keep], j[keep]
        most = np.minimum(
            most[keep], _overlap_in_axes(*(found.frame[:, i], true.frame[:, j])[::flip]) * _SLACK
        )
    total = found.area[i] + true.area[j]
    bound = most / (total - most)
    iou, best_iou = np.zeros(len(i)), np.zeros(len(found.area))

    def measure(pairs: Indices) -> None:
        pairs = pairs[bound[pairs] > np.maximum(floor, best_iou[i[pairs]])]
        shared = _intersection(found.polygons[i[pairs]], true.polygons[j[pairs]], most[pairs])
        iou[pairs] = shared / (total[pairs] - shared)
        np.maximum.at(best_iou, i[pairs], iou[pairs])

    # Each detection's most promising label comes first, and usually rules out the others.
    order = np.lexsort((-bound, i))
    first = np.diff(i[order], prepend=-1) > 0
    measure(order[first])
    measure(order[~first])
    best = np.full(len(found.area), len(true.area))
    wins = iou == best_iou[i]
    np.minimum.at(best, i[wins], j[wins])  # of equal labels the first, as in DOTA's script
    return best, best_iou


def _envelopes(quads: Floats, images: Indices, left: float, right: float) -> np.ndarray:
    """The images are laid side by side, so that one tree serves them all."""
    x = quads[:, 0::2].clip(left, right) + (images * 2 * (right - left + 1))[:, None]
    return shapely.box(x.min(axis=1), quads[:, 1::2].min(axis=1), x.max(axis=1), quads[:, 1::2].max(axis=1))


def _batches(pairs_at_most: Indices) -> Iterator[slice]:
    reach = np.cumsum(np.maximum(pairs_at_most, _MAX_PAIRS // _MAX_DETECTIONS))
    start = 0
    while start < len(reach):
        stop = int(np.searchsorted(reach, reach[start] + _MAX_PAIRS))
        yield slice(start, stop)
        start = stop


def best_labels(
    quads: Floats, images: Indices, label_quads: Floats, label_images: Indices, floor: float
) -> Iterator[tuple[Indices, Floats]]:
    """For one run of detections after another, each one's best label in its image and their IoU.

    An IoU that is not above `floor` may be understated, and its label means nothing. There must be a label.
    """
    true = _shapes(label_quads)
    extent = label_quads[:, 0::2].min(), label_quads[:, 0::2].max()
    tree = shapely.STRtree(_envelopes(label_quads, label_images, *extent))
    labels_in = np.bincount(label_images, minlength=images.max(initial=0) + 1)
    largest = np.zeros(len(labels_in))
    np.maximum.at(largest, label_images, true.area)
    for batch in _batches(labels_in[images]):
        found = _shapes(quads[batch])
        # An untrained detector's huge boxes touch every label and can match none.
        live = np.flatnonzero(found.area * floor < largest[images[batch]])
        i, j = tree.query(_envelopes(quads[batch][live], images[batch][live], *extent))
        yield _best(found, true, live[i], j, floor)
