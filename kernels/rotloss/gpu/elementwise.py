"""The launcher that computes one value per pair, with or without a sum over pixels."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from rotloss.formula.elementwise import Planned
from rotloss.gpu import calls
from rotloss.gpu.binding import BoundKernel
from rotloss.gpu.emit import emit
from rotloss.gpu.kernels.elementwise import FROM_FLOAT, FROM_INTEGER, FROM_NUMBER, elementwise_kernel


class _Layout(NamedTuple):
    pairs: int  # The number of pairs whose pixels a program sums at once.
    warps: int
    wave: int
    rows_per_program: int  # This grows if the launch would need more than `most_programs`.
    most_programs: int


def _layout(on_grid: bool, device: torch.device) -> _Layout:
    # The interpreter's time depends on the number of operations, and hardly on their size.
    if calls.INTERPRETED:
        return _Layout(64, 1, 128, 100, 3) if on_grid else _Layout(1, 16, 128, 2000, 9)
    wave, multiprocessors = calls.hardware(device)
    # Each program ends with an atomic add, so there are only a few times as many as can run at once.
    if on_grid:  # With an odd number, vertical neighbours in a feature map go to different programs.
        return _Layout(1, 1, wave, 1, 32 * multiprocessors - 1)
    return _Layout(1, 4, wave, 4 * wave, 24 * multiprocessors)


@cache
def _bind(variant: Planned, device: torch.device) -> tuple[BoundKernel, _Layout, torch.dtype, int]:
    """Return the kernel, its layout, and the type and the width of the matrix that it writes."""
    plan = variant.plan()
    loops, (*input_widths, weight_width), columns = plan.loops, plan.widths, plan.columns
    layout = _layout(loops is not None, device)
    widths = (tuple(filter(None, input_widths)), weight_width, columns, triton.next_power_of_2(columns))
    programs = map(emit, (plan.weigh, *(loops or (None,) * 5), plan.finish))
    sums = (len(loops.add.outputs), len(loops.end_row.outputs)) if loops else (0, 0)
    constants = (plan.name, *widths, *programs, *sums, layout.pairs, layout.warps, layout.wave)
    return (
        BoundKernel(elementwise_kernel, plan.dtype, *constants),
        layout,
        getattr(torch, plan.dtype),
        columns,
    )


def _new_workspace(device: torch.device, dtype: torch.dtype, programs: int) -> tuple[Tensor, Tensor]:
    """Allocate a partial sum for each program, and the counter of the programs that have finished."""
    counter = torch.zeros(1, dtype=torch.int64, device=device)
    return counter.new_empty(programs, dtype=dtype), counter


# Kernels leave the counter at zero, so launches on the default stream can share one workspace.
# Other streams, which include every graph capture, may run beside it and get their own.
_shared_workspace = cache(_new_workspace)


def _divisor_arguments(divisor: float | Tensor, partials: Tensor, counter: Tensor) -> tuple[Any, ...]:
    """Return the divisor as a number, a float tensor and an integer tensor, and which of those to use.

    Unused ones are placeholders of the same types, so one compiled kernel serves every kind of divisor.
    """
    if not isinstance(divisor, Tensor) or divisor.device != partials.device:
        return float(divisor), partials, counter, FROM_NUMBER.value
    if divisor.dtype is counter.dtype:
        return 1.0, partials, divisor.resolve_neg(), FROM_INTEGER.value
    return 1.0, divisor.to(partials.dtype).resolve_neg(), counter, FROM_FLOAT.value


def launch(
    variant: Planned, numbers: tuple[float, ...], matrices: Sequence[Any], divisor: float | Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the values (or their sum over `divisor`) and the gradient, for one row or more."""
    pred = matrices[0]
    rows, device = pred.shape[0], pred.device
    kernel, layout, dtype, columns = _bind(variant, device)
    programs = min(-(-rows // layout.rows_per_program), layout.most_programs)
    out = pred.new_empty((rows,) if divisor is None else (), dtype=dtype)
    gradient = pred.new_empty((rows, columns), dtype=dtype) if columns else None
    if divisor is None:
        reduction: tuple[Any, ...] = (None, None, None)
    else:
        allocate = _shared_workspace if calls.on_default_stream(device) else _new_workspace
        workspace = allocate(device, dtype, layout.most_programs)
        reduction = *workspace, _divisor_arguments(divisor, *workspace)
    inputs = tuple([calls.matrix(matrix) for matrix in matrices[:-1] if matrix is not None])
    weights = None if matrices[-1] is None else calls.matrix(matrices[-1])
    arguments = (inputs, weights, out, gradient, *reduction, calls.numbers(numbers), rows)
    calls.run(calls.Call(kernel, programs, arguments, layout.warps), device)
    return out, gradient
