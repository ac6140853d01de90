"""Which object each anchor must find."""

from collections.abc import Callable

import torch
from torch import Tensor

import rotloss
from rotbench.detector.batches import Batch
from rotbench.detector.coding import as_boxes
from rotbench.detector.network import Stage

BACKGROUND, IGNORED = -1, -2
_MAX_PAIRS = 2**24  # held at a time: a tile has 280,000 anchors and may have 2,000 objects


def _upright_iou(objects: Tensor, anchors: Tensor) -> Tensor:
    """Rows of x1, y1, x2, y2. An axis at a time is several times faster than torchvision's `box_iou`."""
    (x1, y1, x2, y2), (left, top, right, bottom) = objects.T[:, :, None], anchors.T
    shared = (torch.minimum(x2, right) - torch.maximum(x1, left)).clamp_(min=0)
    shared *= (torch.minimum(y2, bottom) - torch.maximum(y1, top)).clamp_(min=0)
    return shared / ((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - shared)


def _match(
    iou: Callable[[Tensor, Tensor], Tensor], objects: Tensor, anchors: Tensor, low: float, high: float
) -> Tensor:
    """For each anchor its object, BACKGROUND below `low`, or IGNORED below `high`."""
    best = anchors.new_zeros(len(anchors))
    match = torch.full_like(best, BACKGROUND, dtype=torch.int64)
    favourite_of = match.clone()
    step = max(1, _MAX_PAIRS // len(anchors))
    for first in range(0, len(objects), step):
        overlaps = iou(objects[first : first + step], anchors)
        value, index = overlaps.max(0)
        match, best = torch.where(value > best, index + first, match), torch.maximum(value, best)
        value, index = overlaps.max(1)
        numbers = torch.arange(first, first + len(value), device=value.device)
        favourite_of.scatter_reduce_(0, index, numbers.where(value > 0, BACKGROUND), "amax")
    match = match.where(best >= high, torch.where(best < low, BACKGROUND, IGNORED))
    # Every object gets its best anchor, or thin and tiny ones would never be learned.
    return favourite_of.where(favourite_of >= 0, match)


def assign(stage: Stage, batch: Batch, refining: bool) -> Tensor:
    """(B, A) indices into the batch's objects, BACKGROUND or IGNORED."""
    if refining:
        pairs = zip(batch.boxes.split(batch.counts), as_boxes(stage.start), strict=True)
        matches = [_match(rotloss.pairwise_skew_iou, boxes, start, 0.5, 0.6) for boxes, start in pairs]
    else:
        corners = batch.quads.unflatten(1, (4, 2))
        bounds = torch.cat([corners.amin(1), corners.amax(1)], 1)
        centre, half = stage.anchors[0, :, :2].T, stage.anchors[0, :, 2:4].T / 2
        anchors = torch.cat([centre - half, centre + half]).T
        matches = [_match(_upright_iou, part, anchors, 0.4, 0.5) for part in bounds.split(batch.counts)]
    match = torch.stack(matches)
    firsts = match.new_tensor([0, *batch.counts[:-1]]).cumsum(0)
    return torch.where(match >= 0, match + firsts[:, None], match)
