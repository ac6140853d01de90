"""Conversions among the ways that libraries write a rotated box."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rotloss.arguments import choice
from rotloss.arrays import accepts_arrays
from rotloss.formula import ieee, op
from rotloss.formula.op import Row
from rotloss.geometry.enclosing import enclosing_rectangle
from rotloss.mapping import map_rows
from rotloss.rectangles import least_area_rectangles
from rotloss.shapes import as_boxes
from rotloss.tensors import precision, torchvision_format, working_dtype

Column = Any  # A tensor, or a formula's `Value`.

_RADIANS, _DEGREES = math.pi / 2, 90.0


class _Convention(NamedTuple):
    quarter: float  # a quarter turn, clockwise with y down, in the convention's unit
    start: float | None = None  # of the angle's range, in quarter turns
    long_edge: bool = False  # w is the long side and the range is a half turn; else it is a quarter turn
    closed_above: bool = False
    from_corner: bool = False  # x and y are the box's own top left, and not its centre


_CONVENTIONS = {
    "radians": _Convention(_RADIANS),
    "le90": _Convention(_RADIANS, -1, long_edge=True),
    "le135": _Convention(_RADIANS, -0.5, long_edge=True),
    "oc": _Convention(_RADIANS, -1),
    "oc_positive": _Convention(_RADIANS, 0, closed_above=True),
    "opencv": _Convention(_DEGREES, -1),
    "opencv_positive": _Convention(_DEGREES, 0, closed_above=True),
    "cxcywhr": _Convention(-_DEGREES),
    "xywhr": _Convention(-_DEGREES, from_corner=True),
}
NAMES = (*_CONVENTIONS, "corners")


class _Operations(NamedTuple):
    """The operations, besides arithmetic, that let the functions below run on tensors and in formulas."""

    where: Callable[..., Column]
    floor: Callable[..., Column]
    round: Callable[..., Column]
    is_odd: Callable[..., Column]
    clamp: Callable[..., Column]
    detach: Callable[..., Column]
    ones_like: Callable[..., Column]
    cast: Callable[..., Column]
    cos_sin: Callable[..., tuple[Column, Column]]
    atan2: Callable[..., Column]


_TORCH = _Operations(
    where=torch.where,
    floor=torch.floor,
    round=torch.round,
    is_odd=lambda x: x.remainder(2) == 1,
    clamp=torch.clamp,
    detach=lambda x: x.detach(),
    ones_like=torch.ones_like,
    cast=lambda x, dtype: x.to(dtype),
    cos_sin=lambda x: (x.cos(), x.sin()),
    atan2=torch.atan2,
)
_FORMULA = _Operations(
    where=op.where,
    floor=op.floor,
    round=ieee.round_half_even,
    is_odd=lambda x: op.equal(x - 2 * op.floor(0.5 * x), 1),
    clamp=ieee.clamp,
    detach=op.detach,
    ones_like=lambda x: ieee.like(1, x),
    cast=lambda x, dtype: op.cast(x, precision(dtype)),
    cos_sin=ieee.cos_sin,
    atan2=ieee.atan2,
)


def _turned(xp: _Operations, box: tuple[Column, ...], turns: Column, quarter: float) -> tuple[Column, ...]:
    """Return the same box, written `turns` quarter turns further on."""
    (x, y, w, h, angle), odd = box, xp.is_odd(turns)
    return x, y, xp.where(odd, h, w), xp.where(odd, w, h), angle + turns * quarter


def _turns_into_range(xp: _Operations, box: tuple[Column, ...], quarter: float, to: _Convention) -> Column:
    assert to.start is not None
    _, _, w, h, angle = box
    angle, quarter = xp.detach(angle) * math.copysign(1, quarter), abs(quarter)
    swap = xp.where(h > w, xp.ones_like(angle), 0) if to.long_edge else 0
    span = 2 if to.long_edge else 1
    angle, low, high = angle + swap * quarter, to.start * quarter, (to.start + span) * quarter
    spans = (angle / quarter - to.start) / span
    spans = -1 - xp.floor(-spans) if to.closed_above else xp.floor(spans)
    # That division rounds, so comparisons settle what lies on or beside a boundary.
    below, above = (angle <= low, angle > high) if to.closed_above else (angle < low, angle >= high)
    return swap - span * xp.where(below, xp.clamp(spans, None, -1), xp.where(above, xp.clamp(spans, 1), 0))


def _clamped(xp: _Operations, angle: Column, to: _Convention, dtype: torch.dtype) -> Column:
    """Clamp an angle that rounding has left on the open end of its range, or just outside it."""
    assert to.start is not None
    low, high = to.start * to.quarter, (to.start + (2 if to.long_edge else 1)) * to.quarter
    limits, angle = torch.finfo(dtype), xp.cast(angle, dtype)
    if to.closed_above:
        low += max(abs(low) * limits.eps, limits.tiny)
    else:
        high -= max(abs(high) * limits.eps / 2, limits.tiny)
    return xp.clamp(xp.detach(angle), low, high) + (angle - xp.detach(angle))


def _to_centre(xp: _Operations, w: Column, h: Column, theta: Column) -> tuple[Column, Column]:
    """Return the offset of a box's centre from its own top left."""
    cos, sin = (number / 2 for number in xp.cos_sin(theta))
    return w * cos - h * sin, w * sin + h * cos


