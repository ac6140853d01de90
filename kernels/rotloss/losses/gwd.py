"""The Gaussian Wasserstein distance."""

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, flag, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import root, square
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import aligned
from rotloss.losses.gaussian import SQUASHES, Squash, squash


def gwd(pred: Row, target: Row, anchor: None, tau: Value, alpha: Value, fun: str, normalize: bool) -> Value:
    p, cos, sin = aligned(pred, target)
    cos2, sin2 = square(cos), square(sin)
    # Four times the shape term is trace − 2r, which is written as (trace² − 4r²) / (trace + 2r).
    along, across = 2 * (p.w * p.W + p.h * p.H), 2 * (p.w * p.H + p.h * p.W)
    near, far = square(p.w - p.W) + square(p.h - p.H), square(p.w - p.H) + square(p.h - p.W)
    trace = near + along
    two_r = op.sqrt(cos2 * square(along) + sin2 * square(across))
    shape = (cos2 * near * (trace + along) + sin2 * far * (trace + across)) * (1 / (trace + two_r))
    distance = root(square(p.x) + square(p.y) + 0.25 * square(alpha) * shape)
    size = op.sqrt(op.sqrt(p.w * p.h * (p.W * p.H))) if normalize else p.unit
    return squash(distance * (1 / size), fun, tau)


def gwd_loss(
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
    normalize: bool = True,
) -> Tensor:
    """Compute the Gaussian Wasserstein distance loss (Yang et al., 2021).

    Each box is a Gaussian with covariance `Σ = R diag(w², h²) Rᵀ / 4`. With `d` the offset between the
    centres, the distance is `D = √(‖d‖² + alpha² tr(Σp + Σt − 2 (Σp^½ Σt Σp^½)^½))`. The parameters and
    their defaults are those of MMRotate's `GDLoss`.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        fun: Function `f` that is applied to the distance `D`: `ln(1 + D)`, `√D` or `D` itself.
        tau: If this is at least 1, the loss is `1 − 1/(tau + f(D))`. Otherwise it is `f(D)`.
        alpha: Weight of the shape term relative to the centre term.
        normalize: Whether to divide `D` by the geometric mean of the four sides, which removes its scale.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.gwd_loss(pred, target)
        tensor(0.2088)
    """
    numbers = (number("tau", tau), number("alpha", alpha))
    options = (choice("fun", fun, SQUASHES), flag("normalize", normalize))
    return run_loss(gwd, numbers, options, pred, target, None, weight, reduction, avg_factor, backend)
