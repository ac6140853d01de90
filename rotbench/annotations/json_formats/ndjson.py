"""Read Ultralytics' NDJSON data sets, which have one line about the data set and then one per image."""

from typing import Any

from rotbench.annotations.json_formats.file import JsonFile
from rotbench.annotations.records import Collector, Part, check_range
from rotbench.errors import InputError


def fits_ndjson(file: JsonFile) -> bool:
    return file.lists("type") and file.root[0]["type"] == "dataset"


def _add_image(collector: Collector, record: dict[str, Any], names: dict[int, str]) -> None:
    image = collector.image(str(record["file"]), record.get("width"), record.get("height"))
    collector.images[image] = collector.images[image]._replace(split=str(record.get("split") or ""))
    for rows in (record.get("annotations") or {}).values():
        for number, *corners in rows:
            if len(corners) != 8 and not (len(corners) == 10 and corners[:2] == corners[8:]):
                raise ValueError("it is not a class and four corners")
            if names and number not in names:
                raise ValueError(f"its class {number!r} is not in class_names")
            collector.add(image, names[number] if names else int(number), corners)


def read_ndjson(file: JsonFile) -> Part:
    if (task := file.root[0].get("task", "detect")) != "obb":
        raise InputError(
            f"{file.path} is an Ultralytics NDJSON data set for the task {str(task)[:40]!r};"
            " only those for 'obb' have rotated boxes"
        )
    names: dict[int, str] = {}

    def fill(root: Any, collector: Collector) -> None:
        names.update({int(number): str(name) for number, name in root[0].get("class_names", {}).items()})
        for record in root[1:]:
            _add_image(collector, record, names)

    part = file.collect(fill)
    check_range(part.shapes, part.where, -1, 2, "; NDJSON corners are fractions of the image")
    part.categories, part.in_fractions = names, True
    return part
