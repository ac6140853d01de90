"""The checks of a user's function. It has no reference, so it is compared with itself."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import Boxes, family
from rotbench.checks.agreement import downhill_gains
from rotbench.checks.consistency import ANY_FINITE, check_inputs_intact, check_repeatable, check_scenarios
from rotbench.checks.differences import check_gradient, check_gradient_coarsely
from rotbench.checks.evaluate import Batch, LossRaised, by_family, draw, implementation
from rotbench.checks.findings import Finding, Kind
from rotbench.checks.probe import Probe
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.rule import compare, exemption, finite, require_finite
from rotbench.checks.scenarios import NO_GRADIENT
from rotbench.losses.loss import Loss

_DOWNHILL = 0.6  # a random direction gives 0.5
_DETACH = (
    "A deliberate detach() or no_grad block does this too. If that is the cause, "
    "pass --detached to test instead that the gradient leads to a higher IoU."
)
_RECONNECT = (
    "Look for detach(), no_grad, item(), NumPy or torch.tensor(...) between the prediction and the result."
)


class Audit:
    def __init__(self, loss: Loss, settings: Settings) -> None:
        self.loss, self.settings = loss, settings
        self.dtypes = ("float32",) if loss.no_float64 else ("float32", "float64")
        self.evaluate = implementation(loss, gradient=not loss.no_gradient)
        self.batches: dict[str, Batch] = {}  # by dtype: the families on which it does not raise
        self.varies = False  # whether two equal calls give different results

    def _values(self, moved: Batch, _: Boxes) -> NDArray[np.float64]:
        return implementation(self.loss, gradient=False)(moved).value

    def _check_runs(self) -> Check:
        check = Check(self.loss.label, Topic.RUNS)
        for dtype in self.dtypes:
            batch = draw(self.loss, self.settings, dtype)
            fine = np.ones(len(batch.pred), bool)
            for name in dict.fromkeys(batch.family):
                try:
                    self.evaluate(batch.take(batch.family == name))
                except LossRaised as raised:
                    fine[batch.family == name] = False
                    same = [failure for failure in check.failures if failure.cause == raised.failure.cause]
                    if same:
                        same[0].families |= raised.failure.families
                    elif len(check.failures) < 3:
                        check.failures.append(raised.failure)
            check.pairs += len(batch.pred)
            if fine.any():
                self.batches[dtype] = batch.take(fine)
        if self.loss.no_gradient and self.batches and NO_GRADIENT not in self.settings.waived:
            reason = self.loss.no_gradient
            check.failures.append(Finding(Kind.NO_GRADIENT, got=reason, cure=_RECONNECT, waiver=NO_GRADIENT))
        return check

    def _check_finite(self, check: Check) -> None:
        for batch in self.batches.values():
            check.pairs += len(batch.pred)
            if not check.failures:  # float64 would repeat what float32 found
                require_finite(check, by_family(self.evaluate), batch)

    def _check_gradient(self, check: Check) -> None:
        check.skipped = self.loss.no_gradient or self.loss.no_float64
        if not check.skipped and "float64" not in self.batches:
            check.skipped = "it raises in float64"
        if not check.skipped:
            batch = self.batches["float64"]
            batch = batch.take(slice(None, None, 3 if len(batch.pred) > 1000 else 1))
            check_gradient(check, self.evaluate, self._values, batch, self.settings.seed)
            for failure in check.failures:
                failure.hint = _DETACH

    def _check_gradient_coarsely(self, check: Check) -> None:
        batch = Batch.of(*family("ordinary", 200, self.settings.seed, "float32"))
        check_gradient_coarsely(check, self.evaluate, self._values, batch)
        for failure in check.failures:
            failure.hint = _DETACH

    def _check_downhill(self, check: Check) -> None:
        check.skipped = self.loss.no_gradient
        if not check.skipped:
            batch, gains = downhill_gains(Probe(self.loss, self.settings.seed))
            share = (gains > 0).mean()
            check.pairs, check.detail = len(gains), f"IoU rises for {share:.0%}"
            if share < _DOWNHILL:
                expected = f"a rise for {_DOWNHILL:.0%} of pairs"
                check.failures.append(
                    batch.failure(int(gains.argmin()), Kind.UPHILL, expected, f"{share:.0%}")
                )

    def _check_precision(self, check: Check) -> None:
        if self.loss.no_float64 or "float32" not in self.batches:
            check.skipped = self.loss.no_float64 or "it raises in float32"
            return
        batch = self.batches["float32"]
        # The pairs that are not finite have been reported already.
        batch = batch.take(np.asarray(finite(by_family(self.evaluate)(batch)).all(1)))
        if not len(batch.pred):
            check.skipped = "no pair is finite"
            return
        compare(
            check, self.evaluate, lambda b: self.evaluate(b.astype("float64")), batch, exemption(self.loss)
        )

    def _check_calls(self, check: Check) -> None:
        check_inputs_intact(check, self.loss, next(iter(self.batches.values())))
        self.varies = not check_repeatable(check, self.loss, self.settings, list(self.batches)[-1])
        if not (self.varies and check.failures):
            self._check_scenarios(check)

    def _check_scenarios(self, check: Check) -> None:
        tolerance = ANY_FINITE if self.varies else None
        for dtype in reversed(self.batches):  # float64 shows the smaller differences
            check_scenarios(check, self.loss, self.settings, (check.topic,), dtype, tolerance=tolerance)
        if self.varies:
            check.detail = "its results vary, so they were not compared"

    def _run(self, topic: Topic, method: Callable[[Check], None], skipped: str = "") -> Check:
        check = Check(self.loss.label, topic, skipped=skipped if self.batches else "it raises an exception")
        try:
            if not check.skipped:
                method(check)
        except LossRaised as raised:
            check.failures.append(raised.failure)
        return check

    def checks(self, weights: bool) -> Iterator[Check]:
        loss = self.loss
        yield self._check_runs()
        yield self._run(Topic.FINITE, self._check_finite)
        calls = self._run(Topic.CALLS, self._check_calls)
        # Noise would fail every comparison, each time for the wrong reason.
        noisy = "its result changes from call to call" if self.varies else ""
        if self.settings.detached:
            yield self._run(Topic.DOWNHILL, self._check_downhill, noisy)
        else:
            yield self._run(Topic.GRADIENT, self._check_gradient, noisy)
            if loss.no_float64 and not loss.no_gradient:
                yield self._run(Topic.COARSE_GRADIENT, self._check_gradient_coarsely, noisy)
        yield self._run(Topic.PRECISION, self._check_precision, noisy)
        yield calls
        if weights and (loss.takes_weight or loss.takes_avg_factor or loss.reduces):
            impure = any(not failure.waiver for failure in calls.failures)
            skipped = noisy or ("a pair's result depends on more than the pair" if impure else "")
            yield self._run(Topic.WEIGHTS, self._check_scenarios, skipped)
