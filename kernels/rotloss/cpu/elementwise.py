"""The launcher for row-by-row formulas, with or without a sum over pixels."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rotloss.cpu import jobs, lanes
from rotloss.cpu.jobs import CLAIMS, FINISHED, TAKEN, THREADS, count_up
from rotloss.cpu.lanes import LANES
from rotloss.formula.elementwise import Variant, plan
from rotloss.formula.program import unrolled

_MOST_CHUNKS = 128
_UNROLL = 4  # vectors of pixels in a step
_STRIDE = _UNROLL * LANES
_RUN = 256 // _UNROLL * _STRIDE  # pixels summed in one go; longer float32 sums drift
_ABSENT = (0, 0, 0)

_FIELDS = (
    "pred pred_row pred_column target target_row target_column anchor anchor_row anchor_column "
    "weight weight_row weight_column values total gradient rows chunk"
)


@cache
def _compiled(variant: Variant) -> tuple[Any, int, int]:
    """The worker, the fewest rows worth a chunk, and the most that are left to one thread."""
    programs = plan(variant)
    programs = programs._replace(step=programs.step and unrolled(programs.step, _UNROLL, LANES))
    weigh, setup, step, finish = map(lanes.register, programs)
    # Two registers a value give the processor a second chain to work on. Sums over pixels need them all.
    block = 2 * LANES if variant.kernel.dtype == "float32" and not programs.step else LANES
    form, sum_form = lanes.form_of(variant.kernel.dtype, block), lanes.form_of("float64", block)
    pred_width, target_width, anchor_width, weight_width = (
        variant.kernel.widths[0],
        variant.kernel.widths[1],
        variant.anchor,
        variant.weight,
    )
    number_count, output_count = 1 + variant.kernel.parameters, len(programs.finish.outputs)
    state_count = len(programs.setup.outputs) if programs.setup else 0
    sum_count = len(programs.step.outputs) if programs.step else 0

    def worker(job: Any) -> None:
        numbers = lanes.parameters(job, number_count, form)
        preds, targets = (
            (job.pred, job.pred_row, job.pred_column),
            (job.target, job.target_row, job.target_column),
        )
        anchors = (job.anchor, job.anchor_row, job.anchor_column)
        weights = (job.weight, job.weight_row, job.weight_column)
        values, gradient, rows, size = job.values, job.gradient, job.rows, job.chunk
        chunks = (rows + size - 1) // size
        # A thread starts on its own part, still in its cache from the last call, then helps the others.
        first, done = count_up(job, TAKEN, 1) * chunks // job.counters[THREADS], 0
        for turn in range(first, first + chunks):
            chunk = turn if turn < chunks else turn - chunks
            if job.counters[CLAIMS + chunk] or count_up(job, CLAIMS + chunk, 1):
                continue
            total = lanes.zeros(1, sum_form)
            at = chunk * size
            stop = at + size if at + size < rows else rows
            while at < stop:
                count = block if at + block < stop else stop - at
                weight = lanes.apply(
                    weigh, (lanes.present(count, form), lanes.load(weights, at, count, weight_width, form))
                )
                out = lanes.zeros(output_count, form)
                if lanes.nonzero(weight):
                    pred = lanes.load(preds, at, count, pred_width, form)
                    target = lanes.load(targets, at, count, target_width, form)
                    anchor = lanes.load(anchors, at, count, anchor_width, form)
                    totals = lanes.zeros(sum_count, form)
                    if sum_count > 0:  # now the lanes are pixels, and the pairs take turns
                        states = lanes.apply(setup, (pred, target, anchor, weight, numbers))
                        stride = lanes.repeated((float(_STRIDE),), 1, form)
                        for lane in range(count):
                            state = lanes.spread(lanes.part(states, 1, state_count), lane)
                            index, left = lanes.counting(form), int(lanes.item(states, lane))
                            while left > 0:
                                sums = lanes.zeros(sum_count, form)
                                for _ in range(0, left if left < _RUN else _RUN, _STRIDE):
                                    sums = lanes.apply(step, (index, state, sums))
                                    index = lanes.add(index, stride)
                                totals = lanes.collect(totals, sums, lane)
                                left -= _RUN
                    out = lanes.apply(finish, (pred, target, anchor, weight, numbers, totals))
                    total = lanes.add(total, lanes.part(out, 0, 1))
                if values:
                    lanes.store(values, at, count, lanes.part(out, 0, 1))
                lanes.store(gradient, at, count, lanes.part(out, 1, output_count))
                at += block
            job.results[chunk] = lanes.lane_sum(total)
            done += 1
        if done and count_up(job, FINISHED, done) + done == chunks and job.total:
            result = 0.0
            for i in range(chunks):
                result += job.results[i]
            result = result / job.divisor if result != 0 else 0.0
            lanes.store(job.total, 0, 1, lanes.repeated((result,), 1, form))

    layout = jobs.Layout(_FIELDS, "divisor", number_count, _MOST_CHUNKS)
    return jobs.compile_worker(worker, layout), *((LANES, LANES) if sum_count else (1024, 5000))


def launch(
    variant: Variant,
    numbers: tuple[float, ...],
    matrices: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    divisor: float | Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Values (their sum over `divisor`, if there is one) and gradient, for one row or more."""
    function, least, serial = _compiled(variant)
    dtype = torch.float32 if variant.kernel.dtype == "float32" else torch.float64
    fields: list[int] = []
    converted = []  # alive until the worker is done
    for matrix in matrices:
        if matrix is None:
            fields += _ABSENT
            continue
        if matrix.dtype is not dtype:
            matrix = matrix.to(dtype)
        converted.append(matrix)
        fields += jobs.matrix(matrix)
    pred = converted[0]
    rows = pred.shape[0]
    gradient = jobs.empty(pred, rows, variant.kernel.widths[0]) if variant.gradient else None
    if divisor is None:
        out, divisor = pred.new_empty(rows), 1.0
        fields += (out.data_ptr(), 0)
    else:
        out, divisor = pred.new_empty(()), float(divisor)
        fields += (0, out.data_ptr())
    chunk = least * (1 + rows // (least * _MOST_CHUNKS))
    floats = (divisor, 1 / divisor if divisor else float("inf"), *numbers)
    job = function.job(*fields, 0 if gradient is None else gradient.data_ptr(), rows, chunk, *floats)
    jobs.run(function, job, rows > serial)
    return out, gradient
