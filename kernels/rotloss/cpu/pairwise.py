"""The N×M launcher: one box of the first set against a vector of the second."""

from functools import cache
from typing import Any

from torch import Tensor

from rotloss.cpu import jobs, lanes
from rotloss.cpu.jobs import TAKEN, count_up
from rotloss.cpu.lanes import LANES
from rotloss.formula.kernel import Kernel
from rotloss.formula.pairwise import plan

_TILE = 1024  # columns in a chunk; it has LANES rows
_FIELDS = "a a_row a_column b b_row b_column out rows columns"


@cache
def _compiled(kernel: Kernel, transposed: bool) -> Any:
    programs = plan(kernel, transposed)
    a_bounds, b_bounds, near = map(lanes.register, programs.prefilter)
    a_state, b_state, value = map(lanes.register, programs.value)
    a_width, b_width = kernel.widths[:: -1 if transposed else 1]
    form, parameter_count = lanes.form_of(kernel.dtype), kernel.parameters

    def worker(job: Any) -> None:
        a, b = (job.a, job.a_row, job.a_column), (job.b, job.b_row, job.b_column)
        out, rows, columns = job.out, job.rows, job.columns
        parameters = lanes.parameters(job, parameter_count, form)
        tiles = (columns + _TILE - 1) // _TILE
        while True:
            chunk = count_up(job, TAKEN, 1)
            top, left = chunk // tiles * LANES, chunk % tiles * _TILE
            if top >= rows:
                return
            height = LANES if top + LANES < rows else rows - top
            boxes = (lanes.load(a, top, height, a_width, form), parameters)
            bounds, states = lanes.apply(a_bounds, boxes), lanes.apply(a_state, boxes)
            for at in range(left, left + _TILE if left + _TILE < columns else columns, LANES):
                count = LANES if at + LANES < columns else columns - at
                others = (lanes.load(b, at, count, b_width, form), parameters)
                other_bounds, hits = lanes.apply(b_bounds, others), 0
                for lane in range(height):
                    if lanes.nonzero(lanes.apply(near, (lanes.spread(bounds, lane), other_bounds))):
                        hits |= 1 << lane
                    else:
                        lanes.store(out, (top + lane) * columns + at, count, lanes.zeros(1, form))
                if hits:
                    other_states = lanes.apply(b_state, others)
                    for lane in range(height):
                        if hits >> lane & 1:
                            result = lanes.apply(value, (lanes.spread(states, lane), other_states))
                            lanes.store(out, (top + lane) * columns + at, count, result)

    return jobs.compile_worker(worker, jobs.Layout(_FIELDS, parameters=parameter_count))


def launch(kernel: Kernel, parameters: tuple[float, ...], a: Tensor, b: Tensor) -> Tensor:
    """The (N, M) values, for one box or more on each side, both of the kernel's dtype."""
    a, b = a.resolve_neg(), b.resolve_neg()
    if transposed := b.shape[0] < LANES < a.shape[0]:  # too few columns to fill a vector
        a, b = b, a
    function = _compiled(kernel, transposed and not kernel.symmetric)
    rows, columns = a.shape[0], b.shape[0]
    out = jobs.empty(a, rows, columns)
    job = function.job(*jobs.matrix(a), *jobs.matrix(b), out.data_ptr(), rows, columns, *parameters)
    jobs.run(function, job, rows * columns > 20_000)
    return out.T.contiguous() if transposed else out
