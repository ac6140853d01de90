"""All that is asked of a loss apart from rotloss's kernels: its audit, its reference, and its traits."""

from rotbench.checks import behaviour, fused
from rotbench.checks.abilities import for_boxes
from rotbench.checks.audit import Audit
from rotbench.checks.diagnosis import diagnose
from rotbench.checks.equivalence import check_equivalence
from rotbench.checks.evaluate import LossRaised, draw
from rotbench.checks.probe import Probe
from rotbench.checks.records import Behaviour, Check, Settings, Topic
from rotbench.losses.under_test import LossUnderTest


def examine(given: LossUnderTest, settings: Settings) -> list[Check | Behaviour]:
    """Of a fused loss it is the original function that is examined, so that its faults are told from ours."""
    loss = for_boxes(given.original or given, settings.device)
    checks: list[Check] = []
    if loss.record:
        probe = Probe(loss, settings.seed, settings.device)
        batches = [draw(loss, settings, "float32")] if settings.like else []
    else:
        audit = Audit(loss, settings)
        checks += audit.checks(weights=not given.original)  # a fused loss's weights are rotloss's
        probe, batches = audit.probe, list(audit.batches.values())
    if settings.like and batches:
        checks.append(check_equivalence(probe, batches, settings))
    found: list[Behaviour] = []
    try:
        found.append(behaviour.measure(probe))
    except LossRaised as raised:
        if any(check.failures for check in checks) and not settings.expected:
            checks.append(Check(loss.label, Topic.TRAITS, skipped="it raises an exception"))
        else:
            checks.append(Check(loss.label, Topic.TRAITS, failures=[raised.failure]))
    if found and (loss.declared or settings.expected):
        checks.append(behaviour.check_traits(found[0], loss.declared | settings.expected))
    for failure in () if loss.record else (failure for check in checks for failure in check.failures):
        diagnose(failure, loss, settings.device)
        failure.blame = fused.THEIRS if given.original else ""
    return [*checks, *found]
