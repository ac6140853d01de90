"""The Kullback-Leibler divergence between two boxes' Gaussians."""

from typing import Literal

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, flag, number, positive
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import (
    cos_sin,
    into_axes,
    log_ratio,
    out_of_axes,
    polynomial,
    root,
    saturate,
    square,
)
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import aligned
from rotloss.losses.gaussian import SQUASHES, Squash, squash

_DIRECTIONS = ("target_pred", "pred_target", "mean", "max", "min")


def _divergence(of: Row, to: Row, offset: Row, cos: Value, sin: Value, alpha: Value) -> Value:
    """Compute KL(of ‖ to) from the sides of both boxes and their offset in the axes of `to`."""
    (W, H), (w, h), (u, v) = of, to, offset
    per_w, per_h = 1 / w, 1 / h
    gain_w, gain_h = (W - w) * per_w, (H - h) * per_h
    stretch = square(cos * (gain_w - gain_h)) + square(sin * ((W - h) * per_h - (H - w) * per_w))
    # ρ − 1 − ln ρ for the ratio ρ of the areas. Near a match it, and its derivative, would cancel.
    x = gain_w * (H * per_h) + gain_h  # ρ − 1
    series = x * x * polynomial(x, [(-1) ** i / (i + 2) for i in range(7)])
    growth = op.where(abs(x) < op.by_dtype(x, 0.1, 0.01), series, x - log_ratio(W * H, w * h))
    growth = op.with_grads(growth, [W, H, w, h], [x / W, x / H, -x * per_w, -x * per_h])
    return 2 / square(alpha) * (square(u * per_w) + square(v * per_h)) + 0.5 * stretch + growth


def kld(
    pred: Row,
    target: Row,
    anchor: None,
    tau: Value,
    alpha: Value,
    scale: Value,
    fun: str,
    sqrt: bool,
    direction: str,
) -> Value:
    p, cos, sin = aligned(pred, target)
    offset = into_axes(p.x, p.y, *cos_sin(pred[4]))
    forward = _divergence((p.W, p.H), (p.w, p.h), offset, cos, sin, alpha)
    backward = _divergence((p.w, p.h), (p.W, p.H), out_of_axes(*offset, cos, sin), cos, sin, alpha)
    divergence = {  # only the one that is chosen is compiled
        "target_pred": forward,
        "pred_target": backward,
        "mean": 0.5 * (forward + backward),
        "max": op.maximum(forward, backward),
        "min": op.minimum(backward, forward),
    }[direction]
    distance = saturate(scale * divergence)
    return squash(root(distance) if sqrt else distance, fun, tau)


def kld_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    fun: Squash = "log1p",
    tau: float = 0.0,
    alpha: float = 1.0,
    sqrt: bool = True,
    direction: Literal["target_pred", "pred_target", "mean", "max", "min"] = "target_pred",
    scale: float = 1.0,
) -> Tensor:
    """Compute the Kullback-Leibler divergence loss (Yang et al., 2021).

    Each box is a Gaussian with covariance `Σ = R diag(w², h²) Rᵀ / 4`. With `d` the offset between the
    centres, `KL(target ‖ pred) = ½ (dᵀΣp⁻¹d + tr(Σp⁻¹Σt) + ln(det Σp / det Σt)) − 1`, and the distance is
    `D = scale KL`. The defaults are those of MMRotate's `GDLoss`.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        fun: Function `f` that is applied to the distance `D`: `ln(1 + D)`, `√D` or `D` itself.
        tau: If this is at least 1, the loss is `1 − 1/(tau + f(D))`. Otherwise it is `f(D)`.
        alpha: The term of the centres is divided by `alpha²`.
        sqrt: Whether to take the square root of `D` before applying `fun`.
        direction: "target_pred" for KL(target ‖ pred), "pred_target" for the reverse, or the "mean", "max"
            or "min" of the two.
        scale: Factor on the divergence, which is applied before any root.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.kld_loss(pred, target, tau=1)
        tensor(0.2862)
    """
    numbers = (number("tau", tau), positive("alpha", alpha), positive("scale", scale))
    options = (choice("fun", fun, SQUASHES), flag("sqrt", sqrt), choice("direction", direction, _DIRECTIONS))
    return run_loss(kld, numbers, options, pred, target, None, weight, reduction, avg_factor, backend)
