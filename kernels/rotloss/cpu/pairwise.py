"""The N×M launcher, which compares one box of the first set with a vector of boxes of the second.

A chunk is a tile of one matrix of the batch. The work that depends only on a column's box is done
once per tile.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from rotloss.cpu import jobs, threads, vectors
from rotloss.cpu.code import Array, Code, Scalar
from rotloss.cpu.emit import emit, output_types
from rotloss.cpu.jobs import TAKEN, Job, Layout, Worker
from rotloss.cpu.machine import LANES
from rotloss.cpu.vectors import Bundle, Bundles, filled, vector_type
from rotloss.formula.kernel import Kernel
from rotloss.formula.pairwise import Plan, plan

_STATE_BYTES = 1 << 16  # The limit for the state of a tile's columns, which is kept on the stack.
_MAX_TILE_COLUMNS, _MAX_TILE_ROWS = 1024, 256
_FIELDS = (*jobs.matrix_fields("a", "b"), "a_batch_stride", "b_batch_stride")
_FIELDS += ("out", "batches", "rows", "columns", "tile_rows")


def _blocks_per_tile(programs: Plan) -> int:
    """A block is as many columns as a vector has lanes."""
    state = programs.value.second
    state_bytes = sum(np.dtype(state.steps[i].dtype).itemsize for i in state.outputs)
    return max(1, min(_MAX_TILE_COLUMNS, _STATE_BYTES // state_bytes) // LANES)


def _compute_tile(
    code: Code, job: Job, programs: Plan, dtype: str, widths: tuple[int, int], place: tuple[Scalar, ...]
) -> None:
    (prefilter, value), capacity, (batch, top, left) = programs, _blocks_per_tile(programs), place
    a, b = (
        job.matrix(name, dtype, width).offset(batch * job[f"{name}_batch_stride"])
        for name, width in zip("ab", widths, strict=True)
    )
    parameters = job.parameters(dtype, LANES)
    bottom = code.minimum(top + job["tile_rows"], job["rows"])
    columns = code.minimum(job["columns"] - left, capacity * LANES)
    blocks = (columns + (LANES - 1)) // LANES

    def load_columns(block: Scalar) -> Bundle:
        return b.load(left + block * LANES, code.minimum(columns - block * LANES, LANES), LANES) + parameters

    column_bounds = Bundles(code, output_types(prefilter.second, LANES), capacity)
    column_states = Bundles(code, output_types(value.second, LANES), capacity)
    has_state, near_blocks = code.local_array(capacity, "int64"), code.local_array(capacity, "int64")
    with code.for_(0, blocks) as block:
        column_bounds[block] = emit(code, prefilter.second, load_columns(block))
        has_state[block] = 0

    def compute_row(out: Array, bounds: Bundle, states: Bundles, lane: Scalar) -> None:
        # The blocks that touch this box are listed first, which needs no branch.
        near_count = code.variable(0)
        with code.for_(0, blocks) as block:
            vectors.store_rows(
                out, block * LANES, columns - block * LANES, [filled(vector_type(dtype, LANES), 0)]
            )
            (near,) = emit(code, prefilter.pair, bounds + column_bounds[block])
            near_blocks[near_count] = block
            near_count.add((vectors.nonzero(code, near) != 0).astype("int64"))
        state = states.spread(0, lane)
        with code.for_(0, near_count) as i:
            block = near_blocks[i]
            with code.when(has_state[block] == 0, likely=False):
                column_states[block] = emit(code, value.second, load_columns(block))
                has_state[block] = 1
            values = emit(code, value.pair, state + column_states[block])
            vectors.store_rows(out, block * LANES, columns - block * LANES, values)

    with code.for_(top, bottom, LANES) as row:
        count = code.minimum(bottom - row, LANES)
        boxes = a.load(row, count, LANES) + parameters
        row_bounds = vectors.stored(code, emit(code, prefilter.first, boxes))
        row_states = vectors.stored(code, emit(code, value.first, boxes))
        with code.for_(0, count) as lane:
            out = job.array("out", dtype).offset((batch * job["rows"] + row + lane) * job["columns"] + left)
            compute_row(out, row_bounds.spread(0, lane), row_states, lane)


def _pairwise(code: Code, job: Job, programs: Plan, dtype: str, widths: tuple[int, int]) -> None:
    tile_rows, tile_columns = job["tile_rows"], _blocks_per_tile(programs) * LANES
    across = (job["columns"] + (tile_columns - 1)) // tile_columns
    down = (job["rows"] + tile_rows - 1) // tile_rows
    tile = code.variable(job.counters.fetch_add(TAKEN, 1))
    with code.while_(lambda: tile < job["batches"] * down * across):
        place = tile // across // down, tile // across % down * tile_rows, tile % across * tile_columns
        _compute_tile(code, job, programs, dtype, widths, place)
        tile.set(job.counters.fetch_add(TAKEN, 1))


@cache
def _compiled(kernel: Kernel, transposed: bool) -> tuple[Worker, int]:
    """Return the worker, and the number of columns in its tiles."""
    programs = plan(kernel, transposed)
    widths = kernel.widths[::-1] if transposed else kernel.widths
    worker = Worker(_pairwise, Layout(_FIELDS, kernel.parameters), programs, kernel.dtype, widths)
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
