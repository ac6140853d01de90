"""Compare a gradient with central differences."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import Boxes, generator, jittered
from rotbench.checks.evaluate import Batch, Evaluate, Outcome
from rotbench.checks.findings import Kind, Quantity
from rotbench.checks.records import Check, Difference
from rotbench.checks.rule import Typical, centred, components, counted, norm, scales, smallest, written

# (moved pairs, the predictions that they were moved from) -> values
Values = Callable[[Batch, Boxes], NDArray[np.float64]]
_TOLERANCE = 1e-3


def _slopes(values: Values, batch: Batch, step: float) -> tuple[NDArray, NDArray, NDArray]:
    """Return the central differences, the gap between the one-sided ones, and their rounding error."""
    scale, middle = scales(batch), values(batch, batch.pred)
    sides = np.empty((2, *batch.pred.shape))
    for side, sign in enumerate((1, -1)):
        for i in range(5):
            moved = batch.pred.copy()
            moved[:, i] += sign * step * scale[:, i]
            sides[side, :, i] = (values(batch._replace(pred=moved), batch.pred) - middle) / (
                moved - batch.pred
            )[:, i]
    return sides.mean(0), norm(sides[0] - sides[1], scale), 1e-14 * abs(middle) / step


def differenced(values: Evaluate) -> Evaluate:
    """Add central differences as the gradient. At a kink or in noise it is infinite, and is not compared."""

    def evaluate(batch: Batch) -> Outcome:
        with np.errstate(all="ignore"):
            central, bend, rounding = _slopes(lambda moved, _: values(moved).value, batch, 1e-6)
            trusted = bend + rounding <= _TOLERANCE / 4 * norm(central, scales(batch))
        flat = (bend == 0) & ~central.any(1)
        return Outcome(values(batch).value, np.where((trusted | flat)[:, None], central, np.inf))

    return evaluate


def _mismatch(evaluate: Evaluate, values: Values, batch: Batch, typical: Typical) -> tuple[NDArray, NDArray]:
    """Return each pair's error over its tolerance (NaN if it cannot be judged), and the differences."""
    gradient, scale = evaluate(batch).gradient, scales(batch)
    gradient = np.zeros_like(scale) if gradient is None else gradient
    with np.errstate(all="ignore"):
        central, bend, rounding = _slopes(values, batch, 1e-6)
        allowed = _TOLERANCE * np.maximum(0.01 * typical.gradient, norm(central, scale)) + rounding
        shares = np.where(bend <= allowed, norm(gradient - central, scale) / allowed, np.nan)  # else a kink
        suspects = np.flatnonzero(shares > 1)
        if len(suspects):  # noise in the function, or a ripple, would change with the step
            again = _slopes(values, batch.take(suspects), 5e-4)[0]
            gap, error = (norm(x - central[suspects], scale[suspects]) for x in (again, gradient[suspects]))
            shares[suspects[~(gap <= error / 10)]] = np.nan
    return shares, central


def check_gradient_coarsely(check: Check, evaluate: Evaluate, values: Values, batch: Batch) -> Check:
    """Check a float32 gradient. Its differences are noisy, so most pairs must agree to within 5%."""
    batch = centred(batch)
    gradient, scale = evaluate(batch).gradient, scales(batch)
    assert gradient is not None
    with np.errstate(all="ignore"):
        central, bend, _ = _slopes(values, batch, 2e-3)
        size = norm(central, scale)
        errors = norm(gradient - central, scale) / size
        judged = (bend < 0.05 * size) & (size > 0.01 * abs(values(batch, batch.pred)))
    check.pairs, failed = int(judged.sum()), judged & (errors > 0.05)
    if check.pairs < 20:
        check.skipped = "its differences are too noisy"
    elif failed.sum() > check.pairs / 4:
        row = int(failed.argmax())
        failure = batch.failure(
            row, Kind.UNLIKE_DIFFERENCES, written(central[[row]]), written(gradient[[row]])
        )
        failure.components = components(gradient, central, batch, failed)
        check.failures.append(counted(failure, batch, failed))
    return check


def check_gradient(check: Check, evaluate: Evaluate, values: Values, batch: Batch, seed: int) -> Check:
    """Check a float64 gradient. The pairs are first moved a little, so that none lies exactly on a kink."""
    sides = np.sort(abs(np.stack([batch.pred[:, 2:4], batch.target[:, 2:4]])))
    batch = batch.take(
        (sides[..., 0] > 1e-4 * sides[..., 1]).all(0) & (sides[..., 0].min(0) > 1e-4 * sides.max((0, 2)))
    )
    if not len(batch.pred):
        check.skipped = "every pair is degenerate"
        return check
    batch = batch._replace(pred=jittered(generator(seed, "differences"), batch.pred, 3e-3))
    typical = Typical.of(evaluate(batch), batch)
    shares, slopes = _mismatch(evaluate, values, batch, typical)
    judged, failed = ~np.isnan(shares), shares > 1
    if not judged.any():
        check.skipped = "it is not smooth or not finite at any pair"
        return check
    worst = float(shares[judged].max())
    differences = {Quantity.GRADIENT: Difference(worst * _TOLERANCE, _TOLERANCE)}
    check.count(int(judged.sum()), 0, worst, differences)
    if failed.any():
        pair = smallest(batch, failed, lambda pair: _mismatch(evaluate, values, pair, typical)[0] > 1)
        central, gradient = _mismatch(evaluate, values, pair, typical)[1], evaluate(pair).gradient
        got = "no gradient" if gradient is None else written(gradient)
        failure = pair.failure(0, Kind.UNLIKE_DIFFERENCES, written(central), got)
        failure.components = components(evaluate(batch).gradient, slopes, batch, failed)
        check.failures.append(counted(failure, batch, failed))
    return check
