"""The search launcher. It waits for the GPU once, to learn the length of a list, and otherwise never."""

from functools import cache

import torch
from torch import Tensor

from rotloss.formula.search import Search, plan
from rotloss.gpu import calls
from rotloss.gpu.binding import BoundKernel
from rotloss.gpu.emit import emit
from rotloss.gpu.kernels.search import bounds_kernel, search_kernel

_WARPS = 4


@cache
def _bind(search: Search, block: int, wave: int) -> tuple[BoundKernel, BoundKernel]:
    """Return the kernel that bounds the second set, and the kernel that searches it."""
    programs, kernel = plan(search), search.kernel
    used = map(emit, (programs.first_bounds, programs.meet, *programs.value, programs.exceeds))
    return (
        BoundKernel(bounds_kernel, kernel.dtype, kernel.widths[1], emit(programs.second_bounds), block, wave),
        BoundKernel(search_kernel, kernel.dtype, f"search_{kernel.name}", *kernel.widths, *used, block, wave),
    )


def launch(search: Search, threshold: float, a: Tensor, b: Tensor, listing: bool) -> tuple[Tensor, ...]:
    """Return the pairs as (first indices, second indices, values), or whether each box of `a` has one."""
    count, device, of_second = calls.count(b), a.device, plan(search).second_bounds
    wave, numbers = calls.hardware(device).wave, calls.numbers((threshold,))
    # The interpreter's time depends on the number of operations, and hardly on their size.
    block = min(1 << (count - 1).bit_length(), 1 << 15) if calls.INTERPRETED else 256
    bounds, counts = b.new_empty(len(of_second.outputs), count), a.new_empty(len(a), dtype=torch.int64)
    bounding, searching = _bind(search, block, wave)
    arguments = (calls.matrix(b), bounds, numbers, count)
    calls.run(calls.Call(bounding, -(-count // block), arguments, _WARPS), device)

    def run(counts: Tensor, pairs: tuple[Tensor, ...], listing: bool) -> None:
        inputs = (calls.matrix(a), calls.matrix(b), bounds, counts, *pairs, numbers, count, int(listing))
        calls.run(calls.Call(searching, len(a), inputs, _WARPS), device)

    run(counts.zero_(), (counts, counts, bounds), False)  # This pass only counts the pairs.
    if not listing:
        return (counts > 0,)
    ends = counts.cumsum(0)
    total = int(ends[-1])
    pairs = (ends.new_empty(total), ends.new_empty(total), a.new_empty(total))
    if total:
        run(ends, pairs, True)
    return pairs
