"""The label assigners of RetinaNet and RTMDet, computed on lists of nearby pairs instead of N×M matrices.

Each takes the settings of the MMDetection class of the same name, and makes the same assignments.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from mmdet.models.task_modules import assigners as stock
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor
from mmengine.structures import InstanceData
from mmrotate.structures import QuadriBoxes, RotatedBoxes
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from rotloss import skew_iou
from rotloss.arguments import number
from rotloss.assignment import overlapping_pairs, points_in_boxes, rank_in_groups
from rotloss.integrations.mmrotate import TASK_UTILS

_PAIRS_AT_A_TIME = 1 << 16


def _rotated(boxes: Tensor) -> Tensor:
    """Clamp boxes to the limits that MMRotate applies before it computes an IoU."""
    boxes = boxes.float()
    return torch.cat([boxes[:, :2].clamp(-1e7, 1e7), boxes[:, 2:4].clamp(min=1e-3), boxes[:, 4:5]], 1)


def _bounding(boxes: Tensor) -> Tensor:
    kind = QuadriBoxes if boxes.shape[1] >= 8 else RotatedBoxes
    return kind(boxes[:, : kind.box_dim], clone=False).convert_to("hbox").tensor


def _bounding_rotated(boxes: Tensor) -> Tensor:
    return _rotated(HorizontalBoxes(_bounding(boxes), clone=False).convert_to("rbox").tensor)


def _upright(boxes: Tensor) -> Tensor:
    return boxes[:, :4]


# What each of MMRotate's IoU calculators makes of its two sets of boxes.
_CALCULATORS = {
    "RBboxOverlaps2D": (_rotated, _rotated),
    "FakeRBboxOverlaps2D": (_bounding_rotated, _bounding_rotated),
    "RBbox2HBboxOverlaps2D": (_bounding, _upright),
    "QBbox2HBboxOverlaps2D": (_bounding, _upright),
}


def _check_calculator(assigner: Any, known: list[str]) -> None:
    calculator, name = assigner.iou_calculator, type(assigner).__name__
    if type(calculator).__name__ not in known or getattr(calculator, "dtype", None):
        raise ValueError(
            f"rotloss.{name} cannot stand in for iou_calculator={calculator!r}: "
            f"use {' or '.join(known)} with no dtype, or keep mmdet.{name}"
        )


class _Result(stock.AssignResult):
    """`chosen` counts objects from 1. It is 0 for background, and −1 for a prior that is left out."""

    def __init__(self, objects: InstanceData, chosen: Tensor, overlaps: Callable[[], Tensor]) -> None:
        labels = torch.cat([chosen.new_full((2,), -1), objects.labels.long()])
        super().__init__(len(objects), chosen, None, labels.index_select(0, chosen + 1))
        del self.max_overlaps
        self._overlaps = overlaps

    @cached_property
    def max_overlaps(self) -> Tensor:
        """Found on demand: RetinaNet never reads them, and they need every overlapping pair."""
        return self._overlaps()


def _largest(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Return the largest value of each group, or 0 for an empty group."""
    return values.new_zeros(count).scatter_reduce_(0, groups, values, "amax")


