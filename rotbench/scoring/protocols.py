"""The rules by which each benchmark or tool computes average precision."""

from dataclasses import dataclass

from rotbench.errors import InputError, unknown

FORMS = ("11-point", "101-point", "area")
NMS_IOU = 0.3  # of DOTA's script that merges tiles, and of the detector in `rotbench train`


@dataclass(frozen=True)
class Protocol:
    """The defaults are the rules of DOTA's Task 1. Use `dataclasses.replace` to change one rule."""

    name: str = "dota"
    form: str = "11-point"  # how the precision-recall curve is summarised; one of FORMS
    count_difficult: bool = False  # difficult objects must be found; ignored regions stay ignored
    rectangles: bool = False  # the labels' quadrilaterals are replaced by their least-area rectangles
    inclusive: bool = False  # an IoU that equals the threshold is a match
    coco_matching: bool = False  # a detection takes the best label that is still free
    max_detections: int | None = None  # per image and class
    merge_iou: float = NMS_IOU  # the threshold of the NMS that merges tiles
    merge_single_tiles: bool = False  # that NMS also runs on an image of one tile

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
