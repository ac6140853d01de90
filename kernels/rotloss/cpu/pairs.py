"""The N×M launcher: one box of the first set against a vector of the second."""

from functools import cache
from typing import Any

from torch import Tensor

from rotloss.cpu import jobs, lanes
from rotloss.cpu.jobs import TAKEN, count_up
from rotloss.cpu.lanes import LANES
from rotloss.formula.pairs import PairVariant, plan

_TILE = 1024  # columns in a chunk; it has LANES rows
_LAYOUT = jobs.Layout("a a_row a_column b b_row b_column out rows columns")


@cache
def _compiled(variant: PairVariant) -> Any:
    first, second, screen, value = map(lanes.enrol, plan(variant))
    form = lanes.form_of(variant.kind)

    def worker(job: Any) -> None:
        a, b = (job.a, job.a_row, job.a_column), (job.b, job.b_row, job.b_column)
        out, rows, columns = job.out, job.rows, job.columns
        tiles = (columns + _TILE - 1) // _TILE
        while True:
            chunk = count_up(job, TAKEN, 1)
            top, left = chunk // tiles * LANES, chunk % tiles * _TILE
            if top >= rows:
                return
            height = LANES if top + LANES < rows else rows - top
            states = lanes.apply(first, (lanes.load(a, top, height, 5, form),))
            for at in range(left, left + _TILE if left + _TILE < columns else columns, LANES):
                count = LANES if at + LANES < columns else columns - at
                others = lanes.apply(second, (lanes.load(b, at, count, 5, form),))
                for lane in range(height):
                    result = lanes.zeros(1, form)
                    if lanes.nonzero(lanes.apply(screen, (lanes.spread(states, lane), others))):
                        result = lanes.apply(value, (lanes.spread(states, lane), others))
                    lanes.store(out, (top + lane) * columns + at, count, result)

    return jobs.compile_worker(worker, _LAYOUT)


def launch(variant: PairVariant, a: Tensor, b: Tensor) -> Tensor:
    """For a symmetric function, and one box or more on each side, both of the variant's dtype."""
    rows, columns = a.shape[0], b.shape[0]
    if columns < LANES < rows:  # too few to fill a vector
        return launch(variant, b, a).T.contiguous()
    out = jobs.empty(a, rows, columns)
    job = _LAYOUT.job(*jobs.matrix(a), *jobs.matrix(b), out.data_ptr(), rows, columns)
    jobs.run(_compiled(variant), job, rows * columns > 20_000)
    return out
