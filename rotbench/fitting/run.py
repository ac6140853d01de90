"""A whole run of `fit`: each loss's search over step sizes, and the figures of the best."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import rotref
from rotbench.boxes.families import Boxes
from rotbench.checks.findings import Finding
from rotbench.checks.safe import SafeEvaluator, safe_evaluator
from rotbench.errors import unknown
from rotbench.fitting.cases import DEGENERATE, Problems, problems
from rotbench.fitting.descent import OPTIMISERS, Optimiser, descend
from rotbench.losses.under_test import resolve_all
from rotbench.output.progress import Progress, silent

OVERALL = "overall"
_TIE = 0.002  # final mean IoUs this close are equal, and the faster descent wins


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
class Fit:
    loss: str
    step_size: float
    search: dict[float, float]  # the overall mean IoU at each step size
    figures: dict[str, Figures]  # of all seeds' boxes: OVERALL, and then each case that has boxes
    by_seed: dict[int, dict[str, Figures]]
    convergence: dict[str, NDArray]  # by case, (seeds, steps + 1): the mean IoU, from the anchors on
    degenerate: int  # targets that are left out of the figures
    degenerate_broken: int
    fault: Finding | None  # at any step size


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
    evaluate: SafeEvaluator, tasks: Problems, optimiser: Optimiser, steps: int, tell: Callable[[int], None]
) -> _Descent:
    groups = _groups(tasks.case)
    means = np.empty((len(optimiser.step_sizes), len(groups), steps + 1))
    reached = np.full((len(means), len(tasks.case)), np.inf)
    for step, state in enumerate(descend(evaluate, tasks, optimiser, steps)):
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


def _best(
    evaluate: SafeEvaluator, descents: dict[int, _Descent], case: NDArray, sizes: Sequence[float]
) -> Fit:
    """One step size serves all the seeds, so that their spread is not that of the search."""
    means = np.mean([descent.means for descent in descents.values()], 0)
    final = means[:, 0, -1]
    best = int(np.where(final >= final.max() - _TIE, means[:, 0].mean(1), -1).argmax())
    groups, degenerate = _groups(case), case == DEGENERATE
    # Each of these has a row for each seed.
    curves, *ends = (
        np.array([part[best] for part in parts]) for parts in zip(*descents.values(), strict=True)
    )

    def figures(seeds: int | slice) -> dict[str, Figures]:
        return {name: _figures(*(end[seeds, rows] for end in ends)) for name, rows in groups.items()}

    return Fit(
        evaluate.loss.label,
        sizes[best],
        dict(zip(sizes, final.tolist(), strict=True)),
        figures(slice(None)),
        {seed: figures(i) for i, seed in enumerate(descents)},
        {name: curves[:, i] for i, name in enumerate(groups)},
        int(degenerate.sum()) * len(descents),
        sum(int(descent.broken[best, degenerate].sum()) for descent in descents.values()),
        evaluate.fault,
    )


def fit(
    losses: Iterable[str | Callable[..., Tensor]] = (),
    boxes: Boxes | None = None,
    optimiser: str = "adam",
    steps: int = 200,
    pairs: int = 200,
    tsize: int = 50,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = silent,
    seeds: int = 1,
) -> list[Fit]:
    """Fit the same boxes with each loss; with none named, with all of ours. Each seed draws new boxes."""
    if optimiser not in OPTIMISERS:
        raise unknown("optimiser", optimiser, OPTIMISERS)
    tasks = {number: problems(pairs, number, boxes) for number in range(seed, seed + seeds)}
    runnable = [safe_evaluator(loss, device, gradient=True) for loss in resolve_all(losses, tsize)]
    method, runs = OPTIMISERS[optimiser], count()

    def tell(label: str, run: int, step: int) -> None:
        progress(label, run * steps + step, len(runnable) * seeds * steps)

    def search(evaluate: SafeEvaluator) -> Fit:
        descents = {
            number: _descent(evaluate, drawn, method, steps, partial(tell, evaluate.loss.label, next(runs)))
            for number, drawn in tasks.items()
        }
        return _best(evaluate, descents, tasks[seed].case, method.step_sizes)  # all seeds have the same cases

    return list(map(search, runnable))
