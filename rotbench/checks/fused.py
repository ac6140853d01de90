"""Holding a fused kernel against its PyTorch function, without blaming it for that function's faults."""

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import generator
from rotbench.checks.evaluate import Batch, Evaluate, Outcome, evaluator
from rotbench.checks.records import Check
from rotbench.checks.reference import Reference
from rotbench.checks.rule import Noise, counted, errors, finite, written

OURS = "The function itself gives what is expected, so this is a fault in rotloss.fuse. Please report it."
THEIRS = "This is the function's own fault: it does the same in plain PyTorch, with no rotloss.fuse."
_SAMPLES = 12


def _shaken(batch: Batch, dtype: str) -> Batch:
    """Copies of each pair, the first exact and the others with their numbers moved in the last digits."""
    rng, copies = generator(0, "shaken"), batch.take(np.tile(np.arange(len(batch.pred)), _SAMPLES))
    steps = 1 + np.finfo(dtype).eps * rng.integers(-4, 5, (2, *copies.pred.shape))
    steps[:, : len(batch.pred)] = 1
    steps[1, : len(steps[1]) // 2] = steps[0, : len(steps[0]) // 2]  # half keep equal numbers equal
    return copies._replace(pred=copies.pred * steps[0], target=copies.target * steps[1]).astype(dtype)


def own_rounding(reference: Reference, dtype: str, device: str) -> Noise:
    """The error that the function itself makes in this dtype, which its kernel may make too."""
    dtype = min(dtype, reference.dtype)
    eager = (
        reference.truth
        if dtype == reference.dtype
        else evaluator(reference.loss.with_anchor, device, rows=1024)
    )

    def noise(batch: Batch) -> NDArray[np.float64]:
        count, shaken = len(batch.pred), _shaken(batch, dtype)
        got = eager(shaken)
        if dtype != reference.dtype:
            exact = reference.truth(shaken)
        else:  # with nothing more exact to compare with, rounding shows as scatter
            first = np.tile(np.arange(count), _SAMPLES)
            exact = Outcome(got.value[first], None if got.gradient is None else got.gradient[first])
        return np.where(finite(got), errors(got, exact, shaken), np.inf).reshape(_SAMPLES, count, 2).max(0)

    return lambda batch: np.nan_to_num(noise(batch), nan=np.inf, posinf=np.inf)


def check_keeps_nan(check: Check, tested: Evaluate, reference: Reference, batch: Batch) -> None:
    """Where the function's value is NaN whatever the rounding, a number from the kernel hides a fault."""
    got = tested(batch).value
    hidden = np.isnan(reference.truth(batch).value) & np.isfinite(got)
    if hidden.any():
        around = reference.truth(_shaken(batch.take(hidden), batch.pred.dtype.name)).value
        hidden[hidden] = np.isnan(around).reshape(_SAMPLES, -1).all(0)
    for row in np.flatnonzero(hidden)[:1]:
        failure = batch.failure(row, "a number where the function gives NaN", "nan", written(got[row]))
        check.failures.append(counted(failure, batch, hidden))
