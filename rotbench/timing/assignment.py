"""The workloads of label assignment. The baseline does the same work in PyTorch, on the whole matrix."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import rotloss
import rotref
from rotbench.boxes import crowds
from rotbench.boxes.families import generator
from rotbench.checks.evaluate import array
from rotbench.timing.cases import Case
from rotbench.timing.clock import Work
from rotbench.timing.workload import OURS, Workload
from rotloss import assignment
from rotref import assignment as reference

_SAMPLE = 4  # objects whose results are held against the reference
_TOP, _NMS_THRESHOLD = 10, 0.7


class _Work(NamedTuple):
    ours: Callable[[], Tensor]
    dense: Callable[[], Tensor]
    right: Callable[[Tensor], bool]


def _cells(pairs: tuple[Tensor, ...], columns: int) -> Tensor:
    return pairs[0] * columns + pairs[1]


def _lists(cells: Tensor, margin: Any) -> bool:
    """`margin` is positive where the first objects have a pair, and near 0 where rounding decides."""
    listed = np.isin(np.arange(margin.size), cells.cpu().numpy()).reshape(margin.shape)
    return bool(((listed == (margin > 0)) | (abs(margin) < 1e-3)).all())


def _points(objects: Tensor, points: Tensor, backend: Any) -> _Work:
    def dense() -> Tensor:
        x, y, w, h, angle = objects.T[:, :, None]
        dx, dy, cos, sin = points[:, 0] - x, points[:, 1] - y, angle.cos(), angle.sin()
        inside = ((dx * cos + dy * sin).abs() <= w / 2) & ((dy * cos - dx * sin).abs() <= h / 2)
        return inside.flatten().nonzero()[:, 0]

    return _Work(
        lambda: _cells(assignment.points_in_boxes(objects, points, backend=backend), len(points)),
        dense,
        lambda cells: _lists(cells, reference.depth_in_boxes(array(objects[:_SAMPLE]), array(points))),
    )


def _overlaps(objects: Tensor, boxes: Tensor, backend: Any) -> _Work:
    return _Work(
        lambda: _cells(assignment.overlapping_pairs(objects, boxes, backend=backend), len(boxes)),
        lambda: rotloss.pairwise_skew_iou(objects, boxes, backend=backend).flatten().nonzero()[:, 0],
        lambda cells: _lists(cells, rotref.pairwise_skew_iou(array(objects[:_SAMPLE]), array(boxes))),
    )


def _choices(objects: Tensor, boxes: Tensor, backend: Any) -> _Work:
    """Each object's ten best anchors, and then each of those anchors' best object."""
    owner, anchor, iou = assignment.overlapping_pairs(objects, boxes, backend=backend)

    def ours() -> Tensor:
        top = iou * (assignment.rank_in_groups(iou, owner) < _TOP)
        return assignment.best_in_groups(top, anchor, len(boxes))[0].clamp(min=0)

    def dense() -> Tensor:
        matrix = iou.new_zeros(len(objects), len(boxes)).index_put_((owner, anchor), iou)
        values, places = matrix.topk(_TOP)
        return matrix.zero_().scatter_(1, places, values).amax(0)

    def right(best: Tensor) -> bool:
        first = owner < _SAMPLE
        top = reference.rank_in_groups(array(iou[first]), array(owner[first])) < _TOP
        return bool((array(best[anchor[first]])[top] >= array(iou[first])[top]).all())

    return _Work(ours, dense, right)


def _fast_nms(boxes: Tensor, backend: Any) -> _Work:
    """The boxes come best first."""
    scores = torch.arange(len(boxes), 0.0, -1, device=boxes.device)

    def dense() -> Tensor:
        likeness = 1 - rotloss.cost_matrix("probiou", boxes, boxes, backend=backend)
        return (likeness.triu_(1).amax(0) <= _NMS_THRESHOLD).nonzero()[:, 0]

    def right(kept: Tensor) -> bool:
        rows = array(boxes)
        for i in np.linspace(1, len(rows) - 1, 32).astype(int):
            most = 1 - reference.cost_matrix(rotref.probiou_loss, rows[:i], rows[[i]]).min()
            if (i in kept) == (most > _NMS_THRESHOLD) and abs(most - _NMS_THRESHOLD) > 1e-4:
                return False
        return True

    ours = partial(assignment.fast_nms, boxes, scores, _NMS_THRESHOLD, metric="probiou", backend=backend)
    return _Work(ours, dense, right)


def _costs(name: str, pred: Tensor, target: Tensor, backend: Any) -> _Work:
    loss, shape = getattr(rotref, f"{name}_loss"), (len(pred), len(target))

    def dense() -> Tensor:
        return loss(pred.repeat_interleave(shape[1], 0), target.repeat(shape[0], 1), xp=torch).view(shape)

    def right(matrix: Tensor) -> bool:
        expected = reference.cost_matrix(loss, array(pred[:_SAMPLE]), array(target))
        return np.allclose(array(matrix[:_SAMPLE]), expected, rtol=1e-4, atol=1e-4)

    return _Work(partial(rotloss.cost_matrix, name, pred, target, backend=backend), dense, right)


def _agrees(ours: Tensor, theirs: Tensor) -> bool:
    if ours.is_floating_point():
        return np.isclose(array(theirs), array(ours), rtol=2e-3, atol=1e-3).mean() >= 0.999
    return len(np.setxor1d(array(ours), array(theirs))) <= len(ours) // 1000


def prepare(case: Case, seed: int, device: str, backend: Any, baselines: Collection[str]) -> Workload:
    rng, tensor = generator(seed, "crowd"), partial(torch.tensor, dtype=torch.float32, device=device)
    objects = crowds.objects(rng, case.batch)
    if case.call == "points":
        work = _points(tensor(objects), tensor(crowds.anchors()[:, :2]), backend)
    elif case.call == "fast-nms":
        work = _fast_nms(tensor(crowds.detections(rng, objects)), backend)
    elif case.call == "cost-matrix":
        work = _costs(case.loss, tensor(crowds.detections(rng, objects, 1)), tensor(objects), backend)
    else:
        build = _overlaps if case.call == "overlaps" else _choices
        work = build(tensor(objects), tensor(crowds.predictions(rng)), backend)
    providers: dict[str, Work] = {OURS: work.ours} | ({"whole matrix": work.dense} if baselines else {})
    return Workload(
        providers, lambda: "" if work.right(work.ours()) else "differs from the reference", _agrees
    )
