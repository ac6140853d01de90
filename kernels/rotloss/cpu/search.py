"""The search launcher, which lists the pairs whose value is above a threshold.

A tree of bounds is built over the second set, in the order that it has. Anchors and dense predictions come
row by row, so neighbours are together already, and each box's pairs come out sorted.

The tree is an array of blocks, level by level from the boxes up. A block holds the bounds of LANES nodes,
with one vector per edge.

The number of pairs is not known in advance. Each thread writes them into its own region of a pool, and stops
when another box's pairs might not fit. The remaining boxes get a larger pool. A last stage gathers the pairs.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rotloss.cpu import jobs, threads, trees, vectors
from rotloss.cpu.code import Array, Code, Scalar, Variable
from rotloss.cpu.emit import emit, output_types
from rotloss.cpu.jobs import CLAIMS, FINISHED, TAKEN, Job, Layout, Worker
from rotloss.cpu.machine import LANES
from rotloss.cpu.vectors import Bundle, Bundles, filled
from rotloss.formula.search import Plan, Search, plan

# These fields change between the calls of one job. The job's threads count up `regions` and `pairs`.
_CHANGING = ("stage", "regions", "pairs", "pool", "region_size", "firsts", "seconds", "values")
_STAGE, _REGIONS, _PAIRS, _POOL, _REGION_SIZE, _FIRSTS, _SECONDS, _VALUES = range(CLAIMS, CLAIMS + 8)
_FIELDS = (*_CHANGING, *jobs.matrix_fields("a", "b"), "rows", "columns", "counts", "starts", "tree")
_BUILD, _SEARCH, _GATHER = range(3)
_FIRST_POOL = 1 << 16  # The number of pairs per thread, besides the room for one box.
_ENTRY = 16  # The bytes of a pair in the pool: its second index, then its value.
_NOT_SEARCHED = -1  # This stands in for the count of a box that has not been searched yet.


def _entry(code: Code, address: Scalar, dtype: str) -> tuple[Array, Array]:
    return code.array(address, "int64"), code.array(address + 8, dtype)


class _Search:
    """The generator of the worker. Unless it is `listing`, the search of a box stops at its first pair."""

    def __init__(
        self, code: Code, job: Job, programs: Plan, dtype: str, widths: tuple[int, int], listing: bool
    ) -> None:
        self.code, self.job, self.programs, self.dtype, self.listing = code, job, programs, dtype, listing
        self.first, self.second = job.matrix("a", dtype, widths[0]), job.matrix("b", dtype, widths[1])
        self.threshold = job.parameters(dtype, LANES)
        self.tree = Bundles(code, output_types(programs.second_bounds, LANES), address=job["tree"])
        self.levels, self.depth = trees.levels(code, job["columns"])
        self.counts, self.starts = job.array("counts", "int64"), job.array("starts", "int64")

    def build_tree(self) -> None:
        code, tree, levels, columns = self.code, self.tree, self.levels, self.job["columns"]
        nothing = [filled(vector, -math.inf) for vector in tree.types]
        with code.for_(0, columns, LANES) as column:
            count = code.minimum(columns - column, LANES)
            boxes = self.second.load(column, count) + self.threshold
            tree[column // LANES] = emit(code, self.programs.second_bounds, boxes)
            with code.for_(count, LANES) as lane:
                for edge in range(len(nothing)):
                    tree.column(column // LANES, edge)[lane] = -math.inf
        with code.for_(1, self.depth) as level:
            below, own = levels[level - 1], levels[level]
            tree[levels[level + 1] - 1] = nothing  # The last block of a level may not be full.
            with code.for_(0, own - below) as node:
                for edge, vector in enumerate(tree[below + node]):
                    tree.column(own + node // LANES, edge)[node % LANES] = vectors.largest(code, vector)
        with code.for_(0, self.job["rows"]) as row:
            self.counts[row] = _NOT_SEARCHED

    def _visit_leaf(
        self, state: Bundle, block: Scalar, near: Scalar, start: Scalar, pair_count: Variable
    ) -> None:
        """Compute the values for a block of boxes, and count or list those above the threshold."""
        code, (_, second, pair), first = self.code, self.programs.value, block * LANES
        boxes = self.second.load(first, code.minimum(self.job["columns"] - first, LANES))
        (values,) = emit(code, pair, state + emit(code, second, boxes + self.threshold))
        passed = near & vectors.nonzero(code, *emit(code, self.programs.exceeds, [values, *self.threshold]))
        if not self.listing:
            pair_count.add(passed.bit_count())
            return
        stored = vectors.stored(code, [values]).column(0, 0)
        with code.for_each_bit(passed) as lane:
            index, value = _entry(code, start + pair_count * _ENTRY, self.dtype)
            index[0], value[0] = first + lane, stored[lane]
            pair_count.add(1)

    def _walk(self, bounds: Bundle, state: Bundle, start: Scalar) -> Scalar:
        """Write the pairs of one box from the address `start` on, and return their number."""
        code, depth = self.code, self.depth
        # For each level above the current one, these hold its block and the nodes that are still to visit.
        blocks, pending = (code.local_array(trees.MAX_LEVELS + 1, "int64") for _ in range(2))
        pair_count, level, block, nodes = (code.variable(initial) for initial in (0, depth, 0, 1))
        with code.while_(lambda: nodes != 0 if self.listing else (nodes != 0) & (pair_count == 0)):
            child = block * LANES + nodes.lowest_bit()
            nodes.set(nodes & (nodes - 1))
            (meets,) = emit(code, self.programs.meet, bounds + self.tree[self.levels[level - 1] + child])
            near = vectors.nonzero(code, meets)
            with code.either(level > 1) as (inner, leaves):
                with inner:
                    blocks[level], pending[level] = block, nodes
                    level.add(-1)
                    block.set(child)
                    nodes.set(near)
                with leaves, code.when(near != 0):
                    self._visit_leaf(state, child, near, start, pair_count)
            with code.while_(lambda: (nodes == 0) & (level < depth)):
                level.add(1)
                block.set(blocks[level])
                nodes.set(pending[level])
        return pair_count.get()

    def search(self) -> None:
        """Search for the pairs of every box that has not been searched, until the thread's region is full."""
        code, job, counters, rows = self.code, self.job, self.job.counters, self.job["rows"]
        region = job["pool"] + counters.fetch_add(_REGIONS, 1) * job["region_size"] * _ENTRY
        used, searched = code.variable(0), code.variable(0)

        def has_room() -> Scalar:
            return used + job["columns"] <= job["region_size"]

        first = code.variable(counters.fetch_add(TAKEN, LANES))
        with code.while_(lambda: (first < rows) & has_room()):
            count = code.minimum(rows - first, LANES)
            with code.when(self.counts[first + count - 1] == _NOT_SEARCHED):
                boxes = self.first.load(first, count) + self.threshold
                bounds = vectors.stored(code, emit(code, self.programs.first_bounds, boxes))
                states = vectors.stored(code, emit(code, self.programs.value.first, boxes))
                with code.for_(0, count) as lane:
                    row, start = first + lane, region + used * _ENTRY
                    with code.when((self.counts[row] == _NOT_SEARCHED) & has_room()):
                        pair_count = self._walk(bounds.spread(0, lane), states.spread(0, lane), start)
                        self.counts[row] = pair_count
                        searched.add(1)
                        if self.listing:
                            self.starts[row] = start
                            used.add(pair_count)
            first.set(counters.fetch_add(TAKEN, LANES))
        counters.fetch_add(_PAIRS, used)
        counters.fetch_add(FINISHED, searched)

    def gather(self) -> None:
        code, job = self.code, self.job
        firsts, seconds = job.array("firsts", "int64"), job.array("seconds", "int64")
        values, end = job.array("values", self.dtype), code.variable(0)
        with code.for_(0, job["rows"]) as row:
            start, count = self.starts[row], self.counts[row]
            with code.for_(0, count) as i:
                index, value = _entry(code, start + i * _ENTRY, self.dtype)
                firsts[end + i], seconds[end + i], values[end + i] = row, index[0], value[0]
            end.add(count)


