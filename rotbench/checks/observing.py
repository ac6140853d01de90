"""Running a scenario, and noting everything that the loss does in it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rotbench.boxes.families import Pairs
from rotbench.checks.evaluate import Outcome, array
from rotbench.checks.inputs import Inputs
from rotbench.checks.scenarios import Scenario, Sequence
from rotbench.losses import process
from rotbench.losses.calling import differentiate
from rotbench.losses.loss import Loss
from rotbench.output.environment import threads


class Observed(NamedTuple):
    """The results of the rows with non-zero weight, divided by their weights and upstream gradients."""

    values: Tensor
    gradient: Tensor | None  # None also in float16, which underflows without a GradScaler
    reduced: float  # the mean or the sum, or NaN if the values were not reduced
    finite: bool  # the result and its whole gradient
    dead_rows_move: bool  # a row of weight 0 has a gradient
    overwritten: dict[str, int]  # the first changed row of each input that was changed

    def outcome(self, rows: NDArray | slice = slice(None)) -> Outcome:
        return Outcome(
            array(self.values[rows]), None if self.gradient is None else array(self.gradient[rows])
        )


def caller(
    loss: Loss, scenario: Scenario, inputs: Inputs, backend: str | None
) -> Callable[[Tensor, Tensor], Tensor]:
    return loss.caller(scenario.reduction, inputs.anchor, inputs.weight, inputs.avg_factor, backend)


def divisor(scenario: Scenario, inputs: Inputs) -> float:
    """Return what the library divides the weighted values by."""
    if scenario.reduction != "mean":
        return 1.0
    return float(len(inputs.pred) if inputs.avg_factor is None else inputs.avg_factor)


def shares(scenario: Scenario, inputs: Inputs) -> Tensor:
    """Return what each row's own gradient is multiplied by."""
    weights = inputs.row_weights / divisor(scenario, inputs)
    return weights if inputs.upstream is None else weights * inputs.upstream


@contextmanager
def _surroundings(scenario: Scenario, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if scenario.autocast:
            stack.enter_context(torch.autocast(device.type))
        if scenario.threads > torch.get_num_threads():
            stack.enter_context(threads(scenario.threads))
        yield


def _run(loss: Loss, scenario: Scenario, inputs: Inputs, backend: str | None) -> tuple[Tensor, Tensor | None]:
    call = caller(loss, scenario, inputs, backend)
    pred, target = inputs.pred.detach(), inputs.target

    def forward(boxes: Tensor) -> Tensor:
        with _surroundings(scenario, boxes.device):
            result = call(boxes, target)
        if scenario.sequence is Sequence.BEFORE_OTHER_BOXES:
            call(target.clone().requires_grad_(scenario.gradient).clone(), pred.clone())
        return result

    def upstream(result: Tensor) -> Tensor:
        return torch.ones_like(result) if inputs.upstream is None else inputs.upstream.to(result.dtype)

    def once() -> tuple[Tensor, Tensor | None]:
        if not scenario.gradient:
            return forward(pred), None
        return differentiate(
            forward, pred, upstream, 2 if scenario.sequence is Sequence.BACKWARD_TWICE else 1
        )

    if scenario.sequence is Sequence.REPEATED:
        once()
    elif scenario.sequence is Sequence.AFTER_OTHER_BOXES:
        _turn_over(pred, target)
        once()
        _turn_over(pred, target)
    return once()


def _turn_over(*tensors: Tensor) -> None:
    for tensor in tensors:
        tensor.detach().copy_(tensor.detach().flip(0))


def _overwritten(before: dict[str, Tensor], inputs: Inputs) -> dict[str, int]:
    changed = {}
    for name, tensor in inputs.tensors.items():
        rows = (tensor.nan_to_num() != before[name].nan_to_num()).nonzero()
        if len(rows):
            changed[name] = int(rows[0, 0])
    return changed


def observe(
    loss: Loss, scenario: Scenario, inputs: Inputs, backend: str | None = None, with_values: bool = True
) -> Observed:
    """Make the scenario's call. If that reduces, the rows' values take one more call, or else are NaN."""
    before, live = {name: tensor.detach().clone() for name, tensor in inputs.tensors.items()}, inputs.live
    with torch.inference_mode(False), torch.set_grad_enabled(scenario.gradient):
        result, gradient = _run(loss, scenario, inputs, backend)
        result, reduced = result.detach(), np.nan
        if scenario.reduction == "none":
            values = result[live] / inputs.row_weights[live]
        else:
            reduced = float(result.flatten()[0])  # this also tells unreduced values from their mean
            unknown = inputs.target.new_full(live.shape, torch.nan)
            values = _values(loss, scenario, inputs, backend) if with_values else unknown
    finite = bool(result.isfinite().all() and (gradient is None or gradient.isfinite().all()))
    overwritten = _overwritten(before, inputs)
    if not scenario.gradient or inputs.pred.dtype is torch.float16:
        return Observed(values, None, reduced, finite, False, overwritten)
    if gradient is None:  # a loss may return a constant where nothing overlaps
        gradient = torch.zeros_like(inputs.pred)
    factors = shares(scenario, inputs)
    moves = bool((gradient[factors == 0] != 0).any())
    return Observed(values, gradient[live] / factors[live, None], reduced, finite, moves, overwritten)


def _values(loss: Loss, scenario: Scenario, inputs: Inputs, backend: str | None) -> Tensor:
    if not len(inputs.live) and len(inputs.pred):  # whether it takes an empty batch is another scenario
        return inputs.target.new_zeros(0)
    rows = inputs.live if len(inputs.live) < len(inputs.pred) else slice(None)
    pred = inputs.pred.detach()[rows].to(inputs.target.dtype)
    if scenario.gradient:  # so that it takes the same path as in the scenario's call
        pred = pred.requires_grad_().clone()
    anchor = None if inputs.anchor is None else inputs.anchor[rows]
    values = loss(pred, inputs.target[rows], anchor, backend=backend).detach()
    return values[inputs.live] if isinstance(rows, slice) else values


def observe_afresh(
    loss: Loss,
    scenario: Scenario,
    pairs: Pairs,
    dtype: str = "float32",
    backend: str | None = None,
    with_values: bool = True,
) -> tuple[Inputs, Observed, list[str]]:
    """Observe the loss from its original state. Also return the names of the global state that it changes."""
    for _ in range(2):  # a change counts only if it happens again, since compiling may draw random numbers
        loss.reset()
        inputs = scenario.inputs(pairs, loss.device, dtype)
        process.advance_generators(loss.device)
        before = process.ProcessState(loss.device)
        try:
            observed, changes = observe(loss, scenario, inputs, backend, with_values), before.changes()
        finally:
            before.settings.restore()
        if not changes:
            break
    return inputs, observed, changes
