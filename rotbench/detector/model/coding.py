"""Between a head's outputs and shapes. A shape is a box of 5 numbers or a quadrilateral of 8."""

import math

import torch
from torch import Tensor

import rotloss
from rotloss.conventions import convert

_MAX_LOG_RATIO = math.log(1000 / 16)


def as_quads(shapes: Tensor) -> Tensor:
    return shapes if shapes.shape[-1] == 8 else convert(shapes, "radians", "corners")


def as_boxes(shapes: Tensor) -> Tensor:
    """Convert shapes to boxes. A quadrilateral becomes the rectangle of least area around it."""
    return shapes if shapes.shape[-1] == 5 else convert(shapes, "corners", "radians")


def anchor_shapes(anchors: Tensor, parameters: int, convention: str) -> Tensor:
    """Write upright boxes in the same form as the targets."""
    if parameters == 8:
        return rotloss.order_corners(as_quads(anchors))
    return convert(anchors, "radians", convention)


def decode(deltas: Tensor, start: Tensor, anchors: Tensor) -> Tensor:
    """Move the shapes `start`. Offsets are in units of the upright anchors' sides."""
    unit = anchors[..., 2:4]
    if deltas.shape[-1] == 8:
        return start + deltas * unit.tile(4)
    log_ratio = deltas[..., 2:4].clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    centre, sides = start[..., :2] + deltas[..., :2] * unit, start[..., 2:4] * log_ratio.exp()
    return torch.cat([centre, sides, start[..., 4:] + deltas[..., 4:]], -1)
