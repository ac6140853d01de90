"""A result is checked before it is timed, by verify's rule: a fast wrong answer is worth nothing."""

import numpy as np
import torch
from torch import Tensor

from rotbench.checks import rule
from rotbench.checks.evaluate import Batch, Outcome, array, implementation
from rotbench.checks.records import Check, Topic
from rotbench.checks.reference import Reference
from rotbench.timing.calls import Caller, Observed, Result
from rotbench.timing.inputs import DISTINCT, Inputs

TOLERANCE = rule.TOLERANCES["float32"]


def _spaced(count: int, wanted: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, wanted).astype(int))


def _differing(got: Outcome, expected: Outcome, batch: Batch) -> np.ndarray:
    """(N, 2), for value and gradient. With no allowance for kinks, so a few right rows may be among them."""
    allowed = rule.allowances(expected, batch, TOLERANCE, rule.Typical.of(expected, batch))
    return ~(rule.errors(got, expected, batch) <= allowed)


def _against_reference(caller: Caller, like: Reference, inputs: Inputs, seen: Observed) -> str:
    rows = _spaced(len(seen.values), 8 if (like.loss.tsize or 0) > 100 else 64)
    batch = inputs.batch(inputs.live_rows()[rows])
    alone = implementation(caller.loss, str(inputs.pred.device), caller.backend, seen.gradient is not None)
    check = rule.compare(
        Check(caller.loss.label, Topic.LIKE),
        lambda pairs: seen.outcome(rows) if pairs is batch else alone(pairs),
        like.truth,
        batch,
        rule.exemption(like.loss),
    )
    if not check.failures:
        return ""
    found = check.failures[0]
    return (
        f"{found.what} at pred {found.pred}, target {found.target}: "
        f"its reference gives {found.expected}, and it gives {found.got}"
    )


def problem(caller: Caller, inputs: Inputs, like: Reference | None) -> str:
    """What is wrong with the timed call, or nothing."""
    seen = caller.observe(inputs)
    if not seen.finite:
        return "its value or gradient is not finite"
    if like and (wrong := _against_reference(caller, like, inputs, seen)):
        return wrong
    if caller.loss.has_backends:  # a user's loss may define its own mean
        terms = seen.values.double() * inputs.shares()[inputs.live_rows()]
        if abs(seen.mean - terms.sum()) > TOLERANCE.value * terms.abs().sum():
            return f"wrong mean: expected {terms.sum():.7g}, got {seen.mean:.7g}"
        if seen.dead_rows_move:
            return "rows of weight 0 have a gradient"
    return ""


def unsteady(caller: Caller, inputs: Inputs) -> str:
    """Why a pair's result cannot be recorded, or nothing.

    The rows are turned over within the same tensors, which also shows up a cache that has gone stale.
    """
    first, second = caller.observe(inputs), caller.observe(inputs)
    rows = _spaced(len(first.values), 16 * DISTINCT)
    batch, expected = inputs.batch(inputs.live_rows()[rows]), first.outcome(rows)
    if _differing(second.outcome(rows), expected, batch).any():
        return "its result changes from call to call, as with dropout or a running mean"
    with torch.no_grad():
        for tensor in inputs.tensors.values():
            tensor.copy_(tensor.flip(0))
    turned = caller.observe(inputs).outcome(len(first.values) - 1 - rows)
    # The last few rows of a vectorised loop may round differently.
    if _differing(turned, expected, batch).any(1).sum() > max(64, len(rows) / 10):
        return "a pair's result depends on its place in the batch, or on an earlier call"
    return ""


def agrees(inputs: Inputs, ours: Result, theirs: Result) -> bool:
    """Whether a baseline did the same work: the same mean, and on nine rows in ten the same gradient."""
    live = inputs.live_rows()
    rows = live[_spaced(len(live), 64)]

    def outcome(mean: Tensor, gradient: Tensor | None) -> Outcome:
        usable = gradient is not None and gradient.dtype is torch.float32
        scaled = array(gradient[rows] / inputs.shares()[rows, None]) if usable else None  # type: ignore[index]
        return Outcome(np.full(len(rows), mean.item()), scaled)

    return _differing(outcome(*theirs), outcome(*ours), inputs.batch(rows)).any(1).mean() <= 0.1
