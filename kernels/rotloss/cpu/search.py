"""The search launcher.

A tree of bounds is built over the second set, in the order that it has. Anchors and dense predictions come
row by row, so neighbours are together already, and each box's pairs come out sorted.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from rotloss.cpu import jobs, lanes
from rotloss.cpu.jobs import TAKEN, count_up
from rotloss.cpu.lanes import LANES
from rotloss.cpu.nms import _packing
from rotloss.formula.search import Search, plan

_FIELDS = (
    "stage a a_row a_column b b_row b_column rows columns tree starts levels counts firsts seconds values"
)
_BUILD, _ANY, _COUNT, _LIST = range(4)
_MAX_LEVELS = 16


@cache
def _compiled(search: Search) -> Any:
    programs, kernel = plan(search), search.kernel
    a_bounds, b_bounds, meet = map(lanes.register, programs[:3])
    a_state, b_state, value, exceeds = map(lanes.register, (*programs.value, programs.exceeds))
    (a_width, b_width), form = kernel.widths, lanes.form_of(kernel.dtype)
    edges, number = len(programs.first_bounds.outputs), getattr(np, kernel.dtype)

    def worker(job: Any) -> None:
        a, b = (job.a, job.a_row, job.a_column), (job.b, job.b_row, job.b_column)
        stage, rows, columns, levels = job.stage, job.rows, job.columns, job.levels
        threshold = lanes.parameters(job, 1, form)
        # The bounds of LANES nodes make a block, with a vector for each edge. Level 0 holds the boxes.
        starts = carray(jobs.pointer(job.starts), levels + 1, np.int64)
        if stage == _BUILD:
            tree = carray(jobs.pointer(job.tree), (starts[levels], edges, LANES), number)
            for block in range(starts[1]):
                size = min(LANES, columns - block * LANES)
                boxes = lanes.load(b, block * LANES, size, b_width, form)
                lanes.put(job.tree, block * edges, lanes.apply(b_bounds, (boxes, threshold)))
                tree[block, :, size:] = np.nan
            tree[starts[1] :] = np.nan
            for level in range(1, levels):
                for node in range(starts[level] - starts[level - 1]):
                    for edge in range(edges):
                        sign, least = 1 if 2 * edge < edges else -1, np.inf
                        for lane in range(LANES):
                            signed = sign * tree[starts[level - 1] + node, edge, lane]
                            least = signed if signed < least else least  # which passes over a NaN
                        tree[starts[level] + node // LANES, edge, node % LANES] = sign * least
            return

        counts = carray(jobs.pointer(job.counts), rows, np.int64)  # when listing, their running sum
        total = counts[rows - 1] if stage == _LIST else 0
        firsts = carray(jobs.pointer(job.firsts), total, np.int64)
        seconds = carray(jobs.pointer(job.seconds), total, np.int64)
        values = carray(jobs.pointer(job.values), total, number)
        # For each level above the present one, its block and the nodes of it that are still to visit.
        path = carray(jobs.pointer(lanes.scratch(_MAX_LEVELS, form)), (_MAX_LEVELS, 2), np.int64)
        while True:
            top = count_up(job, TAKEN, LANES)
            if top >= rows:
                return
            height = min(LANES, rows - top)
            boxes = lanes.load(a, top, height, a_width, form)
            bounds = lanes.apply(a_bounds, (boxes, threshold))
            states = lanes.apply(a_state, (boxes, threshold))
            for row in range(top, top + height):
                own, state = lanes.spread(bounds, row - top), lanes.spread(states, row - top)
                found = counts[row - 1] if stage == _LIST and row else 0
                level, block, hits = levels, 0, 1
                while not (stage == _ANY and found):
                    if not hits:
                        if level == levels:
                            break
                        level += 1
                        block, hits = path[level, 0], path[level, 1]
                        continue
                    child = block * LANES + trailing_zeros(hits)
                    hits &= hits - 1
                    nodes = lanes.get(job.tree, (starts[level - 1] + child) * edges, edges, form)
                    near = lanes.nonzero(lanes.apply(meet, (own, nodes)))
                    if level > 1:
                        path[level, 0], path[level, 1] = block, hits
                        level, block, hits = level - 1, child, near
                    elif near:
                        at = child * LANES
                        others = lanes.load(b, at, min(LANES, columns - at), b_width, form)
                        result = lanes.apply(value, (state, lanes.apply(b_state, (others, threshold))))
                        near &= lanes.nonzero(lanes.apply(exceeds, (result, threshold)))
                        while near:
                            if stage == _LIST and found < counts[row]:
                                lane = trailing_zeros(near)
                                firsts[found], seconds[found] = row, at + lane
                                values[found] = lanes.item(result, lane)
                            near &= near - 1
                            found += 1
                if stage != _LIST:
                    counts[row] = found

    return jobs.compile_worker(worker, jobs.Layout(_FIELDS, parameters=1))


def _level_starts(count: int) -> np.ndarray:
    """The first block of each level of the tree over `count` boxes, and last the number of blocks."""
    starts = [0]
    while count > 1 or len(starts) == 1:
        count = -(-count // LANES)
        starts.append(starts[-1] + count)
    return np.array(starts)


def launch(search: Search, threshold: float, a: Tensor, b: Tensor, listing: bool) -> tuple[Tensor, ...]:
    """The pairs as (first indices, second indices, values), or else whether each box of `a` has one.

    Both sets hold one box or more, of the kernel's dtype. If not `listing`, the boxes of `b` begin with a
    point and end with the number of their group.
    """
    function, rows, starts = _compiled(search), a.shape[0], _level_starts(b.shape[0])
    if not listing:  # no index of b is returned, so its neighbours can be put together
        b = b.index_select(0, torch.from_numpy(_packing(b.numpy())))
    tree = np.empty(starts[-1] * len(plan(search).first_bounds.outputs) * LANES, search.kernel.dtype)
    counts = np.empty(rows, np.int64)
    inputs = (*jobs.matrix(a), *jobs.matrix(b), rows, b.shape[0], tree.ctypes.data, starts.ctypes.data)
    inputs += (len(starts) - 1, counts.ctypes.data)

    def run(stage: int, outputs: tuple[int, ...] = (0, 0, 0)) -> None:
        shared = stage != _BUILD and rows * b.shape[0] > 100_000
        jobs.run(function, function.job(stage, *inputs, *outputs, threshold), shared)

    run(_BUILD)
    run(_COUNT if listing else _ANY)
    if not listing:
        return (torch.from_numpy(counts > 0),)
    total = counts.cumsum(out=counts)[-1]
    pairs = [np.empty(total, dtype) for dtype in (np.int64, np.int64, search.kernel.dtype)]
    run(_LIST, tuple(column.ctypes.data for column in pairs))
    return tuple(map(torch.from_numpy, pairs))
