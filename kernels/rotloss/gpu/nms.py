"""The NMS launcher. It takes a slab of boxes at a time, in two launches, and never waits for the GPU."""

from functools import cache

import torch
from torch import Tensor

from rotloss.formula.kernel import Kernel
from rotloss.formula.nms import plan
from rotloss.gpu import calls
from rotloss.gpu.binding import BoundKernel
from rotloss.gpu.emit import emit
from rotloss.gpu.kernels.nms import nms_pairs_kernel, nms_sweep_kernel
from rotloss.gpu.pairwise import TILE, tiling

SLAB = 2048  # This must be a power of two. One bit per pair of a slab takes half a MiB.


@cache
def _bind_pairs(kernel: Kernel, width: int, words: int, wave: int) -> BoundKernel:
    programs = (emit(program) for test in plan(kernel) for program in test)
    return BoundKernel(nms_pairs_kernel, "float64", width, words, *programs, wave)


@cache
def _bind_sweep(words: int, wave: int) -> BoundKernel:
    return BoundKernel(nms_sweep_kernel, "float64", words, wave)


def launch(kernel: Kernel, numbers: tuple[float, ...], ranked: Tensor) -> Tensor:
    """Return which boxes are kept. The boxes are float64, best first, and laid out as in `formula.nms`."""
    (total, width), device, words = ranked.shape, ranked.device, SLAB // TILE
    kept = torch.empty(-(-total // TILE), dtype=torch.int32, device=device)
    clashes, beaten = kept.new_empty(min(total, SLAB), words), kept.new_zeros(total)
    for start in range(0, total, SLAB):
        count = min(SLAB, total - start)
        programs, wave = tiling(start + count, count, device)
        arguments = (calls.matrix(ranked), kept, clashes, beaten, calls.numbers(numbers), start, count)
        calls.run(calls.Call(_bind_pairs(kernel, width, words, wave), programs, arguments, 1), device)
        calls.run(calls.Call(_bind_sweep(words, wave), 1, (kept, clashes, beaten, start, count), 4), device)
    return (
        (kept[:, None] >> torch.arange(TILE, dtype=torch.int32, device=device) & 1).flatten()[:total].bool()
    )
