"""Fast-NMS (Bolya et al. 2019), in memory that grows with the boxes and not with their pairs."""

from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor

from rotloss import backends, tensors
from rotloss.arguments import Backend, choice
from rotloss.assignment.pairs import box_bounds, check_threshold, run_search
from rotloss.formula import op
from rotloss.formula.elementary import cos_sin, log1p, square
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Row, Value
from rotloss.formula.search import Interval, Search
from rotloss.geometry.iou import FLAT, iou
from rotloss.geometry.nms import _check_column, ranking
from rotloss.losses.probiou import probiou

Metric = Literal["iou", "probiou"]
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


def _suppressed(ranked: Tensor, threshold: float, groups: Tensor | None, metric: str, backend: str) -> Tensor:
    count, width = ranked.shape
    if count > MAX_BOXES:
        raise ValueError(f"fast_nms takes at most {MAX_BOXES:,} boxes, not {count:,}")
    if not count or threshold == 1:  # no IoU is above 1
        return ranked.new_zeros(count, dtype=torch.bool)
    rows = ranked.new_zeros(count, width + 2, dtype=tensors.working_dtype(ranked, ranked))
    rows[:, :width], rows[:, width] = ranked, torch.arange(count, device=rows.device)
    if groups is not None:  # numbered by a search, since `unique` would wait for the GPU
        rows[:, -1] = torch.searchsorted(groups.sort().values, groups)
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


def fast_nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    groups: Tensor | None = None,
    *,
    metric: Metric = "iou",
    backend: Backend | None = None,
) -> Tensor:
    """As `rotloss.nms`, but a box falls to any box of a higher score, whether that one is kept or not.

    `metric` is "iou", which is exact, or "probiou", which takes (N, 5) boxes only.
    """
    tensors.check_list(
        "boxes", boxes, FLAT if choice("metric", metric, ("iou", "probiou")) == "iou" else (5,)
    )
    _check_column("scores", scores, boxes)
    if groups is not None:
        _check_column("groups", groups, boxes)
    order = ranking(scores)
    groups = None if groups is None else groups[order] * 1  # a number, even if it was a bool
    return order[~suppressed(boxes[order], check_threshold(threshold), groups, metric, backend)]
