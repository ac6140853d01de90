"""A whole run of `fit`: each loss at every learning rate, and each figure at the rate that is best for it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import rotref
from rotbench.boxes.families import Boxes
from rotbench.checks.findings import Finding
from rotbench.checks.safe import SafeEvaluator, safe_evaluator
from rotbench.errors import unknown
from rotbench.fitting.cases import DEGENERATE, Problems, case_shares, problems
from rotbench.fitting.descent import OPTIMISERS, Optimiser, descend
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.loss import Loss
from rotbench.losses.under_test import resolve
from rotbench.losses.weighted import Weighted, resolve_weighted
from rotbench.output.progress import Progress, silent

OVERALL = "overall"
# The figures that get a learning rate of their own, and whether more (1) or less (-1) is better.
TUNED = {"mean_iou": 1, "above_75": 1, "above_90": 1, "steps_to_90": -1, "failures": -1}


@dataclass(frozen=True)
class Figures:
    pairs: int
    start_iou: float  # the anchors' mean
    mean_iou: float
    above_75: float
    above_90: float
    steps_to_90: int | None  # until half of the boxes have reached 0.9; None if they never do
    failures: int  # ended below an IoU of 0.5, the broken ones among them
    broken: int  # the loss raised, or something stopped being finite


@dataclass(frozen=True)
class RateTrial:
    """One loss at one learning rate. Each dictionary of cases has OVERALL, and then each case with boxes."""

    lr: float
    figures: dict[str, Figures]  # of all seeds' boxes together
    by_seed: dict[int, dict[str, Figures]]
    convergence: dict[str, NDArray]  # by case, (seeds, steps + 1): the mean IoU, from the anchors on
    weighted_iou: list[float]  # for each seed, the cases' mean IoUs weighted by how often the cases occur
    degenerate_broken: int

    def values(self, case: str, figure: str) -> list:
        """Return one figure for each seed."""
        return [getattr(cases[case], figure) for cases in self.by_seed.values()]


@dataclass(frozen=True)
class Fit:
    """One loss at every learning rate. A rate is chosen on all seeds together, never for a single seed."""

    loss: str
    trials: list[RateTrial]  # by the mean IoU over all steps, highest first; this order settles ties
    shares: dict[str, float]  # the weights of the cases in `weighted_iou`
    degenerate: int  # targets that are left out of the figures
    fault: Finding | None  # at any learning rate

    def best(self, figure: str, case: str = OVERALL) -> RateTrial:
        """Return the trial whose learning rate is best for one of the TUNED figures in one case."""

        def merit(trial: RateTrial) -> tuple[int, float]:
            reached = [value for value in trial.values(case, figure) if value is not None]
            return len(reached), TUNED[figure] * math.fsum(reached)

        return max(self.trials, key=merit)

    @property
    def best_weighted(self) -> RateTrial:
        return max(self.trials, key=lambda trial: fmean(trial.weighted_iou))

    @property
    def figures(self) -> dict[str, Figures]:
        """The figures of all seeds' boxes by case, each at its own best learning rate."""
        return self.tuned(lambda trial: trial.figures)

    def tuned(self, cases_of: Callable[[RateTrial], dict[str, Figures]]) -> dict[str, Figures]:
        """Take each figure from its best trial. `broken` is a part of `failures`, so it shares that trial."""

        def combined(case: str) -> Figures:
            at_best = {figure: cases_of(self.best(figure, case))[case] for figure in TUNED}
            return replace(at_best["failures"], **{name: getattr(at_best[name], name) for name in TUNED})

        return {case: combined(case) for case in self.trials[0].figures}


class _Descent(NamedTuple):
    """One seed's boxes, at each step size."""

    means: NDArray  # the mean IoU: (step sizes, groups, steps + 1)
    start: NDArray  # the anchors' IoU; this and the others are (step sizes, boxes)
    iou: NDArray
    reached: NDArray  # the first step at an IoU of 0.9
    broken: NDArray


def _groups(case: NDArray) -> dict[str, NDArray]:
    sound = case != DEGENERATE
    return {OVERALL: sound} | {str(name): case == name for name in dict.fromkeys(case[sound])}


