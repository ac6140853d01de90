"""What can a user's function do? This is found out first, so that checks which cannot apply are skipped."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rotbench.boxes.families import family
from rotbench.checks.evaluate import Batch, Evaluate, LossRaised, Outcome, implementation
from rotbench.checks.findings import Finding, Kind
from rotbench.losses.under_test import LossUnderTest


class Abilities(NamedTuple):
    """Each is the reason why it cannot, or nothing."""

    no_gradient: str
    no_float64: str

    @property
    def dtype(self) -> str:
        return "float32" if self.no_float64 else "float64"


def _easy() -> Batch:
    return Batch.of(*family("ordinary", 16, dtype="float32"))


def _attempt(evaluate: Evaluate, batch: Batch) -> Outcome | Finding:
    """Return the outcome on a few easy pairs, or the exception. One pair that raises does not count."""
    for rows in (slice(None), slice(2), slice(-2, None)):
        try:
            with warnings.catch_warnings(action="ignore"):  # these calls may well be the wrong kind
                return evaluate(batch.take(rows))
        except LossRaised as raised:
            failure = raised.failure
    return failure


class _NumPyWatcher(TorchFunctionMode):
    """Notices when a tensor that requires a gradient is converted to NumPy, which PyTorch refuses."""

    converted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__) and args[0].requires_grad and torch.is_grad_enabled():
            self.converted = True
        return func(*args, **kwargs or {})


def why_no_gradient(loss: LossUnderTest, device: str) -> str:
    """A loss has no gradient if its result is detached or it works in NumPy. A backward that raises fails."""
    outcome = _attempt(implementation(loss, device), _easy())
    if isinstance(outcome, Outcome):
        return "it has no gradient" if outcome.gradient is None else ""
    with _NumPyWatcher() as watcher:
        _attempt(implementation(loss, device), _easy())
    return "it has no gradient (it converts its boxes to NumPy)" if watcher.converted else ""


def _why_no_float64(loss: LossUnderTest, device: str, gradient: bool) -> str:
    easy, values = _easy().astype("float64"), implementation(loss, device, gradient=False)
    outcome = _attempt(implementation(loss, device, gradient=gradient), easy)
    if isinstance(outcome, Finding):
        return f"it does not take float64 ({outcome.got})"

    def unmoved(change: float) -> bool:
        before, after = (_attempt(values, easy._replace(pred=easy.pred * (1 + x))) for x in (0, change))
        if isinstance(before, Finding) or isinstance(after, Finding):
            return False
        return np.array_equal(before.value, after.value)

    # A cast hides a change that float32 cannot hold, and shows one that it can.
    return "it computes in float32 whatever it is given" if unmoved(1e-11) and not unmoved(1e-5) else ""


def abilities(loss: LossUnderTest, device: str) -> Abilities:
    no_gradient = why_no_gradient(loss, device)
    backward_runs = not no_gradient and isinstance(_attempt(implementation(loss, device), _easy()), Outcome)
    return Abilities(no_gradient, _why_no_float64(loss, device, backward_runs))


def for_boxes(loss: LossUnderTest, device: str) -> LossUnderTest:
    """A function that fails on boxes but takes their corners is given those."""

    def runs(candidate: LossUnderTest) -> bool:
        return isinstance(_attempt(implementation(candidate, device, gradient=False), _easy()), Outcome)

    loss.move_to(device)
    if loss.has_backends or runs(loss):
        return loss
    on_corners = replace(loss, takes_corners=True)
    return on_corners if runs(on_corners) else loss


def needs_gpu(loss: LossUnderTest) -> bool:
    """Whether it launches a Triton kernel, forwards or backwards, that cannot run here."""
    outcome = _attempt(implementation(for_boxes(loss, "cpu"), "cpu"), _easy())
    return isinstance(outcome, Finding) and outcome.kind is Kind.NEEDS_GPU
