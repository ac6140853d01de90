"""The N×M launcher."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rotloss.formula.kernel import Kernel
from rotloss.formula.pairwise import plan
from rotloss.gpu import calls
from rotloss.gpu.emit import emit
from rotloss.gpu.kernels import pairwise

TILE: int = pairwise.TILE.value


@cache
def _constants(kernel: Kernel) -> tuple[Any, ...]:
    programs = (emit(program) for part in plan(kernel) for program in part)
    return f"pairwise_{kernel.name}", *kernel.widths, *programs


def tiling(rows: int, columns: int, device: torch.device) -> tuple[int, int]:
    """The programs that cover a matrix, and the lanes in each."""
    lanes = -(-rows // TILE) * -(-columns // TILE) * TILE
    # The interpreter pays for each operation and little for its size.
    wave = min(1 << (lanes - 1).bit_length(), 1 << 15) if calls.INTERPRETED else calls.hardware(device).wave
    return -(-lanes // wave), wave


def launch(kernel: Kernel, parameters: tuple[float, ...], a: Tensor, b: Tensor) -> Tensor:
    """The (N, M) values, for one box or more on each side, both of the kernel's dtype."""
    out = a.new_empty(a.shape[0], b.shape[0])
    programs, wave = tiling(a.shape[0], b.shape[0], out.device)
    inputs = (calls.matrix(a), calls.matrix(b), out, calls.numbers(parameters, kernel.dtype), *out.shape)
    calls.run(
        calls.Call(pairwise.pairwise_kernel, programs, (*inputs, *_constants(kernel), wave), 1), out.device
    )
    return out
