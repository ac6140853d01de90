"""A case as functions to time: ours, and the baselines that do the same work on the same tensors."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rotbench.boxes.families import Boxes, around, boxes, family, generator
from rotbench.checks.evaluate import Batch
from rotbench.losses.under_test import LossUnderTest
from rotbench.timing import peers
from rotbench.timing.cases import Case
from rotbench.timing.workload import OURS

_DISTINCT = 65_536  # larger batches repeat these pairs
# A mean and its gradient, if one is asked for; or for geometry, the result alone.
Result = tuple[Any, Tensor | None]
Providers = dict[str, Callable[[], Result]]


class Inputs(NamedTuple):
    pred: Tensor
    target: Tensor
    anchor: Tensor | None = None
    weight: Tensor | None = None

    def live_rows(self) -> Tensor:
        return (
            torch.arange(len(self.pred), device=self.pred.device)
            if self.weight is None
            else self.row_weights().nonzero()[:, 0]
        )

    def row_weights(self) -> Tensor:
        if self.weight is None:
            return torch.ones(len(self.pred), device=self.pred.device)
        return self.weight if self.weight.ndim == 1 else self.weight.mean(1)

    def batch(self, rows: Tensor) -> Batch:
        pred, target, anchor = (
            None if x is None else x.detach()[rows].float().cpu().numpy() for x in self[:3]
        )
        assert pred is not None
        assert target is not None
        return Batch.of(pred, target)._replace(anchor=anchor)


def loss_inputs(case: Case, seed: int, device: str, targets: Boxes | None) -> Inputs:
    count, rng = min(case.batch, _DISTINCT), generator(seed, "speed")
    pairs = (
        family("ordinary", count, seed, "float32")
        if targets is None
        else around(targets, count, seed, "float32")
    )
    pred, target = (torch.tensor(np.resize(box, (case.batch, 5)), device=device) for box in pairs)
    anchor = weight = None
    if case.call == "weighted":
        anchor = torch.tensor(
            np.resize(boxes(rng, count), (case.batch, 5)), dtype=torch.float32, device=device
        )
        weight = torch.tensor(rng.uniform(0.1, 1, case.batch), dtype=torch.float32, device=device)
    elif case.call == "sparse":
        weight = torch.zeros_like(pred)
        weight[rng.choice(case.batch, -(-case.batch // 1000), replace=False)] = 1
        target *= weight  # as RetinaNet leaves its negatives
    elif case.call == "float16":
        pred = pred.half()
    elif case.call == "strided":
        pred, target = (torch.nn.functional.pad(box, (1, 1))[:, 1:6] for box in (pred, target))
    return Inputs(pred.detach().requires_grad_(case.call != "forward"), target, anchor, weight)


class _Floor(torch.autograd.Function):
    """No arithmetic: it reads both boxes and writes a gradient, which any loss must."""

    @staticmethod
    def forward(ctx: Any, pred: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(pred - target)
        return target.new_zeros(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.saved_tensors[0], None


def _mean_of(per_pair: Callable[..., Tensor], inputs: Inputs) -> Callable[[], Tensor]:
    """The weighted mean as a careful user would write it: with sparse weights, of the live rows only."""
    pred, target, anchor, weight = inputs
    if weight is None:
        return lambda: per_pair(pred.float(), target, anchor).mean()
    if weight.ndim == 1:
        return lambda: (per_pair(pred, target, anchor) * weight).mean()

    def of_live_rows() -> Tensor:
        rows = weight[:, 0].nonzero()[:, 0]
        return (per_pair(pred[rows], target[rows], None) * weight[rows].mean(1)).sum() / len(pred)

    return of_live_rows


def loss_providers(
    loss: LossUnderTest, inputs: Inputs, baselines: Collection[str], backend: str | None
) -> Providers:
    pred, target, anchor, weight = inputs

    def with_gradient(mean: Callable[[], Tensor]) -> Callable[[], Result]:
        if not pred.requires_grad:
            return lambda: (mean(), None)
        return lambda: (value := mean(), torch.autograd.grad(value, pred)[0])

    def eager(pred: Tensor, target: Tensor, anchor: Tensor | None) -> Tensor:
        return loss.reference(pred, target, anchor=anchor, xp=torch)

    means: dict[str, Callable[[], Tensor]] = {}
    if loss.record:
        keywords = {"anchor": anchor, "weight": weight, "backend": backend, **loss.parameters}
        means[OURS] = lambda: loss.function(pred, target, **keywords)
        if "eager" in baselines:
            means["eager"] = _mean_of(eager, inputs)
    else:
        means[OURS] = _mean_of(loss, inputs)
    if "compile" in baselines:
        torch.compiler.reset()  # or the ninth case would pass the limit on recompiling, and run eagerly
        if weight is None or weight.ndim == 1:
            means["compile"] = torch.compile(_mean_of(eager if loss.record else loss, inputs), dynamic=False)
        else:
            means["compile"] = _mean_of(torch.compile(eager if loss.record else loss, dynamic=False), inputs)
    if "peers" in baselines:
        means |= {name: _mean_of(function, inputs) for name, function in peers.losses(loss).items()}
    if "floor" in baselines and pred.requires_grad and weight is None:
        means["floor"] = lambda: _Floor.apply(pred, target)
    providers = {name: with_gradient(mean) for name, mean in means.items()}
    if "numpy" in baselines and loss.record and pred.is_cpu and weight is None:
        arrays = pred.detach().double().numpy(), target.double().numpy()
        providers["numpy"] = lambda: (loss.reference(*arrays).mean(), None)
    return providers
