"""The ProbIoU loss: the Hellinger distance between two boxes' Gaussians."""

import math

from torch import Tensor

from rotloss.arguments import Backend, Reduction, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import (
    cos_sin,
    exp,
    into_axes,
    log1p,
    out_of_axes,
    polynomial,
    reciprocal,
    root,
    square,
)
from rotloss.formula.op import Row, Value
from rotloss.losses.gaussian import aligned, squares_gap, sum_of_covariances


def probiou(pred: Row, target: Row, anchor: None, floor: Value) -> Value:
    p, cos, sin = aligned(pred, target)
    # The floor is a length too. Where it dwarfs the boxes, it sets the unit.
    margin = op.sqrt(12 * floor) * p.unit
    shrink = op.where(margin > 1, op.constant(1, margin.dtype) / margin, 1)
    p = p._replace(**{name: getattr(p, name) * shrink for name in ("x", "y", "w", "h", "W", "H", "unit")})
    blur = square(margin * shrink)
    w2, h2, W2, H2 = (side * side + blur for side in (p.w, p.h, p.W, p.H))
    m = sum_of_covariances(p, cos, sin, blur)
    per_det = 1 / m.det

    # z = (Σp + Σt)⁻¹ d, in the prediction's axes.
    axes = cos_sin(pred[4])
    u, v = into_axes(p.x, p.y, *axes)
    U, V = out_of_axes(u, v, cos, sin)
    from_target = into_axes(H2 * U, W2 * V, cos, sin)
    zu, zv = (h2 * u + from_target[0]) * per_det, (w2 * v + from_target[1]) * per_det
    offset = (h2 * u * u + w2 * v * v + H2 * U * U + W2 * V * V) * per_det

    # det / (4·w·h·W·H) − 1, from (w² + W²) / (2·w·W) − 1 and its like for h.
    wW, hH = 2 * op.sqrt(w2 * W2), 2 * op.sqrt(h2 * H2)
    gap_w = square(squares_gap(p.w, p.W)) / (w2 + W2 + wW)
    gap_h = square(squares_gap(p.h, p.H)) / (h2 + H2 + hH)
    turned = sin * sin * squares_gap(p.w, p.h) * squares_gap(p.W, p.H)
    excess = (gap_w * (hH + gap_h) + gap_h * wW + turned) / (wW * hH)

    bhattacharyya = 3 * offset + 0.5 * log1p(excess)
    likeness = op.where(bhattacharyya < 60, exp(-bhattacharyya), 0)
    series = bhattacharyya * polynomial(-bhattacharyya, [1 / math.factorial(i + 1) for i in range(6)])
    value = root(op.where(bhattacharyya < op.by_dtype(floor, 0.2, 0.01), series, 1 - likeness))
    w = p.w * (0.5 * m.log_w * per_det / w2 - 6 * zu * zu)
    h = p.h * (0.5 * m.log_h * per_det / h2 - 6 * zv * zv)
    theta = m.theta * per_det - 6 * squares_gap(p.w, p.h) * zu * zv
    grads = (*out_of_axes(6 * zu, 6 * zv, *axes), w, h, theta)
    return op.with_grads(value, pred, p.gradient(grads, 0.5 * likeness * reciprocal(value, 0)))


def probiou_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    floor: float = 0.0,
) -> Tensor:
    """1 − ProbIoU (Llerena et al. 2021). `floor` is added to both variances; Ultralytics trains with 0.01."""
    numbers = (number("floor", floor),)
    return run_loss(probiou, numbers, (), pred, target, None, weight, reduction, avg_factor, backend)
