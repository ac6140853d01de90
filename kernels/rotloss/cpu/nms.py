"""The launcher for greedy suppression.

Neighbours are packed together and their bounds merged into a tree, so that a kept box meets only
the boxes that it touches. Those pairs are queued, and judged a full vector at a time.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from rotloss.cpu import jobs, lanes
from rotloss.cpu.lanes import LANES
from rotloss.formula import op
from rotloss.formula.kernel import Kernel
from rotloss.formula.pairwise import plan
from rotloss.formula.program import Program, record

_LAYOUT = jobs.Layout("boxes tree children places marks stack queue rows count nodes", "threshold")
# The tree's rows: the least x, y and group below a node; the greatest; and the worst rank.
_RANK = 6
_FREE, _QUEUED, _DROPPED = 0, 1, 2


def _touching() -> Program:
    """Of a box's row of the tree and a node's: whether anything below the node could lose to the box."""
    box, node = op.inputs(7, "float64"), op.inputs(7, "float64")
    touches = box[_RANK] < node[_RANK]
    for axis in range(3):
        touches = touches & (box[axis] <= node[axis + 3]) & (node[axis] <= box[axis + 3])
    return record([*box, *node], [op.where(touches, op.constant(1, "float64"), 0)])


@cache
def _compiled(kernel: Kernel) -> Any:
    first, second, value, touching = map(lanes.register, (*plan(kernel).value, _touching()))
    form = lanes.form_of("float64")

    def worker(job: Any) -> None:
        count, nodes, threshold, flat = job.count, job.nodes, job.threshold, (job.tree, 1, 1)
        boxes = carray(jobs.pointer(job.boxes), (count, 5), np.float64)
        tree = carray(jobs.pointer(job.tree), (7, nodes), np.float64)
        rows = carray(jobs.pointer(job.rows), (2 * LANES, 5), np.float64)
        children = carray(jobs.pointer(job.children), nodes, np.int64)
        places = carray(jobs.pointer(job.places), count, np.int64)
        marks = carray(jobs.pointer(job.marks), count, np.int64)
        stack = carray(jobs.pointer(job.stack), nodes, np.int64)
        queue = carray(jobs.pointer(job.queue), 2 * (count + LANES), np.int64)  # winner, rival, winner, ...
        queued = 0
        for rank in range(count):
            i = places[rank]
            while queued >= LANES or (queued > 0 and marks[i] == _QUEUED):
                size = LANES if queued > LANES else queued
                queued -= size
                for lane in range(size):
                    for column in range(5):
                        rows[lane, column] = boxes[queue[2 * (queued + lane)], column]
                        rows[LANES + lane, column] = boxes[queue[2 * (queued + lane) + 1], column]
                winners = lanes.apply(first, (lanes.load((job.rows, 5, 1), 0, LANES, 5, form),))
                rivals = lanes.apply(second, (lanes.load((job.rows, 5, 1), LANES, LANES, 5, form),))
                overlaps = lanes.apply(value, (winners, rivals))
                for lane in range(size):
                    if lanes.item(overlaps, lane) > threshold:
                        j = queue[2 * (queued + lane) + 1]
                        marks[j], tree[_RANK, j] = _DROPPED, -1.0
            if marks[i] == _DROPPED:
                continue
            bounds = (tree[0, i], tree[1, i], tree[2, i], tree[3, i], tree[4, i], tree[5, i], tree[6, i])
            own, area = lanes.repeated(bounds, 7, form), abs(boxes[i, 2] * boxes[i, 3])
            stack[0], depth = nodes - LANES, 1
            while depth:
                depth -= 1
                at = stack[depth]
                left, top = lanes.load(flat, at, LANES, 1, form), lanes.load(flat, at + nodes, LANES, 1, form)
                low = lanes.load(flat, at + 2 * nodes, LANES, 1, form)
                right = lanes.load(flat, at + 3 * nodes, LANES, 1, form)
                bottom = lanes.load(flat, at + 4 * nodes, LANES, 1, form)
                high = lanes.load(flat, at + 5 * nodes, LANES, 1, form)
                worst = lanes.load(flat, at + 6 * nodes, LANES, 1, form)
                hits = lanes.nonzero(lanes.apply(touching, (own, left, top, low, right, bottom, high, worst)))
                while hits:
                    j = at + trailing_zeros(hits)
                    hits &= hits - 1
                    if j >= count:
                        stack[depth] = children[j]
                        depth += 1
                        continue
                    # The overlap is no more than either box, nor than that of their bounds.
                    width = min(bounds[3], tree[3, j]) - max(bounds[0], tree[0, j])
                    height = min(bounds[4], tree[4, j]) - max(bounds[1], tree[1, j])
                    other = abs(boxes[j, 2] * boxes[j, 3])
                    if min(width * height, min(area, other)) * (1.001 + threshold) >= threshold * (
                        area + other
                    ):
                        queue[2 * queued], queue[2 * queued + 1], marks[j] = i, j, _QUEUED
                        queued += 1

    return jobs.compile_worker(worker, _LAYOUT)


def _packing(boxes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """An order with neighbours together: by group, then in upright strips, then down each strip."""
    count = len(boxes)
    position = np.empty((2, count), np.int64)
    for axis in (0, 1):
        position[axis, np.argsort(boxes[:, axis])] = np.arange(count)
    strips = int(np.sqrt(count / (groups.max() + 1) / LANES) / 2) + 1
    return np.argsort((groups * strips + position[0] * strips // count) * count + position[1])


def _tree(leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The levels from the leaves up, padded to whole vectors with NaN; and where nodes' children start."""
    levels, children, start = [], [np.zeros(-(-leaves.shape[1] // LANES) * LANES, np.int64)], 0
    while True:
        level = np.full((7, len(children[-1])), np.nan)
        level[:, : leaves.shape[1]] = leaves
        levels.append(level)
        starts = np.arange(0, level.shape[1], LANES)
        if len(starts) == 1:
            return np.concatenate(levels, axis=1), np.concatenate(children)
        leaves = np.concatenate(
            [np.fmin.reduceat(level[:3], starts, 1), np.fmax.reduceat(level[3:], starts, 1)]
        )
        children.append(start + LANES * np.arange(-(-len(starts) // LANES) * LANES))
        start += level.shape[1]


def launch(kernel: Kernel, ranked: Tensor, ranked_groups: Tensor | None, threshold: float) -> Tensor:
    """Which of some float64 boxes, best first, are kept. Groups are numbered from 0."""
    count = len(ranked)
    groups = np.zeros(count, np.int64) if ranked_groups is None else ranked_groups.numpy()
    ranks = _packing(ranked.numpy(), groups)
    places = np.empty(count, np.int64)
    places[ranks] = np.arange(count)
    boxes, groups = ranked.numpy().take(ranks, 0), groups[ranks]
    x, y, w, h, theta = boxes.T
    with np.errstate(invalid="ignore", over="ignore"):
        slope = abs(np.tan(theta))  # NumPy vectorises this, and not a float64 sine
        half_cos = 0.500001 / np.sqrt(1 + slope * slope)
        dx, dy = (abs(w) + abs(h) * slope) * half_cos, (abs(w) * slope + abs(h)) * half_cos
        tree, children = _tree(np.stack([x - dx, y - dy, groups, x + dx, y + dy, groups, ranks]))
    marks, stack, queue = (
        np.full(count, _FREE),
        np.empty_like(children),
        np.empty(2 * (count + LANES), np.int64),
    )
    arrays = (boxes, tree, children, places, marks, stack, queue, np.zeros((2 * LANES, 5)))
    _compiled(kernel)(_LAYOUT.job(*(array.ctypes.data for array in arrays), count, len(children), threshold))
    return torch.from_numpy(marks[places] != _DROPPED)
