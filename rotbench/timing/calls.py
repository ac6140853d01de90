"""The call that is timed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rotbench.boxes.families import Boxes, Pairs, around, family
from rotbench.checks.inputs import Inputs
from rotbench.checks.scenarios import SCENARIOS, Scenario
from rotbench.errors import describe_exception
from rotbench.timing.cases import Case

Result = tuple[Any, Tensor | None]  # a mean, and its gradient if one is asked for
# Larger batches repeat these pairs, so a baseline can hold the right result for every row. The number is
# prime, so a kernel that takes one block's rows for another's does not meet the same pairs there.
DISTINCT = 4093
TIMED = "the timed call"


def why_it_failed(error: BaseException) -> str:
    return f"it raised {describe_exception(error)}"


def timed_scenario(case: Case) -> Scenario:
    return replace(SCENARIOS[case.call], name=TIMED, rows=case.batch)


def timed_pairs(case: Case, seed: int, targets: Boxes | None) -> Pairs:
    count = min(timed_scenario(case).live_count, DISTINCT)
    if targets is None:
        return family("ordinary", count, seed, "float32")
    return around(targets, count, seed, "float32")


def work_of(mean: Callable[[Tensor, Tensor], Tensor], inputs: Inputs, gradient: bool) -> Callable[[], Result]:
    """Return a function that computes the mean of the inputs, and perhaps its gradient."""
    pred, target = inputs.pred.detach().requires_grad_(gradient), inputs.target
    if not gradient:
        return lambda: (mean(pred, target), None)
    return lambda: (value := mean(pred, target), torch.autograd.grad(value, pred)[0])
