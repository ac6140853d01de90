"""What a loss is timed beside: other ways of doing the same work on the same tensors."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from rotbench.checks.reference import Reference
from rotbench.losses.under_test import LossUnderTest
from rotbench.timing import peers
from rotbench.timing.calls import Result, mean_of, with_gradient
from rotbench.timing.inputs import Inputs


class _Floor(torch.autograd.Function):
    """No arithmetic: it reads both boxes and writes a gradient, which any loss must."""

    @staticmethod
    def forward(ctx: Any, pred: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(pred - target)
        return target.new_zeros(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.saved_tensors[0], None


def providers(
    loss: LossUnderTest, like: Reference | None, inputs: Inputs, baselines: Collection[str]
) -> dict[str, Callable[[], Result]]:
    """The baselines run the loss's reference or, for a fused loss, the function that it was made from."""
    pred, target, _, weight, _ = inputs
    eager = like.values if like and not like.is_numpy else loss.original
    means: dict[str, Callable[[], Tensor]] = {}
    if "eager" in baselines and eager:
        means["eager"] = mean_of(eager, inputs)
    if "compile" in baselines:
        torch.compiler.reset()  # or the ninth case would pass the limit on recompiling, and run eagerly
        if weight is None or weight.ndim == 1:
            means["compile"] = torch.compile(mean_of(eager or loss, inputs), dynamic=False)
        else:  # picking the live rows would break the graph
            means["compile"] = mean_of(torch.compile(eager or loss, dynamic=False), inputs)
    if "peers" in baselines:
        means |= {
            name: mean_of(function, inputs)
            for name, function in peers.losses(like.loss if like else loss).items()
        }
    if "floor" in baselines and pred.requires_grad and weight is None:
        means["floor"] = lambda: _Floor.apply(pred, target)
    found = {name: with_gradient(mean, pred) for name, mean in means.items()}
    if (
        "numpy" in baselines
        and like
        and (like.loss.record or like.is_numpy)
        and pred.is_cpu
        and weight is None
    ):
        arrays = pred.detach().double().numpy(), target.double().numpy()
        found["numpy"] = lambda: (like.values(*arrays).mean(), None)
    return found
