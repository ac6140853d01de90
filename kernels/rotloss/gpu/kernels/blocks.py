"""Shared functions that read, write and move tuples of blocks, with one block per column."""
# Triton gives annotations a meaning of its own, and has no star in a tuple.
# mypy: ignore-errors
# ruff: noqa: RUF005

import triton
import triton.language as tl


def named(specialisation):
    """Give a kernel the name that profilers and compilers show."""
    return getattr(specialisation, "constants", {}).get("NAME", "kernel")


@triton.jit
def empty_kernel(WAVE: tl.constexpr):
    pass


@triton.jit
def load(matrix, rows, mask, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    """Read some rows of a matrix, as one block for each column.

    The loop is left for LLVM to unroll. Before that, Triton's coalescing pass analyses the whole kernel
    again for each load and store, in a time that is quadratic in the kernel's length.
    """
    columns = ()
    if WIDTH > 0:
        at, columns = matrix[0] + rows.to(tl.int64) * matrix[1], repeated(tl.zeros(rows.shape, DTYPE), WIDTH)
        for _ in range(WIDTH):
            column = tl.load(at, mask=mask, other=0)
            column = column.to(tl.float32 if column.dtype == tl.bfloat16 else DTYPE).to(DTYPE)
            columns = after_first(columns) + (column,)
            at += matrix[2]
    return columns


@triton.jit
def _joined(columns):
    """Stack blocks along new last axes. Their number must be a power of two."""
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
    starts = pointer + rows * len(columns)
    if len(columns) % 4 == 0:  # The launcher allocates the matrix, so these rows are aligned to 16 bytes.
        starts = tl.multiple_of(starts, 16)
    tl.store(starts[:, None] + at, tile, mask=mask[:, None] & (at < len(columns)))


@triton.jit
def unpack(numbers, DTYPE: tl.constexpr):
    """Turn floats into scalars. The interpreter passes Python floats, which a cast would round to float32."""
    values = ()
    for i in tl.static_range(len(numbers)):
        values = values + (tl.full([], numbers[i], DTYPE),)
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
    """Read each block from other lanes. Within a warp, that takes one instruction per block."""
    results = ()
    for i in tl.static_range(len(blocks)):
        if len(blocks[i].shape) == 0:  # A scalar is the same in every lane.
            results = results + (blocks[i],)
        elif blocks[i].dtype == tl.int1:
            results = results + (tl.gather(blocks[i].to(tl.int32), lanes, 0) != 0,)
        else:
            results = results + (tl.gather(blocks[i], lanes, 0),)
    return results
