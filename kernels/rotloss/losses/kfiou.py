"""The Kalman-filter IoU loss."""

from typing import Literal

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import exp, log_ratio, square
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import aligned
from rotloss.losses.terms import centre


def kfiou(pred: Row, target: Row, anchor: Row | None, beta: Value, fun: str) -> Value:
    p, cos, sin = aligned(pred, target)
    own, goal = p.w * p.h, p.W * p.H
    w2, h2, W2, H2 = map(square, (p.w, p.h, p.W, p.H))
    det = square(cos) * ((w2 + W2) * (h2 + H2)) + square(sin) * ((w2 + H2) * (h2 + W2))  # of Σp + Σt
    # The overlap is own·goal/√det. This is its IoU, with one division.
    k = own * goal / ((own + goal) * op.sqrt(det) - own * goal)
    shapes = {"none": 1 - k, "ln": -log_ratio(k + 1e-6, 1), "exp": exp(1 - k) - 1}
    return centre(p, anchor, beta) + shapes[fun]


def kfiou_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    fun: Literal["none", "ln", "exp"] = "none",
    beta: float = 1 / 9,
) -> Tensor:
    """The Kalman-filter IoU loss (Yang et al. 2023), as in MMRotate's KFLoss. A perfect match costs 2/3."""
    numbers, options = (number("beta", beta),), (choice("fun", fun, ("none", "ln", "exp")),)
    return run_loss(kfiou, numbers, options, pred, target, anchor, weight, reduction, avg_factor, backend)
