"""Conversions among the ways that libraries write a rotated box."""

import math
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rotloss.arguments import choice
from rotloss.rectangles import least_area_rectangles
from rotloss.tensors import check_boxes, torchvision_format, working_dtype

Boxes = TypeVar("Boxes", Tensor, np.ndarray)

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


def _turned(w: Tensor, h: Tensor, angle: Tensor, turns: Tensor, quarter: float) -> tuple[Tensor, ...]:
    """The same box, written `turns` quarter turns further on."""
    odd = turns.remainder(2) == 1
    return torch.where(odd, h, w), torch.where(odd, w, h), angle + turns * quarter


def _turns_into_range(w: Tensor, h: Tensor, angle: Tensor, quarter: float, to: _Convention) -> Tensor:
    assert to.start is not None
    angle, quarter = angle.detach() * math.copysign(1, quarter), abs(quarter)
    swap = (h > w).to(angle.dtype) if to.long_edge else torch.zeros_like(angle)
    span = 2 if to.long_edge else 1
    angle, low, high = angle + swap * quarter, to.start * quarter, (to.start + span) * quarter
    spans = (angle / quarter - to.start) / span
    spans = spans.ceil() - 1 if to.closed_above else spans.floor()
    # That division rounds, so comparisons settle what lies on or beside a boundary.
    below, above = (angle <= low, angle > high) if to.closed_above else (angle < low, angle >= high)
    return swap - span * torch.where(below, spans.clamp(max=-1), torch.where(above, spans.clamp(min=1), 0))


def _clamped(angle: Tensor, to: _Convention) -> Tensor:
    """Rounding can leave an angle on the open end of its range, or just outside."""
    assert to.start is not None
    low, high = to.start * to.quarter, (to.start + (2 if to.long_edge else 1)) * to.quarter
    limits = torch.finfo(angle.dtype)
    if to.closed_above:
        low += max(abs(low) * limits.eps, limits.tiny)
    else:
        high -= max(abs(high) * limits.eps / 2, limits.tiny)
    inside = angle.detach().clamp(low, high)
    return inside + (angle - angle.detach())


def _corners(x: Tensor, y: Tensor, w: Tensor, h: Tensor, theta: Tensor) -> Tensor:
    cos, sin = theta.cos() / 2, theta.sin() / 2
    signs = ((-1, -1), (1, -1), (1, 1), (-1, 1))
    points = [(x + (i * w * cos - j * h * sin), y + (i * w * sin + j * h * cos)) for i, j in signs]
    return torch.stack([number for point in points for number in point], -1)


def _few_turns(angle: Tensor, quarter: float) -> Tensor:
    """Sums and products lose the last digits of a large angle. Its sine, cosine and remainder do not."""
    reduced = angle.fmod(360) if abs(quarter) == _DEGREES else torch.atan2(angle.sin(), angle.cos())
    return torch.where(angle.abs() > 16 * abs(quarter), reduced, angle)


def _to_centre(w: Tensor, h: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    """From the box's own top left."""
    cos, sin = theta.cos() / 2, theta.sin() / 2
    return w * cos - h * sin, w * sin + h * cos


def _from_corners(corners: Tensor, follow_first_edge: bool) -> tuple[Tensor, ...]:
    x, y, w, h, theta = least_area_rectangles(corners.unflatten(-1, (4, 2))).unbind(-1)
    if follow_first_edge:
        dx, dy = (corners[..., 2:4] - corners[..., :2]).detach().unbind(-1)
        turns = ((torch.atan2(dy, dx) - theta.detach()) / _RADIANS).round()
        w, h, theta = _turned(w, h, theta, turns, _RADIANS)
    return x, y, w, h, theta


def _from_numbers(boxes: Tensor, source: _Convention) -> tuple[Tensor, ...]:
    x, y, w, h, angle = boxes.unbind(-1)
    angle = _few_turns(angle, source.quarter)
    if source.from_corner:
        dx, dy = _to_centre(w, h, angle * (_RADIANS / source.quarter))
        x, y = x + dx, y + dy
    return x, y, torch.where(w < 0, -w, w), torch.where(h < 0, -h, h), angle  # as the losses read the sides


def convert(boxes: Boxes, source: str, target: str) -> Boxes:
    """The same boxes, written in another of the conventions in `NAMES`.

    `boxes` is a tensor or a NumPy array of shape (..., 5), or (..., 8) for "corners". Its angles need not
    lie in the range of `source`; those of the result lie in that of `target`. Gradients flow through.
    """
    if isinstance(boxes, np.ndarray):
        return convert(torch.from_numpy(boxes.copy()), source, target).numpy()
    choice("source", source, NAMES)
    choice("target", target, NAMES)
    if type(boxes) is not Tensor and (format := torchvision_format(boxes)):
        declared = "corners" if format == "XYXYXYXY" else format.lower()
        if declared in NAMES and source != declared:
            raise ValueError(
                f"boxes holds torchvision's {format} boxes, so source must be {declared!r}, not {source!r}"
            )
        boxes = boxes.as_subclass(Tensor)  # the result must not declare the old format
    check_boxes("boxes", boxes, (8,) if source == "corners" else (5,))
    dtype = working_dtype(boxes, boxes)
    numbers = boxes.to(dtype)
    if source == target and source in ("corners", "xywhr"):
        return numbers.clone()
    if source == "corners":
        x, y, w, h, angle = _from_corners(numbers, follow_first_edge=_CONVENTIONS[target].start is None)
        quarter = _RADIANS
    else:
        x, y, w, h, angle = _from_numbers(numbers, _CONVENTIONS[source])
        quarter = _CONVENTIONS[source].quarter
    if target == "corners":
        return _corners(x, y, w, h, angle * (_RADIANS / quarter))
    to = _CONVENTIONS[target]
    if to.from_corner:
        dx, dy = _to_centre(w, h, angle * (_RADIANS / quarter))
        x, y = x - dx, y - dy
    if to.start is None:
        angle = numbers[..., 4] if source == target else angle * (to.quarter / quarter)
    else:
        # In the source's unit, where a boundary such as −90° is still exact.
        w, h, angle = _turned(w, h, angle, _turns_into_range(w, h, angle, quarter, to), quarter)
        angle = _clamped((angle * (to.quarter / quarter)).to(dtype), to)
    return torch.stack([x, y, w, h, angle], -1).to(dtype)
