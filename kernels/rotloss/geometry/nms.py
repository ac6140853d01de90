"""Greedy non-maximum suppression on exact rotated IoU."""

import numpy as np
import torch
from torch import Tensor

from rotloss import backends, shapes, tensors
from rotloss.arguments import Backend
from rotloss.arrays import accepts_arrays, on_host
from rotloss.geometry.iou import FLAT, iou_kernel
from rotloss.ordering import group_numbers, host_order, ranking


def check_column(name: str, column: Tensor, boxes: Tensor) -> None:
    if not isinstance(column, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(column).__name__}")
    if column.shape != boxes.shape[:1]:
        raise ValueError(f"{name} must have shape ({len(boxes)},), not {tuple(column.shape)}")
    if column.is_complex():
        raise TypeError(f"{name} must hold real numbers, not {column.dtype}")
    tensors.check_device(name, column, "boxes", boxes)


def check_threshold(threshold: float) -> float:
    if not tensors.is_number(threshold) or not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be a number from 0 to 1, not {threshold!r}")
    return float(threshold)


def _kept(ranked: Tensor, threshold: float, backend: str) -> Tensor:
    """Find the boxes to keep. `ranked` holds the boxes in score order, with the group as a last column."""
    if not len(ranked) or threshold == 1:  # no IoU is above 1
        return ranked.new_ones(len(ranked), dtype=torch.bool)
    width = ranked.shape[1] - 1
    return backends.launcher(backend, "nms")(iou_kernel(torch.float64, (width, width)), (threshold,), ranked)


_traceable = torch.library.custom_op("rotloss::nms_kept", _kept, mutates_args=())
_traceable.register_fake(lambda ranked, *_: ranked.new_empty(ranked.shape[0], dtype=torch.bool))


def _nms_on_host(boxes: Tensor, scores: Tensor, threshold: float, groups: Tensor | None) -> np.ndarray:
    """Run NMS on the CPU.

    NumPy sorts the boxes, because PyTorch's overhead would take most of the time for one image.
    """
    order, rows = host_order(on_host(scores)), on_host(boxes)
    if not len(order) or threshold == 1:
        return order
    width, numbers = rows.shape[1], None if groups is None else group_numbers(on_host(groups))
    kept = backends.launcher("cpu", "nms", "kept")
    return kept(iou_kernel(torch.float64, (width, width)), (threshold,), rows, order, numbers)


@accepts_arrays
def nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    groups: Tensor | None = None,
    *,
    backend: Backend | None = None,
) -> Tensor:
    """Suppress boxes greedily, by their exact IoU.

    A box is dropped if its IoU with a kept box of a higher score is above `threshold`. Of equal scores, the
    earlier wins. A box that holds NaN or infinity overlaps nothing, and a NaN score ranks last.

    Args:
        boxes: (N, 5) boxes, or corners of shape (N, 8) or (N, 4, 2), as a tensor or a NumPy array.
        scores: The (N,) scores.
        threshold: An IoU from 0 to 1.
        groups: (N,) numbers, such as classes or images. Boxes of different groups never drop each other.
        backend: "triton" or "cpu". By default it follows the device.

    Returns:
        The int64 indices of the kept boxes, by falling score. They are an array if all inputs are arrays.

    Examples:
        >>> nms(np.array([[0, 0, 8, 4, 0.1], [1, 0, 8, 4, 0.2]]), np.array([0.6, 0.9]), 0.5)
        array([1])
    """
    boxes = shapes.as_list("boxes", boxes, FLAT)
    check_column("scores", scores, boxes)
    if groups is not None:
        check_column("groups", groups, boxes)
    threshold = check_threshold(threshold)
    chosen, traced = backends.choose(backend, boxes), tensors.is_traced()
    if chosen == "cpu" and not traced:
        indices = torch.from_numpy(_nms_on_host(boxes, scores, threshold, groups))
        return indices if boxes.is_cpu else indices.to(boxes.device)
    device = "cpu" if chosen == "cpu" else boxes.device
    order = ranking(scores.to(device))
    # In float64, rounding does not decide a pair that lies near the threshold.
    rows = boxes.detach().to(device).double()
    group = (
        rows.new_zeros(rows.shape[0]) if groups is None else groups.to(device).unique(return_inverse=True)[1]
    )
    ranked = torch.cat([rows, group[:, None]], 1).index_select(0, order)
    kept = (_traceable if traced else _kept)(ranked, threshold, chosen)
    return order[kept].to(boxes.device)
