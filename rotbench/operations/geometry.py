"""Matrices of exact IoU, the order of corners, and suppression."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import rotloss
import rotref
from rotbench.operations.operation import (
    Comparison,
    Operation,
    Works,
    array,
    chosen_rows,
    close,
    decided_by,
    equal,
    installed,
    same_indices,
)
from rotloss import assignment
from rotloss.arguments import Backend

PACKAGES = ("ultralytics", "torchvision", "powerboxes", "opencv-python", "opencv-python-headless", "hotcoco")


def _in_degrees(boxes: Tensor, sense: int = 1) -> Tensor:
    return boxes * boxes.new_tensor([1, 1, 1, 1, sense * 180 / math.pi])


def _pairwise_peers(a: Tensor, b: Tensor) -> Works:
    works: Works = {}
    if ops := installed("torchvision.ops"):
        works["torchvision"] = partial(ops.box_iou, _in_degrees(a, -1), _in_degrees(b, -1), fmt="cxcywhr")
    if a.is_cpu and (powerboxes := installed("powerboxes")):
        arrays = [_in_degrees(boxes.double()).numpy() for boxes in (a, b)]

        def in_place() -> Any:
            distance = powerboxes.rotated_iou_distance(*arrays)
            return np.subtract(1, distance, out=distance)

        works["powerboxes"] = in_place
    return works


def pairwise(a: Tensor, b: Tensor, backend: Backend | None, mode: str = "iou") -> Operation:
    name = "pairwise_skew_iou_3d" if a.shape[1] == 7 else "pairwise_skew_iou"
    keywords = {} if a.shape[1] == 7 else {"mode": mode}

    def compare(matrix: Tensor, tolerance: float, sample: bool) -> Iterator[Comparison]:
        rows = chosen_rows(len(a), sample, 4)
        yield close(getattr(rotref, name)(array(a[rows]), array(b), **keywords), matrix[rows], tolerance)

    run = partial(getattr(rotloss, name), a, b, backend=backend, **keywords)
    has_peers = a.shape[1] == 5 and mode == "iou"
    return Operation(name, run, compare, peers=partial(_pairwise_peers, a, b) if has_peers else dict)


def order_corners(quads: Tensor, backend: Backend | None) -> Operation:
    return Operation(
        "order_corners",
        partial(rotloss.order_corners, quads, backend=backend),
        lambda ordered, *_: [equal(rotref.order_corners(array(quads)), ordered)],
    )


def _nms_peers(boxes: Tensor, scores: Tensor, threshold: float) -> Works:
    works: Works = {}
    rows, ranks = array(_in_degrees(boxes.double())), array(scores) + 1
    if boxes.is_cpu and (powerboxes := installed("powerboxes")):
        works["powerboxes"] = partial(powerboxes.rotated_nms, rows, ranks, threshold, 0.0)
        works["powerboxes rtree"] = partial(powerboxes.rtree_rotated_nms, rows, ranks, threshold, 0.0)
    if boxes.is_cpu and (cv2 := installed("cv2")):
        rectangles = [((x, y), (w, h), angle) for x, y, w, h, angle in rows.tolist()]
        works["opencv"] = partial(cv2.dnn.NMSBoxesRotated, rectangles, ranks.tolist(), 0.0, threshold)
    if library := installed("ultralytics.utils.nms"):
        probiou = import_module("ultralytics.utils.metrics").batch_probiou
        works["ultralytics"] = partial(library.TorchNMS.fast_nms, boxes, scores, threshold, iou_func=probiou)
    return works


def _suppression(
    boxes: Tensor, scores: Tensor, threshold: float, likeness: Callable[..., NDArray], greedy: bool
) -> Callable[[Tensor, float, bool], Iterator[Comparison]]:
    """Return a check that a box is kept unless it is too similar to a better one.

    In greedy suppression, only kept boxes can drop others.
    """

    def compare(result: Tensor, tolerance: float, sample: bool) -> Iterator[Comparison]:
        shapes, indices = array(boxes), array(result)
        rank = np.argsort(np.argsort(-array(scores), kind="stable"))
        kept = np.isin(np.arange(len(shapes)), indices)
        rows, margins = chosen_rows(len(shapes), sample, 64), []
        for row in rows:
            rivals = shapes[(rank < rank[row]) & (kept | (not greedy))]
            repeated = np.broadcast_to(shapes[row], rivals.shape)
            margins.append(threshold - (likeness(rivals, repeated).max() if len(rivals) else 0))
        yield decided_by(np.array(margins), kept[rows], tolerance)
        yield equal(np.ones(len(indices), bool), np.diff(rank[indices], prepend=-1) > 0)  # best first

    return compare


def nms(boxes: Tensor, scores: Tensor, threshold: float, backend: Backend | None) -> Operation:
    return Operation(
        "nms",
        partial(rotloss.nms, boxes, scores, threshold, backend=backend),
        _suppression(boxes, scores, threshold, rotref.skew_iou, greedy=True),
        peers=partial(_nms_peers, boxes, scores, threshold) if boxes.shape[1] == 5 else dict,
        agrees=same_indices,
    )


def fast_nms(
    boxes: Tensor, scores: Tensor, threshold: float, metric: Any, backend: Backend | None
) -> Operation:
    """Describe Fast-NMS as an operation. Its baseline assumes ProbIoU, and boxes that are sorted by score."""

    def whole_matrix() -> Tensor:
        matrix = 1 - rotloss.cost_matrix("probiou", boxes, boxes, backend=backend)
        return (matrix.triu_(1).amax(0) <= threshold).nonzero()[:, 0]

    likeness = rotref.skew_iou if metric == "iou" else lambda a, b: 1 - rotref.probiou_loss(a, b)
    return Operation(
        "fast_nms",
        partial(assignment.fast_nms, boxes, scores, threshold, metric=metric, backend=backend),
        _suppression(boxes, scores, threshold, likeness, greedy=False),
        lambda: {"whole matrix": whole_matrix},
        agrees=same_indices,
    )
