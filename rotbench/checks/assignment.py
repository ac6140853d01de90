"""Are pair lists, choices in groups, Fast-NMS and cost matrices right? Each against its whole matrix."""

from functools import partial
from typing import Any

import numpy as np
import shapely
import torch
from numpy.typing import NDArray

import rotloss
import rotref
from rotbench.boxes import crowds
from rotbench.boxes.families import family, generator
from rotbench.checks.evaluate import array
from rotbench.checks.findings import Finding, Kind
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.rule import TOLERANCES
from rotbench.losses.under_test import defaults
from rotloss import assignment
from rotloss.arguments import Backend
from rotref import assignment as reference

ROW = "assignment"
_SIDE = 128  # of the image, which then has 336 anchors


def _scene(settings: Settings, dtype: str) -> list[NDArray]:
    """Objects, anchor points, predictions and detections, in float64 but exact in `dtype`."""
    rng = generator(settings.seed, "assignment")
    objects = crowds.objects(rng, 9, _SIDE)
    parts = (
        objects,
        crowds.anchors(_SIDE)[:, :2],
        crowds.predictions(rng, _SIDE),
        crowds.detections(rng, objects, 3),
    )
    return [part.astype(dtype).astype(float) for part in parts]


def _expect(check: Check, name: str, right: NDArray, expected: NDArray, got: NDArray) -> None:
    check.pairs += right.size
    for at in map(tuple, np.argwhere(~right)[:1].tolist()):
        check.failures.append(
            Finding(
                Kind.WRONG_RESULT, str(expected[at]), str(got[at]), subject=f" at {list(at)}", function=name
            )
        )


def _expect_pairs(check: Check, name: str, pairs: Any, margin: NDArray, tolerance: float) -> None:
    """`margin` is positive for a pair that must be listed. Rounding decides one within `tolerance` of 0."""
    listed, cells = (
        np.zeros(margin.shape, bool),
        np.ravel_multi_index([x.tolist() for x in pairs], margin.shape),
    )
    listed.flat[cells] = True
    _expect(check, name, (listed == (margin > 0)) | (abs(margin) <= tolerance), margin > 0, listed)
    if (np.diff(cells) <= 0).any():
        check.failures.append(
            Finding(Kind.WRONG_RESULT, "each pair once, in order", str(cells), function=name)
        )


def check_reference(settings: Settings) -> Check:
    """The points inside boxes, against Shapely."""
    check, (objects, points, *_) = Check(ROW, Topic.REFERENCE), _scene(settings, "float64")
    polygons = shapely.polygons(rotref.box_corners(objects).reshape(-1, 4, 2))
    inside = shapely.intersects_xy(polygons[:, None], *points.T)
    _expect_pairs(check, "points_in_boxes", reference.points_in_boxes(objects, points), inside - 0.5, 0)
    return check


def _check_groups(check: Check, tensor: Any, settings: Settings) -> None:
    rng = generator(settings.seed, "groups")
    values, groups = rng.integers(-4, 5, 300) / 2, rng.integers(0, 60, 300)  # with many ties
    given = tensor(values), torch.tensor(groups, device=settings.device)
    for name, count in (("rank_in_groups", ()), ("best_in_groups", (64,))):
        got = getattr(assignment, name)(*given, *count)
        got = np.array([array(x) for x in got]) if count else array(got)
        expected = np.array(getattr(reference, name)(values, groups, *count))
        _expect(check, name, got == expected, expected, got)


def _check_fast_nms(check: Check, tensor: Any, boxes: NDArray, backend: Backend) -> None:
    scores = np.arange(len(boxes)) * 7.0 % 11
    likeness = {
        "iou": rotref.pairwise_skew_iou(boxes, boxes),
        "probiou": 1 - reference.cost_matrix(rotref.probiou_loss, boxes, boxes),
    }
    for metric, matrix in likeness.items():
        # In the widest gap near the middle, so that rounding decides no pair.
        values = np.unique([0.4, 0.8, *matrix[(matrix > 0.4) & (matrix < 0.8)]])
        threshold = float((values[1:] + values[:-1])[np.diff(values).argmax()] / 2)
        expected = reference.fast_nms(matrix, scores, threshold).tolist()
        got = assignment.fast_nms(tensor(boxes), tensor(scores), threshold, metric=metric, backend=backend)  # type: ignore[arg-type]
        check.pairs += matrix.size
        if got.tolist() != expected:
            check.failures.append(
                Finding(Kind.WRONG_RESULT, str(expected), str(got.tolist()), function="fast_nms")
            )


def _check_costs(check: Check, tensor: Any, backend: Backend, dtype: str, settings: Settings) -> None:
    """Every closed-form loss in float32. The launcher is the same in float64, so there one stands for all."""
    pred, target = (x.astype(float) for x in family("ordinary", 19, settings.seed, dtype=dtype))
    for name in rotloss.nn.FUNCTIONS if dtype == "float32" else ["kld"]:
        if "tsize" not in defaults(name):
            expected = reference.cost_matrix(getattr(rotref, f"{name}_loss"), pred[:11], target)
            got = array(rotloss.cost_matrix(name, tensor(pred[:11]), tensor(target), backend=backend))
            right = abs(got - expected) <= TOLERANCES[dtype].value * np.maximum(abs(expected), 1)
            _expect(check, f"cost_matrix of {name}", right, expected, got)


def check_kernels(backend: Backend, dtype: str, settings: Settings) -> Check:
    check, tolerance = Check(ROW, Topic.KERNEL, backend, dtype), TOLERANCES[dtype].value
    objects, points, predictions, detections = _scene(settings, dtype)
    tensor = partial(torch.tensor, dtype=getattr(torch, dtype), device=settings.device)

    pairs = assignment.points_in_boxes(tensor(objects), tensor(points), backend=backend)
    _expect_pairs(check, "points_in_boxes", pairs, reference.depth_in_boxes(objects, points), tolerance)

    *overlapping, values = assignment.overlapping_pairs(
        tensor(objects), tensor(predictions), 0.02, backend=backend
    )
    exact = rotref.pairwise_skew_iou(objects, predictions)
    _expect_pairs(check, "overlapping_pairs", overlapping, exact - 0.02, tolerance)
    expected, got = exact[tuple(x.tolist() for x in overlapping)], array(values)
    _expect(check, "the IoU of overlapping_pairs", abs(got - expected) <= tolerance, expected, got)

    _check_groups(check, tensor, settings)
    _check_fast_nms(check, tensor, detections, backend)
    _check_costs(check, tensor, backend, dtype, settings)
    return check


def launch_all() -> None:
    """Asks Triton for each kind of kernel that the row stands for."""
    box = torch.ones(64, 5)
    assignment.points_in_boxes(torch.ones(64, 8), box[:, :2], backend="triton")
    assignment.overlapping_pairs(box, box, backend="triton")
    assignment.fast_nms(box, box[:, 0], 0.5, metric="probiou", backend="triton")
    rotloss.cost_matrix("kld", box, box, backend="triton")
