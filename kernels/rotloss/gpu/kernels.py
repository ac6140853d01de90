"""The Triton kernels: loads, loops, sums and stores around the programs that they are given.

A matrix is (pointer, row stride, column stride). Loops are `while` loops, which the interpreter
of every supported Triton can run with bounds known only at run time.
"""
# Triton gives annotations a meaning of its own, and has no star in a tuple.
# mypy: ignore-errors
# ruff: noqa: RUF005

import triton
import triton.language as tl

RUN = tl.constexpr(256)  # terms that one lane sums in one go; longer float32 sums drift


@triton.jit
def _load(matrix, rows, mask, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    columns = ()
    for i in tl.static_range(WIDTH):
        column = tl.load(matrix[0] + rows * matrix[1] + i * matrix[2], mask=mask, other=0)
        columns = columns + (column.to(tl.float32 if column.dtype == tl.bfloat16 else DTYPE).to(DTYPE),)
    return columns


@triton.jit
def _store(pointer, rows, mask, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Write out[1:] as one tile, so that neighbouring threads write neighbouring addresses."""
    even = tl.join(tl.join(out[1], out[5]), tl.join(out[3], out[7 % len(out)]))
    odd = tl.join(tl.join(out[2], out[6 % len(out)]), tl.join(out[4], out[8 % len(out)]))
    columns = tl.arange(0, 8)[None, :]
    tile = tl.reshape(tl.join(even, odd), [BLOCK, 8])
    tl.store(pointer + rows[:, None] * WIDTH + columns, tile, mask=mask[:, None] & (columns < WIDTH))


@triton.jit
def _number(numbers, i: tl.constexpr, DTYPE: tl.constexpr):
    """Each comes as two float32 that add up to it, since that is the type of a float argument."""
    return tl.cast(numbers[2 * i], tl.float32).to(DTYPE) + tl.cast(numbers[2 * i + 1], tl.float32).to(DTYPE)


@triton.jit
def _repeated(block, COUNT: tl.constexpr):
    blocks = ()
    for _ in tl.static_range(COUNT):
        blocks = blocks + (block,)
    return blocks


@triton.jit
def _pixel_sums(
    row,
    zero,
    SETUP: tl.constexpr,
    STEP: tl.constexpr,
    SUMS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
):
    setup = SETUP(row)
    state = ()
    for i in tl.static_range(1, len(setup)):
        state = state + ((setup[i] + zero)[:, None],)
    count = tl.max(setup[0], 0).to(tl.int32)
    index = tl.arange(0, PIXELS).to(zero.dtype)[None, :]
    totals = _repeated(zero, SUMS)
    start = 0
    while start < count:
        stop = tl.minimum(start + RUN * PIXELS, count)
        sums = _repeated(tl.zeros([BLOCK, PIXELS], zero.dtype), SUMS)
        while start < stop:
            sums = STEP((index,) + state + sums)
            index += PIXELS
            start += PIXELS
        grown = ()
        for i in tl.static_range(SUMS):
            grown = grown + (totals[i] + tl.sum(sums[i], 1),)
        totals = grown
    return totals


@triton.jit
def _reduce(out, total, partials, counter, divisor):
    """The last program to finish adds up all the partial sums, in a fixed order, and resets the counter."""
    programs = tl.num_programs(0)
    tl.store(partials + tl.program_id(0), total)
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1:
        tl.debug_barrier()
        sums = tl.zeros([512], total.dtype)
        start = 0
        while start < programs:
            at = start + tl.arange(0, 512)
            sums += tl.load(partials + at, mask=at < programs, other=0, volatile=True)
            start += 512
        result = tl.sum(sums, 0)
        tl.store(out, tl.where(result == 0, result, result / divisor))
        tl.store(counter, 0)


@triton.jit(do_not_specialize=["count"])
def elementwise_kernel(
    pred,
    target,
    anchor,
    weights,
    out,
    gradient,
    partials,
    counter,
    divisor_pointer,
    numbers,
    count,
    WIDTHS: tl.constexpr,
    WEIGH: tl.constexpr,
    SETUP: tl.constexpr,
    STEP: tl.constexpr,
    FINISH: tl.constexpr,
    SUMS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
):
    """WIDTHS has a hexadecimal digit each for pred, target, anchor and weights. numbers[0] is the divisor."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    divisor = _number(numbers, 0, DTYPE)
    if divisor_pointer is not None:
        divisor = tl.load(divisor_pointer).to(DTYPE)
    shared = (1 / divisor,)
    for i in tl.static_range(1, len(numbers) // 2):
        shared = shared + (_number(numbers, i, DTYPE),)

    zero = tl.zeros([BLOCK], DTYPE)
    total = zero
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < count:
        rows = start + tl.arange(0, BLOCK)
        present = rows < count
        weight = WEIGH((present.to(DTYPE),) + _load(weights, rows, present, WIDTHS % 16, DTYPE))
        live = weight[0] != 0
        row = _load(pred, rows, live, WIDTHS // 4096, DTYPE) + _load(
            target, rows, live, WIDTHS // 256 % 16, DTYPE
        )
        row = row + _load(anchor, rows, live, WIDTHS // 16 % 16, DTYPE) + weight + shared
        if SUMS > 0:
            row = row + _pixel_sums(row, zero, SETUP, STEP, SUMS, BLOCK, PIXELS)
        results = FINISH(row)
        if partials is None:
            tl.store(out + rows, results[0], mask=present)
        total += results[0]
        if gradient is not None:
            _store(gradient, rows, present, results, WIDTHS // 4096, BLOCK)
        start += tl.num_programs(0) * BLOCK
    if partials is not None:
        _reduce(out, tl.sum(total, 0), partials, counter, divisor)


@triton.jit(do_not_specialize=["row_count", "column_count"])
def pairwise_kernel(
    a,
    b,
    out,
    row_count,
    column_count,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each program takes COLUMNS boxes of b, and STEPS times ROWS boxes of a."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    tiles = tl.cdiv(column_count, COLUMNS)
    columns = ((tl.program_id(0) % tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    others = SECOND(_load(b, columns, columns < column_count, 5, DTYPE))
    start = (tl.program_id(0) // tiles).to(tl.int64) * (ROWS * STEPS)
    stop = tl.minimum(start + ROWS * STEPS, row_count)
    while start < stop:
        rows = (start + tl.arange(0, ROWS))[:, None]
        present = (rows < row_count) & (columns < column_count)
        states = FIRST(_load(a, rows, rows < row_count, 5, DTYPE)) + others
        result = VALUE(states)[0]
        tl.store(out + rows * column_count + columns, result, mask=present)
        start += ROWS
