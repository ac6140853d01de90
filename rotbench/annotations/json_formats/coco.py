"""Read COCO's annotation files, and HIT-UAV's variant of them."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from rotbench.annotations.json_formats.file import JsonFile
from rotbench.annotations.records import Collector, Part, is_set
from rotbench.errors import InputError

Shape = list[float] | str  # the numbers of a box or a polygon, or what the object is if it has neither


def _polygon(numbers: list[float]) -> list[float]:
    if len(numbers) == 5:
        raise ValueError("5 numbers are not a list of points")
    return numbers


def coco_shape(item: dict[str, Any]) -> Shape:
    outline, bbox = item.get("segmentation"), item.get("bbox") or []
    rotation = (item.get("attributes") or {}).get("rotation")  # CVAT's
    if outline and isinstance(outline, list) and not rotation:
        if isinstance(outline[0], list):
            outline = outline[0] if len(outline) == 1 else list(chain.from_iterable(outline))
        if len(outline) > 4:  # some converters repeat the upright bbox here
            return _polygon(outline)
    if "poly" in item or len(bbox) == 8:
        return _polygon(item.get("poly", bbox))
    if len(bbox) == 5:
        raise ValueError(
            "a bbox of five numbers does not say where its x and y lie or how its angle is measured;"
            " write the four corners as the segmentation"
        )
    if outline and isinstance(outline, dict):
        return "run-length mask"
    if len(bbox) != 4:
        raise ValueError("it has neither a segmentation of x1, y1, x2, … nor a bbox of four numbers")
    left, top, w, h = bbox
    if rotation is None:
        return "upright bbox annotation"
    return [left + w / 2, top + h / 2, w, h, math.radians(rotation)]


def _hit_uav_shape(item: dict[str, Any]) -> Shape:
    if len(item["bbox"]) != 5:
        raise ValueError("its bbox is not cx, cy, w, h and an angle")
    return item["bbox"]


def _any_set(*flags: object) -> bool:
    return any(flags) and any(map(is_set, flags))


def _bounds(bbox: list[float]) -> list[float]:
    left, top, w, h = bbox
    return [left, top, left + w, top + h]


def _add_object(collector: Collector, image: int, name: str, item: dict[str, Any], shape: Shape) -> None:
    ignored = _any_set(item.get("iscrowd"), item.get("ignore"))
    if isinstance(shape, str):
        if len(item.get("bbox") or ()) != 4:
            collector.skipped[shape] += 1
        elif ignored and collector.settings.rules > 1:
            left, top, w, h = item["bbox"]
            collector.add_ignored(image, name, [left + w / 2, top + h / 2, w, h, 0])
        else:
            collector.add_upright(shape, image, name, partial(_bounds, item["bbox"]))
    elif ignored:
        collector.add_ignored(image, name, shape)
    else:
        difficult = _any_set(item.get("difficult"), (item.get("attributes") or {}).get("difficult"))
        collector.add(image, name, shape, difficult, item.get("score"))


def _read(file: JsonFile, name_key: str, shape_of: Callable[[dict[str, Any]], Shape]) -> Part:
    categories: dict[int, str] = {}

    def fill(root: Any, collector: Collector) -> None:
        listed = root["images"] if isinstance(root["images"], list) else [root["images"]]
        images = {
            item["id"]: collector.image(
                str(item[name_key]), item.get("width"), item.get("height"), item["id"]
            )
            for item in listed
        }
        if len(images) < len(listed):
            raise InputError(f"{file.path}: two images have one id")
        names = {item["id"]: str(item["name"]) for item in root.get("categories", ())}
        names = names or {item["category_id"]: str(item["category_id"]) for item in root["annotations"]}
        for item in root["annotations"]:
            image, category = item["image_id"], item["category_id"]
            if image not in images or category not in names:
                raise ValueError(f"its image {image!r} or its category {category!r} is not listed")
            _add_object(collector, images[image], names[category], item, shape_of(item))
        # Roboflow's category 0 is only the supercategory of the others, and detectors do not predict it.
        parents = {item.get("supercategory") for item in root.get("categories", ()) if item["id"]}
        if 0 in names and names[0] in parents and all(item["category_id"] for item in root["annotations"]):
            del names[0]
        categories.update({id: name for id, name in names.items() if isinstance(id, int)})

    part = file.collect(fill)
    part.categories = categories
    return part


def fits_hit_uav(file: JsonFile) -> bool:
    """Recognise HIT-UAV's files by their description of the flight on which each image was taken."""
    if not file.has("images", "annotations"):
        return False
    images = file.root["images"]
    first = images[0] if isinstance(images, list) and images else None
    if not isinstance(first, dict) or "file_name" in first:
        return False
    return "filename" in first and ("altitude" in first or file.has("scenarios"))


def read_hit_uav(file: JsonFile) -> Part:
    return _read(file, "filename", _hit_uav_shape)


def fits_coco(file: JsonFile) -> bool:
    return file.has("images", "annotations") and not fits_hit_uav(file)


def read_coco(file: JsonFile) -> Part:
    return _read(file, "file_name", coco_shape)
