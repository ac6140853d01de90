"""The JSON formats. Their keys say what they are."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from rotbench.annotations import images as image_files
from rotbench.annotations.records import UNNAMED, Collector, NotLabels, Part, check_range, is_set
from rotbench.annotations.shapes import FULL_TURN
from rotbench.errors import InputError

_KEYS = re.compile(rb'"(annotations|shapes|image_id|original_width)"')  # one is in each of the formats
_PLACE = (
    "x",
    "y",
    "width",
    "height",
    "radiusX",
    "radiusY",
    "rotation",
    "points",
)  # of Label Studio's regions


def _decoded(data: bytes) -> Any:
    """msgspec is three times as fast. `json` takes a byte-order mark and NaN, and names a broken line."""
    import msgspec

    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)


class JsonFile:
    def __init__(self, path: Path, data: bytes, rules: int) -> None:
        self.path, self.rules = path, rules
        refusal = InputError if _KEYS.search(data) else NotLabels  # a log or a setting is passed over
        try:
            self.root = _decoded(data)
        except RecursionError:
            raise InputError(f"{path} is nested deeper than the limit of about 1,000 levels") from None
        except json.JSONDecodeError as error:
            raise refusal(f"{path}:{error.lineno}: broken JSON: {error.msg}") from None
        except UnicodeError:
            raise refusal(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except ValueError:
            raise refusal(f"{path} holds a number of thousands of digits") from None

    def has(self, *keys: str) -> bool:
        return isinstance(self.root, dict) and all(key in self.root for key in keys)

    def lists(self, *keys: str) -> bool:
        """Whether it is a list whose first item has these keys."""
        first = self.root[0] if isinstance(self.root, list) and self.root else None
        return isinstance(first, dict) and all(key in first for key in keys)

    def collect(self, fill: Callable[[Any, Collector], None]) -> Part:
        """`fill` may take the format's keys and types for granted."""
        found = Collector(self.path)
        try:
            fill(self.root, found)
            part = found.part()
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            if isinstance(error, TypeError | AttributeError):
                problem = "a value has the wrong type, such as text or null in place of a number"
            raise InputError(f"{self.path}, box {len(found) + 1}: {problem[:200]}") from None
        return part


def _upright(left: float, top: float, w: float, h: float, degrees: float = 0) -> list[float]:
    """Turned clockwise about its centre."""
    return [left + w / 2, top + h / 2, w, h, math.radians(degrees)]


def _polygon(numbers: list[float]) -> list[float]:
    if len(numbers) == 5:
        raise ValueError("5 numbers are no list of points")
    return numbers


def _points(pairs: list[list[float]]) -> list[float]:
    return [number for x, y in pairs for number in (x, y)]


def _coco_shape(item: dict[str, Any]) -> list[float] | str:
    """The numbers of an annotation's box, or what it is if it has none."""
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
    return "upright bbox annotation" if rotation is None else _upright(left, top, w, h, rotation)


def _any_set(*flags: object) -> bool:
    return any(flags) and any(map(is_set, flags))


def _add_coco_object(found: Collector, image: int, name: str, item: dict[str, Any], rules: int) -> None:
    shape, ignored = _coco_shape(item), _any_set(item.get("iscrowd"), item.get("ignore"))
    if ignored and isinstance(shape, str) and len(item.get("bbox") or ()) == 4 and rules > 1:
        shape = _upright(*item["bbox"])
    if isinstance(shape, str):
        found.skipped[shape] += 1
    elif ignored:
        found.add_ignored(image, name, shape)
    else:
        difficult = _any_set(item.get("difficult"), (item.get("attributes") or {}).get("difficult"))
        found.add(image, name, shape, difficult, item.get("score"))


def fits_coco(file: JsonFile) -> bool:
    return file.has("images", "annotations")


