"""The baselines that a loss is timed against, which do the same work on the same tensors."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rotbench.checks.inputs import Inputs
from rotbench.checks.reference import Reference
from rotbench.losses.calling import weighted_mean
from rotbench.losses.loss import Loss
from rotbench.timing import peers, plain
from rotbench.timing.calls import Result, work_of


class _Floor(torch.autograd.Function):
    """No arithmetic: it reads both boxes and writes a gradient, which any loss must."""

    @staticmethod
    def forward(ctx: Any, pred: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(pred - target)
        return target.new_zeros(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.saved_tensors[0], None


def _fastest_values(like: Reference, inputs: Inputs) -> Callable[..., Any]:
    """Return the plain formula where there is one for this call, and otherwise the reference."""
    formula = plain.formula_of(like.loss)
    if formula is None or inputs.anchor is not None:
        return like.values
    return lambda pred, target, anchor=None: formula(pred, target, torch if isinstance(pred, Tensor) else np)


def _means(
    loss: Loss, like: Reference | None, inputs: Inputs, baselines: Collection[str]
) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    mean_of = partial(weighted_mean, anchor=inputs.anchor, weight=inputs.weight, avg_factor=inputs.avg_factor)
    eager: Callable[..., Tensor] | None = loss.source if loss.has_kernels else None
    if like and not like.is_numpy:
        eager = _fastest_values(like, inputs)
    means = {}
    if "eager" in baselines and eager:
        means["eager"] = mean_of(eager)
    if "compile" in baselines:
        torch.compiler.reset()  # or the ninth case would pass the limit on recompiling, and run eagerly
        if inputs.weight is None or inputs.weight.ndim == 1:
            means["compile"] = torch.compile(mean_of(eager or loss), dynamic=False)
        else:  # selecting the rows with non-zero weight would break the graph
            means["compile"] = mean_of(torch.compile(eager or loss, dynamic=False))
    if "peers" in baselines:
        means |= {
            name: mean_of(function) for name, function in peers.losses(like.loss if like else loss).items()
        }
    return means


def providers(
    loss: Loss, like: Reference | None, inputs: Inputs, gradient: bool, baselines: Collection[str]
) -> dict[str, Callable[[], Result]]:
    """Return the baselines, which run a loss's plain formula, reference or unfused function."""
    means = _means(loss, like, inputs, baselines)
    if "floor" in baselines and gradient and inputs.weight is None:
        means["floor"] = _Floor.apply
    works = {name: work_of(mean, inputs, gradient) for name, mean in means.items()}
    takes_arrays = like and (like.loss.has_reference or like.is_numpy)
    if "numpy" in baselines and like and takes_arrays and inputs.pred.is_cpu and inputs.weight is None:
        arrays = inputs.pred.double().numpy(), inputs.target.double().numpy()
        values = _fastest_values(like, inputs)
        works["numpy"] = lambda: (values(*arrays).mean(), None)
    if "peers" in baselines:
        works |= peers.in_jax(like.loss if like else loss, inputs, gradient)
    return works
