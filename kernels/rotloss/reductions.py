"""Weights and reductions in PyTorch, for the calls in which a kernel cannot apply them itself."""

import torch
from torch import Tensor


def weigh(values: Tensor, weight: Tensor | None, pair_axes: int) -> Tensor:
    """Multiply each pair's values by its weight. A weight of zero gives zero, even for NaN.

    A weight with columns applies to each term if the shapes match. Otherwise its mean is used.
    """
    if weight is None:
        return values
    if weight.ndim > pair_axes and (values.ndim != weight.ndim or values.size(-1) != weight.size(-1)):
        weight = weight.to(values.dtype).mean(-1)
    weight = weight[(..., *[None] * (values.ndim - weight.ndim))].to(values.dtype)
    return torch.where(weight == 0, 0, values) * weight


def divide(total: Tensor, divisor: float | Tensor) -> Tensor:
    """Divide a sum over the pairs. Zero divided by zero is zero, as a batch may have no positives."""
    divisor = (
        divisor.reshape(()).to(total.dtype) if isinstance(divisor, Tensor) else total.new_ones(()) * divisor
    )
    return total / torch.where((divisor == 0) & (total == 0), 1, divisor)
