"""The truth that a loss is held against: a reference of ours, or a user's function in PyTorch or NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rotbench.boxes.families import family
from rotbench.checks.abilities import abilities, for_boxes
from rotbench.checks.differences import differenced
from rotbench.checks.evaluate import Batch, Evaluate, LossRaised, evaluator, reference
from rotbench.checks.findings import Kind
from rotbench.checks.rule import finite
from rotbench.errors import InputError
from rotbench.losses.under_test import LossUnderTest, resolve


@dataclass(frozen=True)
class Reference:
    loss: LossUnderTest
    truth: Evaluate  # values and gradients, as exact as it can give them
    is_numpy: bool = False
    dtype: str = "float64"  # the widest that it computes in

    def values(self, pred: Any, target: Any, anchor: Any = None) -> Any:
        """One value per pair, for timing: of arrays if it `is_numpy`, else of tensors. Ours take both."""
        if self.loss.record:
            xp = torch if isinstance(pred, torch.Tensor) else np
            return self.loss.reference(pred, target, anchor=anchor, xp=xp)
        return self.loss.call("none", pred, target) if self.is_numpy else self.loss(pred, target, anchor)


def _on_arrays(loss: LossUnderTest) -> Evaluate:
    def values(pred: torch.Tensor, target: torch.Tensor, _: None) -> torch.Tensor:
        with np.errstate(all="ignore"):
            out = loss.call("none", pred.numpy(), target.numpy())
        return loss.call.one_per_pair(torch.from_numpy(np.array(out, np.float64)), pred)

    return evaluator(values, gradient=False, rows=1024)


def _blaming(truth: Evaluate, dtype: str) -> Evaluate:
    def evaluate(batch: Batch) -> Any:
        try:
            return truth(batch.astype(dtype))
        except LossRaised as raised:
            raised.failure.kind = Kind.REFERENCE_RAISED
            raise

    return evaluate


def reference_of(loss: LossUnderTest, device: str = "cpu") -> Reference:
    """Gradients come from autograd where it has them, and else from differences."""
    if loss.record:
        return Reference(loss, reference(loss))
    plain = for_boxes(loss.original or loss, device)
    can = abilities(plain, device)
    on_tensors = evaluator(plain.with_anchor, device, not can.no_gradient, 1024)
    by_autograd = [] if can.no_gradient else [(on_tensors, False, can.dtype)]
    by_differences = [(_on_arrays(plain), True, "float64"), (on_tensors, False, can.dtype)]
    easy, reasons = Batch.of(*family("ordinary", 16)), {}
    for truth, is_numpy, dtype in by_autograd + by_differences:
        reasons[is_numpy] = "NaN or infinity"
        try:
            value, gradient = truth(easy.astype(dtype))
            if not (usable := np.isfinite(value)).any():
                continue
            if gradient is None and dtype == "float64":
                if finite(differenced(truth)(easy))[usable, 1].mean() > 0.5:
                    truth = differenced(truth)
                else:  # it rounds on the way, so the few differences that look smooth are chance
                    dtype = "float32"
            return Reference(plain, _blaming(truth, dtype), is_numpy, dtype)
        except LossRaised as raised:
            reasons[is_numpy] = str(raised)
    raise InputError(
        f"{loss.label} cannot be a reference: on ordinary pairs, tensors give {reasons[False]}, "
        f"and NumPy arrays give {reasons[True]}"
    )


def load_reference(
    like: str | Callable[..., Any], tsize: int | None = None, device: str = "cpu"
) -> Reference:
    """From whatever --like takes."""
    return reference_of(resolve(like, tsize), device)
