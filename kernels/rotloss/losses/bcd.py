"""The Bhattacharyya distance between two boxes' Gaussians."""

from typing import Literal

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, positive
from rotloss.dispatch import run_loss
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import aligned
from rotloss.losses.gaussian import SQUASHES, bhattacharyya, bounded, compress


def bcd(pred: Row, target: Row, anchor: None, tau: Value, fun: str) -> Value:
    return bounded(compress(bhattacharyya(*aligned(pred, target), divisor=4), fun), tau)


def bcd_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    fun: Literal["sqrt", "log1p", "none"] = "sqrt",
    tau: float = 1.0,
) -> Tensor:
    """The Bhattacharyya distance between Gaussians, with the parameters of MMRotate's GDLoss_v1."""
    numbers, options = (positive("tau", tau),), (choice("fun", fun, SQUASHES),)
    return run_loss(bcd, numbers, options, pred, target, None, weight, reduction, avg_factor, backend)
