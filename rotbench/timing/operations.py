"""The inputs on which the operations of scenes.py are timed. Baselines rely on them staying the same."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rotref
from rotbench.boxes import crowds
from rotbench.boxes.families import boxes, generator, jittered
from rotbench.boxes.shapes import relisted, with_height
from rotbench.operations import assignment, geometry
from rotbench.operations.operation import Operation, array
from rotbench.timing.cases import Case
from rotbench.timing.precheck import TOLERANCE
from rotbench.timing.scenes import ASSIGNMENT
from rotbench.timing.workload import OURS, Workload

_NMS_THRESHOLD, _FAST_NMS_THRESHOLD = 0.5, 0.7
ToTensor = Callable[[Any], Tensor]


def _as_shapes(shape: str, rectangles: Tensor, seed: int) -> Tensor:
    """Return the boxes as corners, or on one floor with one height. No kernel's time depends on that."""
    rows = array(rectangles)
    if shape == "quads":
        return rectangles.new_tensor(relisted(generator(seed, "corners"), rotref.box_corners(rows)))
    if shape == "3d":
        return rectangles.new_tensor(with_height(rows, np.ones(len(rows)), np.full(len(rows), 2)))
    return rectangles


def _matrix(case: Case, shape: str, seed: int, tensor: ToTensor, backend: Any) -> Operation:
    rng, spread = generator(seed, "scene"), 1 if case.loss == "scattered" else 0.03
    a, b = (tensor(boxes(rng, case.batch) * [spread, spread, 1, 1, 1]) for _ in range(2))
    mode = "iof" if shape == "iof" else "iou"
    return geometry.pairwise(_as_shapes(shape, a, seed), _as_shapes(shape, b, seed + 1), backend, mode)


def _nms(case: Case, shape: str, seed: int, tensor: ToTensor, backend: Any) -> Operation:
    rng = generator(seed, "scene")
    objects = case.batch if case.loss == "scattered" else -(-case.batch // 20)  # a detector gives clusters
    spread = objects**0.5 / 15
    found = jittered(rng, np.resize(boxes(rng, objects) * [spread, spread, 1, 1, 1], (case.batch, 5)), 0.15)
    scores = tensor(rng.permutation(case.batch) / case.batch)
    return geometry.nms(_as_shapes(shape, tensor(found), seed), scores, _NMS_THRESHOLD, backend)


def _assignment(case: Case, seed: int, tensor: ToTensor, backend: Any) -> Operation:
    rng = generator(seed, "crowd")
    objects = crowds.objects(rng, case.batch)
    if case.call == "points":
        return assignment.points_in_boxes(tensor(objects), tensor(crowds.anchors()[:, :2]), backend)
    if case.call == "fast-nms":
        found = tensor(crowds.detections(rng, objects))
        scores = tensor(np.arange(len(found), 0, -1))
        return geometry.fast_nms(found, scores, _FAST_NMS_THRESHOLD, "probiou", backend)
    if case.call == "cost-matrix":
        pred = tensor(crowds.detections(rng, objects, 1))
        return assignment.cost_matrix(case.loss, pred, tensor(objects), backend)
    if case.call == "overlaps":
        return assignment.overlapping_pairs(tensor(objects), tensor(crowds.predictions(rng)), 0.0, backend)
    return assignment.top_choices(tensor(objects), tensor(crowds.predictions(rng)), backend)


def _operation(case: Case, seed: int, device: str, backend: Any) -> Operation:
    tensor = partial(torch.tensor, dtype=torch.float32, device=device)
    if case.call == "score":
        from rotbench.operations import scoring  # here, so that the gate loads a revision's only if needed

        return scoring.average_precision(case.loss, case.batch, seed)
    if case.call in ASSIGNMENT:
        return _assignment(case, seed, tensor, backend)
    kind, _, shape = case.call.partition("-")
    build = partial(_matrix if kind == "pairwise" else _nms, case, seed=seed, tensor=tensor, backend=backend)
    if shape in ("quads", "3d"):
        return build(shape)._replace(baselines=lambda: {"rectangles": build("").run})
    return build(shape)


def workload(case: Case, seed: int, device: str, backend: Any, against: Collection[str]) -> Workload:
    operation = _operation(case, seed, device, backend)
    providers = {OURS: operation.run}
    if against:
        providers |= operation.baselines()
    if "peers" in against:
        providers |= operation.peers()

    def problem() -> str:
        _, wrong = operation.check(TOLERANCE.value, sample=True)
        return f"it gives {wrong.got} where the reference gives {wrong.expected}" if wrong else ""

    return Workload(providers, problem, operation.agrees)
