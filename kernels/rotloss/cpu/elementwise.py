"""The launcher for one value a pair, with or without a sum over pixels."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rotloss.cpu import jobs, lanes
from rotloss.cpu.jobs import CLAIMS, FINISHED, TAKEN, THREADS, count_up
from rotloss.cpu.lanes import LANES
from rotloss.formula.elementwise import Variant, plan
from rotloss.formula.loops import TILE_ROWS

_MOST_CHUNKS = 128
_COLUMNS = LANES // TILE_ROWS  # of a tile
_TILES = 3  # in a step
_ACROSS = (float(_TILES * _COLUMNS),) * _TILES
_RUN = 16 * _TILES  # tiles that are sampled before they are added, so that neither loop needs every register
_GRIDS_AT_ONCE = 2048  # pairs that a thread sums pixels for before Python looks for Ctrl-C
_ABSENT = (0, 0, 0)

_FIELDS = (
    "pred pred_row pred_column target target_row target_column anchor anchor_row anchor_column "
    "weight weight_row weight_column values total gradient rows chunk most"
)


@cache
def _compiled(variant: Variant) -> tuple[Any, bool]:
    """The worker, and whether it sums over pixels."""
    kernel, programs = variant.kernel, plan(variant)
    weigh, finish = lanes.register(programs.weigh), lanes.register(programs.finish)
    setup = start_row = sample = add = end_row = 0
    state_count = row_state_count = sample_count = row_sum_count = sum_count = 0
    if loops := programs.loops:
        setup, start_row, sample, add, end_row = map(lanes.register, loops)
        state_count, row_state_count, sample_count, row_sum_count, sum_count = (len(x.outputs) for x in loops)
    room, step_count = _RUN * sample_count, _TILES * sample_count
    # Two registers a value give the processor a second chain to work on. Sums over pixels need them all.
    block = 2 * LANES if kernel.dtype == "float32" and not loops else LANES
    form, sum_form = lanes.form_of(kernel.dtype, block), lanes.form_of("float64", block)
    (pred_width, target_width), anchor_width, weight_width = kernel.widths, variant.anchor, variant.weight
    number_count, output_count = 1 + kernel.parameters, len(programs.finish.outputs)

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
        first, done = count_up(job, TAKEN, 1) * chunks // job.counters[THREADS] % chunks, 0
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
                    if sum_count > 0:  # now the lanes are a tile of pixels, and the pairs take turns
                        states = lanes.apply(setup, (pred, target, anchor, weight, numbers))
                        down = lanes.repeated((float(TILE_ROWS),), 1, form)
                        across = lanes.repeated(_ACROSS, _TILES, form)
                        samples, no_sums = lanes.scratch(room, form), lanes.zeros(0, form)
                        for lane in range(count):
                            height = int(lanes.item(states, lane))
                            if not height:
                                continue
                            state = lanes.spread(lanes.part(states, 1, state_count), lane)
                            y = lanes.counting(_COLUMNS, TILE_ROWS, 1, form)
                            sums = lanes.zeros(sum_count, form)
                            for _ in range(0, height, TILE_ROWS):
                                started = lanes.apply(start_row, (y, state))
                                row_state = lanes.part(started, 1, row_state_count)
                                x = lanes.counting(1, _COLUMNS, _TILES, form)
                                row_sums = lanes.zeros(row_sum_count, form)
                                left = (int(lanes.lane_max(started)) + _COLUMNS - 1) // _COLUMNS
                                while left > 0:
                                    tiles = left if left < _RUN else _RUN
                                    for tile in range(0, tiles, _TILES):
                                        some = lanes.lockstep(sample, x, row_state, no_sums)
                                        lanes.put(samples, tile * sample_count, some)
                                        x = lanes.add(x, across)
                                    for tile in range(0, tiles, _TILES):
                                        some = lanes.get(samples, tile * sample_count, step_count, form)
                                        row_sums = lanes.lockstep(add, some, row_state, row_sums)
                                    left -= _RUN
                                sums = lanes.apply(end_row, (y, state, row_sums, sums))
                                y = lanes.add(y, down)
                            totals = lanes.collect(totals, sums, lane)
                    out = lanes.apply(finish, (pred, target, anchor, weight, numbers, totals))
                    total = lanes.add(total, lanes.part(out, 0, 1))
                if values:
                    lanes.store(values, at, count, lanes.part(out, 0, 1))
                lanes.store(gradient, at, count, lanes.part(out, 1, output_count))
                at += block
            job.results[chunk] = lanes.lane_sum(total)
            done += 1
            if done == job.most:
                break
        if done and count_up(job, FINISHED, done) + done == chunks and job.total:
            result = 0.0
            for i in range(chunks):
                result += job.results[i]
            result = result / job.divisor if result != 0 else 0.0
            lanes.store(job.total, 0, 1, lanes.repeated((result,), 1, form))

    layout = jobs.Layout(_FIELDS, "divisor", number_count, _MOST_CHUNKS)
    return jobs.compile_worker(worker, layout), bool(loops)


def launch(
    variant: Variant,
    numbers: tuple[float, ...],
    matrices: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    divisor: float | Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Values (their sum over `divisor`, if there is one) and gradient, for one row or more."""
    function, on_grid = _compiled(variant)
    least, serial = (LANES, LANES) if on_grid else (1024, 5000)  # rows in a chunk, and for one thread
    dtype = torch.float32 if variant.kernel.dtype == "float32" else torch.float64
    fields: list[int] = []
    converted = []  # alive until the worker is done
    for matrix in matrices:
        if matrix is None:
            fields += _ABSENT
            continue
        if matrix.dtype is not dtype or matrix.is_neg():
            matrix = matrix.to(dtype).resolve_neg()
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
    most = 1 + _GRIDS_AT_ONCE // chunk if on_grid else _MOST_CHUNKS
    floats = (divisor, 1 / divisor if divisor else float("inf"), *numbers)
    job = function.job(*fields, 0 if gradient is None else gradient.data_ptr(), rows, chunk, most, *floats)
    while job[FINISHED] * chunk < rows:
        jobs.run(function, job, rows > serial)
    return out, gradient
