"""Compare a fused kernel with its PyTorch function, allowing for that function's own rounding and NaNs."""

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import generator
from rotbench.checks.evaluate import Batch, Evaluate, Outcome, implementation
from rotbench.checks.findings import Kind
from rotbench.checks.records import Check
from rotbench.checks.reference import Reference
from rotbench.checks.rule import Noise, counted, errors, finite, written

_FEW, _MANY = 8, 256  # copies of a pair
_CHUNK = 128  # pairs that get many copies at a time


def _perturbed(batch: Batch, dtype: str, samples: int) -> Batch:
    """Return copies of each pair. The first is exact, and the others differ in their last digits."""
    count = len(batch.pred)
    steps = 1 + np.finfo(dtype).eps * generator(0, "shaken").integers(
        -8, 9, (samples, 2, batch.pred.shape[1])
    )
    steps[0] = 1
    steps[::2, 1] = steps[::2, 0]  # half keep equal numbers equal
    copies, steps = batch.take(np.tile(np.arange(count), samples)), np.repeat(steps, count, 0)
    return copies._replace(pred=copies.pred * steps[:, 0], target=copies.target * steps[:, 1]).astype(dtype)


def own_rounding(reference: Reference, dtype: str) -> Noise:
    """Allow a kernel four times the rounding error that the function itself makes in this dtype."""
    dtype = min(dtype, reference.dtype)
    eager = reference.truth if dtype == reference.dtype else implementation(reference.loss)

    def sampled(batch: Batch, samples: int) -> NDArray[np.float64]:
        count, perturbed = len(batch.pred), _perturbed(batch, dtype, samples)
        got = eager(perturbed)
        if dtype != reference.dtype:
            exact = reference.truth(perturbed)
        else:  # with nothing more exact to compare with, rounding shows as scatter
            first = np.tile(np.arange(count), samples)
            exact = Outcome(got.value[first], None if got.gradient is None else got.gradient[first])
        usable = np.logical_and.accumulate(finite(got) & finite(exact), 1)  # a NaN value has no gradient
        return 4 * np.where(usable, errors(got, exact, perturbed), np.inf).reshape(samples, count, 2).max(0)

    def noise(batch: Batch, excess: NDArray[np.float64]) -> NDArray[np.float64]:
        """Estimate that error from perturbed copies of each pair.

        A large error may be rare, so a pair gets many copies if a few do not explain its error.
        """
        found = sampled(batch, _FEW)
        unexplained = np.flatnonzero((found < excess).any(1))
        for start in range(0, len(unexplained), _CHUNK):
            rows = unexplained[start : start + _CHUNK]
            found[rows] = np.maximum(found[rows], sampled(batch.take(rows), _MANY))
            if (found[rows] < excess[rows]).any(1).mean() > 0.5:  # a real fault, which needs no more proof
                break
        return found

    return noise


def check_keeps_nan(check: Check, tested: Evaluate, reference: Reference, batch: Batch) -> None:
    """Fail if the kernel returns a number where the function returns NaN regardless of rounding."""
    got = tested(batch).value
    hidden = np.isnan(reference.truth(batch).value) & np.isfinite(got)
    if hidden.any():
        around = reference.truth(_perturbed(batch.take(hidden), batch.pred.dtype.name, _FEW)).value
        hidden[hidden] = np.isnan(around).reshape(_FEW, -1).all(0)
    for row in np.flatnonzero(hidden)[:1]:
        failure = batch.failure(row, Kind.HIDES_NAN, "nan", written(got[row]))
        check.failures.append(counted(failure, batch, hidden))
