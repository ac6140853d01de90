"""Is a pair's loss a function of that pair alone, with a backward that autograd can rely on?"""

import numpy as np
import torch
from torch import Tensor

from rotbench.boxes.families import family
from rotbench.checks.evaluate import Batch, Outcome, evaluator
from rotbench.checks.probe import Probe
from rotbench.checks.records import Check, Failure
from rotbench.checks.rule import norm, scales, written

_COUNT = 40
_FACTORS = np.resize([2.0, 0.25, 4.0, 0.5], _COUNT)  # powers of two, so that undoing them is exact


def _difference(batch: Batch, expected: Outcome, got: Outcome, what: str, tolerance: float) -> Failure | None:
    with np.errstate(invalid="ignore"):
        moved = abs(got.value - expected.value) > tolerance * np.maximum(1, abs(expected.value))
        if moved.any():
            row = int(moved.argmax())
            return batch.failure(
                row, f"its value {what}", written(expected.value[row]), written(got.value[row])
            )
        if got.gradient is None or expected.gradient is None:
            return None
        scale = scales(batch)
        allowed = 10 * tolerance * np.maximum(0.01, norm(expected.gradient, scale))
        moved = norm(got.gradient - expected.gradient, scale) > allowed
    if not moved.any():
        return None
    row = int(moved.argmax())
    return batch.failure(
        row, f"its gradient {what}", written(expected.gradient[[row]]), written(got.gradient[[row]])
    )


def check_purity(check: Check, probe: Probe) -> None:
    batch = Batch.of(*family("ordinary", _COUNT, probe.seed, probe.dtype))
    changed: set[str] = set()

    def watched(pred: Tensor, target: Tensor, _: None) -> Tensor:
        given = {"pred": pred, "target": target}
        before = {name: tensor.detach().clone() for name, tensor in given.items()}
        values = probe.subject(pred, target)
        changed.update(name for name in given if not torch.equal(given[name], before[name]))
        return values

    def run(rows: int = _COUNT) -> Outcome:
        return evaluator(watched, probe.device, probe.has_gradient, rows)(batch)

    whole, check.pairs = run(), _COUNT
    if changed:
        check.failures.append(batch.failure(0, f"it overwrites its {' and '.join(sorted(changed))}"))
    # Five rows by five columns is where a wrong broadcast goes unnoticed.
    trials = [(run(), "changes from call to call", probe.by_precision(1e-5, 1e-10))]
    trials += [
        (run(rows), "depends on the other pairs in its batch", probe.by_precision(1e-3, 1e-5))
        for rows in (5, 1)
    ]
    if whole.gradient is not None:
        value, gradient = evaluator(
            lambda p, t, _: probe.subject(p, t) * p.new_tensor(_FACTORS), probe.device
        )(batch)
        undone = Outcome(value / _FACTORS, None if gradient is None else gradient / _FACTORS[:, None])
        trials.append((undone, "is not in proportion to the gradient that backward is given", 1e-4))
    failures = (_difference(batch, whole, *trial) for trial in trials)
    check.failures += [failure for failure in failures if failure][:1]  # the first explains the rest
