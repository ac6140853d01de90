"""The search launcher, which lists the pairs whose value is above a threshold.

A tree of bounds is built over the second set, in the order that it has. Anchors and dense predictions come
row by row, so neighbours are together already, and each box's pairs come out sorted.

The tree is an array of blocks, level by level from the boxes up. A block holds the bounds of LANES nodes,
with one vector per edge.
"""

import math
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rotloss.cpu import jobs, threads, trees, vectors
from rotloss.cpu.code import Code, Scalar, Variable
from rotloss.cpu.emit import emit, output_types
from rotloss.cpu.jobs import TAKEN, Job, Layout, Worker
from rotloss.cpu.machine import LANES
from rotloss.cpu.vectors import Bundle, Bundles, filled
from rotloss.formula.program import Program
from rotloss.formula.search import Plan, Search, plan

_TREE_FIELDS = (*jobs.matrix_fields("b"), "columns", "tree", "levels", "depth")
_LIST_FIELDS = ("rows", "counts", "starts", "seconds", "values")
# The stages of a search. _ANY stops at a box's first pair. _COUNT counts the pairs whose bounds meet,
# which sets the room for each box, and _LIST writes the pairs that pass into that room.
_ANY, _COUNT, _LIST = range(3)
_SLAB = 1 << 21  # The number of pairs that get room at a time.
_MAX_LEVELS = 16


