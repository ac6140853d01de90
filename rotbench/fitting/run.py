"""A whole run of `fit`: each loss's search over step sizes, and the figures of the best."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import rotref
from rotbench.boxes.families import Boxes
from rotbench.checks.records import Failure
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
    figures: dict[str, Figures]  # OVERALL, and then each case that has boxes
    convergence: dict[str, list[float]]  # likewise: the mean IoU at the anchors and after each step
    degenerate: int  # targets that are left out of the figures
    degenerate_broken: int
    fault: Failure | None  # at any step size


def _half_reached(reached: NDArray) -> int | None:
    middle = np.quantile(reached, 0.5, method="lower")
    return int(middle) if np.isfinite(middle) else None


def _fit(
    evaluate: SafeEvaluator, tasks: Problems, optimiser: Optimiser, steps: int, tell: Callable[[int], None]
) -> Fit:
    degenerate = tasks.case == DEGENERATE
    groups = {OVERALL: ~degenerate} | {
        str(case): tasks.case == case for case in dict.fromkeys(tasks.case[~degenerate])
    }
    means = np.empty((len(optimiser.step_sizes), len(groups), steps + 1))
    reached = np.full((len(means), len(tasks.case)), np.inf)
    for step, state in enumerate(descend(evaluate, tasks, optimiser, steps)):
        if step % 20 == 0:
            tell(step)
        means[..., step] = np.transpose([state.iou[:, rows].mean(1) for rows in groups.values()])
        reached[(state.iou >= 0.9) & np.isinf(reached)] = step

    final = means[:, 0, -1]
    best = int(np.where(final >= final.max() - _TIE, means[:, 0].mean(1), -1).argmax())
    iou, broken = state.iou[best], state.broken[best]
    start = rotref.skew_iou(tasks.anchor, tasks.target)
    figures = {
        name: Figures(
            pairs=int(rows.sum()),
            start_iou=float(start[rows].mean()),
            mean_iou=float(iou[rows].mean()),
            above_75=float((iou[rows] > 0.75).mean()),
            above_90=float((iou[rows] > 0.9).mean()),
            steps_to_90=_half_reached(reached[best, rows]),
            failures=int((iou[rows] < 0.5).sum()),
            broken=int(broken[rows].sum()),
        )
        for name, rows in groups.items()
    }
    return Fit(
        evaluate.loss.label,
        optimiser.step_sizes[best],
        dict(zip(optimiser.step_sizes, final.tolist(), strict=True)),
        figures,
        dict(zip(groups, means[best].tolist(), strict=True)),
        int(degenerate.sum()),
        int(broken[degenerate].sum()),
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
) -> list[Fit]:
    """Fit the same boxes with each loss; with none named, with all of ours."""
    if optimiser not in OPTIMISERS:
        raise unknown("optimiser", optimiser, OPTIMISERS)
    tasks = problems(pairs, seed, boxes)
    runnable = [safe_evaluator(loss, device, gradient=True) for loss in resolve_all(losses, tsize)]

    def tell(i: int, step: int) -> None:
        progress(runnable[i].loss.label, i * steps + step, len(runnable) * steps)

    return [
        _fit(loss, tasks, OPTIMISERS[optimiser], steps, partial(tell, i)) for i, loss in enumerate(runnable)
    ]
