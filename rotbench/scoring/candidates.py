"""The pairs of a detection and a label whose IoU could be above 1/2, found without looking at the others.

Such a detection covers more than half of the label, and so of one of the label's convex parts. A strip
that holds more than half of a convex shape passes within a sixth of its own width of that shape's centroid.
So labels are points in a tree, and a detection looks in its own rectangle, made a third larger.
Unlike upright bounds, that also parts thin diagonal boxes.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from numpy.typing import NDArray

from rotbench.annotations.records import Floats
from rotloss.cpu import jobs

Indices = NDArray[np.intp]

PAIRS_AT_A_TIME = 1 << 13
_REACH = 0.67  # from the middle of a detection's rectangle, in its sides; a little over 1/2 + 1/6
_AREAS = 2.001  # the greatest ratio of two areas
_ROUNDING = 1e-14  # of a position, relative to its distance from the origin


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


@cache
def _search() -> Any:
    def worker(job: Any) -> None:
        leaves, capacity, width = job.leaves, job.capacity, job.width
        tree = carray(jobs.pointer(job.tree), (2 * leaves, 6), np.float64)
        boxes = carray(jobs.pointer(job.boxes), (job.count, width), np.float64)
        axes = carray(jobs.pointer(job.axes), (2, job.count), np.float64)  # cos and sin, of rectangles
        groups = carray(jobs.pointer(job.groups), job.count, np.intp)
        starts = carray(jobs.pointer(job.starts), job.group_count + 1, np.intp)
        pairs = carray(jobs.pointer(job.pairs), (2, capacity), np.int64)
        stack = carray(jobs.pointer(job.stack), 256, np.int64)
        state = carray(jobs.pointer(job.state), 2, np.int64)
        i, found = state[0], 0
        while i < job.count and found + starts[groups[i] + 1] - starts[groups[i]] <= capacity:
            # A rectangle around the detection: it spans left to right along (ux, uy), and low to high across.
            x0, y0 = boxes[i, 0], boxes[i, 1]
            if width == 5:
                ux, uy, right, high = axes[0, i], axes[1, i], abs(boxes[i, 2]) / 2, abs(boxes[i, 3]) / 2
                left, low, least = -right, -high, 4 * right * high / _AREAS
            else:
                ux = uy = left = right = low = high = 0.0
                for k in range(0, 8, 2):  # the longest edge
                    dx, dy = boxes[i, k] - boxes[i, (k + 2) & 7], boxes[i, k + 1] - boxes[i, (k + 3) & 7]
                    if dx * dx + dy * dy > ux * ux + uy * uy:
                        ux, uy = dx, dy
                for k in range(2, 8, 2):
                    dx, dy = boxes[i, k] - x0, boxes[i, k + 1] - y0
                    left, right = min(left, dx * ux + dy * uy), max(right, dx * ux + dy * uy)
                    low, high = min(low, dy * ux - dx * uy), max(high, dy * ux - dx * uy)
                dx, dy = boxes[i, 6] - boxes[i, 2], boxes[i, 7] - boxes[i, 3]
                least = abs((boxes[i, 4] - x0) * dy - (boxes[i, 5] - y0) * dx) / (2 * _AREAS)
            largest = _AREAS * (right - left) * (high - low) / (ux * ux + uy * uy)
            slack = _ROUNDING * (abs(x0) + abs(y0)) * (abs(ux) + abs(uy))
            along, across = _REACH * (right - left) + slack, _REACH * (high - low) + slack
            # Start from the fewest nodes that hold the labels of its image and class.
            start, stop, depth = starts[groups[i]] + leaves, starts[groups[i] + 1] + leaves, 0
            while start < stop:
                stack[depth] = start
                depth += start & 1
                stack[depth] = stop - 1
                depth += stop & 1
                start, stop = (start + 1) >> 1, stop >> 1
            while depth:
                depth -= 1
                node = stack[depth]
                half_x, half_y = (tree[node, 3] - tree[node, 0]) / 2, (tree[node, 4] - tree[node, 1]) / 2
                dx, dy = tree[node, 0] - x0 + half_x, tree[node, 1] - y0 + half_y
                u, v = abs(dx * ux + dy * uy - (left + right) / 2), abs(dy * ux - dx * uy - (low + high) / 2)
                near = (u <= along + half_x * abs(ux) + half_y * abs(uy)) & (
                    v <= across + half_x * abs(uy) + half_y * abs(ux)
                )
                if near & (tree[node, 2] < largest) & (tree[node, 5] > least):
                    if node < leaves:
                        stack[depth], stack[depth + 1] = 2 * node, 2 * node + 1
                        depth += 2
                    else:
                        pairs[0, found], pairs[1, found] = i, node - leaves
                        found += 1
            i += 1
        state[0], state[1] = i, found

    fields = "tree boxes axes groups starts pairs stack state leaves group_count count width capacity"
    return jobs.compile_worker(worker, jobs.Layout(fields))


def candidates(
    boxes: Floats, groups: Indices, label_boxes: Floats, label_groups: Indices
) -> Iterator[tuple[Indices, Indices, int]]:
    """Batches of (detections, labels of the same group, how many detections are done).

    Groups are numbered from 0. A detection's pairs are in one batch.
    Of identical labels only the first is listed.
    """
    labels, points = _convex_parts(label_boxes)
    order = np.lexsort((points[2], _z_order(points[0], points[1]), label_groups[labels]))
    rows = np.column_stack([points.T, label_groups[labels], label_boxes[labels]])[order]
    order = order[np.diff(rows, axis=0, prepend=np.nan).any(1)]
    labels, tree = labels[order], _tree(points[:, order])
    sizes = np.bincount(label_groups[labels], minlength=groups.max(initial=0) + 1)
    starts = np.append(0, sizes.cumsum())  # of each group's leaves

    pairs = np.empty((2, PAIRS_AT_A_TIME + sizes.max()), np.int64)
    stack, state = np.empty(256, np.int64), np.zeros(2, np.int64)
    axes = np.empty((2, len(boxes) if boxes.shape[1] == 5 else 0))
    for row, function in zip(axes, (torch.cos, torch.sin), strict=True):  # NumPy's are not vectorised
        function(torch.tensor(boxes[: len(row), 4]), out=torch.from_numpy(row))
    arrays = [
        np.ascontiguousarray(array) for array in (tree, boxes, axes, groups, starts, pairs, stack, state)
    ]
    search, addresses = _search(), [array.ctypes.data for array in arrays]
    while state[0] < len(boxes):
        search(search.job(*addresses, len(labels), len(sizes), *boxes.shape, pairs.shape[1]))
        yield pairs[0, : state[1]], labels[pairs[1, : state[1]]], int(state[0])