def _build_tree(code: Code, job: Job, bounds: Program, dtype: str, width: int) -> None:
    boxes, columns, levels = job.matrix("b", dtype, width), job["columns"], job.array("levels", "int64")
    tree = Bundles(code, output_types(bounds, LANES), address=job["tree"])
    nothing = [filled(vector, -math.inf) for vector in tree.types]
    with code.for_(0, columns, LANES) as column:
        count = code.minimum(columns - column, LANES)
        inputs = boxes.load(column, count, LANES) + job.parameters(dtype, LANES)
        tree[column // LANES] = emit(code, bounds, inputs)
        with code.for_(count, LANES) as lane:
            for edge in range(len(nothing)):
                tree.column(column // LANES, edge)[lane] = -math.inf
    with code.for_(1, job["depth"]) as level:
        below, own = levels[level - 1], levels[level]
        tree[levels[level + 1] - 1] = nothing  # The last block of a level may not be full.
        with code.for_(0, own - below) as node:
            for edge, vector in enumerate(tree[below + node]):
                tree.column(own + node // LANES, edge)[node % LANES] = vectors.largest(code, vector)


class _Walk:
    """The generator of the walk of one box through the tree."""

    def __init__(self, code: Code, job: Job, programs: Plan, dtype: str, width: int) -> None:
        self.code, self.job, self.programs, self.dtype = code, job, programs, dtype
        self.boxes, self.threshold = job.matrix("b", dtype, width), job.parameters(dtype, LANES)
        self.tree = Bundles(code, output_types(programs.second_bounds, LANES), address=job["tree"])

    def _visit_boxes(self, row: Scalar, state: Bundle, block: Scalar, near: Scalar, found: Variable) -> None:
        """Compute the values for a block of boxes, and count or list those above the threshold."""
        code, job, (_, second, pair) = self.code, self.job, self.programs.value
        first = block * LANES
        boxes = self.boxes.load(first, code.minimum(job["columns"] - first, LANES), LANES)
        (values,) = emit(code, pair, state + emit(code, second, boxes + self.threshold))
        (exceeds,) = emit(code, self.programs.exceeds, [values, *self.threshold])
        stored = vectors.stored(code, [values]).column(0, 0)
        with code.for_each_bit(near & vectors.nonzero(code, exceeds)) as lane:
            with code.when(job["stage"] == _LIST):
                place = job.array("starts", "int64")[row] + found
                job.array("seconds", "int64")[place] = first + lane
                job.array("values", self.dtype)[place] = stored[lane]
            found.add(1)

    def search(self, row: Scalar, bounds: Bundle, state: Bundle) -> Scalar:
        """Return the number of pairs that the stage finds for one box."""
        code, stage, depth = self.code, self.job["stage"], self.job["depth"]
        levels = self.job.array("levels", "int64")
        # For each level above the current one, these hold its block and the nodes that are still to visit.
        blocks, pending = code.local_array(_MAX_LEVELS, "int64"), code.local_array(_MAX_LEVELS, "int64")
        found, level, block, nodes = (code.variable(start) for start in (0, depth, 0, 1))
        with code.while_(lambda: (nodes != 0) & ((stage != _ANY) | (found == 0))):
            child = block * LANES + nodes.lowest_bit()
            nodes.set(nodes & (nodes - 1))
            (meets,) = emit(code, self.programs.meet, bounds + self.tree[levels[level - 1] + child])
            near = vectors.nonzero(code, meets)
            with code.either(level > 1) as (inner, leaves):
                with inner:
                    blocks[level], pending[level] = block, nodes
                    level.add(-1)
                    block.set(child)
                    nodes.set(near)
                with leaves:
                    found.add(code.where(stage == _COUNT, near.bit_count(), 0))
                    with code.when((stage != _COUNT) & (near != 0)):
                        self._visit_boxes(row, state, child, near, found)
            with code.while_(lambda: (nodes == 0) & (level < depth)):
                level.add(1)
                block.set(blocks[level])
                nodes.set(pending[level])
        return found


def _search(code: Code, job: Job, programs: Plan, dtype: str, widths: tuple[int, int]) -> None:
    walk, rows = _Walk(code, job, programs, dtype, widths[1]), job["rows"]
    first = code.variable(job.counters.fetch_add(TAKEN, LANES))
    with code.while_(lambda: first < rows):
        count = code.minimum(rows - first, LANES)
        boxes = job.matrix("a", dtype, widths[0]).load(first, count, LANES) + walk.threshold
        bounds = vectors.stored(code, emit(code, programs.first_bounds, boxes))
        states = vectors.stored(code, emit(code, programs.value.first, boxes))
        with code.for_(0, count) as lane:
            found = walk.search(first + lane, bounds.spread(0, lane), states.spread(0, lane))
            job.array("counts", "int64")[first + lane] = found
        first.set(job.counters.fetch_add(TAKEN, LANES))


def _close_gaps(code: Code, job: Job, dtype: str) -> None:
    """Move the listed pairs together, since a box may have used only part of its room."""
    starts, counts = job.array("starts", "int64"), job.array("counts", "int64")
    end = code.variable(0)
    with code.for_(0, job["rows"]) as row, code.for_(starts[row], starts[row] + counts[row]) as place:
        for column in (job.array("seconds", "int64"), job.array("values", dtype)):
            column[end] = column[place]
        end.add(1)


@cache
def _compiled(search: Search) -> tuple[Worker, Worker, Worker]:
    programs, dtype, widths = plan(search), search.kernel.dtype, search.kernel.widths
    fields = ("stage", *jobs.matrix_fields("a"), *_LIST_FIELDS, *_TREE_FIELDS)
    return (
        Worker(_build_tree, Layout(_TREE_FIELDS, 1), programs.second_bounds, dtype, widths[1]),
        Worker(_search, Layout(fields, 1), programs, dtype, widths),
        Worker(_close_gaps, Layout(_LIST_FIELDS), dtype),
    )


def launch(search: Search, threshold: float, a: Tensor, b: Tensor, listing: bool) -> tuple[Tensor, ...]:
    """Return the pairs as (first indices, second indices, values), or else whether each box of `a` has one.

    Both sets hold one or more boxes of the kernel's dtype. If not `listing`, the boxes of `b` begin with a
    point and end with the number of their group.
    """
    build_tree, walk, close_gaps = _compiled(search)
    levels, dtype = trees.level_starts(len(b)), search.kernel.dtype
    if not listing:  # No index of b is returned, so its neighbours can be put together.
        b = b.index_select(0, torch.from_numpy(trees.packing(b.numpy())))
    tree = np.empty(levels[-1] * len(plan(search).second_bounds.outputs) * LANES, dtype)
    tree_fields = (*jobs.matrix(b), len(b), tree.ctypes.data, levels.ctypes.data, len(levels) - 1, threshold)
    build_tree.function(build_tree.job(*tree_fields))
    counts = np.empty(len(a), np.int64)

    def run(stage: int, boxes: Tensor, list_fields: tuple[int, ...]) -> None:
        job = walk.job(stage, *jobs.matrix(boxes), *list_fields, *tree_fields)
        threads.run(walk.function, job, len(boxes) * len(b) > 100_000)

    def listed(rows: slice) -> tuple[np.ndarray, ...]:
        own = counts[rows]
        starts = np.concatenate([[0], own.cumsum()])
        columns = np.empty(starts[-1], np.int64), np.empty(starts[-1], dtype)
        list_fields = (len(own), *(array.ctypes.data for array in (own, starts, *columns)))
        run(_LIST, a[rows], list_fields)
        close_gaps.function(close_gaps.job(*list_fields))
        for column in columns:
            column.resize(own.sum(), refcheck=False)
        return columns

    run(_COUNT if listing else _ANY, a, (len(a), counts.ctypes.data, 0, 0, 0))
    if not listing:
        return (torch.from_numpy(counts > 0),)
    cuts = [0, *np.flatnonzero(np.diff(counts.cumsum() // _SLAB)) + 1, len(a)]
    slabs = [listed(slice(*cut)) for cut in pairwise(cuts)]
    found = slabs[0] if len(slabs) == 1 else map(np.concatenate, zip(*slabs, strict=True))
    return tuple(map(torch.from_numpy, (np.arange(len(a)).repeat(counts), *found)))