def _descent(
    evaluate: SafeEvaluator,
    weight: float,
    tasks: Problems,
    optimiser: Optimiser,
    steps: int,
    tell: Callable[[int], None],
) -> _Descent:
    groups = _groups(tasks.case)
    means = np.empty((len(optimiser.step_sizes), len(groups), steps + 1))
    reached = np.full((len(means), len(tasks.case)), np.inf)
    for step, state in enumerate(descend(evaluate, weight, tasks, optimiser, steps)):
        if step % 20 == 0:
            tell(step)
        means[..., step] = np.transpose([state.iou[:, rows].mean(1) for rows in groups.values()])
        reached[(state.iou >= 0.9) & np.isinf(reached)] = step
    start = np.broadcast_to(rotref.skew_iou(tasks.anchor, tasks.target), reached.shape)
    return _Descent(means, start, state.iou, reached, state.broken)


def _figures(start: NDArray, iou: NDArray, reached: NDArray, broken: NDArray) -> Figures:
    middle = np.quantile(reached, 0.5, method="lower")
    return Figures(
        pairs=iou.size,
        start_iou=float(start.mean()),
        mean_iou=float(iou.mean()),
        above_75=float((iou > 0.75).mean()),
        above_90=float((iou > 0.9).mean()),
        steps_to_90=int(middle) if np.isfinite(middle) else None,
        failures=int((iou < 0.5).sum()),
        broken=int(broken.sum()),
    )


def _trial(
    descents: dict[int, _Descent], index: int, lr: float, case: NDArray, shares: dict[str, float]
) -> RateTrial:
    groups = _groups(case)
    # Each of these has a row for each seed.
    curves, *ends = (
        np.array([part[index] for part in parts]) for parts in zip(*descents.values(), strict=True)
    )

    def figures(seeds: int | slice) -> dict[str, Figures]:
        return {name: _figures(*(end[seeds, rows] for end in ends)) for name, rows in groups.items()}

    by_seed = {seed: figures(i) for i, seed in enumerate(descents)}
    return RateTrial(
        lr,
        figures(slice(None)),
        by_seed,
        {name: curves[:, i] for i, name in enumerate(groups)},
        [sum(share * cases[name].mean_iou for name, share in shares.items()) for cases in by_seed.values()],
        sum(int(descent.broken[index, case == DEGENERATE].sum()) for descent in descents.values()),
    )


def fit(
    losses: Iterable[str | Loss | Callable[..., Tensor]] = (),
    boxes: Boxes | None = None,
    optimiser: str = "adam",
    steps: int = 200,
    pairs: int = 200,
    tsize: int = 50,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = silent,
    seeds: int = 1,
    lr: Sequence[float] = (),
    load: Callable[[Any], Loss] | None = None,
) -> list[Fit]:
    """Fit the same boxes with each loss, or with every built-in loss if none is named.

    Each seed draws new boxes. `lr` replaces the optimiser's usual list of learning rates.
    """
    if optimiser not in OPTIMISERS:
        raise unknown("optimiser", optimiser, OPTIMISERS)
    tasks = {number: problems(pairs, number, boxes) for number in range(seed, seed + seeds)}
    entries = resolve_weighted(list(losses) or RECORDS, load or partial(resolve, tsize=tsize))
    runnable = [safe_evaluator(entry.loss, device, gradient=True) for entry in entries]
    method, runs = OPTIMISERS[optimiser], count()
    method = replace(method, step_sizes=tuple(lr) or method.step_sizes)
    case, shares = tasks[seed].case, case_shares(boxes)  # all seeds have the same cases

    def tell(label: str, run: int, step: int) -> None:
        progress(label, run * steps + step, len(runnable) * seeds * steps)

    def search(entry: Weighted, evaluate: SafeEvaluator) -> Fit:
        descents = {
            number: _descent(
                evaluate, entry.weight, drawn, method, steps, partial(tell, entry.label, next(runs))
            )
            for number, drawn in tasks.items()
        }
        trials = [_trial(descents, i, rate, case, shares) for i, rate in enumerate(method.step_sizes)]
        trials.sort(key=lambda trial: -trial.convergence[OVERALL].mean())
        degenerate = int((case == DEGENERATE).sum()) * seeds
        return Fit(entry.label, trials, shares, degenerate, evaluate.fault)

    return list(map(search, entries, runnable))
