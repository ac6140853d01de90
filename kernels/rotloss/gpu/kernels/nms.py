"""Greedy suppression of one slab of ranked boxes, after all better boxes have been kept or dropped."""
# Triton gives annotations a meaning of its own, and has no star in a tuple.
# mypy: ignore-errors

import triton
import triton.language as tl

from rotloss.gpu.kernels.blocks import gathered, load, unpack
from rotloss.gpu.kernels.pairwise import TILE, any_set, low_bits, lowest, near, place


@triton.jit
def _passing(bits, a, b, base, FIRST: tl.constexpr, SECOND: tl.constexpr, TEST: tl.constexpr):
    """Return the given bits, without those whose pair fails a test."""
    passed = tl.zeros_like(bits)
    if any_set(bits):
        first, second = FIRST(a), SECOND(b)
        while any_set(bits):
            bit, step = lowest(bits)
            passed |= tl.where(TEST(gathered(first, base + step) + second)[0] != 0, bit, 0)
            bits ^= bit
    return passed


@triton.jit
def nms_pairs_kernel(
    ranked,
    kept,  # a word for each 32 boxes
    clashes,  # for each box of the slab, a word for each 32 better boxes of the slab
    beaten,  # for each box, whether a kept box of an earlier slab drops it
    numbers,
    start,
    count,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    FIRST_BOUNDS: tl.constexpr,
    SECOND_BOUNDS: tl.constexpr,
    PREFILTER: tl.constexpr,
    FIRST_OUTLINE: tl.constexpr,
    SECOND_OUTLINE: tl.constexpr,
    MAY_EXCEED: tl.constexpr,
    FIRST_STATE: tl.constexpr,
    SECOND_STATE: tl.constexpr,
    EXCEEDS: tl.constexpr,
    WAVE: tl.constexpr,
):
    """Compare all better boxes with the `count` boxes of the slab, tile by tile."""
    base, band, column = place(count, WAVE)
    top = band * TILE
    row, box = top + column % TILE, start + column
    bits = tl.where(column < count, low_bits(box - top), 0)
    bits &= tl.load(kept + top // TILE, mask=top < start, other=-1)
    if any_set(bits):
        parameters = unpack(numbers, tl.float64)
        a = load(ranked, row, row < start + count, WIDTH, tl.float64) + parameters
        b = load(ranked, box, column < count, WIDTH, tl.float64) + parameters
        bits &= near(a, b, base, FIRST_BOUNDS, SECOND_BOUNDS, PREFILTER)
        bits = _passing(bits, a, b, base, FIRST_OUTLINE, SECOND_OUTLINE, MAY_EXCEED)
        bits = _passing(bits, a, b, base, FIRST_STATE, SECOND_STATE, EXCEEDS)
    tl.store(beaten + box, 1, mask=(top < start) & (bits != 0))
    within = (start <= top) & (top <= box) & (column < count)
    tl.store(clashes + column * WORDS + (top - start) // TILE, bits, mask=within)


@triton.jit
def nms_sweep_kernel(kept, clashes, beaten, start, count, WORDS: tl.constexpr, WAVE: tl.constexpr):
    """Decide which boxes of the slab are kept, 32 at a time, in a single program."""
    lane, words = tl.arange(0, TILE), tl.arange(0, WORDS)
    settled = tl.zeros([WORDS], tl.int32)
    word = 0
    while word * TILE < count:
        column = word * TILE + lane
        present = column < count
        rivals = tl.multiple_of(clashes + column * WORDS, 16)  # The launcher allocates it, so it is aligned.
        earlier = tl.load(rivals[:, None] + words, mask=present[:, None] & (words < word), other=0)
        free = tl.load(beaten + start + column, mask=present, other=1) == 0
        free &= tl.max((earlier & settled != 0).to(tl.int32), 1) == 0
        among = tl.load(rivals + word, mask=present, other=0)
        # Each round settles at least one more of the 32, and most need one round.
        before, alive = 0, tl.sum(free.to(tl.int32) << lane, 0)
        while alive != before:
            before, alive = alive, tl.sum((free & (among & alive == 0)).to(tl.int32) << lane, 0)
        settled = tl.where(words == word, alive, settled)
        word += 1
    tl.store(kept + start // TILE + words, settled, mask=words < word)
