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
    """Compute the Bhattacharyya distance between the boxes' Gaussians (Yang et al., 2022).

    Each box is a Gaussian with covariance `Σ = R diag(w², h²) Rᵀ / 4`. With `d` the offset between the
    centres and `S = (Σp + Σt)/2`, the distance is `D = dᵀS⁻¹d/8 + ½ ln(det S / √(det Σp det Σt))`. The
    parameters and their defaults are those of MMRotate's `GDLoss_v1`.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        fun: Function `f` that is applied to the distance `D`: `ln(1 + D)`, `√D` or `D` itself.
        tau: The loss is `1 − 1/(tau + f(D))`.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.bcd_loss(pred, target)
        tensor(0.1986)
    """
    numbers, options = (positive("tau", tau),), (choice("fun", fun, SQUASHES),)
    return run_loss(bcd, numbers, options, pred, target, None, weight, reduction, avg_factor, backend)
