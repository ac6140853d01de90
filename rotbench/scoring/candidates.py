"""Find the pairs of a detection and a label whose IoU could exceed 1/2, without testing all pairs.

A detection with such an IoU covers more than half of the label, and therefore more than half of one of the
label's convex parts. If a strip holds more than half of a convex shape, the shape's centroid lies within a
sixth of the strip's width from the strip. So the labels' centroids are stored in a tree, and each detection
searches its own rectangle, enlarged by a third. Unlike a search by upright bounds, this also separates thin
diagonal boxes.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from rotbench.annotations.records import Floats
from rotbench.scoring.tree_search import search_worker

Indices = NDArray[np.intp]

PAIRS_AT_A_TIME = 1 << 13


def corners_of(quads: Floats) -> tuple[Floats, Floats]:
    """Return the x and the y coordinates of (N, 8) corners, each with shape (4, N)."""
    columns = np.ascontiguousarray(quads.T)
    return columns[0::2], columns[1::2]


def turn_products(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return the two terms of the cross product of the edges that meet at each corner.

    Their difference is twice the signed area of the triangle that the corner forms with its neighbours.
    """
    dx, dy = (np.diff(z[[3, 0, 1, 2, 3, 0]], axis=0) for z in (x, y))
    return dx[:4] * dy[1:], dy[:4] * dx[1:]


def _convex_parts(boxes: Floats) -> tuple[Indices, Floats]:
    """Split boxes into M convex parts.

    Return the index of each part's box, and a (3, M) array of the part's centroid and the whole box's area.
    """
    if boxes.shape[1] == 5:
        return np.arange(len(boxes)), np.stack([boxes[:, 0], boxes[:, 1], abs(boxes[:, 2] * boxes[:, 3])])
    x, y = corners_of(boxes)
    turns = np.subtract(*turn_products(x, y))
    centroids = np.stack([(z.sum(0) - z[[2, 3, 0, 1]]) / 3 for z in (x, y)])
    sizes, signs = abs(turns), np.sign(turns)
    # The four triangles cover the hull twice.
    total = sizes.sum(0)
    parts = np.vstack([(centroids * sizes).sum(1) / np.maximum(total, 1e-300), total / 4])
    # A concave quadrilateral consists of the triangles at the two corners next to its concave corner.
    dented = np.flatnonzero(signs.prod(0) < 0)
    dent = (signs[:, dented] * signs[:, dented].sum(0)).argmin(0)
    area = abs(turns[:, dented].sum(0)) / 4
    parts[:, dented], others = (np.vstack([centroids[:, (dent + k) % 4, dented], area]) for k in (1, 3))
    return np.append(np.arange(len(boxes)), dented), np.hstack([parts, others])


def _z_order(x: Floats, y: Floats) -> NDArray[np.int64]:
    """Return Morton codes, which interleave the bits of the points' ranks along x and along y."""
    code = np.stack([np.unique(z, return_inverse=True)[1] for z in (x, y)]).astype(np.int64)
    for shift in (16, 8, 4, 2, 1):
        code = (code | code << shift) & (2**64 - 1) // (2**shift + 1)
    return code[0] << 1 | code[1]


def _tree(points: Floats) -> Floats:
    """Build a binary tree of bounds over the points, whose leaves are the last rows.

    Row i holds the minimum x, y and area of rows 2i and 2i + 1, followed by the maximum x, y and area.
    """
    count = points.shape[1]
    tree = np.empty((2 * count, 6))
    tree[count:] = np.vstack([points, -points]).T
    while count > 1:
        start = (count + 1) // 2
        tree[start:count] = np.minimum(tree[2 * start : 2 * count : 2], tree[2 * start + 1 : 2 * count : 2])
        count = start
    tree[:1] = 0  # unused
    return tree * [1, 1, 1, -1, -1, -1]


def candidates(
    boxes: Floats, groups: Indices, label_boxes: Floats, label_groups: Indices, distinct: bool = True
) -> Iterator[tuple[Indices, Indices, int]]:
    """Yield batches of (detection indices, label indices, number of detections done).

    Only a detection and a label of the same group are paired, and groups are numbered from 0. All pairs of
    one
    detection are in the same batch. With `distinct`, only the first of several identical labels is listed.
    """
    labels, points = _convex_parts(label_boxes)
    order = np.lexsort((points[2], _z_order(points[0], points[1]), label_groups[labels]))
    if distinct:
        rows = np.column_stack([points.T, label_groups[labels], label_boxes[labels]])[order]
        order = order[np.diff(rows, axis=0, prepend=np.nan).any(1)]
    labels, tree = labels[order], _tree(points[:, order])
    sizes = np.bincount(label_groups[labels], minlength=groups.max(initial=0) + 1)
    starts = np.append(0, sizes.cumsum())  # the first leaf of each group

    pairs = np.empty((2, PAIRS_AT_A_TIME + sizes.max()), np.int64)
    state = np.zeros(2, np.int64)
    axes = np.empty((2, len(boxes) if boxes.shape[1] == 5 else 0))
    for row, function in zip(axes, (torch.cos, torch.sin), strict=True):  # faster than NumPy's functions
        function(torch.tensor(boxes[: len(row), 4]), out=torch.from_numpy(row))
    arrays = [np.ascontiguousarray(array) for array in (tree, boxes, axes, groups, starts, pairs, state)]
    search, addresses = search_worker(boxes.shape[1]), [array.ctypes.data for array in arrays]
    while state[0] < len(boxes):
        search.function(search.job(*addresses, len(labels), len(boxes), pairs.shape[1]))
        yield pairs[0, : state[1]], labels[pairs[1, : state[1]]], int(state[0])
