"""Run `verify`: decide which checks there are, where each one runs, and in what order."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rotbench.annotations import read_boxes
from rotbench.boxes.families import FAMILIES, STRICT_FAMILIES, Boxes
from rotbench.checks import geometry, operations, repeat
from rotbench.checks.records import Behaviour, Check, Settings, Topic
from rotbench.checks.reference import reference_of
from rotbench.checks.report import Report
from rotbench.checks.rule import TOLERANCES
from rotbench.checks.scenarios import WAIVERS
from rotbench.checks.scheduler import Job, Place, run_jobs
from rotbench.checks.tasks import Results, Task
from rotbench.errors import InputError, unknown
from rotbench.losses.adapting import adapt
from rotbench.losses.loading import stop_if_being_loaded
from rotbench.losses.loss import Loss
from rotbench.losses.preserving import preserved
from rotbench.losses.traits import TRAITS, Traits
from rotbench.losses.under_test import resolve, resolve_all
from rotbench.output import environment
from rotbench.output.progress import Progress, silent

MOST_PAIRS = 100_000
LossLike = str | Callable[..., Any]
_LOCAL = "Triton needs a second process, which can import only what is defined at the top level of a file"


def _expectations(words: Iterable[str]) -> Traits:
    expected: Traits = {}
    for word in " ".join(words).lower().replace(",", " ").split():
        trait = word.removeprefix("not-")
        if trait not in TRAITS:
            raise unknown("trait", word, [*TRAITS, "or any of these after not-"])
        if expected.setdefault(trait, trait == word) != (trait == word):
            raise InputError(f"a loss cannot be both {trait} and not-{trait}")
    return expected


def waived_families(names: str | Iterable[str]) -> tuple[str, ...]:
    def key(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", name.strip().casefold())

    known = {key(name): name for name in (*FAMILIES, *STRICT_FAMILIES, *WAIVERS)}
    wanted = [
        name for name in (names if isinstance(names, str) else ",".join(names)).split(",") if name.strip()
    ]
    for name in wanted:
        if key(name) == "ordinary":
            raise InputError("the ordinary pairs cannot be waived")
        if key(name) not in known:
            raise unknown("family or scenario", name.strip(), list(known.values())[1:])
    return tuple(dict.fromkeys(known[key(name)] for name in wanted))


def _targets(boxes: Any) -> Boxes | None:
    if isinstance(boxes, str | Path):
        return read_boxes(Path(boxes)).boxes
    if boxes is None:
        return None
    targets = np.asarray(boxes.detach().cpu() if isinstance(boxes, torch.Tensor) else boxes, dtype=np.float64)
    if not (targets.shape[1:] == (5,) and len(targets) and np.isfinite(targets).all()):
        raise InputError(f"boxes must be finite and of shape (N, 5), not {targets.shape}")
    return targets


def _kernel_tasks(losses: list[Loss], everything: bool, column: Task, settings: Settings) -> Iterator[Task]:
    """Yield a task like `column` for each row of the table of kernels."""
    for loss in losses:
        if loss.has_reference if column.topic is Topic.REFERENCE else loss.has_kernels:
            yield replace(column, loss=loss)
    if everything and settings.thorough:
        for spec in (spec for loss in losses for spec in loss.other_settings):
            yield replace(column, loss=resolve(spec), brief=True)
    if everything or any(loss.name == "skew_iou" for loss in losses):
        yield from (replace(column, row=row) for row in geometry.ROWS)
    if everything:
        yield replace(column, row=operations.ASSIGNMENT)


def _columns(backend: str | None, on_cpu: Place, offline: bool) -> dict[Task, Place | str]:
    """Return a task for each column of the table of kernels, and where such tasks run."""
    columns: dict[Task, Place | str] = {Task(None, Topic.REFERENCE): on_cpu}
    if backend != "triton":
        columns |= {Task(None, Topic.KERNEL, "cpu", dtype): on_cpu for dtype in TOLERANCES}
    if backend != "cpu":
        place = (
            Place.INTERPRETER if offline else Place.HERE if find_spec("triton") else "Triton is not installed"
        )
        columns |= {Task(None, Topic.KERNEL, "triton", dtype): place for dtype in TOLERANCES}
        if offline:
            columns[Task(None, Topic.COMPILE)] = Place.COMPILER
    return columns


def _has_own_kernel(loss: Loss, backend: str | None) -> bool:
    """Return whether a user's function launches Triton kernels, according to the user or a first call."""
    if loss.has_kernels:
        return False
    if backend == "triton" and loss.spec:
        return True
    with preserved([loss.users_code], "cpu"):
        return adapt(loss, "cpu").needs_gpu