@TASK_UTILS.register_module()
class MaxIoUAssigner(stock.MaxIoUAssigner):
    """RetinaNet's assigner.

    Each anchor takes the object that it overlaps most, and each object takes its best anchors. The class
    takes the arguments of MMDetection's `MaxIoUAssigner`.

    Examples:
        >>> assigner = dict(type="rotloss.MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4)
    """

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        _check_calculator(self, list(_CALCULATORS))
        if self.perm_repeat_gt_cfg is not None:
            raise ValueError("rotloss.MaxIoUAssigner has no perm_repeat_gt_cfg: keep mmdet.MaxIoUAssigner")

    def _prepared(self, a: Any, b: Any) -> tuple[Tensor, Tensor]:
        first, second = _CALCULATORS[type(self.iou_calculator).__name__]
        return first(get_box_tensor(a)), second(get_box_tensor(b))

    def _ignored(self, anchors: Any, regions: InstanceData | None) -> Tensor | None:
        if self.ignore_iof_thr <= 0 or regions is None or not len(regions.bboxes):
            return None
        if self.ignore_wrt_candidates:
            anchor, _, share = overlapping_pairs(*self._prepared(anchors, regions.bboxes), mode="iof")
        else:
            _, anchor, share = overlapping_pairs(*self._prepared(regions.bboxes, anchors), mode="iof")
        return _largest(share, anchor, len(anchors)) > self.ignore_iof_thr

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        **_: Any,
    ) -> Any:
        anchors, count = pred_instances.priors, len(gt_instances.bboxes)
        if not (count and len(anchors)):
            return super().assign(pred_instances, gt_instances)
        objects, boxes = self._prepared(gt_instances.bboxes, anchors)
        ignored = self._ignored(anchors, gt_instances_ignore)

        def pairs(objects: Tensor, above: float) -> tuple[Tensor, ...]:
            found = overlapping_pairs(objects, boxes, above)
            return found if ignored is None else tuple(x[~ignored[found[1]]] for x in found)

        def largest(anchor: Tensor, iou: Tensor) -> Tensor:
            overlaps = _largest(iou, anchor, len(boxes))
            return overlaps if ignored is None else overlaps.masked_fill_(ignored, -1)

        # Most pairs are far below every threshold, and matter only to an object that has no better ones.
        low, high = self.neg_iou_thr if isinstance(self.neg_iou_thr, tuple) else (0, self.neg_iou_thr)
        slight = min([0.1, *(limit / 2 for limit in (low, high, self.pos_iou_thr) if limit > 0)])
        obj, anchor, iou = pairs(objects, slight if self.pos_iou_thr > 0 else 0)
        poor = (_largest(iou, obj, count) == 0).nonzero()[:, 0]
        if len(poor):
            which, *more = pairs(objects[poor], 0)
            obj, anchor, iou = map(torch.cat, zip((obj, anchor, iou), (poor[which], *more), strict=True))
        overlaps = largest(anchor, iou)

        chosen = torch.full_like(overlaps, -1, dtype=torch.long)
        if isinstance(self.neg_iou_thr, float | tuple):  # the stock assigner passes over any other type
            chosen.masked_fill_((overlaps >= low) & (overlaps < high), 0)
        finite = objects.isfinite().all(1)  # an object that holds NaN or infinity gets no anchor
        if self.pos_iou_thr <= 0:  # an anchor with no overlap goes to the first object
            chosen = chosen.where(overlaps < self.pos_iou_thr, (finite.byte().argmax() + 1) * finite.any())
        good = (iou >= self.pos_iou_thr).nonzero()[:, 0]
        good = good[iou[good] == overlaps[anchor[good]]]
        chosen.scatter_reduce_(0, anchor[good], obj[good] + 1, "amin", include_self=False)
        if self.match_low_quality:
            claims = self._claims(obj, anchor, iou, finite, overlaps >= 0)
            chosen = claims.where(claims > 0, chosen)
        chosen.masked_fill_(boxes.sum(1).isnan(), -1)  # a refined anchor may hold NaN
        return _Result(gt_instances, chosen, lambda: largest(*pairs(objects, 0)[1:]))

    def _claims(self, obj: Tensor, anchor: Tensor, iou: Tensor, finite: Tensor, usable: Tensor) -> Tensor:
        """For each anchor, return the last object whose best anchor it is. Objects are counted from 1."""
        count = len(finite)
        best = _largest(iou, obj, count)
        top = (iou == best.index_select(0, obj)).nonzero()[:, 0]
        top = top[iou[top] >= self.min_pos_iou]
        if not self.gt_max_assign_all:
            top = top[rank_in_groups(iou[top], obj[top]) == 0]
        claims = _largest(obj[top] + 1, anchor[top], len(usable))
        if self.min_pos_iou <= 0:
            # To an object that overlaps nothing, all anchors are the best. The stock assigner gives it them.
            last = (torch.arange(1, count + 1, device=best.device) * ((best == 0) & finite)).max()
            taken = usable if self.gt_max_assign_all else usable & (usable.cumsum(0) == 1)
            claims = claims.maximum(last * taken)
        return claims


