"""Assign objects to anchors."""

import torch
from torch import Tensor

from rotbench.detector.data.batches import TrainingBatch
from rotbench.detector.model.coding import as_boxes
from rotbench.detector.model.network import Stage
from rotloss.assignment import best_in_groups, overlapping_pairs

BACKGROUND, IGNORED = -1, -2
_REFINING_IOUS = (0.5, 0.6)
_MOSTLY = 0.5  # the share of an anchor's area that must lie in an ignored region


def _match(
    objects: Tensor, anchors: Tensor, image_of: Tensor, images: int, low: float, high: float
) -> Tensor:
    """Return the object of each image and anchor.

    An anchor is BACKGROUND if its best IoU is below `low`, and IGNORED if that is below `high`.
    """
    owner, anchor, iou = overlapping_pairs(objects, anchors)
    if not len(iou):
        return owner.new_full((images, len(anchors)), BACKGROUND)
    anchor = anchor + image_of[owner] * len(anchors)
    best, pair = best_in_groups(iou, anchor, images * len(anchors))
    match = owner[pair].where(best >= high, torch.where(best < low, BACKGROUND, IGNORED))
    # Every object gets its best anchor, or thin and tiny ones would never be learned.
    pair = best_in_groups(iou, owner, len(objects))[1]
    pair = pair[pair >= 0]
    return match.scatter_reduce_(0, anchor[pair], owner[pair], "amax", include_self=False).view(images, -1)


def _bounds(quads: Tensor) -> Tensor:
    corners = quads.unflatten(1, (4, 2))
    return torch.cat([corners.amin(1), corners.amax(1)], 1)


def _ignore(match: Tensor, regions: Tensor, anchors: Tensor, low: float) -> None:
    """Mark one image's background anchors as ignored if they match a region, or lie mostly inside one."""
    affected = _match(regions, anchors, match.new_zeros(len(regions)), 1, low, low)[0] != BACKGROUND
    affected[overlapping_pairs(anchors, regions, _MOSTLY, "iof")[0]] = True
    match.masked_fill_(affected & (match == BACKGROUND), IGNORED)


def _assign_anchors(stage: Stage, batch: TrainingBatch, counts: Tensor, low: float, high: float) -> Tensor:
    centre, half = stage.anchors[0, :, :2], stage.anchors[0, :, 2:4] / 2
    anchors = torch.cat([centre - half, centre + half], 1)
    image_of = torch.repeat_interleave(counts, output_size=len(batch.quads))
    match = _match(_bounds(batch.quads), anchors, image_of, len(counts), low, high)
    for image, regions in enumerate(batch.regions):
        if len(regions):
            _ignore(match[image], _bounds(regions), anchors, low)
    return match


def _assign_refined(stage: Stage, batch: TrainingBatch, counts: Tensor, low: float, high: float) -> Tensor:
    starts = as_boxes(stage.start)  # each image has anchors of its own
    pairs = zip(batch.boxes.split(batch.counts), starts, strict=True)
    match = torch.cat([_match(b, start, counts.new_zeros(len(b)), 1, low, high) for b, start in pairs])
    for image, regions in enumerate(batch.regions):
        if len(regions):
            _ignore(match[image], as_boxes(regions), starts[image], low)
    return torch.where(match >= 0, match + (counts.cumsum(0) - counts)[:, None], match)


def assign(
    stage: Stage, batch: TrainingBatch, refining: bool, ious: tuple[float, float] = (0.4, 0.5)
) -> Tensor:
    """Return (B, A) indices into the batch's objects, BACKGROUND or IGNORED. `ious` are the first stage's."""
    counts = batch.classes.new_tensor(batch.counts)
    if refining:
        return _assign_refined(stage, batch, counts, *_REFINING_IOUS)
    return _assign_anchors(stage, batch, counts, *ious)