def _plan(
    losses: list[Loss], everything: bool, backend: str | None, settings: Settings
) -> Iterator[tuple[Task, Place | str]]:
    """Yield each task, with the place where it runs or else the reason why it cannot run."""
    offline = find_spec("triton") is not None and settings.device == "cpu"
    # Only this process uses the GPU, because a cluster may allow no more than one context on it.
    on_cpu = Place.ANY_CHILD if everything else Place.HERE
    for column, place in _columns(backend, on_cpu, offline).items():
        for task in _kernel_tasks(losses, everything, column, settings):
            local = task.loss and not task.loss.spec and place in (Place.INTERPRETER, Place.COMPILER)
            if local and backend == "triton":
                raise InputError(f"cannot check {task.label}: {_LOCAL}")
            yield task, _LOCAL if local else place
    for loss in losses:
        if offline and backend != "cpu" and _has_own_kernel(loss, backend):
            for needed in filter(None, (loss, settings.like)):
                if not needed.spec:
                    raise InputError(f"cannot check {needed.label}: {_LOCAL}")
            yield Task(loss, Topic.RUNS), Place.INTERPRETER
            yield Task(loss, Topic.COMPILE), Place.COMPILER
        else:
            yield Task(loss, Topic.RUNS), on_cpu if settings.device == "cpu" else Place.HERE


def _jobs(plan: list[tuple[Task, Place | str]]) -> list[Job]:
    """Group the tasks that use the same reference results or the same CPU kernels. Slow jobs come first."""
    groups: dict[tuple[str, Place | bool], list[tuple[Task, Place]]] = defaultdict(list)
    for task, place in plan:
        if place in (Place.ANY_CHILD, Place.INTERPRETER):
            groups[task.label, task.topic is Topic.RUNS or task.dtype == "float64"].append((task, place))
        elif isinstance(place, Place):
            groups[task.label, place].append((task, place))
    jobs = []
    for group in groups.values():
        places = [place for _, place in group]
        jobs.append(
            Job(Place.INTERPRETER if Place.INTERPRETER in places else places[0], [x for x, _ in group])
        )

    def is_quick(job: Job) -> bool:
        loss = job.tasks[0].loss
        return loss is not None and not loss.tsize

    return sorted(jobs, key=is_quick)


def _carry_out(plan: list[tuple[Task, Place | str]], settings: Settings, progress: Progress) -> Results:
    results = run_jobs(_jobs(plan), settings, progress)
    return [
        result
        for task, place in plan
        for result in (task.ended(skipped=place) if isinstance(place, str) else results[task])
    ]


def _check_options(
    losses: tuple[LossLike, ...], like: LossLike | None, backend: str | None, pairs: int
) -> None:
    if not 1 <= pairs <= MOST_PAIRS:
        raise InputError(f"pairs must be from 1 to {MOST_PAIRS}, not {pairs}")
    if backend not in (None, "cpu", "triton"):
        raise unknown("backend", backend, ("cpu", "triton"))
    if backend == "triton" and not find_spec("triton"):
        raise InputError("the triton backend needs the triton package, which is not installed")
    if like is not None and not losses:
        raise InputError("--like needs a --loss to compare")


