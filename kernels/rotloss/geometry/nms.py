"""Greedy non-maximum suppression on exact rotated IoU."""

from math import inf, nan

import torch
from torch import Tensor

from rotloss import backends, tensors
from rotloss.arguments import Backend
from rotloss.geometry.iou import FLAT, iou_kernel


def _check_column(name: str, column: Tensor, boxes: Tensor) -> None:
    if not isinstance(column, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(column).__name__}")
    if column.shape != boxes.shape[:1]:
        raise ValueError(f"{name} must have shape ({len(boxes)},), not {tuple(column.shape)}")
    tensors.check_device(name, column, "boxes", boxes)


def ranking(scores: Tensor) -> Tensor:
    """The indices by falling score. Of equal scores the earlier comes first, and NaN comes last."""
    if not scores.is_floating_point():
        return torch.argsort(scores.long(), descending=True, stable=True)
    # CUDA sorts a NaN whose sign bit is set first, so each becomes a plain one.
    return torch.argsort(scores.detach().neg().nan_to_num(nan, inf, -inf), stable=True)


def _kept(ranked: Tensor, threshold: float, backend: str) -> Tensor:
    """Of boxes in the order of their scores, each with the number of its group as a last column."""
    if not len(ranked) or threshold == 1:  # no IoU is above 1
        return ranked.new_ones(len(ranked), dtype=torch.bool)
    width = ranked.shape[1] - 1
    return backends.launcher(backend, "nms")(iou_kernel(torch.float64, (width, width)), (threshold,), ranked)


_traceable = torch.library.custom_op("rotloss::nms_kept", _kept, mutates_args=())
_traceable.register_fake(lambda ranked, *_: ranked.new_empty(ranked.shape[0], dtype=torch.bool))


def nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    groups: Tensor | None = None,
    *,
    backend: Backend | None = None,
) -> Tensor:
    """The indices of the (N, 5) boxes or (N, 8) corners that are kept, as int64, by falling score.

    A box is dropped if its IoU with a kept box of a higher score is above `threshold`. Of equal
    scores the earlier wins. Boxes of different `groups` (classes, images) leave each other alone.
    A box that holds NaN or infinity overlaps nothing, and a NaN score ranks last.
    """
    tensors.check_list("boxes", boxes, FLAT)
    _check_column("scores", scores, boxes)
    if groups is not None:
        _check_column("groups", groups, boxes)
    if not tensors.is_number(threshold) or not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be a number from 0 to 1, not {threshold!r}")
    chosen = backends.choose(backend, boxes)
    device = "cpu" if chosen == "cpu" else boxes.device
    order = ranking(scores.to(device))
    # In float64, rounding does not decide a pair that lies near the threshold.
    rows = boxes.detach().to(device).double()
    group = (
        rows.new_zeros(rows.shape[0]) if groups is None else groups.to(device).unique(return_inverse=True)[1]
    )
    ranked = torch.cat([rows, group[:, None]], 1).index_select(0, order)
    kept = (_traceable if tensors.is_traced() else _kept)(ranked, float(threshold), chosen)
    return order[kept].to(boxes.device)
