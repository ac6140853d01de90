"""The names that --format takes. The command line imports this, so it imports nothing heavy."""

LINE_FORMATS = ("dota", "yolo-obb", "ucas-aod", "icdar2015", "csv")
XML_FORMATS = ("hrsc2016", "rolabelimg")
# These two stand for "CSV or .npy, with angles in this unit".
ANGLE_UNITS = ("radians", "degrees")
FORMATS = (*LINE_FORMATS, *XML_FORMATS, "npy", *ANGLE_UNITS)

_SHORT = {"yolo": "yolo-obb", "ucas": "ucas-aod", "icdar": "icdar2015", "hrsc": "hrsc2016"}


def canonical(name: str) -> str:
    name = name.strip().lower().replace("_", "-")
    return _SHORT.get(name, name)
