"""Read Label Studio's full export and its JSON-MIN export."""

import math
from collections import Counter
from typing import Any
from urllib.parse import unquote

from rotbench.annotations import images as image_files
from rotbench.annotations.json_formats.file import JsonFile
from rotbench.annotations.records import UNNAMED, Collector, Part

_PLACE = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points")


def _listed_regions(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the regions of a JSON-MIN task, each as one dict of its shape, labels and image size."""
    regions: dict[tuple[str, int], dict[str, Any]] = {}
    for items in (value for value in task.values() if isinstance(value, list)):
        # A region's shape and its labels may be in two lists. They have no id, but the same numbers.
        seen: Counter[str] = Counter()
        for item in items:
            if isinstance(item, dict) and "original_width" in item:
                seen[place := str([item.get(key) for key in _PLACE])] += 1
                regions.setdefault((place, seen[place]), {}).update(item)
    return list(regions.values())


def fits_label_studio(file: JsonFile) -> bool:
    if file.lists("data", "annotations") or file.lists("annotation_id"):
        return True
    return file.lists() and any(isinstance(task, dict) and _listed_regions(task) for task in file.root[:100])


def _regions(task: dict[str, Any], collector: Collector) -> list[dict[str, Any]]:
    if "data" not in task or "annotations" not in task:
        return _listed_regions(task)
    done = [each for each in task["annotations"] if not each.get("was_cancelled")]
    done.sort(key=lambda each: not each.get("ground_truth"))
    if len(done) > 1:
        collector.skipped["repeated annotation"] += len(done) - 1
    regions: dict[object, dict[str, Any]] = {}
    for index, result in enumerate(done[0]["result"] if done else ()):
        if "original_width" in result:  # a region's shape and its labels may be two results with one id
            regions.setdefault(result.get("id", index), result).update(result["value"])
    return list(regions.values())


def _label_studio_shape(region: dict[str, Any]) -> list[float] | None:
    """Convert a region from percentages to pixels. A rectangle rotates clockwise about its first corner."""
    across, down = region["original_width"] / 100, region["original_height"] / 100
    if "points" in region:
        return [number for x, y in region["points"] for number in (x * across, y * down)]
    if "height" not in region and "radiusX" not in region:
        return None
    x, y, angle = region["x"] * across, region["y"] * down, math.radians(region.get("rotation") or 0)
    if "radiusX" in region:
        return [x, y, 2 * region["radiusX"] * across, 2 * region["radiusY"] * down, angle]
    w, h, cos, sin = region["width"] * across, region["height"] * down, math.cos(angle), math.sin(angle)
    return [x + (w * cos - h * sin) / 2, y + (w * sin + h * cos) / 2, w, h, angle]


def _image_of(task: dict[str, Any]) -> str:
    """Return the name of a task's image, which is given as a URL under a key of the project's choice."""
    data = task["data"] if "data" in task and "annotations" in task else task
    texts = [text for text in (data.get("image"), *data.values()) if isinstance(text, str)]
    for text in texts:
        # A local file's path is in the query. Any other query is a signature.
        name = unquote(text.rpartition("?d=")[2].partition("?")[0])
        if name.lower().endswith(image_files.SUFFIXES):
            return name
    return data["image"] if isinstance(data.get("image"), str) else f"task {task['id']}"


def read_label_studio(file: JsonFile) -> Part:
    def fill(root: Any, collector: Collector) -> None:
        named = set()
        for task in root:
            name = _image_of(task)
            if name in named:  # JSON-MIN repeats a task for each person who labelled it
                collector.skipped["repeated annotation"] += 1
                continue
            named.add(name)
            regions = _regions(task, collector)
            size = (regions[0]["original_width"], regions[0]["original_height"]) if regions else (0, 0)
            image = collector.image(name, *size)
            for region in regions:
                if (numbers := _label_studio_shape(region)) is None:
                    collector.skipped["key point or mask region"] += 1
                    continue
                labels = (
                    region.get("rectanglelabels")
                    or region.get("polygonlabels")
                    or region.get("ellipselabels")
                )
                collector.add(image, (labels or region.get("labels") or [UNNAMED])[0], numbers)

    return file.collect(fill)
