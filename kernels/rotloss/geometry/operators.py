"""Operators on two sets of boxes whose backward pass serves both.

A recorded program may later be given inputs that need a gradient, so nothing is decided when it is recorded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rotloss import backends, tensors

Operator = Callable[[Tensor, Tensor, str, str], Tensor]  # of (a, b, backend, mode)
# (upstream, the boxes to differentiate, the others, backend, mode, 0 for a or 1 for b) -> their gradient
Backward = Callable[[Tensor, Tensor, Tensor, str, str, int], Tensor]


def _no_second_derivative(*_: Any) -> None:
    raise RuntimeError("rotloss has no second derivative: use rotref.iou.clipped_iou with xp=torch for one")


def register(name: str, forward: Operator, backward: Backward, pairwise: bool) -> Operator:
    """Both boxes have the dtype of the result. An N×M matrix is differentiated only where it is not 0."""
    operator = torch.library.custom_op(f"rotloss::{name}", forward, mutates_args=())
    gradient = torch.library.custom_op(f"rotloss::{name}_backward", backward, mutates_args=())

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, *ctx.settings = inputs
        # The caller may change the output in place, so it is not kept itself.
        ctx.save_for_backward(a, b, output != 0 if pairwise else None)

    def gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b, overlapping = ctx.saved_tensors
        upstream = torch.where(overlapping, upstream, 0) if pairwise else upstream
        of_a = gradient(upstream, a, b, *ctx.settings, 0) if ctx.needs_input_grad[0] else None
        of_b = gradient(upstream, b, a, *ctx.settings, 1) if ctx.needs_input_grad[1] else None
        return of_a, of_b, None, None

    operator.register_fake(
        lambda a, b, *_: a.new_empty((a.shape[0], b.shape[0]) if pairwise else a.shape[:-1])
    )
    gradient.register_fake(lambda upstream, moving, *_: moving.new_empty(moving.shape))
    operator.register_autograd(gradients, setup_context=save)
    gradient.register_autograd(_no_second_derivative)
    return operator


def call(function: Operator, a: Tensor, b: Tensor, backend: str | None, mode: str) -> Tensor:
    """With both boxes in one dtype, and where the backend can read them."""
    chosen, dtype = backends.choose(backend, a), tensors.working_dtype(a, b)
    device = "cpu" if chosen == "cpu" else a.device
    return function(a.to(device, dtype), b.to(device, dtype), chosen, mode).to(a.device)
