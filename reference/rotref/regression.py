"""Losses on the boxes' own numbers: L1, smooth-L1 and the modulated losses of RSDet (Qian et al. 2021)."""

import math
from functools import reduce

import numpy

from rotref.common import (
    SIDE_FLOOR,
    Array,
    Namespace,
    Pair,
    anchor_sides,
    centre,
    choose,
    columns,
    constant,
    length_unit,
    make_pair,
    rolled,
    smooth,
)
from rotref.corners import as_corners, ordered_corners


def _shape_errors(
    p: Pair, W: Array, H: Array, angle: Array, relative: bool, xp: Namespace
) -> tuple[Array, ...]:
    if relative:
        return xp.log(p.w / W), xp.log(p.h / H), angle
    return p.w - W, p.h - H, angle * (180 / math.pi)


def _shape(p: Pair, W: Array, H: Array, angle: Array, beta: float, relative: bool, xp: Namespace) -> Array:
    errors = _shape_errors(p, W, H, angle, relative, xp)
    return smooth(errors[0], beta, xp) + smooth(errors[1], beta, xp) + smooth(errors[2], beta, xp)


def smooth_l1_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    beta: float = 1 / 9,
    relative: bool = True,
    angle: str = "plain",
    column_weight: Array = None,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute smooth L1 on the five parameters, without wrapping the angle.

    `column_weight` has the shape (..., 5).
    """
    p = make_pair(pred, target, held, xp)
    code = choose("angle", angle, {"plain": lambda theta: theta, "tan": xp.tan})
    ux, uy = length_unit(p, anchor, relative, xp)
    errors = p.x / ux, p.y / uy, *_shape_errors(p, p.W, p.H, code(p.theta) - code(p.Theta), relative, xp)
    terms = [smooth(error, beta, xp) for error in errors]
    if column_weight is not None:
        terms = [term * weight for term, weight in zip(terms, columns(column_weight, xp), strict=True)]
    return sum(terms[1:], terms[0])


def l1_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    relative: bool = True,
    column_weight: Array = None,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute the L1 loss on the five parameters. `column_weight` has shape (..., 5)."""
    return smooth_l1_loss(
        pred, target, anchor=anchor, beta=0, relative=relative, column_weight=column_weight, held=held, xp=xp
    )


def modulated_5p_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    beta: float = 0.0,
    relative: bool = True,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute RSDet's Eq. 4, or Eq. 2 if not `relative`.

    It takes the cheaper of the two ways to write the target.
    """
    p = make_pair(pred, target, held, xp)
    turn = p.theta - p.Theta
    d = abs(turn - math.pi * xp.round(turn / math.pi))
    direct = _shape(p, p.W, p.H, d, beta, relative, xp)
    swapped = _shape(p, p.H, p.W, math.pi / 2 - d, beta, relative, xp)
    return centre(p, anchor, beta, xp, relative) + xp.where(swapped < direct, swapped, direct)


def _corners_in_units(
    pred: Array, target: Array, anchor: Array, relative: bool, held: Array, xp: Namespace
) -> tuple[Array, Array, Array, Array]:
    if numpy.shape(pred)[-1] == numpy.shape(target)[-1] == 5:
        p = make_pair(pred, target, held, xp)
        ux, uy = length_unit(p, anchor, relative, xp)
        xs, ys = ordered_corners(p.x, p.y, p.w, p.h, p.theta, xp)
        Xs, Ys = ordered_corners(0.0, 0.0, p.W, p.H, p.Theta, xp)
        return xs / ux, ys / uy, Xs / ux, Ys / uy
    (xs, ys), (Xs, Ys) = as_corners(pred, xp), as_corners(target, xp)
    if not relative:
        return xs, ys, Xs, Ys
    if anchor is None:
        area = abs((Xs[2] - Xs[0]) * (Ys[3] - Ys[1]) - (Ys[2] - Ys[0]) * (Xs[3] - Xs[1])) / 2
        xs0, ys0 = as_corners(constant(pred) if held is None else held, xp)
        size = reduce(xp.maximum, abs(xp.concat([xs0 - Xs[0], ys0 - Ys[0], Xs - Xs[0], Ys - Ys[0]])))
        ux = uy = xp.maximum(xp.sqrt(area), SIDE_FLOOR * xp.where(size == 0, 1.0, size))
    else:
        ux, uy = anchor_sides(anchor, xp)
    return (xs - Xs[0]) / ux, (ys - Ys[0]) / uy, (Xs - Xs[0]) / ux, (Ys - Ys[0]) / uy


def smooth_l1_8p_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    beta: float = 1 / 9,
    relative: bool = True,
    column_weight: Array = None,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute smooth L1 between corresponding corners. `column_weight` has the shape (..., 8)."""
    xs, ys, Xs, Ys = _corners_in_units(pred, target, anchor, relative, held, xp)
    x_terms, y_terms = smooth(xs - Xs, beta, xp), smooth(ys - Ys, beta, xp)
    if column_weight is not None:
        weights = columns(column_weight, xp)
        x_terms, y_terms = x_terms * xp.stack(weights[0::2]), y_terms * xp.stack(weights[1::2])
    return (x_terms + y_terms).sum(0)


def modulated_8p_loss(
    pred: Array,
    target: Array,
    *,
    anchor: Array = None,
    beta: float = 0.0,
    relative: bool = True,
    held: Array = None,
    xp: Namespace = numpy,
) -> Array:
    """Compute RSDet's Eq. 6, which takes the cheapest of three ways to pair the corners."""
    xs, ys, Xs, Ys = _corners_in_units(pred, target, anchor, relative, held, xp)
    pairings = [(Xs, Ys)] + [(rolled(Xs, shift, xp), rolled(Ys, shift, xp)) for shift in (1, -1)]
    costs = [(smooth(xs - X, beta, xp) + smooth(ys - Y, beta, xp)).sum(0) for X, Y in pairings]
    return reduce(lambda best, cost: xp.where(cost < best, cost, best), costs)