def _load(
    losses: tuple[LossLike, ...], like: LossLike | None, tsize: int, stand_in: bool
) -> tuple[list[Loss], Loss | None]:
    """Load the losses and the reference.

    A user's file may ask for the GPU when it is imported, so `stand_in` provides a mock driver.
    """
    with ExitStack() as stack:
        if stand_in:
            from rotbench.checks.no_gpu import stand_in_driver  # it needs Triton

            stack.enter_context(stand_in_driver())
        return resolve_all(losses, tsize), None if like is None else resolve(like, tsize)


def _specs(plan: list[tuple[Task, Place | str]], like: Loss | None) -> dict[str, str]:
    """Return what --loss takes for each label, if a command can repeat the run at all."""
    if like and not like.spec:
        return {}
    return {task.label: task.loss.spec if task.loss else "skew_iou" for task, _ in plan}


def verify(
    *losses: LossLike,
    like: LossLike | None = None,
    expect: str | Iterable[str] = (),
    waive: str | Iterable[str] = (),
    detached: bool = False,
    boxes: Any = None,
    backend: str | None = None,
    device: str = "cpu",
    tsize: int = 50,
    pairs: int = 500,
    seed: int = 0,
    thorough: bool = False,
    verbose: bool = False,
    progress: Progress = silent,
) -> Report:
    """Check losses as the command `rotbench verify` does.

    Args:
        *losses: Functions of `(pred, target)` that return one value per pair, modules, or anything that
            `--loss` takes. By default, all built-in losses.
        like: A reference to compare the losses with, in any of those forms.
        expect: Traits that the losses must have, such as "continuous", or must lack, such as "not-zero".
        waive: Families of pairs and scenarios to skip, such as "zero-sided" or "autocast".
        detached: Whether the loss calls `detach()` on purpose. Its gradient then only has to raise the IoU.
        boxes: Target boxes of shape (N, 5), or the path of annotation files. By default they are random.
        backend: "cpu" or "triton", to check only that backend's kernels.
        device: "cpu" or a CUDA device.
        tsize: Side of the grid of `eel` and `piou`, in pixels.
        pairs: Number of pairs in each family of boxes.
        seed: Seed for the random boxes.
        thorough: Whether to compile for more GPUs, and to check other parameters than the defaults.
        verbose: Whether the printed report lists every check.
        progress: A function that is called with the current activity, the tasks done and their total.

    Returns:
        A report. It is true if every check passed, and printing it shows the command's tables. Its `failed`
        attribute lists the checks that failed.

    Examples:
        >>> def distance(pred, target):
        ...     return (pred - target).square().sum(1).sqrt()  # its gradient is NaN at a perfect match
        >>> report = rotbench.verify(distance, pairs=20)
        >>> report.passed, report.failed[0].name
        (False, 'finite')
    """
    stop_if_being_loaded()
    _check_options(losses, like, backend, pairs)
    expect = [expect] if isinstance(expect, str) else list(expect)
    expected, waived, targets = _expectations(expect), waived_families(waive), _targets(boxes)
    tested, model = _load(losses, like, tsize, stand_in=backend == "triton" and device == "cpu")
    settings = Settings(pairs, seed, device, targets, waived, model, expected, detached, thorough)
    with preserved((loss.users_code for loss in (*tested, model) if loss), device):
        if model:
            reference_of(adapt(model, device))  # one that cannot serve is refused before any long work
        plan = list(_plan(tested, not losses, backend, settings))
        results = _carry_out(plan, settings, progress)

    options: dict[str, Any] = {
        "backend": backend,
        "tsize": tsize,
        "pairs": pairs,
        "seed": seed,
        "device": device,
        "like": model and (model.spec or model.label),
        "expect": expect,
        "detached": detached,
        "thorough": thorough,
        "waive": list(waived),
    }
    if isinstance(boxes, str | Path):
        options["boxes"] = str(boxes)
    return Report(
        [result for result in results if isinstance(result, Check)],
        [result for result in results if isinstance(result, Behaviour)],
        environment.describe(device, seed),
        options,
        _specs(plan, model),
        [loss.label for loss in tested] if losses else [],
        repeat.caller(options),
        targets,
        verbose,
    )
