"""Is the geometry right? Exact IoU against the Shapely oracle, corner order and NMS against plain loops."""

import numpy as np
import torch

import rotloss
import rotref
from rotbench.boxes.families import boxes, generator
from rotbench.checks.evaluate import Batch, Outcome, array, draw, evaluator
from rotbench.checks.records import Check, Failure, Settings
from rotbench.checks.rule import TOLERANCES, Tolerance, compare, exemption, written
from rotbench.losses.under_test import built_in
from rotloss.arguments import Backend

NAME = "geometry"
_SIDE = 45  # of the N×M matrices, so that their last vectors are part full


def _oracle(batch: Batch) -> Outcome:
    return Outcome(rotref.skew_iou(batch.pred, batch.target), None)


def _fewer(settings: Settings, dtype: str) -> Batch:
    return draw(built_in("skew_iou"), settings, dtype).take(slice(None, None, 3))


def check_oracle(settings: Settings) -> Check:
    """Two algorithms that share nothing: Shapely's overlay, and the reference's clipping."""
    clipped = evaluator(lambda a, b, _: 1 - rotref.skew_iou_loss(a, b, xp=torch), gradient=False)
    exempt = exemption(built_in("skew_iou"))
    return compare(Check(NAME, "reference"), clipped, _oracle, _fewer(settings, "float64"), exempt)


def _check_matrix(check: Check, batch: Batch, backend: Backend, device: str, tolerance: Tolerance) -> None:
    rows = np.linspace(0, len(batch.pred) - 1, _SIDE).astype(int)
    a, b = batch.pred[rows], batch.target[rows[:-2]]
    got = array(
        rotloss.pairwise_skew_iou(
            torch.tensor(a, device=device), torch.tensor(b, device=device), backend=backend
        )
    )
    expected = rotref.pairwise_skew_iou(a, b)
    check.pairs += got.size
    for i, j in np.argwhere(~(abs(got - expected) <= tolerance.value))[:1]:
        pair = Batch.of(a[[i]], b[[j]])
        check.failures.append(
            pair.failure(0, "pairwise_skew_iou is wrong", written(expected[i, j]), written(got[i, j]))
        )


def _check_order(check: Check, backend: Backend, dtype: str, settings: Settings) -> None:
    """On a small lattice, ties, triangles and dents are common."""
    quads = generator(settings.seed, "lattice").integers(0, 5, (settings.pairs, 8)).astype(dtype)
    got = array(rotloss.order_corners(torch.tensor(quads, device=settings.device), backend=backend))
    expected = rotref.order_corners(quads)
    check.pairs += len(quads)
    for i in np.flatnonzero((got != expected).any(1))[:1]:
        check.failures.append(
            Failure("order_corners is wrong", written(expected[[i]]), written(got[[i]]), quads[i].tolist())
        )


def _check_suppression(check: Check, backend: Backend, dtype: str, settings: Settings) -> None:
    rng = generator(settings.seed, "nms")
    crowd, scores = (boxes(rng, 100) * [0.2, 0.2, 1, 1, 1]).astype(dtype), rng.random(100)
    expected = rotref.nms(crowd, scores, 0.2).tolist()
    found, ranks = (torch.tensor(x, device=settings.device) for x in (crowd, scores))
    got = rotloss.nms(found, ranks, 0.2, backend=backend).tolist()
    if got != expected:
        check.failures.append(Failure("nms keeps the wrong boxes", str(expected), str(got)))


def check_geometry(backend: Backend, dtype: str, settings: Settings) -> Check:
    check, batch = Check(NAME, f"{backend} {dtype}"), _fewer(settings, dtype)
    rowwise = evaluator(
        lambda a, b, _: rotloss.skew_iou(a, b, backend=backend), settings.device, gradient=False
    )
    compare(check, rowwise, _oracle, batch, exemption(built_in("skew_iou")))
    _check_matrix(check, batch, backend, settings.device, TOLERANCES[dtype])
    _check_order(check, backend, dtype, settings)
    _check_suppression(check, backend, dtype, settings)
    return check
