"""The rules by which each benchmark or tool computes average precision."""

from dataclasses import dataclass

from rotbench.errors import InputError, unknown

FORMS = ("11-point", "101-point", "area")
NMS_IOU = 0.3  # the threshold in DOTA's script that merges tiles, and in `rotbench train`


@dataclass(frozen=True)
class Protocol:
    """A set of scoring rules. The defaults are those of DOTA's Task 1.

    `PROTOCOLS` holds the rules of "dota", "mmrotate" and "coco".

    Attributes:
        name: The name that reports show.
        form: How the precision-recall curve is summarised: "11-point", "101-point" or "area".
        count_difficult: Whether difficult objects must be found. Ignored regions always stay ignored.
        rectangles: Whether the labels' quadrilaterals are replaced by their least-area rectangles.
        inclusive: Whether an IoU that equals the threshold is a match.
        coco_matching: Whether a detection takes the best label that is still free, instead of the best label.
        max_detections: The largest number of detections per image and class, or None for no limit.
        merge_iou: The IoU threshold of the NMS that merges tiles.
        merge_single_tiles: Whether that NMS also runs on an image that has only one tile.

    Examples:
        >>> from dataclasses import replace
        >>> replace(PROTOCOLS["coco"], max_detections=1000).form
        '101-point'
    """

    name: str = "dota"
    form: str = "11-point"
    count_difficult: bool = False
    rectangles: bool = False
    inclusive: bool = False
    coco_matching: bool = False
    max_detections: int | None = None
    merge_iou: float = NMS_IOU
    merge_single_tiles: bool = False

    def __post_init__(self) -> None:
        if self.form not in FORMS:
            raise unknown("form", self.form, FORMS)
        if not 0 <= self.merge_iou <= 1:
            raise InputError(f"--merge-iou must be from 0 to 1, not {self.merge_iou}")
        if self.max_detections is not None and self.max_detections < 1:
            raise InputError(f"--max-detections must be at least 1, not {self.max_detections}")


PROTOCOLS = {
    "dota": Protocol(),
    "mmrotate": Protocol(
        "mmrotate",
        count_difficult=True,
        rectangles=True,
        inclusive=True,
        merge_iou=0.1,
        merge_single_tiles=True,
    ),
    "coco": Protocol(
        "coco", "101-point", count_difficult=True, inclusive=True, coco_matching=True, max_detections=100
    ),
}


def get_protocol(protocol: str | Protocol) -> Protocol:
    if isinstance(protocol, Protocol):
        return protocol
    if protocol.lower() not in PROTOCOLS:
        raise unknown("protocol", protocol, tuple(PROTOCOLS))
    return PROTOCOLS[protocol.lower()]
