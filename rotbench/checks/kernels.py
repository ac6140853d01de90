"""Compare kernels with their references, and the built-in references with finite differences."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import rotref
from rotbench.boxes.families import Boxes, boxes, family, generator
from rotbench.checks import fused
from rotbench.checks.consistency import check_scenarios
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
from rotbench.checks.findings import Kind, Quantity
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.reference import Reference, reference_of
from rotbench.checks.rule import (
    TOLERANCES,
    check_zero_gradient_at_match,
    compare,
    exemption,
    require_finite,
    written,
)
from rotbench.errors import InputError
from rotbench.losses.loss import Loss
from rotloss.arguments import Backend

_OF_THE_FUNCTION = (Kind.REFERENCE_RAISED, Kind.UNREPEATABLE, Kind.GLOBAL_STATE)
_COLUMN_WEIGHTS = (0.5, 2, 1, 3, 0, 1.5, 0, 4)


def _anchored(settings: Settings, dtype: str) -> Batch:
    batch = Batch.of(*family("ordinary", 74, settings.seed), "with anchors")
    return batch._replace(anchor=boxes(generator(settings.seed, "anchors"), 74)).astype(dtype)


def _quads(settings: Settings, dtype: str) -> Batch:
    rng = generator(settings.seed, "quads")
    pred, target = (rotref.box_corners(box) for box in family("ordinary", settings.pairs, settings.seed))
    pred = np.where(rng.random((len(pred), 1)) < 0.5, pred, np.roll(pred, 2, axis=1))
    return Batch.of(pred + rng.normal(size=pred.shape), target + rng.normal(size=pred.shape), "quads").astype(
        dtype
    )


def _check_column_weights(check: Check, loss: Loss, batch: Batch) -> None:
    """Compare the kernel with its reference, with a different weight for each column."""

    def weights(pred: Tensor) -> Tensor:
        return pred.new_tensor(_COLUMN_WEIGHTS[: pred.shape[1]]).expand_as(pred)

    kernel = evaluator(lambda p, t, a: loss(p, t, a, weight=weights(p), backend=check.backend), loss.device)
    truth = evaluator(lambda p, t, a: loss.reference(p, t, anchor=a, column_weight=weights(p), xp=torch))
    compare(check, kernel, lambda pairs: truth(pairs.astype("float64")), batch, exemption(loss))


def _check_target_gradient(check: Check, loss: Loss, batch: Batch) -> None:
    """Compare the gradient of the target, which the evaluators take for their first box."""
    kernel = evaluator(lambda t, p, a: loss(p, t, a, backend=check.backend), loss.device)
    truth = evaluator(lambda t, p, a: loss.reference(p, t, anchor=a, xp=torch))
    known = len(check.failures)
    compare(check, kernel, lambda pairs: truth(pairs.astype("float64")), batch, exemption(loss))
    for failure in check.failures[known:]:
        failure.pred, failure.target = failure.target, failure.pred
        failure.hint = "This is the gradient of the target."


def _check_extremes(check: Check, tested: Evaluate, settings: Settings) -> None:
    """Check that finite numbers give finite results, and that NaN or infinity gives NaN for a GradScaler."""
    rng, largest = generator(settings.seed, "extremes"), np.log10(np.finfo(check.dtype).max)
    numbers = rng.choice([-1, 1], (2, 90, 5)) * 10 ** rng.uniform(-largest, largest - 0.01, (2, 90, 5))
    numbers[:, 60:] = family("ordinary", 30, settings.seed)
    rows = np.arange(30)
    numbers[rows % 2, 60 + rows, rows // 2 % 5] = np.repeat([np.nan, np.inf, -np.inf], 10)
    batch = Batch.of(numbers[0], numbers[1], "extreme").astype(check.dtype)
    outcome, proper = tested(batch), np.arange(90) < 60
    for quantity in Quantity:
        got = np.asarray(outcome[quantity])
        columns = got.reshape(90, -1)
        wrong = np.where(proper, ~np.isfinite(columns).all(1), ~np.isnan(columns).all(1))
        for row in np.flatnonzero(wrong)[:1]:
            kind, expected = (
                (Kind.NOT_FINITE, "finite numbers") if proper[row] else (Kind.SWALLOWS_NAN, "nan")
            )
            check.failures.append(batch.failure(row, kind, expected, written(got[[row]]), quantity=quantity))


def _parts(
    check: Check, loss: Loss, truth: Reference, settings: Settings, brief: bool
) -> Iterator[Callable[[], object]]:
    """Yield the parts of a kernel's check, each of which adds its results to `check`."""
    backend, dtype = check.backend, check.dtype
    exempt, batch = exemption(loss, own_reference=loss.has_reference), draw(loss, settings, dtype)
    tolerance = TOLERANCES[min(dtype, truth.dtype)]
    noise = None if loss.has_reference else fused.own_rounding(truth, dtype)
    tested = remembered(implementation(loss, backend))

    def judge(evaluate: Evaluate, pairs: Batch) -> None:
        compare(check, evaluate, truth.truth, pairs, exempt, tolerance, noise=noise)

    yield lambda: judge(tested, batch)
    if loss.declared.get("stationary"):
        yield lambda: check_zero_gradient_at_match(check, tested, batch, exempt, tolerance)
    if loss.has_reference:
        yield lambda: _check_extremes(check, tested, settings)
    else:
        yield lambda: fused.check_keeps_nan(check, tested, truth, batch)
    if brief:
        return
    yield lambda: judge(implementation(loss, backend, gradient=False), batch.take(slice(None, None, 7)))
    yield lambda: judge(tested, _anchored(settings, dtype))
    if loss.takes_quads:
        yield lambda: judge(tested, _quads(settings, dtype))
    if loss.has_reference and not loss.tsize:  # A loss on a grid of pixels gives the target no gradient.
        yield lambda: _check_target_gradient(check, loss, _anchored(settings, dtype))
    if loss.weights_columns:
        yield lambda: _check_column_weights(
            check, loss, (_quads if loss.takes_quads else _anchored)(settings, dtype)
        )
    topics = (Topic.CALLS, Topic.WEIGHTS) if loss.applies_weights else (Topic.CALLS,)
    yield lambda: check_scenarios(check, loss, settings, topics, dtype, backend, tolerance)


def check_kernel(loss: Loss, backend: Backend, dtype: str, settings: Settings, brief: bool = False) -> Check:
    """Compare a kernel with its reference, which for a fused loss is its own function."""
    check = Check(loss.label, Topic.KERNEL, backend, dtype)
    try:
        truth = reference_of(loss)
    except InputError:
        return replace(check, skipped="the function itself fails on ordinary pairs")
    for part in _parts(check, loss, truth, settings, brief):
        if not check.failures:  # one fault would fail all that follows too
            part()
    for failure in check.failures:
        failure.blame = loss.function_blame if failure.kind in _OF_THE_FUNCTION else loss.kernel_blame
    return check


def check_reference(loss: Loss, settings: Settings) -> Check:
    """Check that the reference is finite, and that its autograd gradient matches finite differences."""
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
