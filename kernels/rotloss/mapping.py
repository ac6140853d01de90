"""Running a formula that maps each row of a tensor to another row, such as a conversion of boxes."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rotloss import backends, tensors, torch_internals
from rotloss.formula import op
from rotloss.formula.elementary import total
from rotloss.formula.elementwise import Plan, Rows
from rotloss.formula.gradients import gradient
from rotloss.formula.op import Row


class RowMap(NamedTuple):
    """A formula from one row to another. A row that is not finite gives NaN."""

    formula: Callable[..., Row]  # (row, *options) -> row
    options: tuple[Any, ...]
    dtype: op.DType
    width: int
    backward: bool = False  # The kernel also reads the upstream gradient, and writes that of the input.

    def plan(self) -> Plan:
        return _plan(self)


@cache
def _plan(mapping: RowMap) -> Plan:
    row, dtype = op.inputs(mapping.width, mapping.dtype), mapping.dtype
    matrices, columns = [row], mapping.formula(row, *mapping.options)
    if mapping.backward:
        matrices.append(op.inputs(len(columns), dtype))
        columns = gradient(total([a * b for a, b in zip(matrices[1], columns, strict=True)]), row)
    return Rows(dtype, matrices, 0, ()).plan(mapping.formula.__name__, op.constant(0, dtype), columns, [row])


def _launch(mapping: RowMap, backend: str, *matrices: Tensor) -> Tensor:
    return backends.launcher(backend, "elementwise")(mapping, (), (*matrices, None), None)[1]


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, mapping: RowMap, backend: str, unfused: Callable[..., Tensor]
    ) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.settings = mapping, backend, unfused
        return _launch(mapping, backend, rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (rows,), (mapping, backend, unfused) = ctx.saved_tensors, ctx.settings
        create_graph = torch.is_grad_enabled()
        if not create_graph and _is_plain(upstream) and not torch_internals.is_batched_gradient(upstream):
            return _launch(mapping._replace(backward=True), backend, rows, upstream), None, None, None
        with torch.enable_grad():
            values = unfused(rows, *mapping.options)
        return *torch.autograd.grad(values, rows, upstream, create_graph=create_graph), None, None, None


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is an ordinary one, whose operations nothing records or transforms."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch_internals.functorch_is_active()
        or torch_internals.forward_mode_is_active()
        or tensors.is_traced()
    )


def map_rows(
    formula: Callable[..., Row],
    unfused: Callable[..., Tensor],
    tensor: Tensor,
    options: tuple[Any, ...],
    backend: str | None = None,
) -> Tensor:
    """Apply a formula along the last axis of a float32 or float64 tensor, with one kernel for each pass.

    `unfused(tensor, *options)` computes the same in PyTorch. It serves the calls that a kernel cannot: those
    that are traced, transformed or differentiated twice, and those on a device that has no kernels.
    """
    if not _is_plain(tensor) or not tensor.numel() or not (backend := backend or backends.native(tensor)):
        return unfused(tensor, *options)
    mapping = RowMap(formula, options, tensors.precision(tensor.dtype), tensor.shape[-1])
    rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, mapping.width)
    if tensors.needs_gradient(rows):
        result = _Mapped.apply(rows, mapping, backend, unfused)
    else:
        result = _launch(mapping, backend, rows)
    return result if tensor.ndim == 2 else result.view(*tensor.shape[:-1], -1)
