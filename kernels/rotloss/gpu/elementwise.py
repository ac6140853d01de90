"""The launcher for one value a pair, with or without a sum over pixels."""

from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from rotloss.formula.elementwise import Variant, plan
from rotloss.gpu import calls
from rotloss.gpu.emit import emit
from rotloss.gpu.kernels.elementwise import elementwise_kernel

Matrices = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


@cache
def _constants(variant: Variant) -> tuple[tuple[Any, ...], bool]:
    """The kernel's compile-time arguments, and whether it sums over pixels."""
    kernel, (weigh, loops, finish) = variant.kernel, plan(variant)
    widths = (*kernel.widths, variant.anchor, variant.weight, triton.next_power_of_2(kernel.widths[0]))
    programs = map(emit, (weigh, *(loops or (None,) * 5), finish))
    sums = (len(loops.add.outputs), len(loops.end_row.outputs)) if loops else (0, 0)
    return (kernel.name, *widths, *programs, *sums), bool(loops)


@cache
def _shared_counter(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


def _counter(device: torch.device) -> Tensor:
    """Kernels leave the counter at zero, so on the default stream no launch is needed to clear it.

    Other streams, which include every graph capture, may run beside it and get their own.
    """
    if device.type == "cuda" and torch.cuda.current_stream(device).cuda_stream == 0:
        return _shared_counter(device)
    return torch.zeros(1, dtype=torch.int32, device=device)


def _layout(rows: int, on_grid: bool, device: torch.device) -> tuple[int, int, int, int]:
    """The programs, the pairs whose pixels one sums at once, its warps, and their lanes."""
    if calls.INTERPRETED:  # it pays for each operation and little for its size
        if on_grid:
            return min(1 + rows // 100, 3), min(triton.next_power_of_2(rows), 64), 1, 128
        return min(1 + rows // 2000, 9), 1, 16, 128
    wave, multiprocessors = calls.hardware(device)
    # A few times what runs at once, and no more, since each program ends on an atomic add.
    if on_grid:  # an odd number, so that rows a feature map's width apart go to different programs
        return min(rows, 32 * multiprocessors - 1), 1, 1, wave
    return min(-(-rows // (4 * wave)), 24 * multiprocessors), 1, 4, wave


def launch(
    variant: Variant, numbers: tuple[float, ...], matrices: Matrices, divisor: float | Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Values (their sum over `divisor`, if there is one) and gradient, for one row or more."""
    constants, on_grid = _constants(variant)
    pred = matrices[0]
    rows, dtype = pred.shape[0], getattr(torch, variant.kernel.dtype)
    programs, pairs, warps, wave = _layout(rows, on_grid, pred.device)
    out = pred.new_empty((rows,) if divisor is None else (), dtype=dtype)
    gradient = pred.new_empty(pred.shape, dtype=dtype) if variant.gradient else None
    reduction = (None, None) if divisor is None else (out.new_empty(programs), _counter(pred.device))
    on_device = (
        divisor.resolve_neg() if isinstance(divisor, Tensor) and divisor.device == pred.device else None
    )
    numbers = (1.0 if divisor is None or on_device is not None else float(divisor), *numbers)
    inputs = (None if matrix is None else calls.matrix(matrix) for matrix in matrices)
    scalars = (on_device, calls.numbers(numbers, variant.kernel.dtype), rows)
    arguments = (*inputs, out, gradient, *reduction, *scalars, *constants, pairs, warps, wave)
    calls.run(calls.Call(elementwise_kernel, programs, arguments, warps), out.device)
    return out, gradient
