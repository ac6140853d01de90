"""Read GeoJSON files whose coordinates are pixels."""

from typing import Any

from rotbench.annotations.json_formats.file import JsonFile
from rotbench.annotations.records import UNNAMED, Collector, NotLabels, Part

# The properties that may hold each value, the preferred one first.
_CLASS = ("class_name", "class", "label", "category", "classification", "name", "class_id")
_IMAGE = ("image", "filename", "file_name", "image_id")
_SCORE = ("score", "confidence")


def fits_geojson(file: JsonFile) -> bool:
    return file.has("type") and file.root["type"] in ("FeatureCollection", "Feature")


def _first(properties: dict[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    return next((properties[key] for key in keys if properties.get(key) is not None), default)


def read_geojson(file: JsonFile) -> Part:
    if file.settings.format != "geojson":
        raise NotLabels(
            f"{file.path} is GeoJSON, whose coordinates are usually places on a map;"
            " if they are pixels of the image, give --format geojson"
        )

    def fill(root: Any, collector: Collector) -> None:
        images: dict[str, int] = {}
        for feature in root["features"] if root["type"] == "FeatureCollection" else [root]:
            properties = {key.lower(): value for key, value in (feature.get("properties") or {}).items()}
            if (image := str(_first(properties, _IMAGE, file.path.stem))) not in images:
                images[image] = collector.image(image)
            geometry = feature["geometry"] or {"type": "empty"}
            if geometry["type"] not in ("Polygon", "MultiPolygon"):
                collector.skipped[f"{geometry['type']} feature"] += 1
                continue
            polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
            # A polygon's first ring is its outline. A point may have a height as its third number.
            numbers = [number for rings in polygons for x, y, *_ in rings[0] for number in (x, y)]
            name = _first(properties, _CLASS, UNNAMED)
            name = name["name"] if isinstance(name, dict) else name  # QuPath's classification
            name = int(name) if isinstance(name, float) and name.is_integer() else name
            score = _first(properties, _SCORE, None)
            collector.add(images[image], str(name), numbers, properties.get("difficult"), score)
        if not images:
            collector.image(file.path.stem)

    return file.collect(fill)
