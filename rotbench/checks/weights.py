"""Is the call that training makes right? Weights, `avg_factor`, dead rows and the mean of a ragged batch.

What is expected follows from the loss's own values and gradients for each pair, which other checks judge.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rotbench.boxes.families import boxes, family, generator
from rotbench.checks.evaluate import Batch, Outcome, array, differentiate, finding_of, implementation
from rotbench.checks.findings import Finding, Kind
from rotbench.checks.records import DEAD_ROWS, Check, Settings
from rotbench.checks.rule import TOLERANCES, Typical, allowances, errors, finite, written
from rotbench.losses.under_test import LossUnderTest

_RAGGED = 37  # rows: whole vectors and a part of one, and less than any block
_AVG_FACTOR = 11.0
_DEAD_CURE = (
    "0 * NaN is NaN, in the gradient too. Select the rows with weight > 0 before computing the loss, "
    f"or pass --waive '{DEAD_ROWS}' if yours always hold proper boxes."
)


class _Call(NamedTuple):
    name: str
    weights: NDArray | None = None
    avg_factor: float | None = None
    dead_pred: float | None = None  # what the rows with no weight hold, if not boxes
    dead_target: float | None = None


def anchored_pairs(settings: Settings, dtype: str) -> Batch:
    """Twice the ragged batch, so that live rows lie beyond its end, for a kernel that reads too far."""
    batch = Batch.of(*family("ordinary", 2 * _RAGGED, settings.seed), "with anchors and weights")
    return batch._replace(anchor=boxes(generator(settings.seed, "anchors"), 2 * _RAGGED)).astype(dtype)


def _calls(loss: LossUnderTest, settings: Settings) -> Iterator[_Call]:
    weights = generator(settings.seed, "weights").permutation(np.resize([0.0, 0.5, 1.0, 2.0], _RAGGED - 1))
    weights = np.append(weights, 1)
    yield _Call("the plain mean")
    if loss.takes_weight:
        yield _Call("the weighted mean", weights)
    avg_factor = _AVG_FACTOR if loss.has_backends or loss.call.takes_avg_factor else None
    if avg_factor:
        yield _Call("the mean with avg_factor", weights if loss.takes_weight else None, avg_factor)
    if loss.takes_weight and DEAD_ROWS not in settings.waived:
        yield _Call("the mean with NaN in the rows of weight 0", weights, avg_factor, np.nan, np.nan)
        yield _Call("the mean with all-zero targets in the rows of weight 0", weights, avg_factor, None, 0)
        yield _Call("the mean with every weight 0", 0 * weights, avg_factor)


class _Trial:
    def __init__(
        self, loss: LossUnderTest, settings: Settings, dtype: str, backend: str | None, gradient: bool
    ) -> None:
        self.loss, self.device, self.backend, self.gradient = loss, settings.device, backend, gradient
        self.padded = anchored_pairs(settings, dtype)
        self.batch = self.padded.take(slice(_RAGGED))
        self.each = implementation(loss, self.device, backend, gradient)(self.batch)

    def _tensor(self, numbers: NDArray, dead: Any = False, filling: float | None = None) -> Tensor:
        numbers = numbers.astype(self.batch.pred.dtype)
        if filling is not None:
            numbers[:_RAGGED][dead] = filling
        return torch.tensor(numbers, device=self.device)

    def run(self, call: _Call, shape: tuple[int, ...]) -> tuple[float, NDArray | None]:
        """`shape` is that of one pair's weight."""
        dead, weight = call.weights is not None and call.weights == 0, None
        if call.weights is not None:
            weight = self._tensor(
                np.multiply.outer(np.append(call.weights, np.ones(_RAGGED)), np.ones(shape))
            )
            weight = weight[:_RAGGED]
        assert self.padded.anchor is not None
        pred = self._tensor(self.padded.pred, dead, call.dead_pred)
        target = self._tensor(self.padded.target, dead, call.dead_target)[:_RAGGED]
        anchor = self._tensor(self.padded.anchor)[:_RAGGED]

        def mean(pred: Tensor) -> Tensor:
            return self.loss.mean(pred[:_RAGGED], target, weight, call.avg_factor, anchor, self.backend)

        with torch.inference_mode(False), torch.set_grad_enabled(self.gradient):
            value, gradient = differentiate(mean, pred) if self.gradient else (mean(pred), None)
        return float(array(value)), None if gradient is None else array(gradient)[:_RAGGED]

    def weight_shapes(self) -> list[tuple[int, ...]]:
        """The first that it takes; and one weight for each number too, as MMRotate's anchor heads pass."""
        if self.loss.has_backends:
            return [()] if self.loss.takes_corners else [(), (5,)]
        taken: list[tuple[int, ...]] = []
        for shape in ((), (5,), (1,)) if self.loss.takes_weight and not self.loss.takes_corners else ():
            with suppress(Exception):
                self.run(_Call("", np.ones(_RAGGED)), shape)
                taken.append(shape)
        both = self.loss.call.like_mmrotate
        return ([shape for shape in taken if shape != (1,)] if both else taken[:1]) or [()]

    def failure(self, call: _Call, shape: tuple[int, ...]) -> Finding | None:
        what = (
            call.name + f", weights of shape (N, {shape[0]}),"
            if shape and call.weights is not None
            else call.name
        )
        try:
            value, gradient = self.run(call, shape)
        except Exception as error:
            return finding_of(error)
        weights = np.ones(_RAGGED) if call.weights is None else call.weights
        terms, divisors = weights * self.each.value, [call.avg_factor or _RAGGED]
        if not (call.avg_factor or self.loss.has_backends):  # libraries differ on what a mean is over
            divisors += [
                x * each for x in (_RAGGED, weights.sum(), (weights > 0).sum()) if x for each in (1, 5)
            ] + [1]
        right = [x for x in divisors if abs(value * x - terms.sum()) <= 1e-4 * abs(terms).sum()]
        if not right:
            return Finding(
                Kind.CHANGES, f"{terms.sum() / divisors[0]:.9g}", f"{value:.9g}", subject=f"{what} is wrong"
            )
        if self.each.gradient is None:
            return None
        got = Outcome(terms, np.zeros((_RAGGED, 5)) if gradient is None else gradient * right[0])
        expected = Outcome(terms, self.each.gradient * weights[:, None])
        allowed = allowances(expected, self.batch, TOLERANCES["float32"], Typical.of(self.each, self.batch))
        allowed[weights == 0] = 0
        for row in np.flatnonzero(~(errors(got, expected, self.batch) <= allowed)[:, 1])[:1]:
            wanted, found = (
                written(np.asarray(outcome.gradient)[[row]] / right[0]) for outcome in (expected, got)
            )
            return Finding(Kind.CHANGES, wanted, found, subject=f"the gradient of {what} is wrong")
        return None


def check_weights(
    check: Check,
    loss: LossUnderTest,
    settings: Settings,
    dtype: str = "float32",
    backend: str | None = None,
    gradient: bool = True,
) -> bool:
    """Add the first failure to `check`, since it explains the rest. False if nothing could be checked."""
    trial = _Trial(loss, settings, dtype, backend, gradient)
    if not finite(trial.each).all():
        return False
    shapes = trial.weight_shapes()
    check.pairs += _RAGGED
    for call in _calls(loss, settings):
        for shape in shapes if call.weights is not None else shapes[:1]:
            if failure := trial.failure(call, shape):
                if call.dead_target is not None and not loss.has_backends:
                    failure.families, failure.cure = {DEAD_ROWS: int((call.weights == 0).sum())}, _DEAD_CURE  # type: ignore[union-attr]
                check.failures.append(failure)
                return True
    return True
