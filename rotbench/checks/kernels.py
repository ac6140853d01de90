"""Is a kernel right? Our own losses against their references, and the references against differences."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

import rotref
from rotbench.boxes.families import Boxes, boxes, family, generator
from rotbench.checks.differences import check_gradient
from rotbench.checks.evaluate import Batch, array, draw, evaluator, implementation, reference, reference_rows
from rotbench.checks.records import Check, Failure, Settings
from rotbench.checks.rule import TOLERANCES, compare, exemption, require_finite
from rotbench.losses.under_test import LossUnderTest

_RAGGED = 37  # rows: whole vectors and a part of one, and less than any block


def _anchored(settings: Settings, dtype: str, count: int) -> Batch:
    rng = generator(settings.seed, "anchors")
    batch = Batch.of(*family("ordinary", count, settings.seed), "with anchors and weights")
    return batch._replace(anchor=boxes(rng, count)).astype(dtype)


def _check_weighted(check: Check, loss: LossUnderTest, backend: str, dtype: str, settings: Settings) -> None:
    """The rest of the call: anchors, weights, dead rows full of NaN, the mean, and a ragged end."""
    batch = _anchored(settings, dtype, 2 * _RAGGED)
    weights = generator(settings.seed, "weights").choice([0.0, 0.5, 1.0, 2.0], len(batch.pred))
    weights[_RAGGED - 1 :] = 1  # live rows lie beyond the end, for a kernel that reads too far

    def call(
        pred: torch.Tensor, target: torch.Tensor, anchor: torch.Tensor, weight: torch.Tensor, reduction: str
    ) -> torch.Tensor:
        keywords = {"anchor": anchor, "weight": weight, "reduction": reduction, "backend": backend}
        return loss.function(pred, target, **keywords, **loss.parameters)

    def halved(pred: torch.Tensor, target: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return 2 * call(pred, target, anchor, torch.full_like(pred[:, 0], 0.5), "none")

    truth = reference(loss)
    compare(check, evaluator(halved, settings.device), truth, batch, exemption(loss))

    spoiled = np.where(weights[:, None] == 0, np.nan, batch.pred).astype(dtype)
    start, target, anchor, weight = [
        torch.tensor(x, device=settings.device)[:_RAGGED]
        for x in (spoiled, batch.target, batch.anchor, weights.astype(dtype))
    ]
    results = {}
    for reduction in ("none", "mean"):
        pred = start.detach().requires_grad_()
        value = call(pred, target, anchor, weight, reduction).sum()
        results[reduction] = array(value), array(torch.autograd.grad(value, pred)[0])
    dead = weights[:_RAGGED] == 0
    expected = (truth(batch).value * weights)[:_RAGGED].mean()
    mean, gradient = results["mean"]
    plain = torch.tensor(batch.pred, device=settings.device)[:_RAGGED].requires_grad_()
    total, each = (
        array(loss.function(plain, target, reduction=name, backend=backend, **loss.parameters))
        for name in ("sum", "none")
    )
    problems = {
        "the plain sum": (np.isclose(total, each.sum(), rtol=1e-5, atol=0), each.sum(), total),
        "the weighted mean": (
            abs(mean - expected) <= 10 * TOLERANCES[dtype].value * max(1, abs(expected)),
            expected,
            mean,
        ),
        "the mean's gradient": (
            np.allclose(gradient * _RAGGED, results["none"][1], rtol=1e-5, atol=1e-20),
            results["none"][1][-1] / _RAGGED,
            gradient[-1],
        ),
        "the gradient of rows with no weight": (
            not gradient[dead].any(),
            0,
            abs(gradient[dead]).max(initial=0),
        ),
    }
    for name, (right, wanted, got) in problems.items():
        if not right and not check.failures:  # a wrong pair says more than a wrong mean
            check.failures.append(Failure(f"{name} is wrong on {_RAGGED} rows", str(wanted), str(got)))


def _quads(settings: Settings, dtype: str) -> Batch:
    rng = generator(settings.seed, "quads")
    pred, target = (rotref.box_corners(box) for box in family("ordinary", settings.pairs, settings.seed))
    pred = np.where(rng.random((len(pred), 1)) < 0.5, pred, np.roll(pred, 2, axis=1))
    return Batch.of(pred + rng.normal(size=pred.shape), target + rng.normal(size=pred.shape), "quads").astype(
        dtype
    )


def check_kernel(
    loss: LossUnderTest, backend: str, dtype: str, settings: Settings, whole_call: bool = True
) -> Check:
    check = Check(loss.label, f"{backend} {dtype}")
    truth, exempt, batch = reference(loss), exemption(loss), draw(loss, settings, dtype)
    tested = implementation(loss, settings.device, backend)
    compare(check, tested, truth, batch, exempt)
    if whole_call and not check.failures:
        value_only = implementation(loss, settings.device, backend, gradient=False)
        compare(check, value_only, truth, batch.take(slice(None, None, 7)), exempt)
        _check_weighted(check, loss, backend, dtype, settings)
        if loss.record and loss.record.corners:
            compare(check, tested, truth, _quads(settings, dtype), exempt)
    return check


def check_reference(loss: LossUnderTest, settings: Settings) -> Check:
    """The NumPy reference is finite, and autograd through it gives the slope of its value."""
    rows = reference_rows(loss)

    def values(moved: Batch, held: Boxes) -> NDArray[np.float64]:
        parts = (slice(start, start + rows) for start in range(0, len(held), rows))
        return np.concatenate(
            [loss.reference(moved.pred[part], moved.target[part], held=held[part]) for part in parts]
        )

    check, truth = Check(loss.label, "reference"), reference(loss)
    require_finite(check, truth, draw(loss, settings, "float32").astype("float64"))
    fewer = replace(settings, pairs=max(1, settings.pairs // 10))
    batch = draw(loss, fewer, "float64")
    if loss.tsize and loss.tsize > 100:  # eleven evaluations of a large grid are slow
        batch = batch.take(slice(None, None, 4))
    return check_gradient(check, truth, values, batch, settings.seed)
