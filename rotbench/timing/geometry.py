"""The workloads that scenes.py lists: their boxes, their checks, and other libraries' versions of them.

A peer's inputs are converted beforehand, so that only its own call is timed.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rotloss
import rotref
from rotbench.boxes.families import Boxes, boxes, generator, jittered
from rotbench.boxes.shapes import relisted, with_height
from rotbench.checks.evaluate import array
from rotbench.timing import score
from rotbench.timing.cases import Case
from rotbench.timing.workload import OURS, Workload, installed

PACKAGES = ("ultralytics", "torchvision", "powerboxes", "opencv-python", "opencv-python-headless", "hotcoco")
NMS_THRESHOLD = 0.5


def _scene(case: Case, seed: int, device: str) -> tuple[Tensor, Tensor]:
    """Two sets of boxes for `pairwise`; boxes and scores for `nms`."""
    rng = generator(seed, "scene")
    first: Boxes
    if case.call.startswith("pairwise"):
        spread = 1 if case.loss == "scattered" else 0.03
        first, second = (boxes(rng, case.batch) * [spread, spread, 1, 1, 1] for _ in range(2))
    else:  # a detector gives each object a cluster of boxes
        objects = case.batch if case.loss == "scattered" else -(-case.batch // 20)
        spread = objects**0.5 / 15
        first = jittered(
            rng, np.resize(boxes(rng, objects) * [spread, spread, 1, 1, 1], (case.batch, 5)), 0.15
        )
        second = rng.permutation(case.batch) / case.batch
    return torch.tensor(first, dtype=torch.float32, device=device), torch.tensor(
        second, dtype=torch.float32, device=device
    )


def _as_shapes(call: str, rectangles: Tensor, seed: int) -> Tensor:
    """The same boxes as corners, or on one floor with one height. No kernel's time depends on their shape."""
    rows = array(rectangles)
    if call.endswith("quads"):
        return rectangles.new_tensor(relisted(generator(seed, "corners"), rotref.box_corners(rows)))
    if call.endswith("3d"):
        return rectangles.new_tensor(with_height(rows, np.ones(len(rows)), np.full(len(rows), 2)))
    return rectangles


def _function(package: Any, call: str) -> Callable[..., Any]:
    """Of rotloss or of rotref."""
    if call.startswith("nms"):
        return partial(package.nms, threshold=NMS_THRESHOLD)
    if call.endswith("3d"):
        return package.pairwise_skew_iou_3d
    return partial(package.pairwise_skew_iou, mode="iof" if call.endswith("iof") else "iou")


def _in_degrees(boxes: Tensor, sense: int = 1) -> Tensor:
    return boxes * boxes.new_tensor([1, 1, 1, 1, sense * 180 / math.pi])


def _pairwise_peers(a: Tensor, b: Tensor) -> dict[str, Callable[[], Any]]:
    calls: dict[str, Callable[[], Any]] = {}
    if ops := installed("torchvision.ops"):
        tensors = _in_degrees(a, -1), _in_degrees(b, -1)
        calls["torchvision"] = lambda: ops.box_iou(*tensors, fmt="cxcywhr")
    if a.is_cpu and (powerboxes := installed("powerboxes")):
        arrays = [_in_degrees(boxes.double()).numpy() for boxes in (a, b)]

        def in_place() -> Any:
            distance = powerboxes.rotated_iou_distance(*arrays)
            return np.subtract(1, distance, out=distance)

        calls["powerboxes"] = in_place
    return calls


def _nms_peers(boxes: Tensor, scores: Tensor, threshold: float) -> dict[str, Callable[[], Any]]:
    calls: dict[str, Callable[[], Any]] = {}
    rows, ranks = _in_degrees(boxes.double()).cpu().numpy(), scores.double().cpu().numpy() + 1
    if boxes.is_cpu and (powerboxes := installed("powerboxes")):
        calls["powerboxes"] = lambda: powerboxes.rotated_nms(rows, ranks, threshold, 0.0)
        calls["powerboxes rtree"] = lambda: powerboxes.rtree_rotated_nms(rows, ranks, threshold, 0.0)
    if boxes.is_cpu and (cv2 := installed("cv2")):
        rectangles, listed = [((x, y), (w, h), angle) for x, y, w, h, angle in rows.tolist()], ranks.tolist()
        calls["opencv"] = lambda: cv2.dnn.NMSBoxesRotated(rectangles, listed, 0.0, threshold)
    if library := installed("ultralytics.utils.nms"):
        probiou = import_module("ultralytics.utils.metrics").batch_probiou
        calls["ultralytics"] = lambda: library.TorchNMS.fast_nms(boxes, scores, threshold, iou_func=probiou)
    return calls


def _problem(case: Case, a: Tensor, b: Tensor, result: Tensor) -> str:
    if case.call.startswith("pairwise"):
        rows = np.linspace(0, len(a) - 1, 4).astype(int)
        error = abs(array(result[rows]) - _function(rotref, case.call)(array(a[rows]), array(b))).max()
        return "" if error <= 1e-4 else f"off by {error:.2g} from the oracle"
    # Greedy means: a box is kept exactly if no kept box of a higher score overlaps it too much.
    boxes, scores, kept = array(a), array(b), result.cpu().numpy()
    for i in np.linspace(0, len(boxes) - 1, 64).astype(int):
        better = boxes[kept[scores[kept] > scores[i]]]
        if (i in kept) == (rotref.skew_iou(boxes[i], better) > NMS_THRESHOLD).any():
            return f"box {i} is wrongly {'kept' if i in kept else 'dropped'}"
    return ""


def _agrees(case: Case, ours: Tensor, theirs: Any) -> bool:
    mine, other = array(ours), array(theirs) if isinstance(theirs, Tensor) else np.asarray(theirs)
    if case.call.startswith("nms"):
        return len(np.setxor1d(mine, other)) <= len(mine) // 1000
    return np.isclose(other, mine, rtol=2e-3, atol=1e-3).mean() >= 0.999


def prepare(case: Case, seed: int, device: str, backend: Any, baselines: Collection[str]) -> Workload:
    if case.call == "score":
        return score.prepare(case, seed, baselines)
    plain, _, shape = case.call.partition("-")
    rectangles = a, b = _scene(case, seed, device)
    a, b = _as_shapes(case.call, a, seed), _as_shapes(case.call, b, seed + 1) if plain == "pairwise" else b
    calls: dict[str, Callable[[], Any]] = {
        OURS: partial(_function(rotloss, case.call), a, b, backend=backend)
    }
    if baselines and shape in ("quads", "3d"):
        calls["rectangles"] = partial(_function(rotloss, plain), *rectangles, backend=backend)
    if "peers" in baselines and not shape:
        calls |= _pairwise_peers(a, b) if plain == "pairwise" else _nms_peers(a, b, NMS_THRESHOLD)
    return Workload(calls, lambda: _problem(case, a, b, calls[OURS]()), partial(_agrees, case))
