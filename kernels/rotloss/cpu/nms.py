"""The NMS launcher.

Neighbours are packed together, and a tree of rectangles is built around them, so that a kept box meets only
the boxes that it may drop. Those pairs are queued, and judged a full vector at a time.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import register_jitable
from torch import Tensor

from rotloss.cpu import jobs, lanes, trees
from rotloss.cpu.lanes import LANES
from rotloss.formula import op
from rotloss.formula.kernel import Kernel
from rotloss.formula.nms import ROUNDING, Region, may_exceed, plan, region
from rotloss.formula.pairwise import indicator
from rotloss.formula.program import Program, record

_FIELDS = "ranked ranks places tree children marks stack queue rows count nodes"
# A node is a `Region`, and the worst rank below it of a box that is still in doubt, or −1.
_X, _Y, _A, _B, _COS, _SIN, _LEAST_AREA, _LEAST_GROUP, _GREATEST_AREA, _GREATEST_GROUP, _RANK = range(11)
_NODE = _RANK + 1
_FREE, _QUEUED, _DROPPED = range(3)
_NEXT = jobs.FINISHED  # the counter that holds the first rank which is not settled
_VISITS = 500_000  # of nodes, some ten milliseconds' worth, before Python looks for Ctrl-C


def _leaf(kernel: Kernel) -> Program:
    box = op.inputs(kernel.widths[0] + 1, "float64")
    return record(box, region(kernel, box))


def _worth_a_visit() -> Program:
    """Of a box's node and another: whether the box may drop anything below that."""
    box, node, (threshold,) = (op.inputs(width, "float64") for width in (_NODE, _NODE, 1))
    test = (box[_RANK] < node[_RANK]) & may_exceed(Region(*box[:_RANK]), Region(*node[:_RANK]), threshold)
    return record([*box, *node, threshold], [indicator(test)])


@register_jitable
def _enclose(children: np.ndarray, node: np.ndarray) -> None:
    """Fit a node around its children: upright, or turned like one of them if that is tighter."""
    smallest, cos, sin = np.inf, 1.0, 0.0
    node[_LEAST_AREA] = node[_LEAST_GROUP] = np.inf
    node[_GREATEST_AREA] = node[_GREATEST_GROUP] = node[_RANK] = -1.0
    for turned in range(2):
        left = top = np.inf
        right = bottom = -np.inf
        last = 0
        for i in range(LANES):
            if children[_RANK, i] < 0:
                continue
            x, y, a, b = children[_X, i], children[_Y, i], children[_A, i], children[_B, i]
            along = abs(children[_COS, i] * cos + children[_SIN, i] * sin)
            across = abs(children[_SIN, i] * cos - children[_COS, i] * sin)
            u, v, du, dv = (
                x * cos + y * sin,
                y * cos - x * sin,
                a * along + b * across,
                a * across + b * along,
            )
            left, right, top, bottom = (
                min(left, u - du),
                max(right, u + du),
                min(top, v - dv),
                max(bottom, v + dv),
            )
            last = i
            for field in range(_LEAST_AREA, _GREATEST_AREA):
                node[field] = min(node[field], children[field, i])
            for field in range(_GREATEST_AREA, _NODE):
                node[field] = max(node[field], children[field, i])
        u, v, a, b = 0.5 * (left + right), 0.5 * (top + bottom), 0.5 * (right - left), 0.5 * (bottom - top)
        # One child far away leaves the middle and the sides too coarse to reach the rest.
        rounding = ROUNDING * (abs(u) + abs(v) + a + b)
        a, b = a + rounding, b + rounding
        if not turned or a * b < smallest:
            node[_X], node[_Y], node[_A], node[_B] = u * cos - v * sin, u * sin + v * cos, a, b
            node[_COS], node[_SIN], smallest = cos, sin, a * b
        cos, sin = children[_COS, last], children[_SIN, last]


