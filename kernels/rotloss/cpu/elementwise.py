"""The launcher that computes one value per pair, with or without a sum over pixels."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rotloss.cpu import jobs, threads, vectors
from rotloss.cpu.code import Code, Scalar, Variable
from rotloss.cpu.emit import emit
from rotloss.cpu.jobs import CLAIMS, FINISHED, TAKEN, THREADS, Job, Layout, Worker
from rotloss.cpu.machine import LANES
from rotloss.cpu.pixels import sum_pixels
from rotloss.cpu.stages import batch_capacity, emit_in_stages
from rotloss.cpu.vectors import Bundle, Bundles, filled, vector_type
from rotloss.formula.elementwise import Plan, Planned
from rotloss.torch_internals import empty_on_cpu

_MAX_CHUNKS = 128
_FIELDS = ("values", "total", "gradient", "rows")  # These follow the inputs that are present.


class _Sizes(NamedTuple):
    """The sizes, in rows, of the parts into which a launch is divided."""

    min_chunk: int
    serial: int  # Up to this many rows, one thread is faster than several.
    per_call: int  # A thread returns to Python after this many rows, so that Ctrl-C is noticed.


_CLOSED_FORM, _PIXEL_SUMS = _Sizes(1024, 5000, 1 << 40), _Sizes(LANES, LANES, 2048)


def _compute_rows(code: Code, job: Job, programs: Plan, start: Scalar, stop: Scalar) -> Scalar:
    """Write the values and gradients of a range of rows, and return the sum of the values."""
    dtype, capacity = programs.dtype, batch_capacity(programs.finish)
    *boxes, weights = (job.matrix(f"input{i}", dtype, width) for i, width in enumerate(programs.widths))
    values, gradients = job.array("values", dtype), job.array("gradient", dtype)
    gradient_width = programs.columns
    vector, sum_type = vector_type(dtype, LANES), vector_type("float64", LANES)
    sums = vectors.stored(code, [filled(sum_type, 0)])
    shared = [vectors.splat((1 / job.floats[0]).astype(dtype), LANES), *job.parameters(dtype, LANES)[1:]]
    first_shared = sum(matrix.width for matrix in boxes) + len(programs.weigh.outputs)
    pixel_sums = len(programs.loops.end_row.outputs) if programs.loops else 0
    columns = [Bundles(code, [vector], capacity) for _ in range(first_shared + pixel_sums)]

    def store(row: Scalar, outputs: Bundle) -> None:
        with code.when(job["values"] != 0):
            vectors.store_rows(values, row, stop - row, outputs[:1])
        if gradient_width:
            vectors.store_rows(gradients, row, stop - row, outputs[1:])

    def begin(row: Scalar, batch_size: Variable) -> None:
        """Add a vector of rows to the batch, unless all their weights are zero."""
        count = code.minimum(stop - row, LANES)
        weight = emit(code, programs.weigh, [vectors.first_lanes(count, vector), *weights.load(row, count)])
        with code.either(vectors.nonzero(code, weight[0]) != 0) as (compute, skip):
            with compute:
                inputs = [column for matrix in boxes for column in matrix.load(row, count)] + weight
                if programs.loops:
                    inputs += sum_pixels(code, programs.loops, inputs + shared, count)
                for column, value in zip(columns, inputs, strict=True):
                    column[batch_size] = [value]
                batch_rows[batch_size] = row
                batch_size.add(1)
            with skip:
                store(row, [filled(vector, 0)] * (1 + gradient_width))

    row, batch_rows = code.variable(start), code.local_array(capacity, "int64")
    with code.while_(lambda: row < stop):
        batch_size = code.variable(0)
        with code.while_(lambda: (row < stop) & (batch_size < capacity)):
            begin(row.get(), batch_size)
            row.add(LANES)
        # Memory is idle during the arithmetic, so the rows of the next batch are fetched meanwhile.
        upcoming = [(matrix.elements.offset(row * matrix.row_stride), matrix.width) for matrix in boxes]
        upcoming.append((gradients.offset(batch_rows[0] * gradient_width), gradient_width))
        prefetches = [x for rows, width in upcoming for x in vectors.prefetches(rows, width)]
        inputs = [*columns[:first_shared], *shared, *columns[first_shared:]]
        results = emit_in_stages(code, programs.finish, inputs, batch_size, prefetches)
        with code.for_(0, batch_size) as index:
            outputs = [column[index][0] for column in results]
            sums[0] = [code.fadd(sums[0][0], code.fpext(outputs[0], sum_type))]
            store(batch_rows[index], outputs)
    return vectors.total(code, sums[0][0])


def _elementwise(code: Code, job: Job, programs: Plan, sizes: _Sizes) -> None:
    dtype, rows, counters = programs.dtype, job["rows"], job.counters
    size = (rows // (sizes.min_chunk * _MAX_CHUNKS) + 1) * sizes.min_chunk
    chunks = (rows + size - 1) // size
    # A thread starts on its own part, which is still in its cache from the last call, then helps the others.
    first = counters.fetch_add(TAKEN, 1) * chunks // code.maximum(counters[THREADS], 1)
    turn, done = code.variable(0), code.variable(0)
    with code.while_(lambda: (turn < chunks) & (done < sizes.per_call)):
        chunk = (first + turn) % chunks
        with code.when(counters[CLAIMS + chunk] == 0), code.when(counters.fetch_add(CLAIMS + chunk, 1) == 0):
            stop = code.minimum((chunk + 1) * size, rows)
            job.results[chunk] = _compute_rows(code, job, programs, chunk * size, stop)
            done.add(stop - chunk * size)
        turn.add(1)

    # The last thread to finish adds up the chunks in a fixed order.
    is_last = (counters.fetch_add(FINISHED, done) + done == rows) & (done > 0)
    with code.when(is_last & (job["total"] != 0)):
        total = code.variable(0.0)
        with code.for_(0, chunks) as chunk:
            total.add(job.results[chunk])
        job.array("total", dtype)[0] = code.where(total == 0, 0.0, total / job.floats[0]).astype(dtype)


@cache
def _compiled(variant: Planned) -> tuple[Worker, torch.dtype, int, int]:
    """Return the worker, its dtype, the width of its gradient, and the most rows for one thread."""
    programs = variant.plan()
    inputs = jobs.matrix_fields(*(f"input{i}" for i, width in enumerate(programs.widths) if width))
    # The floats are the divisor and the kernel's parameters.
    layout = Layout((*inputs, *_FIELDS), 1 + programs.parameters, _MAX_CHUNKS)
    sizes = _PIXEL_SUMS if programs.loops else _CLOSED_FORM
    worker = Worker(_elementwise, layout, programs, sizes)
    return worker, getattr(torch, programs.dtype), programs.columns, sizes.serial


def launch(
    variant: Planned,
    numbers: tuple[float, ...],
    matrices: Sequence[Any],
    divisor: float | Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the values, or their sum over `divisor`, and the gradient. There must be at least one row."""
    worker, dtype, columns, serial_rows = _compiled(variant)
    fields: tuple[Any, ...] = ()
    for matrix in matrices:
        if matrix is None:
            continue
        if matrix.dtype is not dtype or matrix.is_neg():
            converted = [x if x is None else x.to(dtype).resolve_neg() for x in matrices]
            return launch(variant, numbers, converted, divisor)
        fields += jobs.matrix(matrix)
    rows = matrices[0].shape[0]
    gradient = jobs.empty(rows, columns, dtype) if columns else None
    gradient_address = 0 if gradient is None else gradient.data_ptr()
    if divisor is None:
        out = empty_on_cpu((rows,), (1,), dtype)
        job = worker.job(*fields, out.data_ptr(), 0, gradient_address, rows, 1, *numbers)
    else:
        out = empty_on_cpu((), (), dtype)
        job = worker.job(*fields, 0, out.data_ptr(), gradient_address, rows, divisor, *numbers)
    if rows <= serial_rows:
        worker.function(job)
    else:
        while job[FINISHED] < rows:
            threads.run(worker.function, job, True)
    return out, gradient
