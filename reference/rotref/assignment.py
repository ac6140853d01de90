"""Label assignment's building blocks and Fast-NMS, each by its definition, on the whole N×M matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any


def cost_matrix(loss: Callable[..., Array], pred: Array, target: Array, **parameters: Any) -> Array:
    """Compute `loss` for every prediction with every target."""
    rows, columns = np.indices((len(pred), len(target))).reshape(2, -1)
    return loss(pred[rows], target[columns], **parameters).reshape(len(pred), len(target))


def depth_in_boxes(boxes: Array, points: Array) -> Array:
    """Return each point's distance from each box's nearest edge, as (N, M).

    It is negative outside the box.
    """
    centre, turn = boxes[:, 0] + 1j * boxes[:, 1], np.exp(1j * boxes[:, 4])
    local = (points[:, 0] + 1j * points[:, 1] - centre[:, None]) / turn[:, None]
    return np.minimum(abs(boxes[:, 2:3]) / 2 - abs(local.real), abs(boxes[:, 3:4]) / 2 - abs(local.imag))


def points_in_boxes(boxes: Array, points: Array) -> tuple[Array, ...]:
    return np.nonzero(depth_in_boxes(boxes, points) >= 0)


def rank_in_groups(values: Array, groups: Array) -> Array:
    """Count, for each value, the larger values and the earlier equal values in its group."""
    earlier = np.tri(len(values), k=-1, dtype=bool)
    before = (values > values[:, None]) | ((values == values[:, None]) & earlier)
    return (before & (groups == groups[:, None])).sum(1)


def best_in_groups(values: Array, groups: Array, count: int) -> tuple[Array, Array]:
    best, where = np.full(count, -np.inf), np.full(count, -1)
    for index, (value, group) in enumerate(zip(values, groups, strict=True)):
        if where[group] < 0 or value > best[group]:
            best[group], where[group] = value, index
    return best, where


def fast_nms(likeness: Array, scores: Array, threshold: float, groups: Array | None = None) -> Array:
    """Return the kept indices by falling score, given the (N, N) IoU or ProbIoU.

    See Bolya et al. (2019), section 5.
    """
    order = np.argsort(-scores, kind="stable")
    clashes = likeness > threshold if groups is None else (likeness > threshold) & (groups == groups[:, None])
    return order[~np.triu(clashes[np.ix_(order, order)], 1).any(0)]
