"""What can a user's function do? This is found out first, so that checks which cannot apply are skipped."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rotbench.boxes.families import family
from rotbench.checks.evaluate import Batch, Evaluate, LossRaised, Outcome, implementation
from rotbench.errors import needs_gpu_driver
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


def _attempt(evaluate: Evaluate, batch: Batch) -> Outcome | str:
    """The outcome on a few easy pairs, or why there is none. One pair that raises does not count."""
    for rows in (slice(None), slice(2), slice(-2, None)):
        try:
            with warnings.catch_warnings(action="ignore"):  # these calls may well be the wrong kind
                return evaluate(batch.take(rows))
        except LossRaised as raised:
            reason = str(raised)
    return reason


def why_no_gradient(loss: LossUnderTest, device: str) -> str:
    outcome = _attempt(implementation(loss, device), _easy())
    if isinstance(outcome, str):  # any other exception is a finding
        absent = any(words in outcome for words in ("requires grad", "is not implemented", "no autograd"))
        return f"it has no gradient ({outcome})" if absent else ""
    return "it has no gradient" if outcome.gradient is None else ""


def _why_no_float64(loss: LossUnderTest, device: str, gradient: bool) -> str:
    easy, values = _easy().astype("float64"), implementation(loss, device, gradient=False)
    outcome = _attempt(implementation(loss, device, gradient=gradient), easy)
    if isinstance(outcome, str):
        return f"it does not take float64 ({outcome})"

    def unmoved(change: float) -> bool:
        before, after = (_attempt(values, easy._replace(pred=easy.pred * (1 + x))) for x in (0, change))
        if isinstance(before, str) or isinstance(after, str):
            return False
        return np.array_equal(before.value, after.value)

    # A cast hides a change that float32 cannot hold, and shows one that it can.
    return "it computes in float32 whatever it is given" if unmoved(1e-11) and not unmoved(1e-5) else ""


def abilities(loss: LossUnderTest, device: str) -> Abilities:
    no_gradient = why_no_gradient(loss, device)
    return Abilities(no_gradient, _why_no_float64(loss, device, not no_gradient))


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
    return isinstance(outcome, str) and needs_gpu_driver(outcome)
