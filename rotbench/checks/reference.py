"""The reference that a loss is compared with: a built-in one, or a user's function in PyTorch or NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rotbench.boxes.families import family
from rotbench.checks.differences import differenced
from rotbench.checks.evaluate import Batch, Evaluate, LossRaised, evaluator, implementation, reference
from rotbench.checks.findings import Kind
from rotbench.checks.rule import finite
from rotbench.errors import InputError
from rotbench.losses.adapting import adapt
from rotbench.losses.loss import Loss, UserLoss
from rotbench.losses.under_test import resolve


@dataclass(frozen=True)
class Reference:
    loss: Loss
    truth: Evaluate  # values and gradients, as exact as it can give them
    is_numpy: bool = False
    dtype: str = "float64"  # the widest that it computes in

    def values(self, pred: Any, target: Any, anchor: Any = None) -> Any:
        """Return one value per pair. A built-in reference takes arrays or tensors, and a user's only one."""
        if (plain := self.loss.source) is None:
            xp = torch if isinstance(pred, torch.Tensor) else np
            return self.loss.reference(pred, target, anchor=anchor, xp=xp)
        return plain.on_arrays(pred, target) if self.is_numpy else self.loss(pred, target, anchor)


def _on_arrays(loss: UserLoss) -> Evaluate:
    def values(pred: torch.Tensor, target: torch.Tensor, _: None) -> torch.Tensor:
        with np.errstate(all="ignore"):
            out = loss.on_arrays(pred.numpy(), target.numpy())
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


def reference_of(loss: Loss) -> Reference:
    """Return the truth of an adapted loss. Gradients come from autograd, or else from differences."""
    plain = loss.source
    if plain is None:
        return Reference(loss, reference(loss))
    on_tensors = implementation(plain, gradient=not plain.no_gradient)
    by_autograd = [] if plain.no_gradient else [(on_tensors, False, plain.widest_dtype)]
    by_differences = [
        (_on_arrays(plain), True, "float64"),
        (implementation(plain, gradient=False), False, plain.widest_dtype),
    ]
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
    """Load a reference from anything that --like takes."""
    return reference_of(adapt(resolve(like, tsize), device))
