"""Is a kernel right? Kernels against their references, and our references against differences."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

import rotref
from rotbench.boxes.families import Boxes, family, generator
from rotbench.checks import fused
from rotbench.checks.columns import check_column_weights, weights_columns
from rotbench.checks.differences import check_gradient
from rotbench.checks.evaluate import (
    Batch,
    Evaluate,
    draw,
    evaluator,
    implementation,
    reference,
    reference_rows,
    remembered,
)
from rotbench.checks.findings import Finding, Kind
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.reference import reference_of
from rotbench.checks.rule import TOLERANCES, compare, exemption, require_finite, require_rest
from rotbench.checks.weights import anchored_pairs, check_weights
from rotbench.errors import InputError
from rotbench.losses.under_test import LossUnderTest
from rotloss.arguments import Backend


def _check_sum(
    check: Check, loss: LossUnderTest, batch: Batch, each: NDArray, backend: str, device: str
) -> None:
    def total(pred: torch.Tensor, target: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return loss.on_backend(pred, target, anchor=anchor, reduction="sum", backend=backend)[None]

    (got,) = evaluator(total, device, gradient=False)(batch).value
    if abs(got - each.sum()) > 1e-5 * abs(each).sum() or np.isnan(got) != np.isnan(each.sum()):
        check.failures.append(Finding(Kind.CHANGES, str(each.sum()), str(got), subject="its sum is wrong"))


def _quads(settings: Settings, dtype: str) -> Batch:
    rng = generator(settings.seed, "quads")
    pred, target = (rotref.box_corners(box) for box in family("ordinary", settings.pairs, settings.seed))
    pred = np.where(rng.random((len(pred), 1)) < 0.5, pred, np.roll(pred, 2, axis=1))
    return Batch.of(pred + rng.normal(size=pred.shape), target + rng.normal(size=pred.shape), "quads").astype(
        dtype
    )


def check_kernel(
    loss: LossUnderTest, backend: Backend, dtype: str, settings: Settings, whole_call: bool = True
) -> Check:
    """Of one of our losses, or of a fused one, whose reference is its own function."""
    check, device = Check(loss.label, Topic.KERNEL, backend, dtype), settings.device
    try:
        truth = reference_of(loss, device)
    except InputError:
        return replace(check, skipped="the function itself fails on ordinary pairs")
    exempt, batch = exemption(loss), draw(loss, settings, dtype)
    tolerance = TOLERANCES[min(dtype, truth.dtype)]
    noise = fused.own_rounding(truth, dtype, device) if loss.original else None
    tested = remembered(implementation(loss, device, backend))

    def judge(evaluate: Evaluate, batch: Batch) -> None:
        if not check.failures:  # one fault would fail all that follows too
            compare(check, evaluate, truth.truth, batch, exempt, tolerance, noise=noise)

    def halved(pred: torch.Tensor, target: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        weight = torch.full_like(pred[:, 0], 0.5)
        return 2 * loss.on_backend(
            pred, target, anchor=anchor, weight=weight, reduction="none", backend=backend
        )

    judge(tested, batch)
    if loss.declared.get("stationary") and not check.failures:
        require_rest(check, tested, batch, exempt, tolerance)
    if loss.original and not check.failures:
        fused.check_keeps_nan(check, tested, truth, batch)
    if whole_call:
        values = remembered(implementation(loss, device, backend, gradient=False))
        weighted = remembered(evaluator(halved, device))
        sample, anchored = batch.take(slice(None, None, 7)), anchored_pairs(settings, dtype)
        judge(values, sample)
        judge(weighted, anchored)
        if loss.record and loss.record.corners:
            judge(tested, _quads(settings, dtype))
        if weights_columns(loss) and not check.failures:
            has_corners = loss.record and loss.record.corners
            check_column_weights(
                check, loss, _quads(settings, dtype) if has_corners else anchored, backend, device
            )
        if not check.failures:
            check_weights(check, loss, settings, dtype, backend)
            _check_sum(check, loss, sample, values(sample).value, backend, device)
    for failure in check.failures if loss.original else ():
        failure.blame = fused.THEIRS if failure.kind is Kind.REFERENCE_RAISED else fused.OURS
    return check


def check_reference(loss: LossUnderTest, settings: Settings) -> Check:
    """The NumPy reference is finite, and autograd through it gives the slope of its value."""
    rows = reference_rows(loss)

    def values(moved: Batch, held: Boxes) -> NDArray[np.float64]:
        parts = (slice(start, start + rows) for start in range(0, len(held), rows))
        return np.concatenate(
            [loss.reference(moved.pred[part], moved.target[part], held=held[part]) for part in parts]
        )

    check, truth = Check(loss.label, Topic.REFERENCE), reference(loss)
    require_finite(check, truth, draw(loss, settings, "float32").astype("float64"))
    fewer = replace(settings, pairs=max(1, settings.pairs // 10))
    batch = draw(loss, fewer, "float64")
    if loss.tsize and loss.tsize > 100:  # eleven evaluations of a large grid are slow
        batch = batch.take(slice(None, None, 4))
    return check_gradient(check, truth, values, batch, settings.seed)
