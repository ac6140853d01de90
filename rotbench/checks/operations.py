"""The operations that `verify` compares with their references in full, on small and awkward inputs."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import shapely
import torch
from numpy.typing import NDArray
from torch import Tensor

import rotloss
import rotref
from rotbench.boxes import crowds, shapes
from rotbench.boxes.families import boxes, family, generator
from rotbench.checks.findings import Finding, Kind
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.rule import TOLERANCES
from rotbench.losses.loss import defaults
from rotbench.operations import assignment, geometry
from rotbench.operations.operation import Operation, equal
from rotloss import assignment as library
from rotloss.arguments import Backend
from rotref import assignment as reference

ASSIGNMENT = "assignment"  # its row in the table
_SIDE = 128  # of the image, which then has 336 anchors
ToTensor = Callable[[NDArray], Tensor]


def _nms(width: int, tensor: ToTensor, backend: Backend, seed: int) -> Operation:
    rng = generator(seed, "nms")
    crowd: NDArray = boxes(rng, 100) * [0.2, 0.2, 1, 1, 1]
    if width == 8:  # a third of them are dented or crossed
        crowd = shapes.as_quadrilaterals(rng, crowd)
        crowd[::3, :2] += (crowd[::3, 4:6] - crowd[::3, :2]) * rng.uniform(0.5, 1.5, (34, 2))
    return geometry.nms(tensor(crowd), tensor(rng.random(100)), 0.2, backend)


def _assignment(tensor: ToTensor, backend: Backend, dtype: str, seed: int) -> Iterator[Operation]:
    rng = generator(seed, "assignment")
    objects = crowds.objects(rng, 9, _SIDE)
    yield assignment.points_in_boxes(tensor(objects), tensor(crowds.anchors(_SIDE)[:, :2]), backend)
    yield assignment.overlapping_pairs(tensor(objects), tensor(crowds.predictions(rng, _SIDE)), 0.02, backend)
    detections = tensor(crowds.detections(rng, objects, 3))
    for metric, threshold in (("iou", 0.6), ("probiou", 0.8)):  # the scores have ties
        yield geometry.fast_nms(
            detections, tensor(np.arange(len(detections)) * 7.0 % 11), threshold, metric, backend
        )
    values, groups = tensor(rng.integers(-4, 5, 300) / 2), tensor(rng.integers(0, 60, 300)).long()
    yield assignment.rank_in_groups(values, groups)
    yield assignment.best_in_groups(values, groups, 64)
    pred, target = map(tensor, family("ordinary", 19, seed))
    # The launcher is the same for every loss, so in float64 one loss stands for all.
    for name in rotloss.nn.FUNCTIONS if dtype == "float32" else ["kld"]:
        if "tsize" not in defaults(name):
            yield assignment.cost_matrix(name, pred[:11], target, backend)


def _operations(row: str, backend: Backend, dtype: str, settings: Settings) -> Iterator[Operation]:
    tensor = partial(torch.tensor, dtype=getattr(torch, dtype), device=settings.device)
    if row == ASSIGNMENT:
        yield from _assignment(tensor, backend, dtype, settings.seed)
    elif row == "geometry":
        yield _nms(5, tensor, backend, settings.seed)
    elif row == "quadrilaterals":
        yield _nms(8, tensor, backend, settings.seed)
        # On a small lattice, ties, triangles and dents are common.
        lattice = generator(settings.seed, "lattice").integers(0, 5, (settings.pairs, 8))
        yield geometry.order_corners(tensor(lattice), backend)


def _add(check: Check, operation: Operation, tolerance: float) -> None:
    compared, wrong = operation.check(tolerance)
    check.pairs += compared
    if wrong:
        place = f" at {wrong.place}"
        check.failures.append(
            Finding(Kind.WRONG_RESULT, wrong.expected, wrong.got, subject=place, function=operation.name)
        )


def check_operations(check: Check, settings: Settings) -> Check:
    """Add the operations of the check's row, on its backend and in its dtype."""
    assert check.backend
    for operation in _operations(check.loss, check.backend, check.dtype, settings):
        _add(check, operation, TOLERANCES[check.dtype].value)
    return check


def check_assignment_reference(settings: Settings) -> Check:
    """Compare the reference's points inside boxes with Shapely's."""
    objects = crowds.objects(generator(settings.seed, "assignment"), 9, _SIDE)
    points = crowds.anchors(_SIDE)[:, :2]
    polygons = shapely.polygons(rotref.box_corners(objects).reshape(-1, 4, 2))
    expected = shapely.intersects_xy(polygons[:, None], *points.T)

    def inside() -> NDArray[np.bool_]:
        matrix = np.zeros_like(expected)
        matrix[reference.points_in_boxes(objects, points)] = True
        return matrix

    check = Check(ASSIGNMENT, Topic.REFERENCE)
    _add(check, Operation("points_in_boxes", inside, lambda got, *_: [equal(expected, got)]), 0)
    return check


def launch_assignment() -> None:
    """Ask Triton for each kind of kernel that the row stands for."""
    box = torch.ones(64, 5)
    library.points_in_boxes(torch.ones(64, 8), box[:, :2], backend="triton")
    library.overlapping_pairs(box, box, backend="triton")
    library.fast_nms(box, box[:, 0], 0.5, metric="probiou", backend="triton")
    rotloss.cost_matrix("kld", box, box, backend="triton")
