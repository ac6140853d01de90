"""The table of all annotation formats, with the functions that recognise and read each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rotbench.annotations import columns, task1, text_formats, xml_formats
from rotbench.annotations.json_formats import coco, geojson, label_studio, labelme, ndjson, results
from rotbench.annotations.records import Part
from rotbench.errors import unknown


class Format(NamedTuple):
    kind: str  # the type of file, which decides what `fits` and `read` receive
    fits: Callable[[Any], bool]
    read: Callable[[Any], Part]
    file_name: str = ""  # a pattern; a file that fits and has such a name skips the plausibility test


FORMATS = {
    "dota": Format("text", text_formats.fits_dota, text_formats.read_dota),
    "task1": Format("text", task1.fits_task1, task1.read_task1, task1.TASK1_NAME.pattern),
    "yolo-obb": Format("text", text_formats.fits_yolo, text_formats.read_yolo),
    "icdar2015": Format("text", text_formats.fits_icdar, text_formats.read_icdar, r"gt_img_\d"),
    "ucas-aod": Format("text", text_formats.fits_ucas, text_formats.read_ucas),
    "vedai": Format("text", text_formats.fits_vedai, text_formats.read_vedai),
    "msra-td500": Format("text", text_formats.fits_msra, text_formats.read_msra),
    "fddb": Format("text", text_formats.fits_fddb, text_formats.read_fddb),
    "csv": Format("text", columns.fits_corners, columns.read_csv),
    "npy": Format("NumPy", lambda path: True, columns.read_npy),
    "hrsc2016": Format("XML", xml_formats.fits_hrsc, xml_formats.read_hrsc),
    "rolabelimg": Format("XML", xml_formats.fits_rolabelimg, xml_formats.ROLABELIMG.read),
    "rsdd-sar": Format("XML", xml_formats.RSDD.fits, xml_formats.RSDD.read),
    "dior-r": Format("XML", xml_formats.DIOR.fits, xml_formats.DIOR.read),
    "ssdd": Format("XML", xml_formats.SSDD.fits, xml_formats.SSDD.read),
    "fair1m": Format("XML", xml_formats.FAIR1M.fits, xml_formats.FAIR1M.read),
    "dronevehicle": Format("XML", xml_formats.DRONEVEHICLE.fits, xml_formats.DRONEVEHICLE.read),
    "cvat": Format("XML", xml_formats.fits_cvat, xml_formats.read_cvat),
    "coco": Format("JSON", coco.fits_coco, coco.read_coco),
    "hit-uav": Format("JSON", coco.fits_hit_uav, coco.read_hit_uav),
    "labelme": Format("JSON", labelme.fits_labelme, labelme.read_labelme),
    "label-studio": Format("JSON", label_studio.fits_label_studio, label_studio.read_label_studio),
    "geojson": Format("JSON", geojson.fits_geojson, geojson.read_geojson),
    "ultralytics-ndjson": Format("JSON", ndjson.fits_ndjson, ndjson.read_ndjson),
    "ultralytics-json": Format("JSON", results.fits_ultralytics, results.read_ultralytics),
    "yolov5-obb-json": Format("JSON", results.fits_yolov5_obb, results.read_yolov5_obb),
    "mmrotate-json": Format("JSON", results.fits_mmrotate, results.read_mmrotate),
}
# As --format, these two stand for "CSV or .npy, with angles in this unit".
ANGLE_UNITS = ("radians", "degrees")
_OTHER_NAMES = {
    "yolo": "yolo-obb",
    "ucas": "ucas-aod",
    "icdar": "icdar2015",
    "hrsc": "hrsc2016",
    "ndjson": "ultralytics-ndjson",
    "x-anylabeling": "labelme",
}


def canonical(name: str) -> str:
    """Return the standard name of a format, given any accepted spelling of it."""
    name = name.strip().lower().replace("_", "-")
    name = _OTHER_NAMES.get(name, name)
    if name not in (*FORMATS, *ANGLE_UNITS):
        raise unknown("format", name, (*FORMATS, *ANGLE_UNITS))
    return name
