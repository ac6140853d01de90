"""The launcher for row-by-row formulas, with or without a sum over pixels."""

from ctypes import c_float
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rotloss.formula.elementwise import Variant, plan
from rotloss.gpu import calls
from rotloss.gpu.emit import emit
from rotloss.gpu.kernels import elementwise_kernel

# Several times what any GPU runs at once, and no more, since each program ends on an atomic add.
_MOST_WARPS = 16_384
Matrices = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


@cache
def _constants(variant: Variant) -> tuple[tuple[Any, ...], int, int]:
    """The kernel's compile-time arguments, its rows per block, and its warps."""
    programs = plan(variant)
    sums = len(programs.step.outputs) if programs.step else 0
    if calls.INTERPRETED:  # it pays per operation, so blocks are large
        block, pixels, warps = (128, 512, 1) if sums else (1024, 1, 1)
    else:  # a warp per pair, or a thread per pair
        block, pixels, warps = (1, 64 if torch.version.hip else 32, 1) if sums else (256, 1, 8)
    widths = (
        variant.kernel.widths[0] << 12 | variant.kernel.widths[1] << 8 | variant.anchor << 4 | variant.weight
    )
    return (widths, *map(emit, programs), sums, block, pixels), block, warps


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


def launch(
    variant: Variant, numbers: tuple[float, ...], matrices: Matrices, divisor: float | Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Values (their sum over `divisor`, if there is one) and gradient, for one row or more."""
    constants, block, warps = _constants(variant)
    pred = matrices[0]
    rows, dtype = pred.shape[0], getattr(torch, variant.kernel.dtype)
    programs = min(-(-rows // block), _MOST_WARPS // warps)
    out = pred.new_empty((rows,) if divisor is None else (), dtype=dtype)
    gradient = pred.new_empty(pred.shape, dtype=dtype) if variant.gradient else None
    reduction = (None, None) if divisor is None else (out.new_empty(programs), _counter(pred.device))
    on_device = divisor if isinstance(divisor, Tensor) and divisor.device == pred.device else None
    halves: list[float] = []
    for number in (1.0 if divisor is None or on_device is not None else float(divisor), *numbers):
        halves += (high := c_float(number).value, number - high if high != number else 0.0)
    inputs = (None if matrix is None else calls.matrix(matrix) for matrix in matrices)
    arguments = (*inputs, out, gradient, *reduction, on_device, tuple(halves), rows, *constants)
    calls.run(calls.Call(elementwise_kernel, programs, arguments, warps), out.device)
    return out, gradient
