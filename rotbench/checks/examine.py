"""The checks of a loss that do not concern rotloss's kernels: its audit, --like, and its traits."""

from dataclasses import replace

from rotbench.checks import behaviour
from rotbench.checks.audit import Audit
from rotbench.checks.diagnosis import diagnose
from rotbench.checks.equivalence import check_equivalence
from rotbench.checks.evaluate import LossRaised, draw
from rotbench.checks.probe import Probe
from rotbench.checks.records import Behaviour, Check, Settings, Topic
from rotbench.checks.scenarios import AUTOCAST, EMPTY_BATCH, LARGE_BATCH
from rotbench.losses.loss import Loss

_LEFT_TO_THE_KERNEL = (AUTOCAST, EMPTY_BATCH, LARGE_BATCH)


def _traits(loss: Loss, settings: Settings, has_failed: bool) -> tuple[list[Check], list[Behaviour]]:
    try:
        measured = behaviour.measure(Probe(loss, settings.seed))
    except LossRaised as raised:
        if has_failed and not settings.expected:
            return [Check(loss.label, Topic.TRAITS, skipped="it raises an exception")], []
        return [Check(loss.label, Topic.TRAITS, failures=[raised.failure])], []
    expected = loss.declared | settings.expected
    return [behaviour.check_traits(measured, expected)] if expected else [], [measured]


def examine(given: Loss, settings: Settings) -> list[Check | Behaviour]:
    """Check the function that defines a loss, so that its faults can be told from those of its kernels."""
    loss = given.source or given
    checks: list[Check] = []
    if given.source:
        # Training calls a fused loss's kernel, whose own check covers these scenarios.
        waived = (*settings.waived, *_LEFT_TO_THE_KERNEL) if given.has_kernels else settings.waived
        audit = Audit(loss, replace(settings, waived=waived))
        checks += audit.checks(weights=not given.applies_weights)  # the check of a kernel covers those
        batches = list(audit.batches.values())
    else:
        batches = [draw(loss, settings, "float32")]
    if settings.like and batches:
        checks.append(check_equivalence(loss, batches, settings))
    of_traits, measured = _traits(loss, settings, any(check.failures for check in checks))
    checks += of_traits
    if given.source:
        for failure in (failure for check in checks for failure in check.failures):
            diagnose(failure, loss)
            failure.blame = given.function_blame
    return [*checks, *measured]
