"""The call that is timed, and what it gives for each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rotbench.checks.evaluate import Outcome, array
from rotbench.errors import describe_exception
from rotbench.losses.under_test import LossUnderTest
from rotbench.timing.inputs import Inputs

Result = tuple[Any, Tensor | None]  # a mean, and its gradient if one is asked for


class WrongResult(Exception):
    """Its message says what a loss did wrong."""


def why_it_failed(error: BaseException) -> str:
    if isinstance(error, WrongResult):
        return str(error)
    if any(words in str(error) for words in ("does not require grad", "allow_unused")):  # autograd's
        return "it has no gradient"
    return f"it raised {describe_exception(error)}"


def mean_of(per_pair: Callable[..., Tensor], inputs: Inputs) -> Callable[[], Tensor]:
    """The weighted mean as a careful user would write it: with sparse weights, of the live rows only."""
    pred, target, anchor, weight, avg_factor = inputs
    if weight is None or avg_factor is None:
        return lambda: per_pair(pred.to(target.dtype), target, anchor).mean()
    if weight.ndim == 1:
        return lambda: (per_pair(pred, target, anchor) * weight).sum() / avg_factor

    def of_live_rows() -> Tensor:
        rows = weight[:, 0].nonzero()[:, 0]
        return (per_pair(pred[rows], target[rows], None) * weight[rows].mean(1)).sum() / avg_factor

    return of_live_rows


def with_gradient(mean: Callable[[], Tensor], pred: Tensor) -> Callable[[], Result]:
    if not pred.requires_grad:
        return lambda: (mean(), None)
    return lambda: (value := mean(), torch.autograd.grad(value, pred)[0])


class Observed(NamedTuple):
    mean: float
    values: Tensor  # of the live rows
    gradient: Tensor | None  # of each live row's own loss. None in float16, which underflows with no scaler
    finite: bool  # the mean and its whole gradient
    dead_rows_move: bool  # some row of weight 0 has a gradient

    def outcome(self, rows: Any = slice(None)) -> Outcome:
        return Outcome(
            array(self.values[rows]), None if self.gradient is None else array(self.gradient[rows])
        )


class Caller(NamedTuple):
    """A loss, called as a training loop would."""

    loss: LossUnderTest
    backend: str | None = None
    withhold_weights: bool = False  # apply them outside, even if it takes them
    own_reduction: bool = False  # do not ask it for the mean

    @property
    def passes_weights(self) -> bool:
        return self.loss.takes_weight and not self.withhold_weights

    def _mean(self, inputs: Inputs) -> Callable[[], Tensor]:
        loss, backend = self.loss, self.backend
        pred, target, anchor, weight, avg_factor = inputs
        if self.own_reduction and not loss.has_backends:
            # Unreduced values are told from their mean and their sum by taking the first.
            return lambda: loss.as_set(pred, target).flatten()[0]
        if weight is not None and not self.passes_weights:
            return mean_of(loss, inputs)
        if loss.has_backends:  # directly, as a microsecond shows here
            keywords = {"anchor": anchor, "weight": weight, "avg_factor": avg_factor, "backend": backend}
            function, keywords = loss.function, keywords | loss.parameters
            if not loss.takes_corners:
                return lambda: function(pred, target, **keywords)
        elif weight is not None and weight.ndim == 2 and not loss.call.like_mmrotate:
            weight = weight[:, 0]
        return lambda: loss.mean(pred.to(target.dtype), target, weight, avg_factor, anchor, backend)

    def work(self, inputs: Inputs) -> Callable[[], Result]:
        return with_gradient(self._mean(inputs), inputs.pred)

    def observe(self, inputs: Inputs, meanwhile: Inputs | None = None) -> Observed:
        """Make the timed call, and one more for the rows' own values.

        The loss is also called on `meanwhile` before the backward, as a detector does for its next level.
        """
        before = {name: tensor.detach().clone() for name, tensor in inputs.tensors.items()}
        shares, live = inputs.shares(), inputs.live_rows()
        means = [self._mean(each) for each in (inputs, meanwhile) if each]
        mean, gradient = with_gradient(lambda: [call() for call in means][0], inputs.pred)()  # noqa: RUF015
        rows = live if len(live) < len(shares) else slice(None)
        pred, target, anchor = inputs.pred[rows], inputs.target[rows], inputs.anchor
        values = self.loss(pred.to(target.dtype), target, anchor, self.backend).detach()
        for name, tensor in inputs.tensors.items():
            if not torch.equal(tensor.nan_to_num(), before[name].nan_to_num()):
                raise WrongResult(f"it overwrites its {name}")
        finite = bool(mean.isfinite() and (gradient is None or gradient.isfinite().all()))
        if gradient is None or gradient.dtype is torch.float16:
            return Observed(float(mean.detach()), values, None, finite, False)
        moves = bool(gradient[shares == 0].any())
        return Observed(float(mean.detach()), values, gradient[rows] / shares[rows, None], finite, moves)