def read_coco(file: JsonFile) -> Part:
    categories: dict[int, str] = {}

    def fill(root: Any, found: Collector) -> None:
        listed = root["images"] if isinstance(root["images"], list) else [root["images"]]
        images = {
            item["id"]: found.image(str(item["file_name"]), item.get("width"), item.get("height"), item["id"])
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
            _add_coco_object(found, images[image], names[category], item, file.rules)
        # Roboflow lists the others' supercategory first, and a detector has no number for it.
        parents = {item.get("supercategory") for item in root.get("categories", ()) if item["id"]}
        if 0 in names and names[0] in parents and all(item["category_id"] for item in root["annotations"]):
            del names[0]
        categories.update({id: name for id, name in names.items() if isinstance(id, int)})

    part = file.collect(fill)
    part.categories = categories
    return part


def _read_results(file: JsonFile, shape: Callable[[Any], list[float] | str], first_class: int) -> Part:
    def fill(root: Any, found: Collector) -> None:
        images: dict[object, int] = {}
        for item in root:
            name = item.get("file_name") or item["image_id"]
            if (image := images.get(name)) is None:
                image = images[name] = found.image(str(name), id=name if isinstance(name, int) else None)
            if isinstance(numbers := shape(item), str):
                found.skipped[numbers] += 1
            else:
                category = item["category_id"]
                kind = category if isinstance(category, str) else int(category) - first_class
                found.add(image, kind, numbers, False, item["score"])

    part = file.collect(fill)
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

    # Classes are counted from 1; a 0 shows that the file is from a release that counted from 0.
    from_zero = any(isinstance(item, dict) and item.get("category_id") == 0 for item in file.root)
    return _read_results(file, shape, 0 if from_zero else 1)


def fits_mmrotate(file: JsonFile) -> bool:
    """An empty list is a detector that found nothing."""
    return file.root == [] or (file.lists("image_id", "category_id", "score") and not file.lists("rbox"))


def read_mmrotate(file: JsonFile) -> Part:
    return _read_results(
        file, lambda item: item["bbox"] if len(item.get("bbox", ())) == 5 else _coco_shape(item), 0
    )


def fits_labelme(file: JsonFile) -> bool:
    return file.has("shapes") and (file.has("imagePath") or file.has("imageHeight"))


def read_labelme(file: JsonFile) -> Part:
    """X-AnyLabeling writes the same, and adds the shape "rotation" with its four corners."""

    def fill(root: Any, found: Collector) -> None:
        found.image(file.path.stem, root.get("imageWidth"), root.get("imageHeight"))
        for shape in root["shapes"]:
            kind, numbers = shape.get("shape_type") or "polygon", _points(shape["points"])
            if kind not in ("polygon", "rotation", "rectangle", "oriented_rectangle", "quadrilateral"):
                found.skipped[f"{kind} shape"] += 1
                continue
            if kind == "rectangle" and len(numbers) == 4:
                x1, y1, x2, y2 = numbers
                numbers = [x1, y1, x2, y1, x2, y2, x1, y2]
            difficult = shape.get("difficult") or (shape.get("flags") or {}).get("difficult")
            found.add(0, shape["label"], numbers, difficult, shape.get("score"))

    return file.collect(fill)


def _listed_regions(task: dict[str, Any]) -> list[dict[str, Any]]:
    """As the export JSON-MIN has them: a region's value, its labels and the image's size in one dict."""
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


def _regions(task: dict[str, Any], found: Collector) -> list[dict[str, Any]]:
    if "data" not in task or "annotations" not in task:
        return _listed_regions(task)
    done = [each for each in task["annotations"] if not each.get("was_cancelled")]
    done.sort(key=lambda each: not each.get("ground_truth"))
    if len(done) > 1:
        found.skipped["repeated annotation"] += len(done) - 1
    regions: dict[object, dict[str, Any]] = {}
    for index, result in enumerate(done[0]["result"] if done else ()):
        if "original_width" in result:  # a region's shape and its labels may be two results with one id
            regions.setdefault(result.get("id", index), result).update(result["value"])
    return list(regions.values())


def _label_studio_shape(region: dict[str, Any]) -> list[float] | None:
    """Numbers are percentages of the image. A rectangle is turned clockwise about its first corner."""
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
    """A project names its data's keys as it likes, and gives the image as a URL."""
    data = task["data"] if "data" in task and "annotations" in task else task
    texts = [text for text in (data.get("image"), *data.values()) if isinstance(text, str)]
    for text in texts:
        # A local file's path is in the query. Any other query is a signature.
        name = unquote(text.rpartition("?d=")[2].partition("?")[0])
        if name.lower().endswith(image_files.SUFFIXES):
            return name
    return data["image"] if isinstance(data.get("image"), str) else f"task {task['id']}"


def read_label_studio(file: JsonFile) -> Part:
    def fill(root: Any, found: Collector) -> None:
        named = set()
        for task in root:
            name = _image_of(task)
            if name in named:  # JSON-MIN repeats a task for each person who labelled it
                found.skipped["repeated annotation"] += 1
                continue
            named.add(name)
            regions = _regions(task, found)
            size = (regions[0]["original_width"], regions[0]["original_height"]) if regions else (0, 0)
            image = found.image(name, *size)
            for region in regions:
                if (numbers := _label_studio_shape(region)) is None:
                    found.skipped["key point or mask region"] += 1
                    continue
                labels = (
                    region.get("rectanglelabels")
                    or region.get("polygonlabels")
                    or region.get("ellipselabels")
                )
                found.add(image, (labels or region.get("labels") or [UNNAMED])[0], numbers)

    return file.collect(fill)
