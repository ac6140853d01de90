"""Losses on (x, y, w, h, θ) themselves: L1, smooth-L1 and RSDet's modulated form."""

import math
from typing import Literal

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, flag, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import cos_sin, log_ratio, pick, saturate, signed, square, tiny
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import Pair, make_pair
from rotloss.losses.terms import centre, smooth


def _shape(p: Pair, W: Value, H: Value, angle: Value, beta: Value, relative: bool) -> Row:
    """The sum of the side and angle terms, and its derivatives along their three errors."""
    if relative:
        errors = log_ratio(p.w, W), log_ratio(p.h, H), angle
    else:
        pixels = 1 / p.unit
        errors = (p.w - W) * pixels, (p.h - H) * pixels, angle * (180 / math.pi)
    (w, grad_w), (h, grad_h), (turn, grad_turn) = (smooth(error, beta) for error in errors)
    return w + h + turn, grad_w, grad_h, grad_turn


def _with_centre(p: Pair, shape: Row, anchor: Row | None, beta: Value, relative: bool) -> Value:
    offset, x, y = centre(p, anchor, beta, relative)
    value, w, h, theta = shape
    if relative:
        w, h = w / p.w, h / p.h
    else:
        w, h, theta = w * (1 / p.unit), h * (1 / p.unit), theta * (180 / math.pi)
    return op.with_grads(offset + value, p.pred, p.gradient((x, y, w, h, theta)))


def smooth_l1(pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool, angle: str) -> Value:
    p = make_pair(pred, target)
    if angle == "plain":
        return _with_centre(
            p, _shape(p, p.W, p.H, pred[4] - target[4], beta, relative), anchor, beta, relative
        )
    # tan a − tan b = sin(a − b) / (cos a · cos b), which does not cancel near a pole.
    cos, Cos = cos_sin(pred[4])[0], cos_sin(target[4])[0]
    sin = cos_sin(op.wide(pred[4]) - op.wide(target[4]), cos.dtype)[1]
    error = signed(sin / op.maximum(abs(cos * Cos), tiny(cos)), cos * Cos)
    value, w, h, grad = _shape(p, p.W, p.H, saturate(error), beta, relative)
    return _with_centre(p, (value, w, h, grad / op.maximum(square(cos), tiny(cos))), anchor, beta, relative)


def modulated_5p(pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool) -> Value:
    p = make_pair(pred, target)
    turn = p.turn()
    # The target can be written at the nearest quarter turn, or with its sides swapped at the next nearest.
    W, H = pick(turn.odd, (p.H, p.W), (p.W, p.H))
    nearest = _shape(p, W, H, turn.rest, beta, relative)
    quarter = signed(op.constant(math.pi / 2, W.dtype), turn.rest)
    swapped = _shape(p, H, W, turn.rest - quarter, beta, relative)
    return _with_centre(p, pick(swapped[0] < nearest[0], swapped, nearest), anchor, beta, relative)


def l1_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    relative: bool = True,
) -> Tensor:
    """L1 on the five numbers. It jumps where an angle convention wraps."""
    options = (flag("relative", relative), "plain")
    return run_loss(
        smooth_l1,
        (0.0,),
        options,
        pred,
        target,
        anchor if relative else None,
        weight,
        reduction,
        avg_factor,
        backend,
    )


def smooth_l1_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    beta: float = 1 / 9,
    relative: bool = True,
    angle: Literal["plain", "tan"] = "plain",
) -> Tensor:
    """Smooth-L1 on the five numbers, both papers' baseline. `angle="tan"` compares tangents."""
    numbers, options = (
        (number("beta", beta),),
        (flag("relative", relative), choice("angle", angle, ("plain", "tan"))),
    )
    return run_loss(
        smooth_l1,
        numbers,
        options,
        pred,
        target,
        anchor if relative else None,
        weight,
        reduction,
        avg_factor,
        backend,
    )


def modulated_5p_loss(
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    avg_factor: float | Tensor | None = None,
    backend: Backend | None = None,
    beta: float = 0.0,
    relative: bool = True,
) -> Tensor:
    """RSDet's five-parameter modulated loss (Qian et al. 2021): Eq. 4, or Eq. 2 if not `relative`."""
    numbers, options = (number("beta", beta),), (flag("relative", relative),)
    return run_loss(
        modulated_5p,
        numbers,
        options,
        pred,
        target,
        anchor if relative else None,
        weight,
        reduction,
        avg_factor,
        backend,
    )
