"""The kernels that list the pairs above a threshold.

A program compares one box of the first set with all boxes of the second.
"""
# Triton gives annotations a meaning of its own, and has no star in a tuple.
# mypy: ignore-errors

import triton
import triton.language as tl

from rotloss.gpu.kernels.blocks import after_first, load, named, repeated, unpack


@triton.jit
def _load_vectors(pointer, columns, count, EDGES: tl.constexpr):
    """Load bounds. They are stored edge by edge, so that neighbouring threads read neighbouring addresses."""
    at, edges = pointer + columns, repeated(tl.zeros(columns.shape, pointer.dtype.element_ty), EDGES)
    for _ in range(EDGES):  # See `load` for why this is not `static_range`.
        edge = tl.load(at, mask=columns < count, other=float("-inf"))
        edges = after_first(edges) + (edge,)  # noqa: RUF005
        at += count
    return edges


@triton.jit
def bounds_kernel(
    boxes,
    bounds,
    numbers,
    count,
    WIDTH: tl.constexpr,
    BOUNDS: tl.constexpr,
    BLOCK: tl.constexpr,
    WAVE: tl.constexpr,
):
    DTYPE: tl.constexpr = bounds.dtype.element_ty
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    edges = BOUNDS(load(boxes, row, row < count, WIDTH, DTYPE) + unpack(numbers, DTYPE))
    for i in tl.static_range(len(edges)):
        tl.store(bounds + i * count.to(tl.int64) + row, edges[i], mask=row < count)


@triton.jit(repr=named)
def search_kernel(
    first,
    second,
    bounds,  # of the second set
    counts,  # for each box of the first set; when listing, their running sum
    firsts,
    seconds,
    values,
    numbers,
    count,
    listing,  # This is a run-time flag, because both passes must round alike to find the same pairs.
    NAME: tl.constexpr,
    FIRST_WIDTH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    FIRST_BOUNDS: tl.constexpr,
    MEET: tl.constexpr,
    FIRST_STATE: tl.constexpr,
    SECOND_STATE: tl.constexpr,
    VALUE: tl.constexpr,
    EXCEEDS: tl.constexpr,
    BLOCK: tl.constexpr,
    WAVE: tl.constexpr,
):
    DTYPE: tl.constexpr = bounds.dtype.element_ty
    row, lane, threshold = tl.program_id(0), tl.arange(0, BLOCK), unpack(numbers, DTYPE)
    a = load(first, row + tl.zeros_like(lane), lane >= 0, FIRST_WIDTH, DTYPE) + threshold
    own, state = FIRST_BOUNDS(a), FIRST_STATE(a)
    pair_count = tl.load(counts + row - 1, mask=(listing != 0) & (row > 0), other=0)
    start = 0
    while start < count:
        column = start + lane
        near = MEET(own + _load_vectors(bounds, column, count, len(own)))[0] != 0
        if tl.max(near.to(tl.int32), 0) > 0:
            b = load(second, column, near, SECOND_WIDTH, DTYPE) + threshold
            value = VALUE(state + SECOND_STATE(b))
            hit = near & (EXCEEDS(value + threshold)[0] != 0)
            if listing != 0:
                at = pair_count + tl.cumsum(hit.to(tl.int32), 0) - 1
                tl.store(firsts + at, row, mask=hit)
                tl.store(seconds + at, column, mask=hit)
                tl.store(values + at, value[0], mask=hit)
            pair_count += tl.sum(hit.to(tl.int32), 0)
        start += BLOCK
    if listing == 0:
        tl.store(counts + row, pair_count)
