"""A result is checked before it is timed: a fast wrong answer is worth nothing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rotbench.checks.evaluate import Batch, Outcome, array, implementation, reference
from rotbench.checks.records import Check
from rotbench.checks.rule import compare, exemption, norm, scales
from rotbench.losses.under_test import LossUnderTest
from rotbench.timing.workloads import Inputs, Result

_SAMPLE = 64
_PROBES = 16


def _spaced(rows: Tensor, count: int) -> Tensor:
    return rows[np.unique(np.linspace(0, len(rows) - 1, count).astype(int))]


def _gradients_agree(got: np.ndarray, expected: np.ndarray, batch: Batch) -> bool:
    """On nearly all rows: the rest may sit at a kink."""
    scale = scales(batch)
    wrong = ~(norm(got - expected, scale) <= 0.02 * np.maximum(0.01, norm(expected, scale)))
    return wrong.sum() <= len(wrong) // 10


def loss_problem(loss: LossUnderTest, inputs: Inputs, result: Result, backend: str | None) -> str:
    """What is wrong with the result of the call under test, or nothing."""
    value, gradient = result
    if not (value.isfinite() and (gradient is None or gradient.isfinite().all())):
        return "its value or gradient is not finite"
    if not loss.record:
        return ""
    live, device = inputs.live_rows(), str(inputs.pred.device)
    batch = inputs.batch(_spaced(live, 8 if loss.tsize and loss.tsize > 100 else _SAMPLE))
    tested = implementation(loss, device, backend, gradient is not None)
    check = compare(Check(loss.label, "speed"), tested, reference(loss), batch, exemption(loss))
    if check.failures:
        return f"{check.failures[0].what}: expected {check.failures[0].expected}, got {check.failures[0].got}"
    # Those pairs are right alone. The timed call must say the same of them, and average all rightly.
    rows = _spaced(live, _SAMPLE)
    weights, batch = inputs.row_weights() / len(inputs.pred), inputs.batch(rows)
    pred, target, anchor = (None if x is None else x.detach()[live] for x in inputs[:3])
    assert pred is not None
    assert target is not None
    mean = (loss(pred, target, anchor, backend).double() * weights[live]).sum()
    if not torch.isclose(value.double(), mean, rtol=1e-4, atol=1e-9):
        return f"wrong mean: expected {mean:.7g}, got {value:.7g}"
    if gradient is not None and gradient.dtype is torch.float32:  # float16 underflows without a scaler
        expected = tested(batch).gradient
        assert expected is not None
        if not _gradients_agree(array(gradient[rows] / weights[rows, None]), expected, batch):
            return "wrong gradient of the mean"
    return ""


def agrees(inputs: Inputs, ours: Result, theirs: Result) -> bool:
    """Whether a baseline did the same work."""
    mine, other = (
        array(torch.as_tensor(np.asarray(x) if isinstance(x, tuple | list) else x))
        for x in (ours[0], theirs[0])
    )
    if np.isclose(other, mine, rtol=2e-3, atol=0).mean() < 0.999:
        return False
    if theirs[1] is None or ours[1] is None or ours[1].dtype is not torch.float32:
        return True
    rows = _spaced(inputs.live_rows(), _SAMPLE)
    got, expected = (array(gradient[rows]) * len(inputs.pred) for gradient in (theirs[1], ours[1]))
    return _gradients_agree(got, expected, inputs.batch(rows))


def fingerprint(loss: LossUnderTest, inputs: Inputs) -> dict[str, Any]:
    """What a user's loss says of a few pairs, for the gate to hold it to. It has no reference."""
    batch = inputs.batch(_spaced(inputs.live_rows(), _PROBES))
    value, gradient = implementation(loss, str(inputs.pred.device), gradient=inputs.pred.requires_grad)(batch)
    fields = {"pred": batch.pred, "target": batch.target, "value": value, "gradient": gradient}
    return {name: numbers.tolist() for name, numbers in fields.items() if numbers is not None}


def change_since(loss: LossUnderTest, recorded: dict[str, Any], device: str) -> str:
    batch = Batch.of(np.array(recorded["pred"]), np.array(recorded["target"])).astype("float32")
    then = Outcome(
        np.array(recorded["value"]), np.array(recorded["gradient"]) if "gradient" in recorded else None
    )
    now = implementation(loss, device, gradient=then.gradient is not None)
    check = compare(
        Check(loss.label, "gate"),
        now,
        lambda pairs: then if pairs is batch else now(pairs),
        batch,
        exemption(loss),
    )
    if not check.failures:
        return ""
    failure = check.failures[0]
    return f"its {failure.what.removeprefix('wrong ')} has changed from {failure.expected} to {failure.got}"
