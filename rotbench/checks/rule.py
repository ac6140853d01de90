"""The one rule by which every pair is judged.

An error may be a tolerance, plus 4 times the most that the float64 truth moves when one predicted
number is nudged by about its rounding. That covers kinks and ill-conditioned pairs, and no others.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotbench.checks.evaluate import Batch, Evaluate, LossRaised, Outcome, aspect_limit
from rotbench.checks.records import Check, Failure
from rotbench.losses.under_test import LossUnderTest


class Tolerance(NamedTuple):
    value: float
    gradient: float
    nudge: float


TOLERANCES = {"float32": Tolerance(1e-4, 1e-3, 2.0**-22), "float64": Tolerance(1e-9, 1e-7, 1e-12)}
FAINT_OVERLAP = -math.log(1e-5)
# Given the true values: which pairs need only be finite, (N, 2) for value and gradient.
Exempt = Callable[[Batch, NDArray], NDArray[np.bool_]]


def scales(batch: Batch) -> NDArray[np.float64]:
    """A like change of each predicted number. A gradient times these has no unit."""
    pred, target, *_ = batch.astype(np.float64)
    if pred.shape[1] == 8:
        return np.repeat(np.ptp(target.reshape(-1, 4, 2), axis=1).max(1, keepdims=True), 8, axis=1)
    short, long = np.sort(abs(target[:, 2:4]), axis=1).T
    slender = np.divide(short, long, out=np.ones(len(short)), where=long > 0)
    return np.column_stack([short, short, abs(pred[:, 2:4]), slender])


def norm(gradient: NDArray, scale: NDArray) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.linalg.norm(gradient * scale, axis=-1)


def centred(batch: Batch) -> Batch:
    """With the target at the origin."""
    origin = np.tile(batch.target[:, :2], 4) if batch.target.shape[1] == 8 else batch.target * [1, 1, 0, 0, 0]
    origin = origin.astype(batch.target.dtype)
    return batch._replace(pred=batch.pred - origin, target=batch.target - origin)


def _movement(truth: Evaluate, batch: Batch, nudge: float) -> NDArray[np.float64]:
    """(N, 2): how far value and gradient move under the nudges."""
    pred, target, *_ = batch = centred(batch.astype(np.float64))
    count, width = pred.shape
    if width == 8:
        sizes = np.repeat(abs(np.hstack([pred, target])).max(1, keepdims=True), 8, axis=1)
    else:
        extent = abs(np.hstack([pred[:, :4], target[:, 2:4]])).max(1)
        sizes = np.column_stack([extent, extent, pred[:, 2:4], np.maximum(1, abs(pred[:, 4] - target[:, 4]))])
    steps = np.vstack([np.zeros(width), np.eye(width), -np.eye(width)])[:, None] * sizes * nudge
    moved = batch._replace(held=pred).take(np.tile(np.arange(count), len(steps)))
    moved = moved._replace(pred=(pred + steps).reshape(-1, width))
    value, gradient = truth(moved)
    value = value.reshape(-1, count)
    gradient = np.zeros(steps.shape) if gradient is None else gradient.reshape(steps.shape)
    moves = np.stack([abs(value - value[0]), norm(gradient - gradient[0], scales(batch))], axis=-1)
    return np.fmax.reduce(moves, axis=0)


def exemption(loss: LossUnderTest) -> Exempt:
    """Zero sides, aspects past the limit, and the logarithm of next to no overlap need only be finite."""

    def exempt(batch: Batch, value: NDArray) -> NDArray[np.bool_]:
        if batch.pred.shape[1] == 8:
            return np.zeros((len(value), 2), bool)
        sides = np.sort(abs(np.stack([batch.pred[:, 2:4], batch.target[:, 2:4]])))
        thin = (sides[..., 0] * (aspect_limit(loss) * 1.001) <= sides[..., 1]).any(0)
        faint, touching = value > FAINT_OVERLAP, batch.family == "shared edge"
        if loss.record:
            faint = steep = faint & loss.record.on_log_iou(loss.parameters)
        else:  # where boxes just touch, a user's logarithm or root of IoU has no digits to compare
            faint, steep = faint & touching, touching
        always = thin | (loss.parameters.get("k", 0) > 100)
        return np.column_stack([always | faint, always | steep])

    return exempt


class _Verdicts(NamedTuple):
    got: Outcome
    expected: Outcome
    shares: NDArray[np.float64]  # (N, 2): the error of value and of gradient, over what is allowed
    nudged: NDArray[np.bool_]
    errors: NDArray[np.float64]  # (N, 2): absolute for the value, relative for the gradient


def finite(outcome: Outcome) -> NDArray[np.bool_]:
    """(N, 2): of value and of gradient."""
    gradient = np.zeros((len(outcome.value), 1)) if outcome.gradient is None else outcome.gradient
    return np.column_stack([np.isfinite(outcome.value), np.isfinite(gradient).all(1)])


def _judge(
    tested: Evaluate, truth: Evaluate, batch: Batch, tolerance: Tolerance, exempt: Exempt
) -> _Verdicts:
    got, expected, scale = tested(batch), truth(batch), scales(batch)
    errors, allowed = np.zeros((len(scale), 2)), np.ones((len(scale), 2))
    with np.errstate(invalid="ignore", over="ignore"):
        errors[:, 0] = abs(got.value - expected.value)
        allowed[:, 0] = tolerance.value * np.maximum(1, abs(expected.value))
        if got.gradient is not None and expected.gradient is not None:
            errors[:, 1] = norm(got.gradient - expected.gradient, scale)
            allowed[:, 1] = tolerance.gradient * np.maximum(0.01, norm(expected.gradient, scale))
        errors[exempt(batch, expected.value)] = 0
        sizes = np.column_stack([errors[:, 0], errors[:, 1] / allowed[:, 1] * tolerance.gradient])
        nudged = np.asarray((errors > allowed).any(1))
        # Nudges cost eleven evaluations, so only the pairs that could be the worst get them.
        close = np.asarray((errors > allowed / 4).any(1))
        if close.any():
            allowed[close] += 4 * np.nan_to_num(_movement(truth, batch.take(close), tolerance.nudge))
        # Where the truth is itself not finite there is nothing to compare with; finiteness is checked apart.
        shares = np.where(finite(expected), np.where(finite(got), errors / allowed, np.inf), 0)
    return _Verdicts(got, expected, shares, nudged & (shares <= 1).all(1), sizes)


def smallest(batch: Batch, failed: NDArray[np.bool_], fails: Callable[[Batch], NDArray[np.bool_]]) -> Batch:
    """The failing pair with the least numbers, moved to the origin and rounded while it still fails."""
    rows = np.flatnonzero(failed)
    ordinary = rows[batch.family[rows] == "ordinary"]
    rows = ordinary if len(ordinary) else rows
    pair = batch.take(rows[[abs(np.hstack([batch.pred[rows], batch.target[rows]])).max(1).argmin()]])
    for digits in (1, 2, 3, 5):
        for start in (centred(pair), pair):
            simpler = start._replace(pred=start.pred.round(digits), target=start.target.round(digits))
            with suppress(LossRaised):
                if (np.sign(simpler.pred[:, 2:4]) == np.sign(pair.pred[:, 2:4])).all() and fails(simpler)[0]:
                    return simpler
    return pair


def written(numbers: NDArray | None) -> str:
    assert numbers is not None
    text = ", ".join(f"{number:.9g}" for number in np.ravel(numbers))
    return f"[{text}]" if np.ndim(numbers) > 1 else text


def counted(failure: Failure, batch: Batch, failed: NDArray[np.bool_]) -> Failure:
    failure.families = dict(Counter(batch.family[failed].tolist()))
    return failure


def compare(
    check: Check,
    tested: Evaluate,
    truth: Evaluate,
    batch: Batch,
    exempt: Exempt,
    tolerance: Tolerance | None = None,
) -> Check:
    """Judge every pair, and add the outcome to `check`."""
    tolerance = tolerance or TOLERANCES[batch.pred.dtype.name]
    try:
        verdicts = _judge(tested, truth, batch, tolerance, exempt)
    except LossRaised as raised:
        check.failures.append(raised.failure)
        return check
    check.absorb(Check("", "", len(batch.pred), int(verdicts.nudged.sum()), float(verdicts.shares.max())))
    for column, name in enumerate(("value", "gradient")):
        failed = verdicts.shares[:, column] > 1
        if not failed.any():
            continue

        def fails(pair: Batch, column: int = column) -> NDArray[np.bool_]:
            return _judge(tested, truth, pair, tolerance, exempt).shares[:, column] > 1

        pair = smallest(batch, failed, fails)
        alone = fails(pair)[0]
        rows = slice(1) if alone else np.flatnonzero(failed)[:1]
        shown = _judge(tested, truth, pair, tolerance, exempt) if alone else verdicts
        expected, got = (
            written(np.asarray(outcome[column])[rows]) for outcome in (shown.expected, shown.got)
        )
        failure = (pair if alone else batch.take(rows)).failure(0, f"wrong {name}", expected, got)
        failure.hint = (
            "" if alone else "On its own this pair is right, so the result depends on the rest of the batch."
        )
        counted(failure, batch, failed)
        failure.errors = {
            name: float(verdicts.errors[failed & (batch.family == name), column].max())
            for name in failure.families
        }
        check.failures.append(failure)
    return check


def require_finite(check: Check, evaluate: Evaluate, batch: Batch) -> Check:
    """Add to `check` a failure for values, and one for gradients, that are NaN or infinite."""
    outcome = evaluate(batch)
    for column, name in enumerate(("value", "gradient")):
        failed = ~finite(outcome)[:, column]
        if failed.any():

            def fails(pair: Batch, column: int = column) -> NDArray[np.bool_]:
                return ~finite(evaluate(pair))[:, column]

            pair = smallest(batch, failed, fails)
            got = (
                written(evaluate(pair)[column])
                if fails(pair)[0]
                else "NaN or infinity, but only within its batch"
            )
            what = f"its {batch.pred.dtype.name} {name} is not finite"
            check.failures.append(counted(pair.failure(0, what, "finite numbers", got), batch, failed))
    return check
