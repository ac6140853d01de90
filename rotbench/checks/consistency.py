"""Check that every scenario gives the results of the plain call, and changes no inputs or global state.

The plain call's own results are judged by the other checks.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rotbench.boxes.families import Pairs, family
from rotbench.checks.evaluate import Batch, Evaluate, Outcome, array, finding_of, implementation, remembered
from rotbench.checks.findings import Finding, Kind, Quantity
from rotbench.checks.inputs import Inputs, all_rows
from rotbench.checks.observing import Observed, divisor, observe, observe_afresh
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.rule import Tolerance, Typical, allowances, errors, finite, written
from rotbench.checks.scenarios import (
    GLOBAL_STATE,
    PLAIN,
    REDUCTION,
    SCENARIOS,
    VARYING_RESULTS,
    Scenario,
    Sequence,
)
from rotbench.losses.loss import Loss

# PyTorch's vectorised loops round their last few rows differently, and a loss may magnify that.
_ACROSS_CALLS = {"float32": Tolerance(1e-3, 1e-2, 0), "float64": Tolerance(1e-5, 1e-4, 0)}
_SAME_CALL = {"float32": Tolerance(1e-5, 1e-4, 0), "float64": Tolerance(1e-10, 1e-9, 0)}
ANY_FINITE = Tolerance(1e30, 1e30, 0)  # for a loss whose results vary, which must still not give NaN
_OF_A_MEAN = 1e-4
_NEW_TENSORS = "Clone the tensor first, or use operations that return a new one (clamp instead of clamp_)."
_OWN_STATE = (
    "Change settings in the training script and not in the loss. "
    "Draw random numbers from a separate torch.Generator."
)


def scenario_pairs(seed: int) -> Pairs:
    return family("ordinary", PLAIN.rows, seed, "float32")


def _divisors(loss: Loss, scenario: Scenario, inputs: Inputs) -> list[float]:
    """Return what the weighted values may be divided by. Libraries differ on what a mean is over."""
    usual = divisor(scenario, inputs)
    if loss.has_kernels or inputs.avg_factor is not None or scenario.reduction == "sum":
        return [usual]
    counts = (len(inputs.pred), float(inputs.row_weights.sum()), len(inputs.live))
    return [usual, *(count * columns for count in counts if count for columns in (1, 5)), 1]


def _overwriting(observed: Observed, batch: Batch) -> Finding:
    row = min(observed.overwritten.values()) % len(batch.pred)
    return batch.failure(row, Kind.OVERWRITES, subject=" and ".join(observed.overwritten), cure=_NEW_TENSORS)


def _adapted(scenario: Scenario, loss: Loss) -> Scenario:
    return scenario.without_gradient() if loss.no_gradient else scenario


class _Comparison:
    """The scenarios of one loss, in one dtype and on one backend."""

    def __init__(
        self, loss: Loss, settings: Settings, dtype: str, backend: str | None, tolerance: Tolerance | None
    ) -> None:
        self.loss, self.settings, self.dtype, self.backend = loss, settings, dtype, backend
        self.tolerance = tolerance
        self.pairs = scenario_pairs(settings.seed)
        self.plain: Evaluate = remembered(implementation(loss, backend, gradient=not loss.no_gradient))

    def _is_wanted(self, scenario: Scenario) -> bool:
        loss = self.loss
        if scenario.waiver in self.settings.waived or scenario.dtype not in (None, self.dtype):
            return False
        if self.backend == "triton" and loss.device == "cpu":  # every launch in the interpreter is slow
            # The families fill many blocks already, and the code around a launch is the same on the CPU.
            return scenario.applies(loss) and scenario.live_count <= PLAIN.rows and not scenario.same_launch
        return scenario.applies(loss)

    def scenarios(self, topics: tuple[Topic, ...]) -> Iterator[Scenario]:
        for scenario in SCENARIOS.values():
            if scenario.topic in topics and self._is_wanted(scenario):
                if scenario.topic is Topic.CALLS and scenario.reduction == "mean" and scenario.rows:
                    scenario = replace(scenario, reduction="none")  # the check of weights judges the mean
                yield _adapted(scenario, self.loss)

    def _row_findings(
        self, scenario: Scenario, batch: Batch, expected: Outcome, got: Outcome
    ) -> Iterator[Finding]:
        repeated = scenario.sequence is Sequence.REPEATED
        tolerance = self.tolerance or (_SAME_CALL if repeated else _ACROSS_CALLS)[self.dtype]
        rows = np.arange(len(got.value)) % len(batch.pred)
        differences = errors(got, expected.take(rows), batch.take(rows))
        if not differences.any():
            return
        typical, batch, expected = Typical.of(expected, batch), batch.take(rows), expected.take(rows)
        # A new NaN is a difference too.
        wrong = finite(expected) & ~(differences <= allowances(expected, batch, tolerance, typical))
        for quantity in Quantity:
            for row in np.flatnonzero(wrong[:, quantity])[:1]:
                shown = (written(np.asarray(outcome[quantity])[[row]]) for outcome in (expected, got))
                finding = batch.failure(
                    row, Kind.UNREPEATABLE if repeated else Kind.CHANGES, *shown, quantity=quantity
                )
                if len(rows) > PLAIN.rows:
                    finding.hint = f"The first row that differs is row {row:,}."
                yield finding

    def _result_findings(self, scenario: Scenario, inputs: Inputs, observed: Observed) -> Iterator[Finding]:
        # The pairs as this scenario's steps leave them, each once.
        batch = (
            replace(scenario, rows=PLAIN.rows, live=all_rows).inputs(self.pairs, "cpu", self.dtype).batch()
        )
        if observed.overwritten:
            yield _overwriting(observed, batch)
        # The plain call has the pairs in reverse, so that a result which depends on their order differs.
        order = slice(None, None, 1 if scenario.sequence is Sequence.REPEATED else -1)
        rows = np.arange(PLAIN.rows)[order]
        expected, got = self.plain(batch.take(rows)).take(rows), observed.outcome()
        if scenario.reduction != "none" and self.loss.has_kernels:  # they were not asked for again
            got = got._replace(value=np.resize(expected.value, len(got.value)))
        yield from self._row_findings(scenario, batch, expected, Outcome(got.value, None))
        if scenario.reduction in ("mean", "sum"):
            terms = got.value * array(inputs.row_weights[inputs.live])
            if not finite(expected).all():
                return
            divisors = _divisors(self.loss, scenario, inputs)
            allowed = (self.tolerance.value if self.tolerance else _OF_A_MEAN) * abs(terms).sum()
            right = [x for x in divisors if abs(observed.reduced * x - terms.sum()) <= allowed]
            if not right:
                yield Finding(Kind.WRONG_MEAN, f"{terms.sum() / divisors[0]:.9g}", f"{observed.reduced:.9g}")
            elif got.gradient is not None:
                got = Outcome(got.value, got.gradient * right[0] / divisors[0])
        yield from self._row_findings(scenario, batch, expected, got)
        if observed.dead_rows_move and finite(expected).all():
            yield Finding(Kind.DEAD_ROWS_MOVE)

    def findings(self, scenario: Scenario) -> list[Finding]:
        """Return the first thing that is wrong with the results, and any change of global state."""
        finding: Finding | None
        findings = []
        try:
            inputs, observed, changes = observe_afresh(
                self.loss,
                scenario,
                self.pairs,
                self.dtype,
                self.backend,
                with_values=not self.loss.has_kernels,
            )
        except (Exception, SystemExit) as error:
            finding, changes = finding_of(error), []
            if scenario.may_raise and finding.kind is Kind.RAISED and not self.loss.has_kernels:
                return []
        else:
            finding = next(self._result_findings(scenario, inputs, observed), None)
        if finding:
            # The repeated call comes first, so it also meets faults that are not caused by repeating.
            if scenario.sequence is not Sequence.REPEATED or finding.kind is Kind.UNREPEATABLE:
                finding.waiver, finding.cure = scenario.waiver, finding.cure or scenario.cure
            finding.scenario = "" if finding.kind is Kind.UNREPEATABLE else scenario.name
            findings.append(finding)
        if changes and GLOBAL_STATE not in self.settings.waived:
            changed = " and ".join(changes)
            findings.append(Finding(Kind.GLOBAL_STATE, subject=changed, waiver=GLOBAL_STATE, cure=_OWN_STATE))
        return findings


def check_repeatable(check: Check, loss: Loss, settings: Settings, dtype: str) -> bool:
    """Return whether two equal calls give equal results. If not, add a failure unless that is waived."""
    findings = _Comparison(loss, settings, dtype, None, None).findings(_adapted(SCENARIOS["repeated"], loss))
    varying = [finding for finding in findings if finding.kind is Kind.UNREPEATABLE]
    if VARYING_RESULTS not in settings.waived:
        check.failures += varying
    return not varying


def check_scenarios(
    check: Check,
    loss: Loss,
    settings: Settings,
    topics: tuple[Topic, ...],
    dtype: str,
    backend: str | None = None,
    tolerance: Tolerance | None = None,
) -> None:
    """Add the first failure for each waiver to `check`. A failure with no waiver ends the check."""
    comparison = _Comparison(loss, settings, dtype, backend, tolerance)
    check.pairs += PLAIN.rows
    for scenario in comparison.scenarios(topics):
        failed = {failure.waiver for failure in check.failures}
        if failed & {"", REDUCTION}:  # the later scenarios build on the plain mean
            return
        if scenario.waiver not in failed:
            check.failures += [x for x in comparison.findings(scenario) if x.waiver not in failed]


def check_inputs_intact(check: Check, loss: Loss, families: Batch) -> None:
    """Check each family for overwritten inputs, since a clamp in place changes only some boxes."""
    for name in dict.fromkeys(families.family):
        batch = families.take(families.family == name).take(slice(1024))
        scenario = replace(PLAIN, rows=len(batch.pred), gradient=not loss.no_gradient)
        loss.reset()
        observed = observe(
            loss, scenario, scenario.inputs(Pairs(*batch[:2]), loss.device, batch.pred.dtype.name)
        )
        if observed.overwritten:
            check.failures.append(_overwriting(observed, batch))
            return
