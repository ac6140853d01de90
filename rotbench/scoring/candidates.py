"""The pairs of a detection and a label whose IoU could be above 1/2, found without looking at the others.

Such a detection covers more than half of the label, and so of one of the label's convex parts. A strip
that holds more than half of a convex shape passes within a sixth of its own width of that shape's centroid.
So labels are points in a tree, and a detection looks in its own rectangle, made a third larger.
Unlike upright bounds, that also parts thin diagonal boxes.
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
    """The x and the y, each (4, N)."""
    columns = np.ascontiguousarray(quads.T)
    return columns[0::2], columns[1::2]


def turn_products(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Their difference is twice the signed area of the triangle of each corner and its neighbours."""
    dx, dy = (np.diff(z[[3, 0, 1, 2, 3, 0]], axis=0) for z in (x, y))
    return dx[:4] * dy[1:], dy[:4] * dx[1:]


def _convex_parts(boxes: Floats) -> tuple[Indices, Floats]:
    """Each part's box, and as (3, M) its centroid and the area of that whole box."""
    if boxes.shape[1] == 5:
        return np.arange(len(boxes)), np.stack([boxes[:, 0], boxes[:, 1], abs(boxes[:, 2] * boxes[:, 3])])
    x, y = corners_of(boxes)
    turns = np.subtract(*turn_products(x, y))
    centroids = np.stack([(z.sum(0) - z[[2, 3, 0, 1]]) / 3 for z in (x, y)])
    sizes, signs = abs(turns), np.sign(turns)
    # The four triangles cover the hull twice.
    total = sizes.sum(0)
    parts = np.vstack([(centroids * sizes).sum(1) / np.maximum(total, 1e-300), total / 4])
    # A dented one is made of the triangles at the two corners next to its dent.
    dented = np.flatnonzero(signs.prod(0) < 0)
    dent = (signs[:, dented] * signs[:, dented].sum(0)).argmin(0)
    area = abs(turns[:, dented].sum(0)) / 4
    parts[:, dented], others = (np.vstack([centroids[:, (dent + k) % 4, dented], area]) for k in (1, 3))
    return np.append(np.arange(len(boxes)), dented), np.hstack([parts, others])


def _z_order(x: Floats, y: Floats) -> NDArray[np.int64]:
    """Close numbers for close points: the bits of their ranks along x and y, interleaved."""
    code = np.stack([np.unique(z, return_inverse=True)[1] for z in (x, y)]).astype(np.int64)
    for shift in (16, 8, 4, 2, 1):
        code = (code | code << shift) & (2**64 - 1) // (2**shift + 1)
    return code[0] << 1 | code[1]


def _tree(points: Floats) -> Floats:
    """Row i has the least x, y and area of rows 2i and 2i + 1, then the greatest. The points come last."""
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
    """Batches of (detections, labels of the same group, how many detections are done).

    Groups are numbered from 0. A detection's pairs are in one batch.
    With `distinct`, only the first of several identical labels is listed.
    """
    labels, points = _convex_parts(label_boxes)
    order = np.lexsort((points[2], _z_order(points[0], points[1]), label_groups[labels]))
    if distinct:
        rows = np.column_stack([points.T, label_groups[labels], label_boxes[labels]])[order]
        order = order[np.diff(rows, axis=0, prepend=np.nan).any(1)]
    labels, tree = labels[order], _tree(points[:, order])
    sizes = np.bincount(label_groups[labels], minlength=groups.max(initial=0) + 1)
    starts = np.append(0, sizes.cumsum())  # of each group's leaves

    pairs = np.empty((2, PAIRS_AT_A_TIME + sizes.max()), np.int64)
    state = np.zeros(2, np.int64)
    axes = np.empty((2, len(boxes) if boxes.shape[1] == 5 else 0))
    for row, function in zip(axes, (torch.cos, torch.sin), strict=True):  # NumPy's are not vectorised
        function(torch.tensor(boxes[: len(row), 4]), out=torch.from_numpy(row))
    arrays = [np.ascontiguousarray(array) for array in (tree, boxes, axes, groups, starts, pairs, state)]
    search, addresses = search_worker(boxes.shape[1]), [array.ctypes.data for array in arrays]
    while state[0] < len(boxes):
        search.function(search.job(*addresses, len(labels), len(boxes), pairs.shape[1]))
        yield pairs[0, : state[1]], labels[pairs[1, : state[1]]], int(state[0])
