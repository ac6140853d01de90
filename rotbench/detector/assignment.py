"""Which object each anchor must find."""

import torch
from torch import Tensor

from rotbench.detector.batches import Batch
from rotbench.detector.coding import as_boxes
from rotbench.detector.network import Stage
from rotloss.assignment import best_in_groups, overlapping_pairs

BACKGROUND, IGNORED = -1, -2


def _match(objects: Tensor, anchors: Tensor, low: float, high: float) -> Tensor:
    """For each anchor its object, BACKGROUND below an IoU of `low`, or IGNORED below `high`."""
    owner, anchor, iou = overlapping_pairs(objects, anchors)
    if not len(iou):
        return owner.new_full((len(anchors),), BACKGROUND)
    best, pair = best_in_groups(iou, anchor, len(anchors))
    match = owner[pair].where(best >= high, torch.where(best < low, BACKGROUND, IGNORED))
    # Every object gets its best anchor, or thin and tiny ones would never be learned.
    pair = best_in_groups(iou, owner, len(objects))[1]
    pair = pair[pair >= 0]
    return match.scatter_reduce_(0, anchor[pair], owner[pair], "amax", include_self=False)


def assign(stage: Stage, batch: Batch, refining: bool) -> Tensor:
    """(B, A) indices into the batch's objects, BACKGROUND or IGNORED."""
    if refining:
        pairs = zip(batch.boxes.split(batch.counts), as_boxes(stage.start), strict=True)
        matches = [_match(boxes, start, 0.5, 0.6) for boxes, start in pairs]
    else:
        corners = batch.quads.unflatten(1, (4, 2))
        bounds = torch.cat([corners.amin(1), corners.amax(1)], 1)
        centre, half = stage.anchors[0, :, :2], stage.anchors[0, :, 2:4] / 2
        anchors = torch.cat([centre - half, centre + half], 1)
        matches = [_match(part, anchors, 0.4, 0.5) for part in bounds.split(batch.counts)]
    match = torch.stack(matches)
    firsts = match.new_tensor([0, *batch.counts[:-1]]).cumsum(0)
    return torch.where(match >= 0, match + firsts[:, None], match)
