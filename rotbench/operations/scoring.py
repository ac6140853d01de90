"""Average precision, on labels with ten detections each. The peer is hotcoco."""

import math
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rotbench.boxes.families import Boxes, boxes, generator, jittered
from rotbench.operations.operation import Comparison, Operation, close, installed
from rotbench.scoring import Detections, Labels, Scores, score
from rotref.iou import clipped_iou

# The labels in an image, and the classes.
_LAYOUTS = {"sparse": (2, 1), "dense": (200, 15), "diagonal": (1000, 1)}


class _Scene(NamedTuple):
    """No two labels overlap, so a detection can match only the one that it was made from."""

    images: NDArray[np.intp]
    classes: NDArray[np.intp]
    labels: Boxes
    source: NDArray[np.intp]
    found: Boxes
    scores: NDArray[np.float64]


def _scene(layout: str, detections: int, seed: int) -> _Scene:
    rng, (per_image, classes) = generator(seed, "score"), _LAYOUTS[layout]
    source = np.arange(detections) // 10
    labels = boxes(rng, source[-1] + 1)
    images, place = np.divmod(np.arange(len(labels)), per_image)
    labels[:, :2] = 500 * np.column_stack(np.divmod(place, math.ceil(per_image**0.5)))
    if layout == "diagonal":  # thin and side by side, so that all their upright bounds overlap
        labels[:] = [0, 0, 5000, 2, math.pi / 4] + place[:, None] * [2, -2, 0, 0, 0]
    found, scores = jittered(rng, labels[source], 0.15), rng.permutation(detections) / detections
    return _Scene(images, rng.integers(0, classes, len(labels)), labels, source, found, scores)


def _compare(scene: _Scene, result: Scores) -> Comparison:
    """Compare the first class's AP at IoU 0.5 with one from the reference's IoU and the whole curve."""
    name = scene.classes[0]
    rows = np.flatnonzero(scene.classes[scene.source] == name)
    rows = rows[np.argsort(-scene.scores[rows])]
    parts = np.array_split(rows, len(rows) // 20_000 + 1)
    iou = np.concatenate([clipped_iou(scene.found[part], scene.labels[scene.source[part]]) for part in parts])
    claims = np.flatnonzero(iou > 0.5)
    hits = np.zeros(len(rows), bool)
    hits[claims[np.unique(scene.source[rows[claims]], return_index=True)[1]]] = True
    envelope = np.maximum.accumulate((hits.cumsum() / np.arange(1, len(rows) + 1))[::-1])[::-1]
    expected, got = envelope[hits].sum() / (scene.classes == name).sum(), result.classes[name].ap[0.5]
    return close(np.array([expected]), [got], 1e-9)


def _hotcoco(library: Any, scene: _Scene) -> dict[str, Callable[[], Any]]:
    """Return hotcoco's evaluation of the scene. Loading the boxes into it is not timed."""

    def records(rows: NDArray, shapes: Boxes) -> list[dict[str, Any]]:
        columns = zip(scene.images[rows].tolist(), scene.classes[rows].tolist(), shapes.tolist(), strict=True)
        return [
            {"id": i + 1, "image_id": image, "category_id": kind, "obb": box, "iscrowd": 0}
            | {"bbox": [box[0] - box[2] / 2, box[1] - box[3] / 2, *box[2:4]], "area": box[2] * box[3]}
            for i, (image, kind, box) in enumerate(columns)
        ]

    @cache
    def loaded() -> tuple[Any, Any]:
        os.environ.setdefault("RAYON_NUM_THREADS", str(torch.get_num_threads()))  # read at its first use
        images = [{"id": i, "width": 1, "height": 1} for i in range(scene.images[-1] + 1)]
        classes = [{"id": i, "name": str(i)} for i in np.unique(scene.classes).tolist()]
        labels = records(np.arange(len(scene.labels)), scene.labels)
        true = library.COCO({"images": images, "categories": classes, "annotations": labels})
        found = zip(records(scene.source, scene.found), scene.scores.tolist(), strict=True)
        return true, true.load_res([record | {"score": value} for record, value in found])

    def evaluate(by_size: bool) -> Any:
        evaluation = library.COCOeval(*loaded(), "obb")
        if not by_size:  # the least that gives the same figures: no AP of small, medium and large, and no AR
            evaluation.params.area_rng, evaluation.params.area_rng_lbl = [[0, 1e10]], ["all"]
        # Its default of 100 detections per image would leave out most of those in a dense image.
        limit = max(100, len(scene.found))
        evaluation.params.max_dets = [1, 10, limit] if by_size else [limit]
        evaluation.evaluate()
        evaluation.accumulate()
        return evaluation

    return {"hotcoco": partial(evaluate, True), "hotcoco, AP only": partial(evaluate, False)}


def _agrees(ours: Scores, theirs: Any) -> bool:
    """Compare with hotcoco's AP, allowing for its sampling of the curve at 101 recall levels."""
    return abs(np.asarray(theirs.eval["precision"])[..., 0, -1].mean() - ours.map50_95) <= 0.01


def average_precision(layout: str, detections: int, seed: int) -> Operation:
    scene = _scene(layout, detections, seed)
    found = Detections(scene.images[scene.source], scene.classes[scene.source], scene.found, scene.scores)
    return Operation(
        "score",
        partial(score, found, Labels(scene.images, scene.classes, scene.labels), "area"),
        lambda result, *_: [_compare(scene, result)],
        peers=lambda: _hotcoco(library, scene) if (library := installed("hotcoco")) else {},
        agrees=_agrees,
    )
