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
    pick,
    polynomial,
    reciprocal,
    root,
    saturate,
    square,
)
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import Pair
from rotloss.losses.gaussian import SQUASHES, Squash, aligned, squares_gap, squash

_DIRECTIONS = ("target_pred", "pred_target", "mean", "max", "min")


def _shape(W: Value, H: Value, w: Value, h: Value, cos: Value, sin: Value) -> Value:
    """KL((W, H) ‖ (w, h)) on one centre: two squares, and ρ − 1 − ln ρ for the ratio ρ of areas."""
    per_w, per_h = 1 / w, 1 / h
    gain_w, gain_h = (W - w) * per_w, (H - h) * per_h
    stretch = square(cos * (gain_w - gain_h)) + square(sin * ((W - h) * per_h - (H - w) * per_w))
    x = gain_w * (H * per_h) + gain_h  # ρ − 1, exact in its first digits near a match
    series = x * x * polynomial(x, [(-1) ** i / (i + 2) for i in range(7)])
    return 0.5 * stretch + op.where(abs(x) < op.by_dtype(x, 0.1, 0.01), series, x - log_ratio(W * H, w * h))


# Each direction returns the divergence and its derivatives along (u, v, w, h, θ), in the prediction's axes.


def _target_pred(p: Pair, u: Value, v: Value, cos: Value, sin: Value, pull: Value) -> Row:
    per_w, per_h = 1 / p.w, 1 / p.h
    per_w2, per_h2, cos2, sin2 = square(per_w), square(per_h), square(cos), square(sin)
    along_u, along_v = pull * u * per_w2, pull * v * per_h2
    w = (cos2 * squares_gap(p.w, p.W) + sin2 * squares_gap(p.w, p.H)) * per_w2 - along_u * u
    h = (cos2 * squares_gap(p.h, p.H) + sin2 * squares_gap(p.h, p.W)) * per_h2 - along_v * v
    theta = (cos * sin * squares_gap(p.W, p.H) - pull * u * v) * (squares_gap(p.w, p.h) * per_w2 * per_h2)
    value = 0.5 * (along_u * u + along_v * v) + _shape(p.W, p.H, p.w, p.h, cos, sin)
    return value, along_u, along_v, w * per_w, h * per_h, theta


def _pred_target(p: Pair, u: Value, v: Value, cos: Value, sin: Value, pull: Value) -> Row:
    per_W2, per_H2 = square(1 / p.W), square(1 / p.H)
    cos2, sin2 = square(cos), square(sin)
    U, V = out_of_axes(u, v, cos, sin)
    along_U, along_V = pull * U * per_W2, pull * V * per_H2
    w = cos2 * squares_gap(p.w, p.W) * per_W2 + sin2 * squares_gap(p.w, p.H) * per_H2
    h = cos2 * squares_gap(p.h, p.H) * per_H2 + sin2 * squares_gap(p.h, p.W) * per_W2
    theta = cos * sin * squares_gap(p.w, p.h) * (squares_gap(p.W, p.H) * per_W2 * per_H2)
    value = 0.5 * (along_U * U + along_V * V) + _shape(p.w, p.h, p.W, p.H, cos, sin)
    return value, *into_axes(along_U, along_V, cos, sin), w / p.w, h / p.h, theta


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
    axes = cos_sin(pred[4])
    arguments = (p, *into_axes(p.x, p.y, *axes), cos, sin, 4 / (alpha * alpha))
    forward, backward = _target_pred(*arguments), _pred_target(*arguments)
    divergence, u, v, *rest = {  # only the one that is chosen is compiled
        "target_pred": forward,
        "pred_target": backward,
        "mean": [0.5 * (a + b) for a, b in zip(forward, backward, strict=True)],
        "max": pick(forward[0] < backward[0], backward, forward),
        "min": pick(forward[0] < backward[0], forward, backward),
    }[direction]
    distance, factor = saturate(scale * divergence), scale
    if sqrt:
        distance = root(distance)
        factor = factor * 0.5 * reciprocal(distance, 0)
    value, grad = squash(distance, fun, tau)
    return op.with_grads(value, pred, p.gradient((*out_of_axes(u, v, *axes), *rest), factor * grad))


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
    """The Kullback-Leibler divergence (Yang et al. 2021), with the parameters of MMRotate's GDLoss.

    `direction="target_pred"` is KL(target ‖ pred). `scale` multiplies it before any root.
    """
    numbers = (number("tau", tau), positive("alpha", alpha), positive("scale", scale))
    options = (choice("fun", fun, SQUASHES), flag("sqrt", sqrt), choice("direction", direction, _DIRECTIONS))
    return run_loss(kld, numbers, options, pred, target, None, weight, reduction, avg_factor, backend)
