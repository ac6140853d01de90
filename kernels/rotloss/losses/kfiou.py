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
    """Compute the Kalman-filter IoU loss (Yang et al., 2023), as MMRotate's `KFLoss` does.

    Each box is a Gaussian, and their overlap is the Gaussian with covariance `Σp − Σp (Σp + Σt)⁻¹ Σp`. The
    loss is `centre + φ(K)`, where `K` is the IoU with that overlap and `centre` is the smooth L1 error of the
    centre. `K` is at most 1/3, so a perfect match costs 2/3 by default.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        fun: Function `φ`: "none" for `1 − K`, "ln" for `−ln(K + 1e-6)`, or "exp" for `e^(1 − K) − 1`.
        beta: Error at which smooth L1 changes from quadratic to linear. With 0, it is plain L1.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.kfiou_loss(pred, target)
        tensor(0.7388)
    """
    numbers, options = (number("beta", beta),), (choice("fun", fun, ("none", "ln", "exp")),)
    return run_loss(kfiou, numbers, options, pred, target, anchor, weight, reduction, avg_factor, backend)
