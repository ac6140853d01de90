"""Is someone else's loss right? With no reference, it is held against itself."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rotbench.boxes.families import family
from rotbench.checks.abilities import abilities
from rotbench.checks.agreement import downhill_gains
from rotbench.checks.differences import check_gradient, check_gradient_coarsely
from rotbench.checks.evaluate import Batch, LossRaised, draw, implementation
from rotbench.checks.findings import Kind
from rotbench.checks.probe import Probe
from rotbench.checks.purity import check_purity
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.rule import compare, exemption, finite, require_finite
from rotbench.checks.weights import check_weights
from rotbench.losses.under_test import LossUnderTest

_DOWNHILL = 0.6  # a random direction gives 0.5
_DETACH = (
    "A deliberate detach() or no_grad block does this too. If that is the cause, "
    "pass --detached to test instead that the gradient leads to a higher IoU."
)


class Audit:
    def __init__(self, loss: LossUnderTest, settings: Settings) -> None:
        self.loss, self.settings = loss, settings
        self.no_gradient, self.no_float64 = can = abilities(loss, settings.device)
        self.values = implementation(loss, settings.device, gradient=False)
        self.evaluate = implementation(loss, settings.device, gradient=not self.no_gradient)
        self.probe = Probe(loss, settings.seed, settings.device, can.dtype, not self.no_gradient)
        self.batches: dict[str, Batch] = {}  # by dtype: the families on which it does not raise

    def _check_runs(self) -> Check:
        check = Check(self.loss.label, Topic.RUNS)
        for dtype in ("float32",) if self.no_float64 else ("float32", "float64"):
            batch = draw(self.loss, self.settings, dtype)
            fine = np.ones(len(batch.pred), bool)
            for name in dict.fromkeys(batch.family):
                try:
                    self.evaluate(batch.take(batch.family == name))
                except LossRaised as raised:
                    fine[batch.family == name] = False
                    same = [failure for failure in check.failures if failure.got == raised.failure.got]
                    if same:
                        same[0].families |= raised.failure.families
                    elif len(check.failures) < 3:
                        check.failures.append(raised.failure)
            check.pairs += len(batch.pred)
            if fine.any():
                self.batches[dtype] = batch.take(fine)
        return check

    def _check_finite(self, check: Check) -> None:
        for batch in self.batches.values():
            check.pairs += len(batch.pred)
            if not check.failures:  # float64 would repeat what float32 found
                require_finite(check, self.evaluate, batch)

    def _check_gradient(self, check: Check) -> None:
        check.skipped = (
            self.no_gradient or self.no_float64 or "it raises in float64" * ("float64" not in self.batches)
        )
        if not check.skipped:
            batch = self.batches["float64"]
            batch = batch.take(slice(None, None, 3 if len(batch.pred) > 1000 else 1))
            check_gradient(
                check, self.evaluate, lambda moved, _: self.values(moved).value, batch, self.settings.seed
            )
            check.failures = [replace(failure, hint=_DETACH) for failure in check.failures]

    def _check_gradient_coarsely(self, check: Check) -> None:
        batch = Batch.of(*family("ordinary", 200, self.settings.seed, "float32"))
        check_gradient_coarsely(check, self.evaluate, lambda moved, _: self.values(moved).value, batch)
        check.failures = [replace(failure, hint=_DETACH) for failure in check.failures]

    def _check_downhill(self, check: Check) -> None:
        check.skipped = self.no_gradient
        if not check.skipped:
            batch, gains = downhill_gains(self.probe)
            share = (gains > 0).mean()
            check.pairs, check.detail = len(gains), f"IoU rises for {share:.0%}"
            if share < _DOWNHILL:
                expected = f"a rise for {_DOWNHILL:.0%} of pairs"
                check.failures.append(
                    batch.failure(int(gains.argmin()), Kind.UPHILL, expected, f"{share:.0%}")
                )

    def _check_precision(self, check: Check) -> None:
        check.skipped = self.no_float64 or "it raises in float32" * ("float32" not in self.batches)
        if not check.skipped:
            batch = self.batches["float32"]
            # The pairs that are not finite have been reported already.
            batch = batch.take(np.asarray(finite(self.evaluate(batch)).all(1)))
            if not len(batch.pred):
                check.skipped = "no pair is finite"
                return
            compare(
                check,
                self.evaluate,
                lambda b: self.evaluate(b.astype("float64")),
                batch,
                exemption(self.loss),
            )

    def _check_purity(self, check: Check) -> None:
        check_purity(check, self.probe, next(iter(self.batches.values())))

    def _check_weights(self, check: Check) -> None:
        if not check_weights(check, self.loss, self.settings, gradient=not self.no_gradient):
            check.skipped = "it is not finite on ordinary pairs"

    def _run(self, topic: Topic, method: Callable[[Check], None], skipped: str = "") -> Check:
        check = Check(self.loss.label, topic, skipped=skipped if self.batches else "it raises an exception")
        try:
            if not check.skipped:
                method(check)
        except LossRaised as raised:
            check.failures.append(raised.failure)
        return check

    def checks(self, weights: bool) -> Iterator[Check]:
        yield self._check_runs()
        yield self._run(Topic.FINITE, self._check_finite)
        # Noise would fail every comparison, each time for the wrong reason.
        purity = self._run(Topic.CALLS, self._check_purity)
        random = "its result is random" * any(
            failure.kind is Kind.UNREPEATABLE for failure in purity.failures
        )
        if self.settings.detached:
            yield self._run(Topic.DOWNHILL, self._check_downhill, random)
        else:
            yield self._run(Topic.GRADIENT, self._check_gradient, random)
            if self.no_float64 and not self.no_gradient:
                yield self._run(Topic.COARSE_GRADIENT, self._check_gradient_coarsely, random)
        yield self._run(Topic.PRECISION, self._check_precision, random)
        yield purity
        if weights and (self.loss.takes_weight or self.loss.call.takes_avg_factor):
            impure = "a pair's result depends on more than the pair" * bool(purity.failures)
            yield self._run(Topic.WEIGHTS, self._check_weights, random or impure)
