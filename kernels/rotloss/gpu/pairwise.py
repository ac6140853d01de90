"""The N×M launcher."""

from functools import cache

import torch
from torch import Tensor

from rotloss.formula.kernel import Kernel
from rotloss.formula.pairwise import plan
from rotloss.gpu import calls
from rotloss.gpu.binding import BoundKernel
from rotloss.gpu.emit import emit
from rotloss.gpu.kernels import pairwise

TILE: int = pairwise.TILE.value


@cache
def _bind(kernel: Kernel, wave: int) -> BoundKernel:
    programs = (emit(program) for part in plan(kernel) for program in part)
    name = f"pairwise_{kernel.name}"
    return BoundKernel(pairwise.pairwise_kernel, kernel.dtype, name, *kernel.widths, *programs, wave)


def tiling(rows: int, columns: int, device: torch.device) -> tuple[int, int]:
    """The programs that cover a matrix, and the lanes in each."""
    lanes = -(-rows // TILE) * -(-columns // TILE) * TILE
    # The interpreter pays for each operation and little for its size.
    wave = min(1 << (lanes - 1).bit_length(), 1 << 15) if calls.INTERPRETED else calls.hardware(device).wave
    return -(-lanes // wave), wave


def launch(kernel: Kernel, parameters: tuple[float, ...], a: Tensor, b: Tensor) -> Tensor:
    """The (N, M) values, for one box or more on each side, both of the kernel's dtype."""
    rows, columns = calls.count(a), calls.count(b)
    out = a.new_empty(rows, columns)
    programs, wave = tiling(rows, columns, out.device)
    arguments = (calls.matrix(a), calls.matrix(b), out, calls.numbers(parameters), rows, columns)
    calls.run(calls.Call(_bind(kernel, wave), programs, arguments, 1), out.device)
    return out
