"""Losses on (x, y, w, h, θ) themselves: L1, smooth-L1 and RSDet's modulated form."""

import math
from typing import Literal

from torch import Tensor

from rotloss.arguments import Backend, Reduction, choice, flag, number
from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.elementary import cos_sin, log_ratio, pick, saturate, signed, square, tiny, total
from rotloss.formula.kernel import sum_of_columns
from rotloss.formula.op import Row, Value
from rotloss.formula.pair import Pair, make_pair
from rotloss.losses.terms import centre, centre_terms, smooth


def _shape_terms(p: Pair, W: Value, H: Value, angle: Value, beta: Value, relative: bool) -> Row:
    """Return the terms of the two sides and the angle."""
    if relative:
        errors = log_ratio(p.w, W), log_ratio(p.h, H), angle
    else:
        pixels = 1 / p.unit
        errors = (p.w - W) * pixels, (p.h - H) * pixels, angle * (180 / math.pi)
    return [smooth(error, beta) for error in errors]


def _tangent_gap(a: Value, b: Value) -> Value:
    """Compute tan a − tan b as sin(a − b) / (cos a · cos b), which stays accurate near a pole."""
    cos, Cos = cos_sin(a)[0], cos_sin(b)[0]
    sin = cos_sin(op.wide(a) - op.wide(b), cos.dtype)[1]
    gap = saturate(signed(sin / op.maximum(abs(cos * Cos), tiny(cos)), cos * Cos))
    return op.with_grads(
        gap, [a, b], [sign / op.maximum(square(x), tiny(x)) for sign, x in ((1, cos), (-1, Cos))]
    )


def _smooth_l1_terms(
    pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool, angle: str
) -> Row:
    p = make_pair(pred, target)
    turn = pred[4] - target[4] if angle == "plain" else _tangent_gap(pred[4], target[4])
    return [*centre_terms(p, anchor, beta, relative), *_shape_terms(p, p.W, p.H, turn, beta, relative)]


@sum_of_columns(5, _smooth_l1_terms)
def smooth_l1(pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool, angle: str) -> Value:
    terms = _smooth_l1_terms(pred, target, anchor, beta, relative, angle)
    return total(terms[:2]) + total(terms[2:])


def _l1_terms(pred: Row, target: Row, anchor: Row | None, relative: bool) -> Row:
    return _smooth_l1_terms(pred, target, anchor, op.constant(0, pred[0].dtype), relative, "plain")


@sum_of_columns(5, _l1_terms)
def l1(pred: Row, target: Row, anchor: Row | None, relative: bool) -> Value:
    return smooth_l1(pred, target, anchor, op.constant(0, pred[0].dtype), relative, "plain")


def modulated_5p(pred: Row, target: Row, anchor: Row | None, beta: Value, relative: bool) -> Value:
    p = make_pair(pred, target)
    turn = p.turn()
    # The target can be written at the nearest quarter turn, or with its sides swapped at the next nearest.
    W, H = pick(turn.odd, (p.H, p.W), (p.W, p.H))
    nearest = total(_shape_terms(p, W, H, turn.rest, beta, relative))
    quarter = signed(op.constant(math.pi / 2, W.dtype), turn.rest)
    swapped = total(_shape_terms(p, H, W, turn.rest - quarter, beta, relative))
    return centre(p, anchor, beta, relative) + op.minimum(nearest, swapped)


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
    """Compute the L1 loss on the five parameters of a box.

    The loss is `|x − x*|/ux + |y − y*|/uy + |ln(w/w*)| + |ln(h/h*)| + |θ − θ*|`, where a star marks the
    target and `(ux, uy)` is the unit of length. It jumps where an angle convention wraps around. A `weight`
    of shape (..., 5) weights each of the five terms, as in MMDetection.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        relative: If true, errors are relative to the size of the box, and angles are in radians. If false,
            they are plain differences in pixels and degrees.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.l1_loss(pred, target)
        tensor(0.6409)
    """
    options = (flag("relative", relative),)
    return run_loss(
        l1,
        (),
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
    """Compute the smooth L1 loss on the five parameters of a box.

    This is the baseline of both the RSDet and the Elliptic Energy paper. It is `l1_loss` with smooth L1 in
    place of each absolute value, and it also jumps where an angle convention wraps around. A `weight` of
    shape (..., 5) weights each of the five terms, as in MMDetection.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        beta: Error at which smooth L1 changes from quadratic to linear. With 0, it is plain L1.
        relative: If true, errors are relative to the size of the box, and angles are in radians. If false,
            they are plain differences in pixels and degrees.
        angle: With "tan", the angle term compares `tan θ` instead of θ.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.smooth_l1_loss(pred, target)
        tensor(0.3970)
    """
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
    """Compute RSDet's five-parameter modulated loss (Qian et al., 2021, Eq. 2 and 4).

    A box can be written in two ways, with `w` and `h` swapped and the angle changed by 90°. The loss is
    `centre + min(s(ln w/w*) + s(ln h/h*) + s(d), s(ln w/h*) + s(ln h/w*) + s(π/2 − d))`, so it does not
    jump at an angle boundary. A star marks the target, `s` is smooth L1, `centre` is the smooth L1 error of
    the centre, and `d` is the angle between the boxes, from 0 to π/2.

    `anchor`, `weight`, `reduction`, `avg_factor` and `backend` are the same for every loss, and are described
    in `help(rotloss)`.

    Args:
        pred: Predicted boxes of shape (..., 5), as (cx, cy, w, h, θ) with θ in radians.
        target: Target boxes, of the same shape or of one that broadcasts to it.
        beta: Error at which smooth L1 changes from quadratic to linear. With 0, it is plain L1.
        relative: If true, errors are relative to the size of the box, and angles are in radians. If false,
            they are plain differences in pixels and degrees.

    Returns:
        A scalar, or one value per pair with `reduction="none"`.

    Examples:
        >>> pred = torch.tensor([[54.0, 49.0, 70.0, 24.0, 0.1]])
        >>> target = torch.tensor([[50.0, 50.0, 80.0, 20.0, 0.3]])
        >>> rotloss.modulated_5p_loss(pred, target)
        tensor(0.6409)
    """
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
