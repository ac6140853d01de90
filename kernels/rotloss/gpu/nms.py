"""The NMS launcher. It takes a slab of boxes at a time, in two launches, and never waits for the GPU."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rotloss.formula.kernel import Kernel
from rotloss.formula.nms import plan
from rotloss.gpu import calls
from rotloss.gpu.emit import emit
from rotloss.gpu.kernels.nms import nms_pairs_kernel, nms_sweep_kernel
from rotloss.gpu.pairwise import TILE, tiling

SLAB = 2048  # a power of two; a bit for each pair of it takes half a MiB


@cache
def _programs(kernel: Kernel) -> tuple[Any, ...]:
    return tuple(emit(program) for test in plan(kernel) for program in test)


def launch(kernel: Kernel, numbers: tuple[float, ...], ranked: Tensor) -> Tensor:
    """Which of some float64 boxes, best first, are kept. Boxes and numbers are as in `formula.nms`."""
    (total, width), device, words = ranked.shape, ranked.device, SLAB // TILE
    kept = torch.empty(-(-total // TILE), dtype=torch.int32, device=device)
    clashes, beaten = kept.new_empty(min(total, SLAB), words), kept.new_zeros(total)
    inputs = (calls.matrix(ranked), kept, clashes, beaten, calls.numbers(numbers, "float64"))
    for start in range(0, total, SLAB):
        count = min(SLAB, total - start)
        programs, wave = tiling(start + count, count, device)
        arguments = (*inputs, start, count, width, words, *_programs(kernel), wave)
        calls.run(calls.Call(nms_pairs_kernel, programs, arguments, 1), device)
        calls.run(
            calls.Call(nms_sweep_kernel, 1, (kept, clashes, beaten, start, count, words, wave), 4), device
        )
    return (
        (kept[:, None] >> torch.arange(TILE, dtype=torch.int32, device=device) & 1).flatten()[:total].bool()
    )
