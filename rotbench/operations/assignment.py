"""The building blocks of label assignment. Each baseline does the same work on the whole matrix."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import rotloss
import rotref
from rotbench.operations.operation import (
    Comparison,
    Operation,
    array,
    chosen_rows,
    close,
    decided_by,
    equal,
    same_indices,
)
from rotloss import assignment
from rotloss.arguments import Backend
from rotref import assignment as reference

_SAMPLE = 4  # objects whose results `speed` compares with the reference
_TOP = 10
_DENSE = "whole matrix"
Listed = tuple[Tensor, ...]  # the rows and columns of some pairs, and perhaps their values


def _cells(pairs: Listed, columns: int) -> NDArray[np.intp]:
    return array(pairs[0]).astype(np.intp) * columns + array(pairs[1])


def _compare_list(pairs: Listed, rows: NDArray, margin: NDArray, tolerance: float) -> Iterator[Comparison]:
    """Compare a list of pairs with some rows of the matrix.

    `margin` has those rows, and is positive for the pairs that must be listed.
    """
    columns = margin.shape[1]
    cells = _cells(pairs, columns)
    yield decided_by(margin, np.isin(rows[:, None] * columns + np.arange(columns), cells), tolerance)
    yield equal(np.ones(len(cells), bool), np.diff(cells, prepend=-1) > 0)  # each once, in order


def points_in_boxes(objects: Tensor, points: Tensor, backend: Backend | None) -> Operation:
    def compare(pairs: Listed, tolerance: float, sample: bool) -> Iterator[Comparison]:
        rows = chosen_rows(len(objects), sample, _SAMPLE)
        depth = reference.depth_in_boxes(array(objects[rows]), array(points))
        # A depth is in pixels, so its rounding grows with the size of the image.
        return _compare_list(pairs, rows, depth, tolerance * max(1, float(points.abs().max()) / 128))

    def dense() -> Tensor:
        x, y, w, h, angle = objects.T[:, :, None]
        dx, dy, cos, sin = points[:, 0] - x, points[:, 1] - y, angle.cos(), angle.sin()
        inside = ((dx * cos + dy * sin).abs() <= w / 2) & ((dy * cos - dx * sin).abs() <= h / 2)
        return inside.flatten().nonzero()[:, 0]

    return Operation(
        "points_in_boxes",
        partial(assignment.points_in_boxes, objects, points, backend=backend),
        compare,
        lambda: {_DENSE: dense},
        agrees=lambda pairs, cells: same_indices(_cells(pairs, len(points)), cells),
    )


def overlapping_pairs(objects: Tensor, boxes: Tensor, threshold: float, backend: Backend | None) -> Operation:
    def compare(pairs: Listed, tolerance: float, sample: bool) -> Iterator[Comparison]:
        rows = chosen_rows(len(objects), sample, _SAMPLE)
        exact = rotref.pairwise_skew_iou(array(objects[rows]), array(boxes))
        yield from _compare_list(pairs, rows, np.where(exact > 0, exact - threshold, -1), tolerance)
        first, second, values = map(array, pairs)
        chosen = np.isin(first, rows)
        yield close(exact[np.searchsorted(rows, first[chosen]), second[chosen]], values[chosen], tolerance)

    def dense() -> Tensor:
        return rotloss.pairwise_skew_iou(objects, boxes, backend=backend).flatten().nonzero()[:, 0]

    return Operation(
        "overlapping_pairs",
        partial(assignment.overlapping_pairs, objects, boxes, threshold, backend=backend),
        compare,
        lambda: {_DENSE: dense},
        agrees=lambda pairs, cells: same_indices(_cells(pairs, len(boxes)), cells),
    )


def rank_in_groups(values: Tensor, groups: Tensor) -> Operation:
    return Operation(
        "rank_in_groups",
        partial(assignment.rank_in_groups, values, groups),
        lambda ranks, *_: [equal(reference.rank_in_groups(array(values), array(groups)), ranks)],
    )


def best_in_groups(values: Tensor, groups: Tensor, count: int) -> Operation:
    return Operation(
        "best_in_groups",
        partial(assignment.best_in_groups, values, groups, count),
        lambda best, *_: map(equal, reference.best_in_groups(array(values), array(groups), count), best),
    )


def top_choices(objects: Tensor, boxes: Tensor, backend: Backend | None) -> Operation:
    """Find each object's ten best anchors, and then each of those anchors' best object."""
    owner, anchor, iou = assignment.overlapping_pairs(objects, boxes, backend=backend)

    def run() -> Tensor:
        top = iou * (assignment.rank_in_groups(iou, owner) < _TOP)
        return assignment.best_in_groups(top, anchor, len(boxes))[0].clamp(min=0)

    def compare(best: Tensor, tolerance: float, sample: bool) -> Iterator[Comparison]:
        chosen = np.isin(array(owner), chosen_rows(len(objects), sample, _SAMPLE))
        values, owners, anchors = (array(column)[chosen] for column in (iou, owner, anchor))
        top = reference.rank_in_groups(values, owners) < _TOP
        got = array(best)[anchors[top]]
        yield Comparison(got >= values[top], values[top], got)

    def dense() -> Tensor:
        matrix = iou.new_zeros(len(objects), len(boxes)).index_put_((owner, anchor), iou)
        values, places = matrix.topk(_TOP)
        return matrix.zero_().scatter_(1, places, values).amax(0)

    return Operation("the choice of the best", run, compare, lambda: {_DENSE: dense})


def cost_matrix(name: str, pred: Tensor, target: Tensor, backend: Backend | None) -> Operation:
    loss, shape = getattr(rotref, f"{name}_loss"), (len(pred), len(target))

    def compare(matrix: Tensor, tolerance: float, sample: bool) -> Iterator[Comparison]:
        rows = chosen_rows(len(pred), sample, _SAMPLE)
        yield close(reference.cost_matrix(loss, array(pred[rows]), array(target)), matrix[rows], tolerance)

    def dense() -> Tensor:
        return loss(pred.repeat_interleave(shape[1], 0), target.repeat(shape[0], 1), xp=torch).view(shape)

    run = partial(rotloss.cost_matrix, name, pred, target, backend=backend)
    return Operation(f"cost_matrix of {name}", run, compare, lambda: {_DENSE: dense})
