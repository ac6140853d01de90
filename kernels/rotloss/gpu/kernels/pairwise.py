"""A batch of N×M values, in tiles of 32 × 32 pairs.

A lane holds one box of each set. It notes, in a bit each, which of the tile's first boxes lie near its second
box, and then works through those alone. So a few scattered overlaps cost a step or two, and not 32.
"""
# Triton gives annotations a meaning of its own, and has no star in a tuple.
# mypy: ignore-errors

import triton
import triton.language as tl

from rotloss.gpu.kernels.blocks import gathered, load, named, unpack

TILE = tl.constexpr(32)  # the bits of an int32


@triton.jit
def place(column_count, LANES: tl.constexpr):
    """Return the first lane of each lane's tile, the tile's position among the rows of tiles, and the lane's
    column.
    """
    lane = tl.arange(0, LANES)
    tile, tiles = tl.program_id(0) * (LANES // TILE) + lane // TILE, tl.cdiv(column_count, TILE)
    return lane // TILE * TILE, tile // tiles, tile % tiles * TILE + lane % TILE


@triton.jit
def low_bits(count):
    """Return an int32 with its lowest `count` bits set. The count is clamped to between 0 and 32."""
    return tl.where(count >= TILE, -1, (1 << tl.minimum(tl.maximum(count, 0), TILE - 1).to(tl.int32)) - 1)


@triton.jit
def any_set(bits):
    return tl.max((bits != 0).to(tl.int32), 0) > 0


@triton.jit
def lowest(bits):
    """Return the lowest bit that is set and its position, which is read from the exponent of a float."""
    bit = bits & -bits
    return bit, (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) + 1 & TILE - 1


@triton.jit
def near(a, b, base, FIRST: tl.constexpr, SECOND: tl.constexpr, TEST: tl.constexpr):
    """Return one bit per first box of the tile, which is set if it passes a cheap test against the lane's
    second box.
    """
    first, second, bits = FIRST(a), SECOND(b), tl.zeros_like(base)
    for i in tl.static_range(TILE):
        bits |= (TEST(gathered(first, base + i) + second)[0] != 0).to(tl.int32) << i
    return bits


@triton.jit(repr=named)
def pairwise_kernel(
    first,
    second,
    out,
    numbers,
    first_batch_stride: tl.int64,
    second_batch_stride: tl.int64,
    batch_count,
    row_count,
    column_count,
    NAME: tl.constexpr,
    FIRST_WIDTH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    FIRST_BOUNDS: tl.constexpr,
    SECOND_BOUNDS: tl.constexpr,
    PREFILTER: tl.constexpr,
    FIRST_STATE: tl.constexpr,
    SECOND_STATE: tl.constexpr,
    VALUE: tl.constexpr,
    WAVE: tl.constexpr,
):
    DTYPE: tl.constexpr = out.dtype.element_ty
    base, band, column = place(column_count, WAVE)
    bands = tl.cdiv(row_count, TILE)
    batch, top = (band // bands).to(tl.int64), band % bands * TILE
    row, parameters = top + column % TILE, unpack(numbers, DTYPE)
    has_row, has_column = (
        (batch < batch_count) & (row < row_count),
        (batch < batch_count) & (column < column_count),
    )
    a = load((first[0] + batch * first_batch_stride, first[1], first[2]), row, has_row, FIRST_WIDTH, DTYPE)
    b = load(
        (second[0] + batch * second_batch_stride, second[1], second[2]),
        column,
        has_column,
        SECOND_WIDTH,
        DTYPE,
    )
    a, b = a + parameters, b + parameters
    present = tl.where(has_column, low_bits(row_count - top), 0)
    bits = present & near(a, b, base, FIRST_BOUNDS, SECOND_BOUNDS, PREFILTER)

    stride = column_count.to(tl.int64)
    corner = out + (batch * row_count + top) * stride + column
    at, far = corner, present & ~bits
    for i in range(TILE):  # See `load` for why this is not `static_range`.
        tl.store(at, 0, mask=far >> i & 1 != 0)
        at += stride
    if any_set(bits):
        a_state, b_state = FIRST_STATE(a), SECOND_STATE(b)
        while any_set(bits):
            bit, step = lowest(bits)
            tl.store(
                corner + step * stride, VALUE(gathered(a_state, base + step) + b_state)[0], mask=bit != 0
            )
            bits ^= bit
