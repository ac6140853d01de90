"""A result is checked before it is timed, by verify's rule: a fast wrong answer is worth nothing."""

import numpy as np
import torch
from torch import Tensor

from rotbench.checks import rule
from rotbench.checks.evaluate import Batch, Outcome, array, implementation
from rotbench.checks.inputs import Inputs
from rotbench.checks.observing import Observed, observe, shares
from rotbench.checks.records import Check, Topic
from rotbench.checks.reference import Reference
from rotbench.checks.scenarios import Scenario
from rotbench.losses.loss import Loss
from rotbench.timing.calls import DISTINCT, Result

TOLERANCE = rule.TOLERANCES["float32"]


def _spaced(count: int, wanted: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, wanted).astype(int))


def _differing(got: Outcome, expected: Outcome, batch: Batch) -> np.ndarray:
    """Flag values and gradients. Kinks get no allowance, so a few right rows may be flagged."""
    allowed = rule.allowances(expected, batch, TOLERANCE, rule.Typical.of(expected, batch))
    return ~(rule.errors(got, expected, batch) <= allowed)


def _against_reference(
    loss: Loss, backend: str | None, like: Reference, inputs: Inputs, seen: Observed
) -> str:
    rows = _spaced(len(seen.values), 8 if (like.loss.tsize or 0) > 100 else 64)
    batch = inputs.batch(rows)
    alone = implementation(loss, backend, seen.gradient is not None)
    check = rule.compare(
        Check(loss.label, Topic.LIKE),
        lambda pairs: seen.outcome(rows) if pairs is batch else alone(pairs),
        like.truth,
        batch,
        rule.exemption(like.loss),
    )
    if not check.failures:
        return ""
    failure = check.failures[0]
    return (
        f"{failure.what} at pred {failure.pred}, target {failure.target}: "
        f"its reference gives {failure.expected}, and it gives {failure.got}"
    )


def problem(
    loss: Loss, scenario: Scenario, inputs: Inputs, backend: str | None, like: Reference | None
) -> str:
    """Return what is wrong with the timed call, if anything is."""
    if scenario.gradient and loss.no_gradient:
        return f"{loss.no_gradient}; time its value alone with --call forward"
    seen = observe(loss, scenario, inputs, backend)
    if seen.overwritten:
        return f"it overwrites its {' and '.join(seen.overwritten)}"
    if not seen.finite:
        return "its value or gradient is not finite"
    if like and (wrong := _against_reference(loss, backend, like, inputs, seen)):
        return wrong
    if loss.has_kernels:  # any other loss may define its own mean
        terms = seen.values.double() * shares(scenario, inputs)[inputs.live]
        if abs(seen.reduced - terms.sum()) > TOLERANCE.value * terms.abs().sum():
            return f"wrong mean: expected {terms.sum():.7g}, got {seen.reduced:.7g}"
        if seen.dead_rows_move:
            return "rows of weight 0 have a gradient"
    return ""


def unsteady(loss: Loss, scenario: Scenario, inputs: Inputs, backend: str | None) -> str:
    """Return the reason why a pair's result cannot be recorded, if there is one.

    The rows are turned over within the same tensors, which also shows up a cache that has gone stale.
    """
    first, second = (observe(loss, scenario, inputs, backend) for _ in range(2))
    rows = _spaced(len(first.values), 16 * DISTINCT)
    batch, expected = inputs.batch(rows), first.outcome(rows)
    if _differing(second.outcome(rows), expected, batch).any():
        return "its result changes from call to call, as with dropout or a running mean"
    for tensor in inputs.tensors.values():
        tensor.copy_(tensor.flip(0))
    turned = inputs._replace(live=len(inputs.pred) - 1 - inputs.live)
    # The last few rows of a vectorised loop may round differently.
    differing = _differing(observe(loss, scenario, turned, backend).outcome(rows), expected, batch)
    if differing.any(1).sum() > max(64, len(rows) / 10):
        return "a pair's result depends on its place in the batch, or on an earlier call"
    return ""


def agrees(scenario: Scenario, inputs: Inputs, ours: Result, theirs: Result) -> bool:
    """Return whether a baseline gives the same mean, and the same gradient on nine rows in ten."""
    sample = _spaced(len(inputs.live), 64)
    rows, factors = inputs.live[sample], shares(scenario, inputs)

    def outcome(mean: Tensor, gradient: Tensor | None) -> Outcome:
        means = np.full(len(rows), mean.item())
        gradient = None if gradient is None else torch.from_dlpack(gradient)  # a peer's may be JAX's
        if gradient is None or gradient.dtype is not torch.float32:
            return Outcome(means, None)
        return Outcome(means, array(gradient[rows] / factors[rows, None]))

    return _differing(outcome(*theirs), outcome(*ours), inputs.batch(sample)).any(1).mean() <= 0.1
