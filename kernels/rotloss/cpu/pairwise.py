"""The N×M launcher, which compares one box of the first set with a vector of boxes of the second.

A chunk is a tile of one matrix of the batch. The work that depends only on a column's box is done
once per tile.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rotloss.cpu import jobs, threads, vectors
from rotloss.cpu.code import Array, Code, Scalar
from rotloss.cpu.emit import emit, output_types
from rotloss.cpu.jobs import TAKEN, Job, Layout, Worker
from rotloss.cpu.machine import LANES
from rotloss.cpu.stages import batch_capacity, emit_in_stages
from rotloss.cpu.vectors import Bundle, Bundles, filled, vector_type
from rotloss.formula.kernel import Kernel
from rotloss.formula.pairwise import Plan, plan
from rotloss.formula.program import Program

_STATE_BYTES = 1 << 16  # The limit for the state of a tile's columns, which is kept on the stack.
_MAX_TILE_COLUMNS, _MAX_TILE_ROWS = 1024, 256
_FIELDS = (*jobs.matrix_fields("a", "b"), "a_batch_stride", "b_batch_stride")
_FIELDS += ("out", "batches", "rows", "columns", "tile_rows")


def _blocks_per_tile(programs: Plan) -> int:
    state = programs.value.second
    state_bytes = sum(np.dtype(state.steps[i].dtype).itemsize for i in state.outputs)
    return max(1, min(_MAX_TILE_COLUMNS, _STATE_BYTES // state_bytes) // LANES)


class _Tile:
    """The generator of one tile. A block is as many columns as a vector has lanes."""

    def __init__(
        self,
        code: Code,
        job: Job,
        programs: Plan,
        dtype: str,
        widths: tuple[int, int],
        place: tuple[Scalar, ...],
    ) -> None:
        self.code, self.job, self.programs, self.dtype = code, job, programs, dtype
        self.batch, self.top, self.left = place
        self.a, self.b = (
            job.matrix(name, dtype, width).offset(self.batch * job[f"{name}_batch_stride"])
            for name, width in zip("ab", widths, strict=True)
        )
        self.parameters, self.capacity = job.parameters(dtype, LANES), _blocks_per_tile(programs)
        self.columns = code.minimum(job["columns"] - self.left, self.capacity * LANES)
        self.blocks = (self.columns + (LANES - 1)) // LANES
        self.states = Bundles(code, output_types(programs.value.second, LANES), self.capacity)

    def _load(self, block: Scalar) -> Bundle:
        count = self.code.minimum(self.columns - block * LANES, LANES)
        return self.b.load(self.left + block * LANES, count) + self.parameters

    def _store(self, out: Array, block: Scalar, values: Bundle) -> None:
        vectors.store_rows(out, block * LANES, self.columns - block * LANES, values)

    @contextmanager
    def _rows(self, *programs: Program) -> Iterator[tuple[Array, Scalar, list[Bundles]]]:
        """Generate a loop over the rows, which gives a row's output, its lane and the programs' results."""
        code, job = self.code, self.job
        bottom = code.minimum(self.top + job["tile_rows"], job["rows"])
        with code.for_(self.top, bottom, LANES) as row:
            count = code.minimum(bottom - row, LANES)
            boxes = self.a.load(row, count) + self.parameters
            results = [vectors.stored(code, emit(code, program, boxes)) for program in programs]
            with code.for_(0, count) as lane:
                first = (self.batch * job["rows"] + row + lane) * job["columns"] + self.left
                yield job.array("out", self.dtype).offset(first), lane, results

    def compute_near_pairs(self) -> None:
        """Skip the blocks that the prefilter rules out, and compute the state of the others on demand."""
        code, (prefilter, value) = self.code, self.programs
        column_bounds = Bundles(code, output_types(prefilter.second, LANES), self.capacity)
        has_state, near_blocks = (code.local_array(self.capacity, "int64") for _ in range(2))
        with code.for_(0, self.blocks) as block:
            column_bounds[block] = emit(code, prefilter.second, self._load(block))
            has_state[block] = 0
        with self._rows(prefilter.first, value.first) as (out, lane, (row_bounds, row_states)):
            # The blocks that touch this box are listed first, which needs no branch.
            bounds, near_count = row_bounds.spread(0, lane), code.variable(0)
            with code.for_(0, self.blocks) as block:
                self._store(out, block, [filled(vector_type(self.dtype, LANES), 0)])
                (near,) = emit(code, prefilter.pair, bounds + column_bounds[block])
                near_blocks[near_count] = block
                near_count.add((vectors.nonzero(code, near) != 0).astype("int64"))
            state = row_states.spread(0, lane)
            with code.for_(0, near_count) as i:
                block = near_blocks[i]
                with code.when(has_state[block] == 0, likely=False):
                    self.states[block] = emit(code, value.second, self._load(block))
                    has_state[block] = 1
                self._store(out, block, emit(code, value.pair, state + self.states[block]))

    def compute_all_pairs(self) -> None:
        """Compute every pair, in stages.

        Stages speed up a loss, which is one long chain of steps, but not an overlap.
        """
        code, value = self.code, self.programs.value
        capacity = batch_capacity(value.pair)
        arrays = [Bundles(code, [vector], capacity) for vector in self.states.types]
        with code.for_(0, self.blocks) as block:
            self.states[block] = emit(code, value.second, self._load(block))
        with (
            self._rows(value.first) as (out, lane, (row_states,)),
            code.for_(0, self.blocks, capacity) as start,
        ):
            count = code.minimum(self.blocks - start, capacity)
            with code.for_(0, count) as i:
                for array, vector in zip(arrays, self.states[start + i], strict=True):
                    array[i] = [vector]
            (values,) = emit_in_stages(code, value.pair, [*row_states.spread(0, lane), *arrays], count)
            with code.for_(0, count) as i:
                self._store(out, start + i, values[i])


def _pairwise(code: Code, job: Job, programs: Plan, dtype: str, widths: tuple[int, int], skips: bool) -> None:
    tile_rows, tile_columns = job["tile_rows"], _blocks_per_tile(programs) * LANES
    across = (job["columns"] + (tile_columns - 1)) // tile_columns
    down = (job["rows"] + tile_rows - 1) // tile_rows
    tile = code.variable(job.counters.fetch_add(TAKEN, 1))
    with code.while_(lambda: tile < job["batches"] * down * across):
        place = tile // across // down, tile // across % down * tile_rows, tile % across * tile_columns
        generator = _Tile(code, job, programs, dtype, widths, place)
        if skips:
            generator.compute_near_pairs()
        else:
            generator.compute_all_pairs()
        tile.set(job.counters.fetch_add(TAKEN, 1))


@cache
def _compiled(kernel: Kernel, transposed: bool) -> tuple[Worker, int]:
    """Return the worker, and the number of columns in its tiles."""
    programs = plan(kernel, transposed)
    widths = kernel.widths[::-1] if transposed else kernel.widths
    skips = kernel.prefilter is not None
    worker = Worker(_pairwise, Layout(_FIELDS, kernel.parameters), programs, kernel.dtype, widths, skips)
    return worker, _blocks_per_tile(programs) * LANES


def launch(kernel: Kernel, parameters: tuple[float, ...], a: Tensor, b: Tensor) -> Tensor:
    """Return the (N, M) values of (N, width) and (M, width) boxes, or the (B, N, M) values of batches.

    Both sets have the kernel's dtype, and neither is empty.
    """
    a, b = a.resolve_neg(), b.resolve_neg()
    (*batch, rows, _), columns = a.shape, b.shape[-2]
    if transposed := columns < LANES < rows:  # There are too few columns to fill a vector.
        a, b, rows, columns = b, a, columns, rows
    worker, tile_columns = _compiled(kernel, transposed and not kernel.symmetric)
    first, second = jobs.matrix(a), jobs.matrix(b)
    batches, batch_strides = 1, (0, 0)
    if batch:
        batches, batch_strides = batch[0], (first[1], second[1])
        first, second = (first[0], *first[2:]), (second[0], *second[2:])
    # Each thread gets several tiles, if there are enough rows.
    share = batches * rows * -(-columns // tile_columns) // (4 * torch.get_num_threads())
    tile_rows = min(_MAX_TILE_ROWS, (share // LANES + 1) * LANES)
    out = jobs.empty(batches * rows, columns, a.dtype)
    sizes = batches, rows, columns, tile_rows
    job = worker.job(*first, *second, *batch_strides, out.data_ptr(), *sizes, *parameters)
    threads.run(worker.function, job, batches * rows * columns > 20_000)
    # The result is detached, or autograd would take it for a view and forbid changes in place.
    out = out.view(batches, rows, columns).detach() if batch else out
    return out.mT.clone(memory_format=torch.contiguous_format) if transposed else out
