"""The Gaussian Wasserstein distance."""

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, flag, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import reciprocal, root, square
from rotloss.formula.op import Row, Value
from rotloss.losses.gaussian import SQUASHES, Squash, aligned, squares_gap, squash


def gwd(pred: Row, target: Row, anchor: None, tau: Value, alpha: Value, fun: str, normalize: bool) -> Value:
    p, cos, sin = aligned(pred, target)
    cos2, sin2 = cos * cos, sin * sin
    # Four times the shape term is trace − 2r, which is written as (trace² − 4r²) / (trace + 2r).
    along, across = p.w * p.W + p.h * p.H, p.w * p.H + p.h * p.W
    near, far = square(p.w - p.W) + square(p.h - p.H), square(p.w - p.H) + square(p.h - p.W)
    trace = near + 2 * along
    r = op.sqrt(cos2 * square(along) + sin2 * square(across))
    per_r, per_sum = 1 / r, 1 / (trace + 2 * r)
    near_sum, far_sum = trace + 2 * along, trace + 2 * across
    shape = (cos2 * near * near_sum + sin2 * far * far_sum) * per_sum

    def half_grads(side: Value, same: Value, other: Value) -> Value:
        top = cos2 * ((side - same) * near_sum + (side + same) * near)
        top = top + sin2 * ((side - other) * far_sum + (side + other) * far)
        return (top - shape * (side + (cos2 * along * same + sin2 * across * other) * per_r)) * per_sum

    mix = 0.25 * alpha * alpha
    squared = square(p.x) + square(p.y) + mix * shape
    w, h = mix * half_grads(p.w, p.W, p.H), mix * half_grads(p.h, p.H, p.W)
    theta = mix * cos * sin * squares_gap(p.w, p.h) * squares_gap(p.W, p.H) * per_r
    if normalize:
        scale = 1 / op.sqrt(op.sqrt(p.w * p.h * (p.W * p.H)))
        shrink = 0.25 * squared / (p.w * p.h)
        w, h = w - shrink * p.h, h - shrink * p.w
    else:
        scale = 1 / p.unit
    distance = root(squared)
    of_root = 0.5 * reciprocal(distance, 0)
    value, grad = squash(distance * scale, fun, tau)
    grads = [2 * of_root * half for half in (p.x, p.y, w, h, theta)]
    return op.with_grads(value, pred, p.gradient(grads, grad * scale))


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
