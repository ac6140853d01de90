"""The kernel that computes one value per pair.

Each pair gets a thread, or a warp if the loss sums over pixels.
"""
# Triton gives annotations a meaning of its own, and has no star in a tuple.
# mypy: ignore-errors
# ruff: noqa: RUF005

import triton
import triton.language as tl

from rotloss.formula import loops
from rotloss.gpu.kernels.blocks import after_first, gathered, load, named, repeated, store, unpack

TILE_ROWS = tl.constexpr(loops.TILE_ROWS)
# These say which argument holds the divisor.
FROM_NUMBER, FROM_FLOAT, FROM_INTEGER = map(tl.constexpr, range(3))


@triton.jit
def _across_lanes(blocks, lane, BIT: tl.constexpr, WAVE: tl.constexpr):
    """Add up each block over a warp, and leave the total of block i in lane i.

    Two blocks share each exchange, so this takes one shuffle per block, where separate sums take five.
    """
    upper, halved = lane & BIT != 0, ()
    for i in tl.static_range(0, len(blocks), 2):
        a, b = blocks[i], blocks[i + (i + 1 < len(blocks))]
        halved = halved + (tl.where(upper, b, a) + tl.gather(tl.where(upper, a, b), lane ^ BIT, 0),)
    return _across_lanes(halved, lane, 2 * BIT, WAVE) if 2 * BIT < WAVE else halved


@triton.jit
def _pixel_sums(
    inputs,
    zero,
    SETUP: tl.constexpr,
    START_ROW: tl.constexpr,
    SAMPLE: tl.constexpr,
    ADD: tl.constexpr,
    END_ROW: tl.constexpr,
    ROW_SUMS: tl.constexpr,
    SUMS: tl.constexpr,
    PAIRS: tl.constexpr,
    WAVE: tl.constexpr,
):
    """Return the sums over pixels.

    Each lane sets up its own pair. The pairs with non-zero weight then use all the lanes in turn, PAIRS at a
    time.
    """
    lane, pixel = tl.arange(0, WAVE), tl.arange(0, PAIRS * WAVE)
    COLUMNS: tl.constexpr = WAVE // TILE_ROWS
    nothing = tl.zeros([PAIRS * WAVE], zero.dtype)
    setup = SETUP(inputs)
    totals = repeated(zero, SUMS)
    first = tl.min(tl.where(setup[0] > 0, lane, WAVE), 0)
    while first < WAVE:
        pair = gathered(setup, (first + pixel // WAVE) % WAVE)
        state, sums = after_first(pair), repeated(nothing, SUMS)
        y, rows = (pixel % WAVE // COLUMNS).to(zero.dtype), tl.max(pair[0].to(tl.int32), 0)
        while rows > 0:
            started = START_ROW((y,) + state)
            row_state, row_sums = after_first(started), repeated(nothing, ROW_SUMS)
            x, columns = (pixel % COLUMNS).to(zero.dtype), tl.max(started[0].to(tl.int32), 0)
            while columns > 0:
                row_sums = ADD(SAMPLE((x,) + row_state) + row_state + row_sums)
                x, columns = x + COLUMNS, columns - COLUMNS
            sums = END_ROW((y,) + state + row_sums + sums)
            y, rows = y + TILE_ROWS, rows - TILE_ROWS
        served, grown = (first <= lane) & (lane < first + PAIRS), ()
        packed = _across_lanes(sums, pixel, 1, WAVE)
        for i in tl.static_range(SUMS):
            total = tl.gather(packed[i // WAVE], ((lane - first) & PAIRS - 1) * WAVE + i % WAVE, 0)
            grown = grown + (tl.where(served, total, totals[i]),)
        totals = grown
        first = tl.min(tl.where((setup[0] > 0) & (lane >= first + PAIRS), lane, WAVE), 0)
    return totals


@triton.jit
def _read_divisor(divisor, DTYPE: tl.constexpr):
    """Read the divisor, which is a number, a pointer to a float or a pointer to an integer."""
    value = tl.full([], 1 if divisor is None else divisor[0], DTYPE)
    if divisor is not None:
        if divisor[3] == FROM_FLOAT:
            value = tl.load(divisor[1])
        elif divisor[3] == FROM_INTEGER:
            value = tl.load(divisor[2]).to(DTYPE)
    return value


@triton.jit
def _reduce(out, total, partials, counter, divisor):
    """Add up the partial sums in the last program to finish, in a fixed order, and reset the counter."""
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
        tl.store(out, tl.where(result == 0, result, result / _read_divisor(divisor, total.dtype)))
        tl.store(counter, 0)


@triton.jit(repr=named)
def elementwise_kernel(
    matrices,  # pred, target and any others
    weights,
    out,
    gradient,
    partials,
    counter,
    divisor,
    numbers,
    count: tl.int64,
    NAME: tl.constexpr,
    WIDTHS: tl.constexpr,
    WEIGHT_WIDTH: tl.constexpr,
    GRADIENT_WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    WEIGH: tl.constexpr,
    SETUP: tl.constexpr,
    START_ROW: tl.constexpr,
    SAMPLE: tl.constexpr,
    ADD: tl.constexpr,
    END_ROW: tl.constexpr,
    FINISH: tl.constexpr,
    ROW_SUMS: tl.constexpr,
    SUMS: tl.constexpr,
    PAIRS: tl.constexpr,
    WARPS: tl.constexpr,
    WAVE: tl.constexpr,
):
    DTYPE: tl.constexpr = out.dtype.element_ty
    BLOCK: tl.constexpr = WARPS * WAVE
    if weights is None:  # With weights, only the blocks that have a non-zero weight read the divisor.
        scale = 1 / _read_divisor(divisor, DTYPE)

    # For sums over pixels, rows are interleaved, so that adjacent rows with non-zero weight go to different
    # warps.
    start = tl.program_id(0).to(tl.int64) * (1 if SUMS > 0 else BLOCK)
    offsets = tl.arange(0, BLOCK) * (tl.num_programs(0) if SUMS > 0 else 1)
    zero = tl.zeros([BLOCK], DTYPE)
    total = zero
    while start < count:
        rows = start + offsets
        present = rows < count
        weight = WEIGH((present.to(DTYPE),) + load(weights, rows, present, WEIGHT_WIDTH, DTYPE))
        live = weight[0] != 0
        results = repeated(zero, 1 + GRADIENT_WIDTH)
        if True if weights is None else tl.max(live.to(tl.int32), 0) > 0:
            row = ()
            for i in tl.static_range(len(matrices)):
                row = row + load(matrices[i], rows, live, WIDTHS[i], DTYPE)
            row = row + weight
            row = row + (scale if weights is None else 1 / _read_divisor(divisor, DTYPE),)
            row = row + unpack(numbers, DTYPE)
            if SUMS > 0:
                row = row + _pixel_sums(
                    row, zero, SETUP, START_ROW, SAMPLE, ADD, END_ROW, ROW_SUMS, SUMS, PAIRS, WAVE
                )
            results = FINISH(row)
        if partials is None:
            tl.store(out + rows, results[0], mask=present)
        total += results[0]
        if gradient is not None:
            store(gradient, rows, present, after_first(results), PADDED_WIDTH)
        start += tl.num_programs(0) * BLOCK
    if partials is not None:
        _reduce(out, tl.sum(total, 0), partials, counter, divisor)
