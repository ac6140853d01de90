"""Operators on two sets of boxes whose backward pass serves both.

A recorded program may later be given inputs that need a gradient, so nothing is decided when it is recorded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rotloss import backends, tensors
from rotloss.torch_internals import functorch_is_active, is_batched_gradient, plain_apply

Operator = Callable[[Tensor, Tensor, str, str], Tensor]  # of (a, b, backend, mode)
# (upstream, the boxes to differentiate, the others, backend, mode, 0 for a or 1 for b) -> their gradient
Backward = Callable[[Tensor, Tensor, Tensor, str, str, int], Tensor]


def _no_second_derivative(*_: Any) -> None:
    raise RuntimeError("rotloss has no second derivative: use rotref.iou.clipped_iou with xp=torch for one")


def _is_plain_backward(upstream: Tensor) -> bool:
    """Return whether a backward pass is neither differentiated again, nor batched, nor traced."""
    if torch.is_grad_enabled() or functorch_is_active() or tensors.is_traced():
        return False
    return not is_batched_gradient(upstream)


def register(name: str, forward: Operator, backward: Backward, pairwise: bool) -> Operator:
    """Return a differentiable version of `forward`, which is recorded as an operator when it is traced.

    Both boxes have the dtype of the result. An N×M matrix is differentiated only where it is not 0. The host
    waits for the list of those pairs, so a CUDA graph must leave that backward pass out.
    """
    tags = (torch.Tag.cudagraph_unsafe,) if pairwise else ()
    operator = torch.library.custom_op(f"rotloss::{name}", forward, mutates_args=())
    gradient_operator = torch.library.custom_op(
        f"rotloss::{name}_backward", backward, mutates_args=(), tags=tags
    )

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, *ctx.settings = inputs
        # The caller may change the output in place, so it is not kept itself.
        ctx.save_for_backward(a, b, output != 0 if pairwise else None)

    def gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b, overlapping = ctx.saved_tensors
        gradient: Callable[..., Tensor] = backward if _is_plain_backward(upstream) else gradient_operator
        upstream = torch.where(overlapping, upstream, 0) if pairwise else upstream
        of_a = gradient(upstream, a, b, *ctx.settings, 0) if ctx.needs_input_grad[0] else None
        of_b = gradient(upstream, b, a, *ctx.settings, 1) if ctx.needs_input_grad[1] else None
        return of_a, of_b, None, None

    operator.register_fake(
        lambda a, b, *_: a.new_empty((*a.shape[:-1], b.shape[-2]) if pairwise else a.shape[:-1])
    )
    gradient_operator.register_fake(lambda upstream, moving, *_: moving.new_empty(moving.shape))
    operator.register_autograd(gradients, setup_context=save)
    gradient_operator.register_autograd(_no_second_derivative)

    class Eager(torch.autograd.Function):
        """An operator costs more per call, and its first call imports TorchDynamo, which takes a second."""

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            output = forward(*inputs)
            save(ctx, inputs, output)
            return output

        backward = staticmethod(gradients)  # type: ignore[assignment]

    eager = plain_apply(Eager)

    def differentiable(a: Tensor, b: Tensor, backend: str, mode: str) -> Tensor:
        if tensors.is_traced():
            return operator(a, b, backend, mode)
        if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
            return eager(a, b, backend, mode)
        return forward(a, b, backend, mode)

    return differentiable


def call(function: Operator, a: Tensor, b: Tensor, backend: str | None, mode: str) -> Tensor:
    """Call the function with both boxes in one dtype, on a device that the backend can read."""
    chosen, dtype = backends.choose(backend, a), tensors.working_dtype(a, b)
    if a.is_cpu and a.dtype is dtype and b.dtype is dtype and not tensors.is_traced():
        return function(a, b, chosen, mode)  # Even a conversion that changes nothing takes a microsecond.
    device = "cpu" if chosen == "cpu" else a.device
    return function(a.to(device, dtype), b.to(device, dtype), chosen, mode).to(a.device)
