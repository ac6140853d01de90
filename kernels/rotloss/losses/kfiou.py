"""The Kalman-filter IoU loss."""

from typing import Literal

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import exp, log_ratio
from rotloss.formula.op import Row, Value
from rotloss.losses.gaussian import aligned, sum_of_covariances
from rotloss.losses.terms import centre


def kfiou(pred: Row, target: Row, anchor: Row | None, beta: Value, fun: str) -> Value:
    p, cos, sin = aligned(pred, target)
    m = sum_of_covariances(p, cos, sin)
    own, goal = p.w * p.h, p.W * p.H
    # The overlap is own·goal/√det, so KFIoU is 1/(ρ − 1) with ρ = (own + goal)·√det / (own·goal).
    k = own * goal / ((own + goal) * op.sqrt(m.det) - own * goal)
    if fun == "ln":
        value, fall = -log_ratio(k + 1e-6, 1), 1 / (k + 1e-6)
    elif fun == "exp":
        value, fall = exp(1 - k) - 1, exp(1 - k)
    else:
        value, fall = 1 - k, op.constant(1, k.dtype)
    along_log_rho = fall * k * (1 + k)
    per_det, imbalance = 1 / m.det, (own - goal) / (own + goal)
    w = 0.5 * along_log_rho * (m.log_w * per_det + imbalance) / p.w
    h = 0.5 * along_log_rho * (m.log_h * per_det + imbalance) / p.h
    offset, x, y = centre(p, anchor, beta)
    return op.with_grads(offset + value, pred, p.gradient((x, y, w, h, along_log_rho * (m.theta * per_det))))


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
