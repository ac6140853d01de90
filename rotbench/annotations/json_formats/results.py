"""Read detection results in COCO's style: a list with one record per detection."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rotbench.annotations.json_formats.coco import Shape, coco_shape
from rotbench.annotations.json_formats.file import JsonFile
from rotbench.annotations.records import Collector, Part, check_range
from rotbench.annotations.shapes import FULL_TURN
from rotbench.errors import InputError


def _read_results(file: JsonFile, shape: Callable[[Any], Shape], first_class: int | None) -> Part:
    """Read the detections. `first_class` is the number of the tool's first class, or None if unknown."""

    def fill(root: Any, collector: Collector) -> None:
        images: dict[object, int] = {}
        for item in root:
            name = item.get("file_name") or item["image_id"]
            if (image := images.get(name)) is None:
                image = images[name] = collector.image(str(name), id=name if isinstance(name, int) else None)
            if isinstance(numbers := shape(item), str):
                collector.skipped[numbers] += 1
            else:
                category = item["category_id"]
                kind = category if isinstance(category, str) else int(category)
                collector.add(image, kind, numbers, False, item["score"])

    part = file.collect(fill)
    part.first_class = first_class
    assert part.scores is not None
    check_range(part.scores, part.where)
    if (large := np.isnan(part.shapes[:, 7]) & (np.abs(part.shapes[:, 4]) > 2 * FULL_TURN)).any():
        raise InputError(
            f"{part.where(int(large.argmax()))}: the angle is not in radians;"
            " Detectron2's results, in degrees anticlockwise, are not read"
        )
    return part


def fits_ultralytics(file: JsonFile) -> bool:
    return file.lists("image_id", "rbox")


def read_ultralytics(file: JsonFile) -> Part:
    def shape(item: Any) -> list[float]:
        x, y, w, h, _ = box = item["rbox"]
        poly = item.get("poly")
        if poly and abs(poly[0] + poly[4] - 2 * x) + abs(poly[1] + poly[5] - 2 * y) > 1 + 0.1 * (w + h):
            raise ValueError("its rbox and its poly are different boxes")
        return box

    # Old releases count the classes from 0, and newer ones from 1. The key file_name was added later still.
    return _read_results(file, shape, 1 if file.lists("file_name") else None)


def fits_yolov5_obb(file: JsonFile) -> bool:
    return file.lists("image_id", "category_id", "score", "bbox", "poly", "file_name") and not file.lists(
        "rbox"
    )


def read_yolov5_obb(file: JsonFile) -> Part:
    return _read_results(file, coco_shape, 1)


def fits_mmrotate(file: JsonFile) -> bool:
    """Accept COCO-style results of no other known tool, and an empty list, which means no detections."""
    if fits_ultralytics(file) or fits_yolov5_obb(file):
        return False
    return file.root == [] or file.lists("image_id", "category_id", "score")


def _is_from_dota_metric(file: JsonFile) -> bool:
    """Recognise DOTAMetric, which writes image names and only a bbox. RotatedCocoMetric writes image ids."""
    if not file.lists("bbox") or file.lists("poly") or file.lists("segmentation"):
        return False
    return isinstance(file.root[0]["image_id"], str)


def read_mmrotate(file: JsonFile) -> Part:
    def shape(item: Any) -> Shape:
        return item["bbox"] if len(item.get("bbox", ())) == 5 else coco_shape(item)

    return _read_results(file, shape, 0 if _is_from_dota_metric(file) else None)
