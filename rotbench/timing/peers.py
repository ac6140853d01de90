"""Other libraries' versions of the same work, where they are installed.

Their inputs are converted beforehand, so that only their own call is timed.
"""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from torch import Tensor

from rotbench.losses.under_test import LossUnderTest

PACKAGES = (
    "onedl-mmrotate",
    "mmrotate",
    "ultralytics",
    "torchvision",
    "powerboxes",
    "opencv-python",
    "opencv-python-headless",
)
_KLD_TYPES = {"target_pred": "kld", "mean": "jd", "max": "kld_symmax", "min": "kld_symmin"}


def _installed(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        return None


def _mmrotate(name: str, parameters: dict[str, Any]) -> Callable[..., Tensor] | None:
    library = _installed("mmrotate.models.losses")
    if library is None:
        return None
    if name == "kfiou":
        loss = library.KFLoss(parameters["fun"], reduction="none")

        def kfiou(pred: Tensor, target: Tensor, anchor: Tensor | None) -> Tensor:
            unit = (target[:, 2:3] * target[:, 3:4]).sqrt() if anchor is None else anchor[:, 2:4]
            return loss(pred[:, :2] / unit, target[:, :2] / unit, pred_decode=pred, targets_decode=target)

        return kfiou
    kind = "gwd" if name == "gwd" else _KLD_TYPES.get(parameters.pop("direction"))
    if kind is None or parameters.pop("scale", 1) != 1:
        return None
    gaussian = library.GDLoss(kind, reduction="none", **parameters)
    return lambda pred, target, anchor: gaussian(pred, target)


def losses(subject: LossUnderTest) -> dict[str, Callable[..., Tensor]]:
    """Functions of (pred, target, anchor) with one value per pair."""
    name = subject.record.name if subject.record else None
    if name in ("gwd", "kld", "kfiou") and (loss := _mmrotate(name, dict(subject.parameters))):
        return {"mmrotate": loss}
    if (
        name == "probiou"
        and not subject.parameters["floor"]
        and (metrics := _installed("ultralytics.utils.metrics"))
    ):
        return {"ultralytics": lambda pred, target, anchor: 1 - metrics.probiou(pred, target)[:, 0]}
    return {}


def _in_degrees(boxes: Tensor, sense: int = 1) -> Tensor:
    return boxes * boxes.new_tensor([1, 1, 1, 1, sense * 180 / math.pi])


def pairwise(a: Tensor, b: Tensor) -> dict[str, Callable[[], Any]]:
    calls: dict[str, Callable[[], Any]] = {}
    if ops := _installed("torchvision.ops"):
        tensors = _in_degrees(a, -1), _in_degrees(b, -1)
        calls["torchvision"] = lambda: ops.box_iou(*tensors, fmt="cxcywhr")
    if a.is_cpu and (powerboxes := _installed("powerboxes")):
        arrays = [_in_degrees(boxes.double()).numpy() for boxes in (a, b)]

        def in_place() -> Any:
            distance = powerboxes.rotated_iou_distance(*arrays)
            return np.subtract(1, distance, out=distance)

        calls["powerboxes"] = in_place
    return calls


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> dict[str, Callable[[], Any]]:
    calls: dict[str, Callable[[], Any]] = {}
    rows, ranks = _in_degrees(boxes.double()).cpu().numpy(), scores.double().cpu().numpy() + 1
    if boxes.is_cpu and (powerboxes := _installed("powerboxes")):
        calls["powerboxes"] = lambda: powerboxes.rotated_nms(rows, ranks, threshold, 0.0)
        calls["powerboxes rtree"] = lambda: powerboxes.rtree_rotated_nms(rows, ranks, threshold, 0.0)
    if boxes.is_cpu and (cv2 := _installed("cv2")):
        rectangles, listed = [((x, y), (w, h), angle) for x, y, w, h, angle in rows.tolist()], ranks.tolist()
        calls["opencv"] = lambda: cv2.dnn.NMSBoxesRotated(rectangles, listed, 0.0, threshold)
    if library := _installed("ultralytics.utils.nms"):
        probiou = import_module("ultralytics.utils.metrics").batch_probiou
        calls["ultralytics"] = lambda: library.TorchNMS.fast_nms(boxes, scores, threshold, iou_func=probiou)
    return calls
