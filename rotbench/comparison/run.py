"""A whole run of `report`: the checks, curves, fit and timings of each loss.

All of them run in child processes, so a loss that crashes or hangs costs only its own figures.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np
import torch

from rotbench.boxes.families import Boxes
from rotbench.checks import tasks
from rotbench.checks.agreement import agreement
from rotbench.checks.child import ONE_THREAD, Child, Died
from rotbench.checks.records import Behaviour, Check, Settings, Topic
from rotbench.curves import measure as curves
from rotbench.curves import pairs
from rotbench.errors import InputError, describe_exception
from rotbench.fitting.run import Fit, fit
from rotbench.losses.adapting import adapt
from rotbench.losses.loss import Loss
from rotbench.output.progress import Progress, silent
from rotbench.timing import calibration
from rotbench.timing import measure as timing
from rotbench.timing.cases import Case, make_cases

FIT: dict[str, Any] = {"optimiser": "adam", "steps": 200, "pairs": 200}  # as `rotbench fit` has them
BATCHES = (512, 2048, 8192)  # the same for every loss, so that their times can be compared
_MOST_WORKERS = 8


class Gap(NamedTuple):
    """A step that gave no result."""

    loss: str
    step: str  # the command that does the same: verify, curves, fit or speed
    reason: str
    where: str = ""
    fatal: bool = False  # its process ended, so the loss's later steps were not tried


@dataclass
class LossComparison:
    losses: list[Loss]
    target: Boxes  # of the sweeps
    series: list[pairs.Series]  # the sweeps, and then the scatter
    checks: list[Check] = field(default_factory=list)
    behaviour: list[Behaviour] = field(default_factory=list)
    curves: list["curves.Curves"] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)
    timings: list[timing.Measurement] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    busy: bool = False  # other work held some of the cores, so the timings used one thread


def _verify(loss: Loss, settings: Settings) -> tasks.Results:
    """Verify a loss. Among its kernels, only the one that training on this device would use is checked."""
    on_cpu = settings.device == "cpu"
    if on_cpu and adapt(loss, "cpu").needs_gpu:
        raise InputError("its Triton kernel needs a GPU; without one, only `rotbench verify` can run it")
    results = tasks.run(tasks.Task(loss, Topic.RUNS), settings)
    if loss.has_kernels:
        results += tasks.run(
            tasks.Task(loss, Topic.KERNEL, "cpu" if on_cpu else "triton", "float32"), settings
        )
    return results


def _attempt(label: str, step: str, job: Callable[[], Any]) -> Any:
    try:
        return job()
    except InputError as error:
        return Gap(label, step, str(error))
    except (Exception, SystemExit) as error:
        return Gap(label, step, f"it raised {describe_exception(error)}")


def _in_child(
    loss: Loss, jobs: dict[str, Callable[[], Any]], timeout: float, tell: Callable[[str], None]
) -> dict[str, Any]:
    """Run a loss's steps in a child process, and return each step's result or the reason why it has none."""
    found = {}
    # Losses run side by side, and threads that wait for a busy core would slow them all.
    with Child(ONE_THREAD) as child:
        for step, job in jobs.items():
            tell(f"{loss.label}: {step}")
            try:
                found[step] = child.run(partial(_attempt, loss.label, step, job), timeout)
            except Died as died:
                return found | {step: _fatal(loss.label, step, died)}
    return found


def _fatal(label: str, step: str, died: Died) -> Gap:
    return Gap(label, step, f"its process {died.how}", died.last_words, fatal=True)


def _time(
    cases: list[Case], setup: timing.Setup, busy: bool, timeout: float, tell: Callable[[str], None]
) -> Iterator[timing.Measurement | Gap]:
    """Time all cases in one child process, and start a new one after a crash."""
    while cases:
        with Child(ONE_THREAD if busy else {}) as child:
            while cases:
                case, *cases = cases
                tell(f"{case.shown}: speed, {case.batch:,} pairs")
                try:
                    yield child.run(partial(timing.measure, case, setup, ()), timeout)
                except Died as died:
                    yield _fatal(case.shown, "speed", died)
                    cases = [other for other in cases if other.shown != case.shown]
                    break


def _agree_on_own_boxes(comparison: LossComparison) -> None:
    """Measure agreement with IoU on the user's boxes, from the pairs of the scatter plot."""
    scatter = comparison.series[-1]
    values = {found.loss: found.values[scatter.name] for found in comparison.curves}
    for found in comparison.behaviour:
        own = values.get(found.loss, scatter.iou * np.nan)
        fine = np.isfinite(own) & (scatter.iou > 0)
        unknown = dict.fromkeys(("rank_correlation", "spread"), np.nan)
        found.figures |= agreement(own[fine], scatter.iou[fine]) if fine.sum() > 1 else unknown


def compare(
    losses: list[Loss],
    settings: Settings,
    seeds: int = 1,
    batches: tuple[int, ...] = (),
    timeout: float = 300,
    progress: Progress = silent,
) -> LossComparison:
    """Check, plot, fit and time the losses.

    `seeds` applies to fitting and `batches` to timing. `timeout` limits each step of a loss, in seconds.
    """
    boxes, seed, device = settings.targets, settings.seed, settings.device
    target = np.array(pairs.DEFAULT_TARGET if boxes is None else pairs.typical(boxes))
    comparison = LossComparison(losses, target, [*pairs.sweeps(target), pairs.scattered(seed, boxes)])
    cases = [
        Case(loss.spec, case.call, case.batch, display_name=loss.label)  # the spec holds the tsize
        for loss in losses
        for case in make_cases([loss.spec], batches=batches or BATCHES)
    ]
    done, total = count(), 3 * len(losses) + len(cases)

    def tell(label: str) -> None:
        progress(label, next(done), total)

    def untimed(loss: Loss) -> dict[str, Any]:
        jobs: dict[str, Callable[[], Any]] = {
            "verify": partial(_verify, loss, settings),
            "curves": partial(curves.measure, [loss], comparison.series, device),
            "fit": partial(fit, [loss], boxes, seed=seed, seeds=seeds, device=device, **FIT),
        }
        return _in_child(loss, jobs, timeout, tell)

    # A cluster may allow only one process on a GPU.
    workers = min(torch.get_num_threads(), _MOST_WORKERS) if device == "cpu" else 1
    with ThreadPool(workers) as pool:
        steps = [item for found in pool.imap(untimed, losses) for item in found.values()]
    ended = {item.loss for item in steps if isinstance(item, Gap) and item.fatal}
    cases = [case for case in cases if case.shown not in ended]
    # Threads that wait for a busy core would make each call take a whole time slice, whatever the loss.
    comparison.busy = device == "cpu" and calibration.machine_is_busy()
    timed = _time(cases, timing.Setup(device, seed=seed, targets=boxes), comparison.busy, timeout, tell)

    lists: dict[type, list[Any]] = {
        Check: comparison.checks,
        Behaviour: comparison.behaviour,
        curves.Curves: comparison.curves,
        Fit: comparison.fits,
        timing.Measurement: comparison.timings,
        Gap: comparison.gaps,
    }
    for step in (*steps, list(timed)):
        for record in step if isinstance(step, list) else [step]:
            lists[type(record)].append(record)
    # Colours are dealt out in order, so a loss that some pictures lack must not come before the others.
    fitted = {found.loss for found in comparison.fits}
    comparison.curves.sort(key=lambda found: found.loss not in fitted)
    comparison.timings.sort(key=lambda found: found.case.shown not in fitted)
    if boxes is not None:
        _agree_on_own_boxes(comparison)
    return comparison