def _cheapest(
    cost_of: Callable[[Tensor, Tensor], Tensor],
    near: tuple[Tensor, Tensor, Tensor],
    beyond: float,
    wanted: Tensor,
    columns: int,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Find the `wanted[row]` cheapest cells in each row of a matrix that is never built.

    `near` lists (row, column, cost) of some cells, and all others cost more than `beyond`. Only a row with
    too few cells below that is searched whole. This yields (row, column, is among the cheapest) in parts,
    because selecting the cheapest cells from each part would wait for the GPU.
    """
    row, column, cost = near
    keep = (rank_in_groups(-cost, row) < wanted[row]) & (cost < beyond)
    short = torch.zeros_like(wanted).index_add_(0, row, keep.long()) < wanted
    yield row, column, keep & ~short[row]
    left, step = short.nonzero()[:, 0], max(1, _PAIRS_AT_A_TIME // columns)
    for start in range(0, len(left), step):
        cells = torch.cartesian_prod(left[start : start + step], torch.arange(columns, device=row.device))
        row, column = cells.T.contiguous()
        yield row, column, rank_in_groups(-cost_of(row, column), row) < wanted[row]


def _quality_focal(logits: Tensor, target: Tensor) -> Tensor:
    entropy = binary_cross_entropy_with_logits(logits.float(), target, reduction="none")
    return entropy * (target - logits.sigmoid()).square()


def _inside_any(objects: RotatedBoxes, points: Tensor) -> Tensor:
    """Return the indices of the points inside any object. MMRotate's own test decides near an edge."""
    enlarged = objects.tensor.clone()
    enlarged[:, 2:4] *= 1.05
    obj, point = points_in_boxes(enlarged, points)
    inside = objects[obj].find_inside_points(points[point], is_aligned=True)
    return point.new_zeros(len(points)).index_add_(0, point, inside.long()).nonzero()[:, 0]


@TASK_UTILS.register_module()
class DynamicSoftLabelAssigner(stock.DynamicSoftLabelAssigner):
    """RTMDet's assigner (Lyu et al., 2022). Each object takes its k cheapest priors.

    The number k is the sum of the object's best IoUs. A pair's cost grows tenfold with each stride between
    the two centres, so the nearby pairs decide almost every assignment. The class takes the arguments of
    MMDetection's `DynamicSoftLabelAssigner`.

    Examples:
        >>> assigner = dict(type="rotloss.DynamicSoftLabelAssigner", topk=13)
    """

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        _check_calculator(self, ["RBboxOverlaps2D"])
        number("iou_weight", self.iou_weight)

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        **_: Any,
    ) -> Any:
        objects, everywhere = gt_instances.bboxes, pred_instances.priors
        if not isinstance(objects, RotatedBoxes) or "masks" in gt_instances:
            raise ValueError(
                "rotloss.DynamicSoftLabelAssigner needs labels that are RotatedBoxes, with no masks: "
                "set boxtype2tensor=False on the data preprocessor, or keep mmdet.DynamicSoftLabelAssigner"
            )
        chosen = everywhere.new_zeros(len(everywhere), dtype=torch.long)
        overlaps = torch.zeros_like(chosen, dtype=torch.float32)
        valid = _inside_any(objects, everywhere[:, :2])
        if len(valid):
            pred, truth = _rotated(get_box_tensor(pred_instances.bboxes)[valid]), _rotated(objects.tensor)
            logits = pred_instances.scores[valid]
            owner = self._match(truth, gt_instances.labels.long(), pred, logits, everywhere[valid])
            chosen[valid] = owner
            overlaps.fill_(-1e8)[valid] = skew_iou(pred, truth[owner - 1]).where(owner > 0, -1e8)
        return _Result(gt_instances, chosen, lambda: overlaps)

    def _match(self, truth: Tensor, labels: Tensor, pred: Tensor, logits: Tensor, priors: Tensor) -> Tensor:
        """Return each prior's object, counted from 1, or 0 for none. A prior is (x, y, stride, stride)."""
        as_background = _quality_focal(logits, torch.zeros_like(logits, dtype=torch.float32))

        def cost_of(obj: Tensor, prior: Tensor) -> Tensor:
            box, place, label = truth.index_select(0, obj), priors.index_select(0, prior), labels[obj]
            iou = skew_iou(pred.index_select(0, prior), box)
            own_class = _quality_focal(logits[prior, label], iou)
            classes = as_background.index_select(0, prior).scatter_(1, label[:, None], own_class[:, None])
            strides = (place[:, :2] - box[:, :2]).square().sum(1).sqrt() / place[:, 2]
            distance = 10 ** (strides - self.soft_center_radius)
            return classes.sum(1) - self.iou_weight * (iou + 1e-7).log() + distance

        obj, _, iou = overlapping_pairs(truth, pred)
        best = iou * (rank_in_groups(iou, obj) < self.topk)
        k = best.new_zeros(len(truth)).index_add_(0, obj, best).long().clamp(min=1)
        k *= truth.isfinite().all(1)  # an object that holds NaN or infinity gets no prior

        # Two strides past the radius, the distance alone costs 100: twice what no overlap costs by default.
        side, beyond = 2 * max(self.soft_center_radius + 2, 0) * priors[:, 2:3].float(), 99.0
        prior, obj = points_in_boxes(torch.cat([priors[:, :2], side, side, 0 * side], 1), truth[:, :2])
        cost = cost_of(obj, prior)
        owner, claim_count = obj.new_zeros(2, len(priors))
        for row, column, taken in _cheapest(cost_of, (obj, prior, cost), beyond, k, len(priors)):
            owner.index_add_(0, column, (row + 1) * taken)
            claim_count.index_add_(0, column, taken.long())

        # A prior that several objects took goes to its cheapest object, even if that is none of them.
        contested = claim_count > 1
        owner.masked_fill_(contested, 0)
        for row, column, won in _cheapest(
            lambda prior, obj: cost_of(obj, prior), (prior, obj, cost), beyond, contested.long(), len(truth)
        ):
            owner.index_add_(0, row, (column + 1) * won)
        return owner
