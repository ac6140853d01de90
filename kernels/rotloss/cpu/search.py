"""The search launcher.

A tree of bounds is built over the second set, in the order that it has. Anchors and dense predictions come
row by row, so neighbours are together already, and each box's pairs come out sorted.
"""

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numba import carray
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from rotloss.cpu import jobs, lanes, trees
from rotloss.cpu.jobs import TAKEN, count_up
from rotloss.cpu.lanes import LANES
from rotloss.formula.search import Search, plan

_FIELDS = (
    "stage a a_row a_column rows counts starts seconds values b b_row b_column columns tree levels depth"
)
# _ROOM counts the pairs whose bounds meet. _LIST fills part of each box's room, and _PACK closes the gaps.
_BUILD, _ANY, _ROOM, _LIST, _PACK = range(5)
_SLAB = 1 << 21  # the pairs that get room at a time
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
        stage, rows, columns, depth = job.stage, job.rows, job.columns, job.depth
        threshold = lanes.parameters(job, 1, form)
        # The bounds of LANES nodes make a block, with a vector for each edge. Level 0 holds the boxes.
        levels = carray(jobs.pointer(job.levels), depth + 1, np.int64)
        if stage == _BUILD:
            tree = carray(jobs.pointer(job.tree), (levels[depth], edges, LANES), number)
            for block in range(levels[1]):
                size = min(LANES, columns - block * LANES)
                boxes = lanes.load(b, block * LANES, size, b_width, form)
                lanes.put(job.tree, block * edges, lanes.apply(b_bounds, (boxes, threshold)))
            tree[levels[1] - 1, :, (columns - 1) % LANES + 1 :] = -np.inf
            tree[levels[1] :] = -np.inf
            for level in range(1, depth):
                for node in range(levels[level] - levels[level - 1]):
                    for edge in range(edges):
                        below = lanes.get(job.tree, (levels[level - 1] + node) * edges + edge, 1, form)
                        tree[levels[level] + node // LANES, edge, node % LANES] = lanes.lane_max(below)
            return

        counts = carray(jobs.pointer(job.counts), rows, np.int64)
        starts = carray(jobs.pointer(job.starts), rows + 1, np.int64)  # of each box's room
        room = starts[rows] if stage >= _LIST else 0
        seconds = carray(jobs.pointer(job.seconds), room, np.int64)
        values = carray(jobs.pointer(job.values), room, number)
        if stage == _PACK:
            end = 0
            for row in range(rows):
                for at in range(starts[row], starts[row] + counts[row]):
                    seconds[end], values[end] = seconds[at], values[at]
                    end += 1
            return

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
                found, level, block, hits = 0, depth, 0, 1
                while not (stage == _ANY and found):
                    if not hits:
                        if level == depth:
                            break
                        level += 1
                        block, hits = path[level, 0], path[level, 1]
                        continue
                    child = block * LANES + trailing_zeros(hits)
                    hits &= hits - 1
                    nodes = lanes.get(job.tree, (levels[level - 1] + child) * edges, edges, form)
                    meeting = lanes.apply(meet, (own, nodes))
                    near = lanes.nonzero(meeting)
                    if level > 1:
                        path[level, 0], path[level, 1] = block, hits
                        level, block, hits = level - 1, child, near
                    elif stage == _ROOM:
                        found += int(lanes.lane_sum(meeting))
                    elif near:
                        at = child * LANES
                        others = lanes.load(b, at, min(LANES, columns - at), b_width, form)
                        result = lanes.apply(value, (state, lanes.apply(b_state, (others, threshold))))
                        near &= lanes.nonzero(lanes.apply(exceeds, (result, threshold)))
                        while near:
                            if stage == _LIST:
                                lane, place = trailing_zeros(near), starts[row] + found
                                seconds[place], values[place] = at + lane, lanes.item(result, lane)
                            near &= near - 1
                            found += 1
                counts[row] = found

    return jobs.compile_worker(worker, jobs.Layout(_FIELDS, parameters=1))


def launch(search: Search, threshold: float, a: Tensor, b: Tensor, listing: bool) -> tuple[Tensor, ...]:
    """The pairs as (first indices, second indices, values), or else whether each box of `a` has one.

    Both sets hold one box or more, of the kernel's dtype. If not `listing`, the boxes of `b` begin with a
    point and end with the number of their group.
    """
    function, levels, dtype = _compiled(search), trees.level_starts(len(b)), search.kernel.dtype
    if not listing:  # no index of b is returned, so its neighbours can be put together
        b = b.index_select(0, torch.from_numpy(trees.packing(b.numpy())))
    tree = np.empty(levels[-1] * len(plan(search).first_bounds.outputs) * LANES, dtype)
    second = (*jobs.matrix(b), len(b), tree.ctypes.data, levels.ctypes.data, len(levels) - 1, threshold)
    counts = np.empty(len(a), np.int64)

    def run(stage: int, rows: slice = slice(None), *arrays: np.ndarray) -> None:
        own = counts[rows]
        addresses = [array.ctypes.data for array in arrays] or [0, 0, 0]
        job = function.job(stage, *jobs.matrix(a[rows]), len(own), own.ctypes.data, *addresses, *second)
        jobs.run(function, job, stage not in (_BUILD, _PACK) and len(own) * len(b) > 100_000)

    def listed(rows: slice) -> tuple[np.ndarray, ...]:
        starts = np.concatenate([[0], counts[rows].cumsum()])
        columns = np.empty(starts[-1], np.int64), np.empty(starts[-1], dtype)
        run(_LIST, rows, starts, *columns)
        run(_PACK, rows, starts, *columns)
        for column in columns:
            column.resize(counts[rows].sum(), refcheck=False)
        return columns

    run(_BUILD)
    run(_ROOM if listing else _ANY)
    if not listing:
        return (torch.from_numpy(counts > 0),)
    cuts = [0, *np.flatnonzero(np.diff(counts.cumsum() // _SLAB)) + 1, len(a)]
    slabs = [listed(slice(*cut)) for cut in pairwise(cuts)]
    found = slabs[0] if len(slabs) == 1 else map(np.concatenate, zip(*slabs, strict=True))
    return tuple(map(torch.from_numpy, (np.arange(len(a)).repeat(counts), *found)))
