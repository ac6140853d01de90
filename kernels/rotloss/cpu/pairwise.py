"""The N×M launcher, which compares one box of the first set with a vector of boxes of the second.

A chunk is a tile of the matrix. The work that depends only on a column's box is done once per tile.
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
_FIELDS = (*jobs.matrix_fields("a", "b"), "out", "rows", "columns", "tile_rows")


def _blocks_per_tile(programs: Plan) -> int:
    """A block is as many columns as a vector has lanes."""
    state = programs.value.second
    state_bytes = sum(np.dtype(state.steps[i].dtype).itemsize for i in state.outputs)
    return max(1, min(_MAX_TILE_COLUMNS, _STATE_BYTES // state_bytes) // LANES)


def _compute_tile(
    code: Code, job: Job, programs: Plan, dtype: str, widths: tuple[int, int], top: Scalar, left: Scalar
) -> None:
    (prefilter, value), capacity = programs, _blocks_per_tile(programs)
    a, b = job.matrix("a", dtype, widths[0]), job.matrix("b", dtype, widths[1])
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
            out = job.array("out", dtype).offset((row + lane) * job["columns"] + left)
            compute_row(out, row_bounds.spread(0, lane), row_states, lane)


def _pairwise(code: Code, job: Job, programs: Plan, dtype: str, widths: tuple[int, int]) -> None:
    tile_rows, tile_columns = job["tile_rows"], _blocks_per_tile(programs) * LANES
    across = (job["columns"] + (tile_columns - 1)) // tile_columns
    tile = code.variable(job.counters.fetch_add(TAKEN, 1))
    with code.while_(lambda: tile // across * tile_rows < job["rows"]):
        top, left = tile // across * tile_rows, tile % across * tile_columns
        _compute_tile(code, job, programs, dtype, widths, top, left)
        tile.set(job.counters.fetch_add(TAKEN, 1))


@cache
def _compiled(kernel: Kernel, transposed: bool) -> tuple[Worker, int]:
    """Return the worker, and the number of columns in its tiles."""
    programs = plan(kernel, transposed)
    widths = kernel.widths[::-1] if transposed else kernel.widths
    worker = Worker(_pairwise, Layout(_FIELDS, kernel.parameters), programs, kernel.dtype, widths)
    return worker, _blocks_per_tile(programs) * LANES


def launch(kernel: Kernel, parameters: tuple[float, ...], a: Tensor, b: Tensor) -> Tensor:
    """Return the (N, M) values. Each side has one or more boxes of the kernel's dtype."""
    a, b = a.resolve_neg(), b.resolve_neg()
    if transposed := b.shape[0] < LANES < a.shape[0]:  # There are too few columns to fill a vector.
        a, b = b, a
    worker, tile_columns = _compiled(kernel, transposed and not kernel.symmetric)
    rows, columns = a.shape[0], b.shape[0]
    # Each thread gets several tiles, if there are enough rows.
    share = rows * -(-columns // tile_columns) // (4 * torch.get_num_threads())
    tile_rows = min(_MAX_TILE_ROWS, (share // LANES + 1) * LANES)
    out = jobs.empty(rows, columns, a.dtype)
    job = worker.job(*jobs.matrix(a), *jobs.matrix(b), out.data_ptr(), rows, columns, tile_rows, *parameters)
    threads.run(worker.function, job, rows * columns > 20_000)
    return out.T.contiguous() if transposed else out