@cache
def _compiled(kernel: Kernel) -> Any:
    leaf, worth_a_visit = lanes.register(_leaf(kernel)), lanes.register(_worth_a_visit())
    first, second, exceeds = map(lanes.register, plan(kernel).exceeds)
    form, width, number_count = lanes.form_of("float64"), kernel.widths[0] + 1, kernel.parameters + 1

    def worker(job: Any) -> None:
        count, nodes, numbers = job.count, job.nodes, lanes.parameters(job, number_count, form)
        ranked = carray(jobs.pointer(job.ranked), (count, width), np.float64)
        ranks = carray(jobs.pointer(job.ranks), count, np.int64)
        places = carray(jobs.pointer(job.places), count, np.int64)
        # LANES nodes lie together, field by field, so that each field is one vector.
        tree = carray(jobs.pointer(job.tree), (nodes // LANES, _NODE, LANES), np.float64)
        rows = carray(jobs.pointer(job.rows), (2 * LANES, width), np.float64)
        children = carray(jobs.pointer(job.children), nodes, np.int64)
        marks = carray(jobs.pointer(job.marks), count, np.int64)
        stack = carray(jobs.pointer(job.stack), nodes, np.int64)
        queue = carray(jobs.pointer(job.queue), (count + LANES, 2), np.int64)  # of (winner, rival) ranks
        rank, queued, visits = job.counters[_NEXT], 0, 0

        # Each later call fits the nodes again, so that large boxes which are settled draw no more visits.
        for block in range((count + LANES - 1) // LANES if rank else 0, nodes // LANES):
            at = block * LANES
            if at < count:
                size = min(LANES, count - at)
                for lane in range(size):
                    for column in range(width):
                        rows[lane, column] = ranked[ranks[at + lane], column]
                boxes = lanes.load((job.rows, width, 1), 0, LANES, width, form)
                lanes.put(job.tree, block * _NODE, lanes.apply(leaf, (boxes,)))
                for lane in range(size):
                    places[ranks[at + lane]] = at + lane
                    if tree[block, _LEAST_GROUP, lane] >= 0:
                        tree[block, _RANK, lane] = ranks[at + lane]
            else:
                for lane in range(LANES):
                    if children[at + lane] >= 0:
                        _enclose(tree[children[at + lane]], tree[block, :, lane])

        while True:
            stop = rank == count or visits > _VISITS + 4 * count  # which pays for fitting the nodes
            while queued >= LANES or (queued > 0 and (stop or marks[rank] == _QUEUED)):
                size = min(LANES, queued)
                queued -= size
                for lane in range(size):
                    for column in range(width):
                        rows[lane, column] = ranked[queue[queued + lane, 0], column]
                        rows[LANES + lane, column] = ranked[queue[queued + lane, 1], column]
                winners = lanes.apply(
                    first, (lanes.load((job.rows, width, 1), 0, LANES, width, form), numbers)
                )
                rivals = lanes.load((job.rows, width, 1), LANES, LANES, width, form)
                drops = lanes.nonzero(lanes.apply(exceeds, (winners, lanes.apply(second, (rivals, numbers)))))
                for lane in range(size):
                    if drops >> lane & 1:
                        rival = queue[queued + lane, 1]
                        marks[rival], tree[places[rival] // LANES, _RANK, places[rival] % LANES] = (
                            _DROPPED,
                            -1.0,
                        )
                visits += 10
            if stop:
                job.counters[_NEXT] = rank
                return
            block, lane = places[rank] // LANES, places[rank] % LANES
            if tree[block, _RANK, lane] >= 0:
                own = lanes.spread(lanes.get(job.tree, block * _NODE, _NODE, form), lane)
                tree[block, _RANK, lane], stack[0], depth = -1.0, nodes // LANES - 1, 1
                while depth:
                    depth, visits = depth - 1, visits + 1
                    block = stack[depth]
                    others = lanes.get(job.tree, block * _NODE, _NODE, form)
                    hits = lanes.nonzero(lanes.apply(worth_a_visit, (own, others, lanes.part(numbers, 0, 1))))
                    while hits:
                        node = block * LANES + trailing_zeros(hits)
                        hits &= hits - 1
                        if node >= count:
                            stack[depth] = children[node]
                            depth += 1
                        else:
                            queue[queued, 0], queue[queued, 1], marks[ranks[node]] = (
                                rank,
                                ranks[node],
                                _QUEUED,
                            )
                            queued += 1
            rank += 1

    return jobs.compile_worker(worker, jobs.Layout(_FIELDS, parameters=number_count))


def launch(kernel: Kernel, numbers: tuple[float, ...], ranked: Tensor) -> Tensor:
    """Which of some float64 boxes, best first, are kept. Boxes and numbers are as in `formula.nms`."""
    boxes, function = np.ascontiguousarray(ranked.numpy()), _compiled(kernel)
    count, children = len(boxes), trees.children(len(boxes))
    ranks, tree, marks = trees.packing(boxes), np.full(len(children) * _NODE, -1.0), np.full(count, _FREE)
    places, stack, queue = (np.empty(size, np.int64) for size in (count, len(children), 2 * (count + LANES)))
    arrays = (boxes, ranks, places, tree, children, marks, stack, queue, np.zeros(2 * LANES * boxes.shape[1]))
    job = function.job(*(array.ctypes.data for array in arrays), count, len(children), *numbers)
    while job[_NEXT] < count:
        function(job)
    return torch.from_numpy(marks != _DROPPED)
