"""Evaluate a loss on many pairs without stopping. A pair on which it raises gives NaN."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import Boxes, family
from rotbench.checks.evaluate import Batch, LossRaised, implementation
from rotbench.checks.findings import Finding, Kind, Quantity
from rotbench.errors import InputError
from rotbench.losses.adapting import adapt
from rotbench.losses.loss import Loss


@dataclass
class SafeEvaluator:
    loss: Loss
    dtype: str
    gradient: bool
    fault: Finding | None = None  # the first pair on which it raised or was not finite

    def __call__(self, pred: Boxes, target: Boxes) -> NDArray[np.float64]:
        """Return a row for each pair, with the value and then the gradient if one was asked for."""
        with np.errstate(over="ignore"):
            return self._rows(Batch.of(pred, target).astype(self.dtype))

    def _rows(self, batch: Batch) -> NDArray[np.float64]:
        count = len(batch.pred)
        rows = np.zeros((count, 6 if self.gradient else 1))
        try:
            value, gradient = implementation(self.loss, gradient=self.gradient)(batch)
        except LossRaised as raised:
            self.fault = self.fault or raised.failure
            if count == 1 or raised.together:
                return rows + np.nan
            halves = slice(count // 2), slice(count // 2, None)
            return np.concatenate([self._rows(batch.take(half)) for half in halves])
        rows[:, 0] = value
        if gradient is not None:
            rows[:, 1:] = gradient
        if not self.fault and not np.isfinite(rows).all():
            row, column = np.argwhere(~np.isfinite(rows))[0]
            quantity = Quantity.GRADIENT if column else Quantity.VALUE
            self.fault = batch.failure(row, Kind.NOT_FINITE, got=str(rows[row, column]), quantity=quantity)
        return rows


def safe_evaluator(loss: Loss, device: str, gradient: bool) -> SafeEvaluator:
    """Compute gradients in float32 and values in float64, or in the other dtype if that one fails.

    A loss that can give nothing at all is refused here, before any long work.
    """
    loss = replace(adapt(loss, device), state=None)  # as in training, a running mean carries on
    if gradient and loss.no_gradient:
        raise InputError(f"this needs the gradient of {loss.label}, but {loss.no_gradient}")
    reasons = []
    for dtype in ("float32", "float64") if gradient else ("float64", "float32"):
        trial = SafeEvaluator(loss, dtype, gradient)
        if loss.has_reference or np.isfinite(trial(*family("ordinary", 32))).all(1).any():
            return SafeEvaluator(loss, dtype, gradient)
        assert trial.fault
        reasons.append(f"{trial.fault.what} ({trial.fault.got})")
    raise InputError(f"{loss.label} fails on all of 32 ordinary pairs: {reasons[0]}")


def describe_fault(label: str, fault: Finding) -> str:
    return f"{label}: {fault.what} ({fault.got}), first at pred {fault.pred}, target {fault.target}"
