"""The N×M launcher: one box of the first set against a vector of the second.

A chunk is a tile of the matrix. Its columns' own work is done once and kept on the stack.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from rotloss.cpu import jobs, lanes
from rotloss.cpu.jobs import TAKEN, count_up
from rotloss.cpu.lanes import LANES
from rotloss.formula.kernel import Kernel
from rotloss.formula.pairwise import plan

_STATE_BYTES = 1 << 16  # of a tile's columns
_WIDEST, _TALLEST = 1024, 256  # a tile
_FIELDS = "a a_row a_column b b_row b_column out rows columns tile_rows"


@intrinsic(prefer_literal=True)
def _array_like(_: Any, example: Any, size: Any) -> Any:
    """Room on the stack for `size` bundles of the type of `example`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return cgutils.alloca_once(builder, values[0].type, size.literal_value)

    return types.CPointer(example)(example, size), generate


@cache
def _compiled(kernel: Kernel, transposed: bool) -> tuple[Any, int]:
    """The worker, and the columns in its tiles."""
    programs = plan(kernel, transposed)
    a_bounds, b_bounds, near = map(lanes.register, programs.prefilter)
    a_state, b_state, value = map(lanes.register, programs.value)
    a_width, b_width = kernel.widths[:: -1 if transposed else 1]
    form, parameter_count = lanes.form_of(kernel.dtype), kernel.parameters
    state = programs.value.second
    state_bytes = sum(np.dtype(state.steps[i].dtype).itemsize for i in state.outputs)
    vectors = max(1, min(_WIDEST, _STATE_BYTES // state_bytes) // LANES)
    width = vectors * LANES

    def worker(job: Any) -> None:
        a, b = (job.a, job.a_row, job.a_column), (job.b, job.b_row, job.b_column)
        out, rows, columns, tile_rows = job.out, job.rows, job.columns, job.tile_rows
        parameters = lanes.parameters(job, parameter_count, form)
        example = (lanes.zeros(b_width, form), parameters)
        other_bounds = _array_like(lanes.apply(b_bounds, example), vectors)
        other_states = _array_like(lanes.apply(b_state, example), vectors)
        hits = carray(jobs.pointer(lanes.scratch(vectors, form)), 2 * vectors, np.int64)
        ready = hits[vectors:]
        tiles = (columns + width - 1) // width
        while True:
            chunk = count_up(job, TAKEN, 1)
            first, left = chunk // tiles * tile_rows, chunk % tiles * width
            if first >= rows:
                return
            span = min(width, columns - left)
            used = (span + LANES - 1) // LANES
            for v in range(used):
                others = lanes.load(b, left + v * LANES, min(LANES, span - v * LANES), b_width, form)
                other_bounds[v], ready[v] = lanes.apply(b_bounds, (others, parameters)), 0
            for top in range(first, min(first + tile_rows, rows), LANES):
                height = min(LANES, rows - top)
                boxes = (lanes.load(a, top, height, a_width, form), parameters)
                bounds, states = lanes.apply(a_bounds, boxes), lanes.apply(a_state, boxes)
                for lane in range(height):
                    # The vectors that touch this box are listed first, which needs no branch.
                    start, own_bounds, found = (top + lane) * columns + left, lanes.spread(bounds, lane), 0
                    for v in range(used):
                        lanes.store(out, start + v * LANES, span - v * LANES, lanes.zeros(1, form))
                        hits[found] = v
                        found += lanes.nonzero(lanes.apply(near, (own_bounds, other_bounds[v]))) != 0
                    own = lanes.spread(states, lane)
                    for hit in range(found):
                        v = hits[hit]
                        count = min(LANES, span - v * LANES)
                        if not ready[v]:
                            others = lanes.load(b, left + v * LANES, count, b_width, form)
                            other_states[v], ready[v] = lanes.apply(b_state, (others, parameters)), 1
                        lanes.store(out, start + v * LANES, count, lanes.apply(value, (own, other_states[v])))

    return jobs.compile_worker(worker, jobs.Layout(_FIELDS, parameters=parameter_count)), width


def launch(kernel: Kernel, parameters: tuple[float, ...], a: Tensor, b: Tensor) -> Tensor:
    """The (N, M) values, for one box or more on each side, both of the kernel's dtype."""
    a, b = a.resolve_neg(), b.resolve_neg()
    if transposed := b.shape[0] < LANES < a.shape[0]:  # too few columns to fill a vector
        a, b = b, a
    function, width = _compiled(kernel, transposed and not kernel.symmetric)
    rows, columns = a.shape[0], b.shape[0]
    # Several chunks for each thread, if there are rows enough.
    share = rows * -(-columns // width) // (4 * torch.get_num_threads())
    tile_rows = min(_TALLEST, (share // LANES + 1) * LANES)
    out = jobs.empty(a, rows, columns)
    job = function.job(
        *jobs.matrix(a), *jobs.matrix(b), out.data_ptr(), rows, columns, tile_rows, *parameters
    )
    jobs.run(function, job, rows * columns > 20_000)
    return out.T.contiguous() if transposed else out
