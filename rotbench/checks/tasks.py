"""One part of a run of `verify` as a task, which can be sent to a child process."""

from dataclasses import dataclass, replace
from typing import Any, cast

from rotbench.checks import assignment, geometry, kernels
from rotbench.checks.evaluate import LossRaised, raised_at
from rotbench.checks.examine import examine
from rotbench.checks.records import Behaviour, Check, Failure, Settings
from rotbench.errors import describe_exception
from rotbench.losses.under_test import LossUnderTest

EXAMINE = "checks and traits"
Results = list[Check | Behaviour]


@dataclass(frozen=True, eq=False)
class Task:
    loss: LossUnderTest | None  # None stands for a row of the geometry
    column: str  # "reference", "compile", EXAMINE, or a backend and a dtype
    brief: bool = False  # another setting of a loss, on fewer pairs
    row: str = ""  # one of geometry.ROWS, or assignment.ROW

    @property
    def label(self) -> str:
        return self.loss.label if self.loss else self.row

    @property
    def activity(self) -> str:
        """What the progress display shows."""
        return f"{self.label}: {'compiling for GPUs' if self.column == 'compile' else self.column}"

    def needed(self, settings: Settings) -> Settings:
        """Leave out the reference of --like where it is not used, since a child might fail to import it."""
        return settings if self.column == EXAMINE else replace(settings, like=None)

    def ended(self, *failures: Failure, skipped: str = "") -> Results:
        """Return what stands for its results if it has none."""
        name = "runs" if self.column == EXAMINE else self.column
        return [Check(self.label, name, failures=list(failures), skipped=skipped)]


def _check(task: Task, settings: Settings) -> Check:
    loss, column = task.loss, cast(Any, task.column.split())
    if task.column == "compile":
        from rotbench.checks import compilation  # it needs Triton

        return (
            compilation.check_compiles(loss, settings, not task.brief)
            if loss
            else compilation.check_geometry_compiles(task.row, settings)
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


def run(task: Task, settings: Settings) -> Results:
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