def _search(code: Code, job: Job, programs: Plan, dtype: str, widths: tuple[int, int], listing: bool) -> None:
    search = _Search(code, job, programs, dtype, widths, listing)
    with code.when(job["stage"] == _BUILD):
        search.build_tree()
    with code.when(job["stage"] == _SEARCH):
        search.search()
    if listing:
        with code.when(job["stage"] == _GATHER):
            search.gather()


@cache
def _compiled(search: Search, listing: bool) -> tuple[Worker, int]:
    """Return the worker, and the size of a block of its tree in units of 8 bytes."""
    programs, dtype = plan(search), search.kernel.dtype
    worker = Worker(_search, Layout(_FIELDS, 1), programs, dtype, search.kernel.widths, listing)
    return worker, len(programs.second_bounds.outputs) * LANES * np.dtype(dtype).itemsize // 8


def launch(search: Search, threshold: float, a: Tensor, b: Tensor, listing: bool) -> tuple[Tensor, ...]:
    """Return the pairs as (first indices, second indices, values), or else whether each box of `a` has one.

    Both sets hold one or more boxes of the kernel's dtype. If not `listing`, they are the same set, whose
    boxes begin with a point and end with the number of their group.
    """
    worker, block_size = _compiled(search, listing)
    rows, columns = a.shape[0], b.shape[0]
    if not listing:  # Neighbours are put together, which suits both the tree and the processor's cache.
        boxes = b.numpy()
        order = trees.packing(boxes, boxes[:, -1])
        a = b = torch.from_numpy(boxes.take(order, 0))
    memory = jobs.empty_vector(trees.max_blocks(columns) * block_size + 2 * rows, torch.int64)
    tree = memory.data_ptr()
    counts = tree + 8 * (memory.numel() - rows)
    fields = (*jobs.matrix(a), *jobs.matrix(b), rows, columns, counts, counts - 8 * rows, tree, threshold)
    job = worker.job(_BUILD, 0, 0, 0, columns, 0, 0, 0, *fields)
    worker.function(job)

    job[_STAGE], shared = _SEARCH, rows > LANES and rows * columns > 100_000
    if not listing:
        threads.run(worker.function, job, shared)
        has_pair = np.empty(rows, bool)
        has_pair[order] = memory.numpy()[-rows:] > 0
        return (torch.from_numpy(has_pair),)
    pools, room = [], _FIRST_POOL
    while job[FINISHED] < rows:
        size, regions = min(columns + room, rows * columns), torch.get_num_threads() if shared else 1
        pools.append(jobs.empty_vector(regions * size * (_ENTRY // 8), torch.int64))
        job[TAKEN], job[_REGIONS], job[_POOL], job[_REGION_SIZE] = 0, 0, pools[-1].data_ptr(), size
        threads.run(worker.function, job, shared)
        room *= 4

    total = job[_PAIRS]
    firsts, seconds = jobs.empty_vector(total, torch.int64), jobs.empty_vector(total, torch.int64)
    values = jobs.empty_vector(total, a.dtype)
    job[_FIRSTS], job[_SECONDS], job[_VALUES] = firsts.data_ptr(), seconds.data_ptr(), values.data_ptr()
    job[_STAGE] = _GATHER
    worker.function(job)
    return firsts, seconds, values
