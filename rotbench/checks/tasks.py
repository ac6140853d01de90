"""One part of a run of `verify` as a task, run here or in a child process.

Triton's interpreter and its compiler exclude each other, and are chosen before it is imported, so
each gets a process. That also turns a kernel that crashes into a failed check.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from rotbench.checks import assignment, child, geometry, kernels
from rotbench.checks.evaluate import LossRaised, raised_at
from rotbench.checks.examine import examine
from rotbench.checks.records import Behaviour, Check, Failure, Settings
from rotbench.errors import describe_exception
from rotbench.losses.under_test import LossUnderTest

EXAMINE = "checks and traits"
Findings = list[Check | Behaviour]


class Task(NamedTuple):
    loss: LossUnderTest | None  # None stands for a row of the geometry
    column: str  # "reference", "compile", EXAMINE, or a backend and a dtype
    brief: bool = False  # another setting of a loss, on fewer pairs
    row: str = ""  # one of geometry.ROWS, or assignment.ROW

    @property
    def label(self) -> str:
        return self.loss.label if self.loss else self.row

    def ended(self, *failures: Failure, skipped: str = "") -> Findings:
        """What stands for its results if it has none."""
        name = "runs" if self.column == EXAMINE else self.column
        return [Check(self.label, name, failures=list(failures), skipped=skipped)]


def _check(task: Task, settings: Settings) -> Check:
    loss, column = task.loss, cast(Any, task.column.split())
    if task.column == "compile":
        from rotbench.checks import compilation  # it needs Triton

        return (
            compilation.check_compiles(loss, not task.brief)
            if loss
            else compilation.check_geometry_compiles(task.row)
        )
    if task.row == assignment.ROW:
        if task.column == "reference":
            return assignment.check_reference(settings)
        return assignment.check_kernels(column[0], column[1], settings)
    if not loss:
        if task.column == "reference":
            return geometry.check_oracle(task.row, settings)
        return geometry.check_geometry(task.row, column[0], column[1], settings)
    if task.brief:
        settings = replace(settings, pairs=max(1, settings.pairs // 8))
    if task.column == "reference":
        return kernels.check_reference(loss, settings)
    return kernels.check_kernel(loss, column[0], column[1], settings, not task.brief)


def run(task: Task, settings: Settings) -> Findings:
    if task.column.startswith("cpu"):
        settings = replace(settings, device="cpu")
    try:
        return (
            examine(task.loss, settings) if task.loss and task.column == EXAMINE else [_check(task, settings)]
        )
    except LossRaised as raised:
        return task.ended(raised.failure)
    except (Exception, SystemExit) as error:
        return task.ended(
            Failure("it raised an exception", got=describe_exception(error), where=raised_at(error))
        )


@contextmanager
def _without_gpu(interpret: bool) -> Iterator[None]:
    from rotbench.checks import no_gpu

    torch.set_num_threads(1)
    no_gpu.prepare_process(interpret)
    with no_gpu.stand_in_driver():
        yield


@contextmanager
def in_child(tasks: list[Task], settings: Settings, interpret: bool) -> Iterator[Iterator[Findings]]:
    """Start the tasks at once, and yield an iterator that waits for each result."""
    if not any(task.column == EXAMINE for task in tasks):
        settings = replace(settings, like=None)

    def findings(results: Iterator[Findings | child.Died]) -> Iterator[Findings]:
        for task in tasks:
            found = next(results, None)
            if isinstance(found, child.Died):
                yield task.ended(Failure("its process died", got=f"it {found.how}", where=found.last_words))
            else:
                yield task.ended(skipped="an earlier kernel crashed") if found is None else found

    jobs = [partial(run, task, settings) for task in tasks]
    variables = {"TRITON_INTERPRET": str(int(interpret))}
    with child.in_child(jobs, variables, partial(_without_gpu, interpret)) as results:
        yield findings(results)
