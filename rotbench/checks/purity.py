"""Is a pair's loss a function of that pair alone, with a backward that autograd can rely on?"""

import numpy as np
import torch
from torch import Tensor

from rotbench.boxes.families import family
from rotbench.checks.evaluate import Batch, Outcome, evaluator
from rotbench.checks.probe import Probe
from rotbench.checks.records import QUANTITIES, Check, Failure
from rotbench.checks.rule import Tolerance, Typical, allowances, errors, written
from rotbench.losses.under_test import LossUnderTest

RANDOM = "changes from call to call"
_COUNT = 40
_FACTORS = np.resize([2.0, 0.25, 4.0, 0.5], _COUNT)  # powers of two, so that undoing them is exact


def _difference(batch: Batch, expected: Outcome, got: Outcome, what: str, tolerance: float) -> Failure | None:
    limits = allowances(expected, batch, Tolerance(tolerance, 10 * tolerance, 0), Typical.of(expected, batch))
    wrong = errors(got, expected, batch) > limits
    for column, name in enumerate(QUANTITIES):
        for row in np.flatnonzero(wrong[:, column])[:1]:
            shown = (written(np.asarray(outcome[column])[[row]]) for outcome in (expected, got))
            return batch.failure(row, f"its {name} {what}", *shown)
    return None


def overwritten(loss: LossUnderTest, batch: Batch, device: str, gradient: bool = True) -> list[str]:
    """Which of "pred" and "target" a call changes, forwards or backwards."""
    seen: list[tuple[str, Tensor, Tensor]] = []

    def watched(pred: Tensor, target: Tensor, _: None) -> Tensor:
        seen.extend(
            (name, x.detach(), x.detach().clone()) for name, x in (("pred", pred), ("target", target))
        )
        return loss(pred, target)

    evaluator(watched, device, gradient, 1024)(batch)
    return sorted({name for name, now, before in seen if not torch.equal(now, before)})


def check_purity(check: Check, probe: Probe) -> None:
    batch = Batch.of(*family("ordinary", _COUNT, probe.seed, probe.dtype))

    def run(rows: int = _COUNT) -> Outcome:
        return evaluator(lambda p, t, _: probe.loss(p, t), probe.device, probe.has_gradient, rows)(batch)

    whole, check.pairs = run(), _COUNT
    if changed := overwritten(probe.loss, batch, probe.device, probe.has_gradient):
        check.failures.append(batch.failure(0, f"it overwrites its {' and '.join(changed)}"))
    # Five rows by five columns is where a wrong broadcast goes unnoticed.
    trials = [(run(), RANDOM, probe.by_dtype(1e-5, 1e-10))]
    trials += [
        (run(rows), "depends on the other pairs in its batch", probe.by_dtype(1e-3, 1e-5)) for rows in (5, 1)
    ]
    if whole.gradient is not None:
        value, gradient = evaluator(lambda p, t, _: probe.loss(p, t) * p.new_tensor(_FACTORS), probe.device)(
            batch
        )
        undone = Outcome(value / _FACTORS, None if gradient is None else gradient / _FACTORS[:, None])
        trials.append((undone, "is not in proportion to the gradient that backward is given", 1e-4))
    failures = (_difference(batch, whole, *trial) for trial in trials)
    check.failures += [failure for failure in failures if failure][:1]  # the first explains the rest
