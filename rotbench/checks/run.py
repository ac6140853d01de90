"""A whole run of `verify`: which checks there are, where each runs, and in what order."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from rotbench.checks import behaviour, geometry, tasks
from rotbench.checks.audit import Audit
from rotbench.checks.equivalence import check_equivalence
from rotbench.checks.evaluate import LossRaised, draw, implementation
from rotbench.checks.probe import Probe
from rotbench.checks.records import Check, Report, Settings
from rotbench.checks.tasks import Task
from rotbench.errors import InputError, unknown
from rotbench.losses.traits import TRAITS, Traits
from rotbench.losses.under_test import LossUnderTest, resolve, resolve_all
from rotbench.output import environment
from rotbench.output.environment import threads
from rotbench.output.progress import Progress, silent

MOST_PAIRS = 100_000
Loss = str | Callable[..., torch.Tensor]


def _expectations(words: Iterable[str]) -> Traits:
    expected: Traits = {}
    for word in " ".join(words).lower().replace(",", " ").split():
        trait = word.removeprefix("not-")
        if trait not in TRAITS:
            raise unknown("trait", word, [*TRAITS, "or any of these after not-"])
        if expected.setdefault(trait, trait == word) != (trait == word):
            raise InputError(f"a loss cannot be both {trait} and not-{trait}")
    return expected


def _tasks(ours: list[LossUnderTest], everything: bool, columns: list[str]) -> list[Task]:
    rows = [(subject.label, False) for subject in ours]
    if everything:
        rows += [
            (f"{s.record.name}:{setting}", True) for s in ours if s.record for setting in s.record.settings
        ]
    if everything or any(subject.record and subject.record.name == "skew_iou" for subject in ours):
        rows.append((geometry.NAME, False))
    return [Task(loss, column, brief) for loss, brief in rows for column in columns]


def _examine(
    loss: LossUnderTest,
    settings: Settings,
    report: Report,
    like: LossUnderTest | None,
    expected: Traits,
    detached: bool,
) -> None:
    """All but the checks of our own kernels."""
    if loss.record:
        probe = Probe(loss, settings.seed, settings.device)
        batches = {"float32": draw(loss, settings, "float32")} if like else {}
    else:
        audit = Audit(loss, settings)
        report.checks += audit.checks(detached)
        probe, batches = audit.probe, audit.batches
    if like and batches:
        batch = next(iter(batches.values()))
        if like.tsize:  # its reference is slow
            batch = batch.take(slice(None, None, max(1, like.tsize**2 // 500)))
        tested = implementation(loss, settings.device, gradient=probe.has_gradient and not detached)
        values = implementation(loss, settings.device, gradient=False)
        report.checks.append(check_equivalence(loss, like, tested, values, batch, settings.seed))
    try:
        found = behaviour.measure(probe)
    except LossRaised as raised:
        known = any(check.loss == loss.label for check in report.failed) and not expected
        outcome = {"skipped": "it fails on these boxes too"} if known else {"failures": [raised.failure]}
        report.checks.append(Check(loss.label, "traits", **outcome))  # type: ignore[arg-type]
        return
    report.behaviour.append(found)
    if loss.declared or expected:
        report.checks.append(behaviour.check_traits(found, loss.declared | expected))


def verify(
    *losses: Loss,
    like: str | None = None,
    expect: str | Iterable[str] = (),
    detached: bool = False,
    boxes: Any = None,
    backend: str | None = None,
    device: str = "cpu",
    tsize: int = 50,
    pairs: int = 500,
    seed: int = 0,
    progress: Progress = silent,
) -> Report:
    """Check losses, as `rotbench verify` does; with none named, all of ours.

    A loss is a function of (pred, target) that returns one value per pair, or anything that --loss
    takes. `boxes` is an (N, 5) array of targets. The other arguments are the command's options.
    """
    if not 1 <= pairs <= MOST_PAIRS:
        raise InputError(f"pairs must be from 1 to {MOST_PAIRS}, not {pairs}")
    if backend not in (None, "cpu", "triton"):
        raise unknown("backend", backend, ("cpu", "triton"))
    has_triton = find_spec("triton") is not None
    if backend == "triton" and not has_triton:
        raise InputError("the triton backend needs the triton package, which is not installed")
    expect = [expect] if isinstance(expect, str) else list(expect)
    expected, subjects = _expectations(expect), resolve_all(losses, tsize)
    model = None if like is None else resolve(like, tsize)
    if model and not model.record:
        raise InputError(f"--like takes one of our losses, not {like}")
    if model and not losses:
        raise InputError("--like needs a --loss to compare")
    targets = None if boxes is None else np.asarray(boxes, dtype=np.float64)
    if targets is not None and not (
        targets.shape[1:] == (5,) and len(targets) and np.isfinite(targets).all()
    ):
        raise InputError(f"boxes must be finite and of shape (N, 5), not {targets.shape}")
    settings = Settings(pairs, seed, device, targets)

    ours, everything = [loss for loss in subjects if loss.record], not losses
    cpu, triton = (
        [f"{name} {dtype}" for dtype in ("float32", "float64") if backend in (None, name)]
        for name in ("cpu", "triton")
    )
    offline = has_triton and device == "cpu"
    here = _tasks(ours, everything, ["reference", *cpu, *(triton if has_triton and not offline else [])])
    elsewhere = {True: _tasks(ours, everything, triton), False: _tasks(ours, everything, ["compile"])}
    elsewhere = elsewhere if offline and triton and ours else {}

    options = {
        "tsize": tsize,
        "pairs": pairs,
        "seed": seed,
        "device": device,
        "like": like,
        "expect": expect,
        "detached": detached,
    }
    report = Report([], [], environment.describe(device, seed), options)
    total = len(here) + len(subjects) + sum(map(len, elsewhere.values()))
    steps = iter(range(total))
    with ExitStack() as stack:
        children = [
            (work, stack.enter_context(tasks.in_child(work, settings, interpret)))
            for interpret, work in elsewhere.items()
        ]
        if children:  # threads that wait for a core taken by a child would slow everything
            stack.enter_context(threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) - 2))))
        for task in here:
            progress(f"{task.loss}: {task.column}", next(steps), total)
            report.checks.append(tasks.run(task, settings))
        for loss in subjects:
            progress(f"{loss.label}: behaviour", next(steps), total)
            _examine(loss, settings, report, model, expected, detached)
        for work, results in children:
            for task in work:
                progress(f"{task.loss}: {task.column}", next(steps), total)
                report.checks.append(next(results))
    if not has_triton:
        report.checks += [
            Check(*task[:2], skipped="Triton is not installed") for task in _tasks(ours, everything, triton)
        ]
    return report
