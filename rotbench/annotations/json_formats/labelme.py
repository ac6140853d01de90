"""Read labelme's files, and those of X-AnyLabeling, which adds the shape "rotation" with four corners."""

import math
from collections import defaultdict
from typing import Any

from rotbench.annotations.json_formats.file import JsonFile, flat_points
from rotbench.annotations.records import Collector, Part, class_key
from rotbench.annotations.shapes import upright_corners

_OUTLINES = ("polygon", "rotation", "rectangle", "oriented_rectangle", "quadrilateral")


def fits_labelme(file: JsonFile) -> bool:
    return file.has("shapes") and (file.has("imagePath") or file.has("imageHeight"))


def _kind(shape: dict[str, Any]) -> str:
    return shape.get("shape_type") or "polygon"


def _outline(shape: dict[str, Any]) -> list[float]:
    numbers = flat_points(shape["points"])
    return upright_corners(*numbers) if _kind(shape) == "rectangle" and len(numbers) == 4 else numbers


def _add_other_shape(collector: Collector, shape: dict[str, Any]) -> None:
    kind, numbers = _kind(shape), flat_points(shape["points"])
    if kind not in ("circle", "mask") or len(numbers) != 4:
        collector.skipped[f"{kind} shape"] += 1
        return
    if kind == "circle":  # its centre, and a point on its edge
        x, y, radius = numbers[0], numbers[1], math.dist(numbers[:2], numbers[2:])
        numbers = [x - radius, y - radius, x + radius, y + radius]
    collector.add_upright(f"{kind} shape", 0, shape["label"], lambda: numbers)


def read_labelme(file: JsonFile) -> Part:
    """Read a labelme file. Shapes with the same label and group_id are the parts of one object."""

    def fill(root: Any, collector: Collector) -> None:
        collector.image(file.path.stem, root.get("imageWidth"), root.get("imageHeight"))
        objects: dict[object, list[dict[str, Any]]] = defaultdict(list)
        for index, shape in enumerate(root["shapes"]):
            if _kind(shape) not in _OUTLINES:
                _add_other_shape(collector, shape)
            elif shape.get("group_id") in (None, "") or file.settings.rules == 1:
                objects[index].append(shape)
            else:
                objects[class_key(str(shape["label"])), shape["group_id"]].append(shape)
        for parts in objects.values():
            numbers = [number for shape in parts for number in _outline(shape)]
            flags = (shape.get("difficult") or (shape.get("flags") or {}).get("difficult") for shape in parts)
            collector.add(
                0, parts[0]["label"], numbers, next(filter(None, flags), False), parts[0].get("score")
            )

    return file.collect(fill)
