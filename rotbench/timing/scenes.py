"""The values of `speed --call` that time work on boxes other than a loss. operations.py runs them."""

from typing import NamedTuple


class Geometry(NamedTuple):
    title: str
    scenes: tuple[str, ...]
    batches: tuple[int, ...]  # by default
    largest_batch: int
    unit: str = "pairs"  # what its throughput counts
    power: int = 2  # a batch of N is N**power of those


_MATRIX = Geometry("N×N exact IoU", ("scattered", "crowded"), (1000,), 20_000)
_NMS = Geometry("Rotated NMS at IoU 0.5", ("scattered", "clustered"), (2000, 30_000), 10**6, "boxes", 1)

_CROWD = Geometry("", ("crowd",), (40, 400), 2000, "objects", 1)
# A batch is the objects of an image that has 21,504 anchors.
ASSIGNMENT = {
    "points": _CROWD._replace(title="The anchor points inside each object"),
    "overlaps": _CROWD._replace(title="The predictions that overlap each object"),
    "top-k": _CROWD._replace(title="Each object's best predictions, and each prediction's best object"),
    "fast-nms": _CROWD._replace(title="Fast-NMS by ProbIoU, 10 boxes per object", largest_batch=1000),
    "cost-matrix": Geometry("N×N cost matrix", ("kld", "probiou"), (500,), 2000),
}

GEOMETRY = {
    "pairwise": _MATRIX,
    "pairwise-quads": _MATRIX._replace(title="N×N exact IoU of quadrilaterals"),
    "pairwise-iof": _MATRIX._replace(title="N×N exact IoF"),
    "pairwise-3d": _MATRIX._replace(title="N×N exact IoU of 3D boxes"),
    "nms": _NMS,
    "nms-quads": _NMS._replace(title="NMS of quadrilaterals at IoU 0.5"),
    "score": Geometry(
        "AP at ten thresholds", ("sparse", "dense", "diagonal"), (25_870,), 10**6, "detections", 1
    ),
    **ASSIGNMENT,
}
