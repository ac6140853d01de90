"""Ultralytics' task-aligned assignment (Feng et al. 2021), on a list of the anchors inside objects."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close
from ultralytics.utils import ops, tal

from rotloss.assignment import best_in_groups, rank_in_groups
from rotloss.assignment.pairs import points_in_rectangles
from rotloss.integrations.ultralytics.replacing import agrees


def _best_of_each(fitness: Tensor, objects: Tensor, count: int) -> Tensor:
    """Select each object's best anchors.

    A fitness of 0 ties with all anchors outside the object. NaN is selected, so that it shows in the loss.
    """
    return (rank_in_groups(fitness.nan_to_num(math.inf), objects) < count) & (fitness != 0)


@torch.no_grad()
def assign(
    stock: Any,
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    labels: Tensor,
    objects: Tensor,
    present: Tensor,
) -> tuple[Tensor, ...]:
    """Assign objects to anchors, with the same results as `stock`.

    The results are each anchor's label, box and scores, whether it has an object, and that object's index.
    The list of pairs is masked instead of shortened, because shortening it would wait for a GPU.
    """
    (images, anchors, classes), most = scores.shape, objects.shape[1]
    if not most:
        return type(stock).forward(stock, scores, boxes, points, labels, objects, present)
    objects, labels, cells = objects.reshape(-1, 5), labels.reshape(-1).long(), images * anchors

    # With its own corners and overlaps, rounding decides an anchor on an edge, or a near tie, alike.
    grown = objects.clone()
    grown[:, 2:4].clamp_(min=stock.stride_val)
    corners = ops.xywhr2xyxyxyxy(grown).flatten(1).masked_fill(present.reshape(-1, 1) == 0, math.nan)
    owner, anchor = points_in_rectangles(corners, points)
    image = torch.arange(images, device=owner.device).repeat_interleave(most).index_select(0, owner)
    # Indexing raises for a class out of range, as the stock assigner does, and does not wait for a GPU.
    score_class = torch.arange(classes, device=labels.device)[labels]
    cell, labels = image * anchors + anchor, labels.clamp(min=0)
    overlap = stock.iou_calculation(
        objects.index_select(0, owner), boxes.reshape(-1, 5).index_select(0, cell)
    )
    score = scores.reshape(-1).index_select(0, cell * classes + score_class.index_select(0, owner))
    fitness = score.pow(stock.alpha) * overlap.pow(stock.beta)

    # An anchor that several objects want goes to the one that it overlaps most, even if that is yet another.
    wanted = _best_of_each(fitness, owner, stock.topk)
    claim_count = cell.new_zeros(cells).scatter_add_(0, cell, wanted.long()).index_select(0, cell)
    closest = best_in_groups(overlap, cell, cells)[1].index_select(0, cell)
    positive = torch.where(claim_count > 1, closest == torch.arange(len(cell), device=cell.device), wanted)
    if stock.topk2 != stock.topk:
        positive = _best_of_each(fitness.where(positive, 0), owner, stock.topk2)

    def largest(values: Tensor) -> Tensor:
        """Return, for each pair, the largest value among the positive anchors of its object."""
        best = values.new_zeros(len(objects)).scatter_reduce_(0, owner, values.where(positive, 0), "amax")
        return best.index_select(0, owner)

    quality = (fitness * largest(overlap) / (largest(fitness) + stock.eps)).where(positive, 0)
    slot = cell * classes + labels.index_select(0, owner)
    targets = quality.new_zeros(cells * classes).scatter_add_(0, slot, quality).view(scores.shape)
    number = cell.new_zeros(cells).scatter_add_(0, cell, (owner - image * most + 1) * positive)
    foreground = number.bool().view(images, anchors)
    index = number.sub_(1).clamp_(min=0).view(images, anchors)  # the background has an image's first object
    flat = (index + torch.arange(0, len(objects), most, device=index.device)[:, None]).view(-1)
    found = (
        labels.index_select(0, flat).view_as(index),
        objects.index_select(0, flat).view_as(boxes),
    )
    return *found, targets, foreground, index


def _scene(classes: int, device: torch.device) -> list[Tensor]:
    """Make two small test images.

    Their objects overlap, and some are narrower than a stride or are only padding.
    """
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0), device="cpu")
    grids = (torch.arange(stride / 2, 96, stride, device="cpu") for stride in (8, 16, 32))
    points = torch.cat([torch.cartesian_prod(grid, grid).flip(1) for grid in grids])
    present = (torch.arange(12, device="cpu") < points.new_tensor([[12], [7]]))[..., None].float()
    objects = torch.cat([16 + 64 * random(2, 12, 2), 4 + 44 * random(2, 12, 2), 3 * random(2, 12, 1)], 2)
    noise = random(2, len(points), 5)
    boxes = torch.cat([points + 8 * noise[..., :2] - 4, 24 + 16 * noise[..., 2:4], 3 * noise[..., 4:]], 2)
    scores, labels = 0.05 + 0.9 * random(2, len(points), classes), (classes * random(2, 12, 1)).floor()
    return [x.to(device) for x in (scores, boxes, points, labels * present, objects * present, present)]


def accelerate_assigner(assigner: Any, device: torch.device) -> bool:
    def check() -> None:
        if type(assigner) is not tal.RotatedTaskAlignedAssigner:
            raise TypeError(f"{type(assigner).__name__} is not the stock assigner")
        scene = _scene(assigner.num_classes, device)
        assert_close(assign(assigner, *scene), type(assigner).forward(assigner, *scene), rtol=1e-4, atol=1e-6)

    if passed := agrees("label assignment", check):
        assigner.forward = partial(assign, assigner)
    return passed
