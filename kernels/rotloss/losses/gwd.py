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
    """The Gaussian Wasserstein distance (Yang et al. 2021), with the parameters of MMRotate's GDLoss."""
    numbers = (number("tau", tau), number("alpha", alpha))
    options = (choice("fun", fun, SQUASHES), flag("normalize", normalize))
    return run_loss(gwd, numbers, options, pred, target, None, weight, reduction, avg_factor, backend)
