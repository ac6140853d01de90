"""Gradient descent on every box at once, at each step size of the search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import rotloss
from rotbench.checks.safe import SafeEvaluator
from rotbench.fitting.cases import Problems


@dataclass(frozen=True)
class Optimiser:
    name: str
    make: Callable[..., torch.optim.Optimizer]
    step_sizes: tuple[float, ...]


OPTIMISERS = {
    "adam": Optimiser("Adam", torch.optim.Adam, (0.003, 0.01, 0.03, 0.1, 0.3)),
    # Its steps follow the size of the loss, which differs a hundredfold, so its search is wider.
    "sgd": Optimiser("SGD", partial(torch.optim.SGD, momentum=0.9), (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)),
}


class State(NamedTuple):
    """The state of a descent. Each array has the shape (learning rates, problems)."""

    iou: NDArray[np.float64]  # 0 once broken
    broken: NDArray[np.bool_]  # the loss raised, or it, its gradient or the box stopped being finite


def decode(deltas: Tensor, anchor: Tensor) -> Tensor:
    """Decode a detector's usual deltas: offsets in anchor sides, logarithms of the sides, and radians."""
    centre = anchor[..., :2] + deltas[..., :2] * anchor[..., 2:4]
    return torch.cat([centre, anchor[..., 2:4] * deltas[..., 2:4].exp(), deltas[..., 4:]], -1)


def descend(
    loss: SafeEvaluator, weight: float, problems: Problems, optimiser: Optimiser, steps: int
) -> Iterator[State]:
    """Yield the state at the anchors and after each step. Only the loss runs on the loss's device."""
    anchor = torch.from_numpy(problems.anchor)
    deltas = [torch.zeros_like(anchor, requires_grad=True) for _ in optimiser.step_sizes]
    target = torch.from_numpy(problems.target).repeat(len(deltas), 1, 1)
    stepper = optimiser.make(
        [{"params": [delta], "lr": size} for delta, size in zip(deltas, optimiser.step_sizes, strict=True)]
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(stepper, steps)
    live = np.ones(target.shape[:2], bool)
    for step in range(steps + 1):
        pred = decode(torch.stack(deltas), anchor)
        boxes, rows = pred.detach(), np.zeros((*live.shape, 6))
        live &= boxes.float().isfinite().all(-1).numpy()
        if live.any():
            rows[live] = loss(boxes.numpy()[live], target.numpy()[live])
            live &= np.isfinite(rows).all(-1)
        yield State(np.where(live, rotloss.skew_iou(boxes, target).numpy(), 0), ~live)
        if step < steps:
            stepper.zero_grad()
            pred.backward(weight * torch.from_numpy(rows[..., 1:]))
            stepper.step()
            schedule.step()
