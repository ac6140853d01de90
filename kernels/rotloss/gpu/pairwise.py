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


def tiling(rows: int, columns: int, device: torch.device, batches: int = 1) -> tuple[int, int]:
    """Return the number of programs that cover a batch of matrices, and the lanes in each."""
    lanes = batches * -(-rows // TILE) * -(-columns // TILE) * TILE
    # The interpreter's time depends on the number of operations, and hardly on their size.
    wave = min(1 << (lanes - 1).bit_length(), 1 << 15) if calls.INTERPRETED else calls.hardware(device).wave
    return -(-lanes // wave), wave


def _batch(boxes: Tensor) -> tuple[tuple[Tensor, int, int], int]:
    """Return a set of boxes or a batch of sets as a kernel's matrix, and the stride between the sets."""
    matrix = calls.matrix(boxes)
    return matrix, matrix[0].stride(0) if boxes.ndim == 3 else 0


def launch(kernel: Kernel, parameters: tuple[float, ...], a: Tensor, b: Tensor) -> Tensor:
    """Return the (N, M) values of two sets of boxes, or the (B, N, M) values of two batches."""
    batches, rows, columns = calls.count(a, 0) if a.ndim == 3 else 1, calls.count(a), calls.count(b)
    out = a.new_empty(*a.shape[:-1], columns)
    programs, wave = tiling(rows, columns, out.device, batches)
    (first, first_stride), (second, second_stride) = _batch(a), _batch(b)
    sizes = first_stride, second_stride, batches, rows, columns
    arguments = (first, second, out, calls.numbers(parameters), *sizes)
    calls.run(calls.Call(_bind(kernel, wave), programs, arguments, 1), out.device)
    return out
