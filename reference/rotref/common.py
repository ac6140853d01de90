"""The parts that the references share: the rule for degenerate boxes, smooth L1 and the centre term."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy

Array = Any  # whatever `xp` works on
Namespace = Any
T = TypeVar("T")

SIDE_FLOOR = 1e-6


def as_rows(boxes: Array) -> Array:
    """Return one box per row. torchvision's `BoundingBoxes` are refused if they are in degrees."""
    if hasattr(boxes, "canvas_size") and boxes.format.name.endswith("R"):
        raise ValueError(
            "torchvision's rotated boxes are in degrees: pass them through rotloss.conventions.convert"
        )
    has_points = getattr(boxes, "ndim", 0) > 1 and boxes.shape[-1] == 2 and boxes.shape[-2] == 4
    return boxes.reshape(*boxes.shape[:-2], 8) if has_points else boxes


def columns(rows: Array, xp: Namespace) -> tuple[Array, ...]:
    rows = as_rows(rows)
    if xp is numpy:
        rows = numpy.asarray(rows, dtype=numpy.float64)
    if hasattr(rows, "unbind"):  # torch.vmap has no rule for `moveaxis`
        return rows.unbind(-1)
    return tuple(xp.moveaxis(rows, -1, 0))


def rolled(x: Array, shift: int, xp: Namespace) -> Array:
    """Roll an array along its first axis. NumPy and PyTorch name the axis argument of `roll` differently."""
    return xp.concat([x[-shift:], x[:-shift]])


def constant(x: Array) -> Array:
    return x.detach() if hasattr(x, "detach") else x


def choose(name: str, value: str, choices: Mapping[str, T]) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return choices[value]


class Pair(NamedTuple):
    """Two boxes with the target at the origin. Capitals are the target's."""

    x: Array
    y: Array
    w: Array
    h: Array
    theta: Array
    W: Array
    H: Array
    Theta: Array


def make_pair(pred: Array, target: Array, held: Array, xp: Namespace, floor: float = SIDE_FLOOR) -> Pair:
    """Move the target to the origin, and raise the sides to at least `floor` times the pair's size.

    Unlike the kernels, this needs no rescaling, because float64 has enough range.
    """
    x, y, w, h, theta = columns(pred, xp)
    X, Y, W, H, Theta = columns(target, xp)
    x0, y0, w0, h0, _ = columns(constant(pred) if held is None else held, xp)
    W, H = abs(W), abs(H)
    w, h = xp.where(w0 < 0, -w, w), xp.where(h0 < 0, -h, h)
    if floor:
        w0, h0 = abs(w0), abs(h0)
        size = reduce(xp.maximum, (abs(x0 - X), abs(y0 - Y), w0, h0, W, H))
        least = floor * xp.where(size == 0, 1.0, size)
        # Adding a constant, where a clamp would stop the gradient, lets a collapsed side recover.
        w, h = w + (least - w0).clip(min=0), h + (least - h0).clip(min=0)
        W, H = xp.maximum(W, least), xp.maximum(H, least)
    return Pair(x - X, y - Y, w, h, theta, W, H, Theta)


def into_axes(x: Array, y: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    return x * cos + y * sin, y * cos - x * sin


def root(x: Array, xp: Namespace) -> Array:
    """Compute a square root whose value and gradient are 0 where x ≤ 0."""
    return xp.where(x <= 0, 0.0, xp.sqrt(xp.where(x <= 0, 1.0, x)))


def smooth(x: Array, beta: float, xp: Namespace) -> Array:
    distance = abs(x)
    if beta == 0:
        return distance
    return xp.where(distance < beta, x * x * (0.5 / beta), distance - 0.5 * beta)


def anchor_sides(anchor: Array, xp: Namespace) -> tuple[Array, Array]:
    _, _, w, h, _ = columns(anchor, xp)
    return xp.where(w > 0, w, math.nan), xp.where(h > 0, h, math.nan)


def length_unit(p: Pair, anchor: Array, relative: bool, xp: Namespace) -> tuple[Array, Array]:
    if not relative:
        return 1.0, 1.0
    if anchor is None:
        side = xp.sqrt(p.W * p.H)
        return side, side
    return anchor_sides(anchor, xp)


def centre(p: Pair, anchor: Array, beta: float, xp: Namespace, relative: bool = True) -> Array:
    ux, uy = length_unit(p, anchor, relative, xp)
    return smooth(p.x / ux, beta, xp) + smooth(p.y / uy, beta, xp)