def _written(
    xp: _Operations, box: tuple[Column, ...], quarter: float, to: _Convention, dtype: torch.dtype
) -> list[Column]:
    """Write a box in a convention. It is given by its centre, and by an angle in units of `quarter`."""
    x, y, w, h, angle = box
    if to.from_corner:
        dx, dy = _to_centre(xp, w, h, angle * (_RADIANS / quarter))
        x, y = x - dx, y - dy
    if to.start is None:
        angle = angle * (to.quarter / quarter)
    else:
        # This is done in the source's unit, where a boundary such as −90° is still exact.
        _, _, w, h, angle = _turned(xp, box, _turns_into_range(xp, box, quarter, to), quarter)
        angle = _clamped(xp, angle * (to.quarter / quarter), to, dtype)
    return [xp.cast(column, dtype) for column in (x, y, w, h, angle)]


def _rectangle_written(
    xp: _Operations, box: tuple[Column, ...], first_edge: list[Column], target: str, dtype: torch.dtype
) -> list[Column]:
    """Write the rectangle around four corners. If any angle is valid, `w` follows their first edge."""
    if _CONVENTIONS[target].start is None:
        x0, y0, x1, y1 = map(xp.detach, first_edge)
        turns = xp.round((xp.atan2(y1 - y0, x1 - x0) - xp.detach(box[4])) / _RADIANS)
        box = _turned(xp, box, turns, _RADIANS)
    return _written(xp, box, _RADIANS, _CONVENTIONS[target], dtype)


def from_corners(corners: Row, target: str) -> Row:
    """Convert corners to a box. This is the formula of `convert`'s kernel."""
    box, first_edge = tuple(enclosing_rectangle(corners)), [op.wide(number) for number in corners[:4]]
    return _rectangle_written(_FORMULA, box, first_edge, target, getattr(torch, corners[0].dtype))


def _from_corners_in_pytorch(corners: Tensor, target: str) -> Tensor:
    box = least_area_rectangles(corners.unflatten(-1, (4, 2)))
    first_edge = list(corners[..., :4].to(box.dtype).unbind(-1))
    return torch.stack(_rectangle_written(_TORCH, box.unbind(-1), first_edge, target, corners.dtype), -1)


def _corners(x: Tensor, y: Tensor, w: Tensor, h: Tensor, theta: Tensor) -> Tensor:
    cos, sin = theta.cos() / 2, theta.sin() / 2
    signs = ((-1, -1), (1, -1), (1, 1), (-1, 1))
    points = [(x + (i * w * cos - j * h * sin), y + (i * w * sin + j * h * cos)) for i, j in signs]
    return torch.stack([number for point in points for number in point], -1)


def _few_turns(angle: Tensor, quarter: float) -> Tensor:
    """Remove whole turns from a large angle, whose last digits would be lost in sums and products."""
    reduced = angle.fmod(360) if abs(quarter) == _DEGREES else torch.atan2(angle.sin(), angle.cos())
    return torch.where(angle.abs() > 16 * abs(quarter), reduced, angle)


def _from_numbers(boxes: Tensor, source: _Convention) -> tuple[Tensor, ...]:
    x, y, w, h, angle = boxes.unbind(-1)
    angle = _few_turns(angle, source.quarter)
    if source.from_corner:
        dx, dy = _to_centre(_TORCH, w, h, angle * (_RADIANS / source.quarter))
        x, y = x + dx, y + dy
    return x, y, torch.where(w < 0, -w, w), torch.where(h < 0, -h, h), angle  # as the losses read the sides


@accepts_arrays
def convert(boxes: Tensor, source: str, target: str) -> Tensor:
    """Write boxes in another convention.

    Args:
        boxes: A tensor or a NumPy array of shape (..., 5). Corners have the shape (..., 8) or (..., 4, 2).
            The angles need not lie in the range of `source`.
        source: The convention of `boxes`, which is one of `NAMES`.
        target: The convention of the result.

    Returns:
        (..., 5) boxes whose angles lie in the range of `target`, or (..., 8) corners. Gradients flow through.

    Examples:
        >>> convert(torch.tensor([[0.0, 0], [2, 0], [2, 6], [0, 6]]), "corners", "opencv")
        tensor([  1.,   3.,   6.,   2., -90.])
    """
    choice("source", source, NAMES)
    choice("target", target, NAMES)
    if type(boxes) is not Tensor and (format := torchvision_format(boxes)):
        declared = "corners" if format == "XYXYXYXY" else format.lower()
        if declared in NAMES and source != declared:
            raise ValueError(
                f"boxes holds torchvision's {format} boxes, so source must be {declared!r}, not {source!r}"
            )
        boxes = boxes.as_subclass(Tensor)  # the result must not declare the old format
    boxes = as_boxes("boxes", boxes, (8,) if source == "corners" else (5,))
    dtype = working_dtype(boxes, boxes)
    numbers = boxes if boxes.dtype is dtype else boxes.to(dtype)
    if source == target and source in ("corners", "xywhr"):
        return numbers.clone()
    if source == "corners":
        return map_rows(from_corners, _from_corners_in_pytorch, numbers, (target,))
    box, quarter = _from_numbers(numbers, _CONVENTIONS[source]), _CONVENTIONS[source].quarter
    if target == "corners":
        x, y, w, h, angle = box
        return _corners(x, y, w, h, angle * (_RADIANS / quarter))
    columns = _written(_TORCH, box, quarter, _CONVENTIONS[target], dtype)
    if source == target and _CONVENTIONS[target].start is None:
        columns[4] = numbers[..., 4]
    return torch.stack(columns, -1)
