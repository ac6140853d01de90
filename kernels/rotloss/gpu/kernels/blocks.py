"""What the kernels share: reading, writing and moving tuples of blocks, with one block a column."""
# Triton gives annotations a meaning of its own, and has no star in a tuple.
# mypy: ignore-errors
# ruff: noqa: RUF005

import triton
import triton.language as tl


def named(specialisation):
    """What profilers and compilers call a kernel."""
    return getattr(specialisation, "constants", {}).get("NAME", "kernel")


@triton.jit
def empty_kernel(WAVE: tl.constexpr):
    pass


@triton.jit
def load(matrix, rows, mask, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    columns = ()
    for i in tl.static_range(WIDTH):
        at = matrix[0] + rows.to(tl.int64) * matrix[1] + i * tl.cast(matrix[2], tl.int64)
        column = tl.load(at, mask=mask, other=0)
        columns = columns + (column.to(tl.float32 if column.dtype == tl.bfloat16 else DTYPE).to(DTYPE),)
    return columns


@triton.jit
def _joined(columns):
    """Blocks, a power of two of them, as one whose last axes count through them."""
    if len(columns) == 1:
        joined = columns[0]
    else:
        pairs = ()
        for i in tl.static_range(len(columns) // 2):
            pairs = pairs + (tl.join(columns[i], columns[i + len(columns) // 2]),)
        joined = _joined(pairs)
    return joined


@triton.jit
def store(pointer, rows, mask, columns, PADDED: tl.constexpr):
    """Write the columns as one tile, so that neighbouring threads write neighbouring addresses."""
    padded = ()
    for i in tl.static_range(PADDED):
        padded = padded + (columns[i % len(columns)],)
    tile, at = tl.reshape(_joined(padded), [rows.shape[0], PADDED]), tl.arange(0, PADDED)[None, :]
    tl.store(pointer + rows[:, None] * len(columns) + at, tile, mask=mask[:, None] & (at < len(columns)))


@triton.jit
def unpack(numbers, DTYPE: tl.constexpr):
    """The inverse of `calls.numbers`."""
    values = ()
    for i in tl.static_range(len(numbers)):
        if tl.float64 == DTYPE:
            high, low = tl.cast(numbers[i][0], tl.int64) >> 1, tl.cast(numbers[i][1], tl.int64) >> 1
            values = values + ((high << 32 | low & 0xFFFFFFFF).to(DTYPE, bitcast=True),)
        else:
            values = values + (tl.cast(numbers[i], DTYPE),)
    return values


@triton.jit
def repeated(block, COUNT: tl.constexpr):
    blocks = ()
    for _ in tl.static_range(COUNT):
        blocks = blocks + (block,)
    return blocks


@triton.jit
def after_first(blocks):
    rest = ()
    for i in tl.static_range(1, len(blocks)):
        rest = rest + (blocks[i],)
    return rest


@triton.jit
def gathered(blocks, lanes):
    """What other lanes hold of each block. Within a warp, that is one instruction a block."""
    found = ()
    for i in tl.static_range(len(blocks)):
        if len(blocks[i].shape) == 0:  # the same in every lane
            found = found + (blocks[i],)
        elif blocks[i].dtype == tl.int1:
            found = found + (tl.gather(blocks[i].to(tl.int32), lanes, 0) != 0,)
        else:
            found = found + (tl.gather(blocks[i], lanes, 0),)
    return found
