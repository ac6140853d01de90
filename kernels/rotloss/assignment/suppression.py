"""Fast-NMS (Bolya et al. 2019), in memory that grows with the boxes and not with their pairs."""

from functools import cache, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rotloss import backends, shapes, tensors
from rotloss.arguments import Backend, choice
from rotloss.arrays import accepts_arrays, on_host
from rotloss.assignment.pairs import box_bounds, run_search
from rotloss.formula import op
from rotloss.formula.elementary import cos_sin, log1p, square
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Row, Value
from rotloss.formula.search import Interval, Search
from rotloss.geometry.iou import FLAT, iou
from rotloss.geometry.nms import check_column, check_threshold
from rotloss.losses.probiou import probiou
from rotloss.ordering import group_numbers, host_order, is_on_host, ranking

Metric = Literal["iou", "probiou"]
_METRICS = ("iou", "probiou")
MAX_BOXES = 2**24  # float32 counts this far


def _gaussian_bounds(box: Row, threshold: Value) -> list[Interval]:
    """Two boxes whose ProbIoU is above the threshold have bounds that meet.

    ProbIoU > t needs a Bhattacharyya distance below B = −ln(1 − (1 − t)²). That distance is at least
    dx² / 4(σ₁² + σ₂²) for the deviations σ along x, so |dx| < 2√B (σ₁ + σ₂). It is likewise along y.
    """
    threshold = op.maximum(threshold - 1e-5, 1e-12)  # for rounding
    distance = log1p(square(1 - threshold) / (threshold * (2 - threshold)))
    cos, sin = cos_sin(box[4])
    dx, dy = (
        op.sqrt(distance / 3 * (square(box[2] * p) + square(box[3] * q))) for p, q in ((cos, sin), (sin, cos))
    )
    return [(box[0] - dx, box[0] + dx), (box[1] - dy, box[1] + dy)]


# Below, a box is followed by its rank and its group, which are two more axes of the search.
def _bounds(metric: str, better: bool, row: Row, threshold: Value) -> list[Interval]:
    *box, rank, group = row
    ranks = (op.constant(0, rank.dtype), rank - 1) if better else (rank, rank)
    place = (box_bounds if metric == "iou" else _gaussian_bounds)(box, threshold)
    return [*place, ranks, (group, group)]


def likeness(box: Row, better: Row, anchor: None, metric: str) -> Value:
    if metric == "iou":
        return iou(better[:-2], box[:-2], None)
    return 1 - probiou(better[:-2], box[:-2], None, op.constant(0, box[0].dtype))


@cache
def suppression_search(dtype: torch.dtype, width: int, metric: str) -> Search:
    kernel = Kernel(likeness, tensors.precision(dtype), (width + 2, width + 2), options=(metric,))
    return Search(kernel, partial(_bounds, metric, True), partial(_bounds, metric, False))


def _with_ranks_and_groups(ranked: Tensor, groups: Tensor | None) -> Tensor:
    (count, width), dtype = ranked.shape, tensors.working_dtype(ranked, ranked)
    if ranked.is_cpu:  # For the boxes of one image, PyTorch's calls would take most of the time.
        rows = np.zeros((count, width + 2), tensors.precision(dtype))
        rows[:, :width], rows[:, width] = on_host(ranked), np.arange(count)
        if groups is not None:
            rows[:, -1] = group_numbers(on_host(groups))
        return torch.from_numpy(rows)
    ranks = torch.arange(count, dtype=dtype, device=ranked.device)
    # The groups are numbered by a search, since `unique` would wait for the GPU.
    numbers = ranks.new_zeros(count) if groups is None else torch.searchsorted(groups.sort().values, groups)
    return torch.column_stack([ranked.to(dtype), ranks, numbers.to(dtype)])


def _suppressed(ranked: Tensor, threshold: float, groups: Tensor | None, metric: str, backend: str) -> Tensor:
    count, width = ranked.shape
    if count > MAX_BOXES:
        raise ValueError(f"fast_nms takes at most {MAX_BOXES:,} boxes, not {count:,}")
    if not count or threshold == 1:  # no IoU is above 1
        return ranked.new_zeros(count, dtype=torch.bool)
    rows = _with_ranks_and_groups(ranked, groups)
    return run_search(suppression_search(rows.dtype, width, metric), threshold, rows, rows, backend, False)[0]


_operator = torch.library.custom_op(
    "rotloss::suppressed", _suppressed, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_operator.register_fake(lambda ranked, *_: ranked.new_empty(ranked.shape[0], dtype=torch.bool))


def suppressed(
    ranked: Tensor, threshold: float, groups: Tensor | None, metric: str, backend: Backend | None = None
) -> Tensor:
    """Return, for boxes in the order of their scores, whether an earlier box of the same group drops each."""
    function = _operator if tensors.is_traced() else _suppressed
    return function(ranked.detach(), threshold, groups, metric, backends.choose(backend, ranked))


@accepts_arrays
def fast_nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    groups: Tensor | None = None,
    *,
    metric: Metric = "iou",
    backend: Backend | None = None,
) -> Tensor:
    """Suppress boxes by Fast-NMS (Bolya et al., 2019).

    A box is dropped if it overlaps any box of a higher score, even one that is itself dropped. Fast-NMS
    therefore keeps fewer boxes than the greedy `rotloss.nms`.

    Args:
        boxes: Boxes of shape (N, 5), or corners of shape (N, 8) or (N, 4, 2).
        scores: Scores of shape (N,).
        threshold: An IoU from 0 to 1.
        groups: Numbers of shape (N,), such as classes. Boxes of different groups never drop each other.
        metric: "iou" for the exact IoU, or "probiou" for Ultralytics' approximation, on (N, 5) boxes.
        backend: "triton" or "cpu". By default it follows the device.

    Returns:
        The int64 indices of the kept boxes, by falling score.

    Examples:
        >>> boxes = torch.tensor([[0.0, 0, 8, 4, 0], [2, 0, 8, 4, 0], [4, 0, 8, 4, 0]])
        >>> scores = torch.tensor([0.9, 0.8, 0.7])
        >>> rotloss.assignment.fast_nms(boxes, scores, 0.5), rotloss.nms(boxes, scores, 0.5)
        (tensor([0]), tensor([0, 2]))
    """
    boxes = shapes.as_list("boxes", boxes, FLAT if choice("metric", metric, _METRICS) == "iou" else (5,))
    check_column("scores", scores, boxes)
    if groups is not None:
        check_column("groups", groups, boxes)
    threshold = check_threshold(threshold)
    if is_on_host(boxes):
        indices = host_order(on_host(scores))
        ranked = torch.from_numpy(on_host(boxes).take(indices, 0))
        groups = None if groups is None else torch.from_numpy(on_host(groups).take(indices))
        dropped = _suppressed(ranked, threshold, groups, metric, backends.choose(backend, boxes))
        return torch.from_numpy(indices[~dropped.numpy()])
    order = ranking(scores)
    groups = None if groups is None else groups.index_select(0, order) * 1  # a number, even if it was a bool
    dropped = suppressed(boxes.index_select(0, order), threshold, groups, metric, backend)
    return order[~dropped]
