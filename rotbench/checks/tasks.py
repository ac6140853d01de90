"""One part of a run of `verify` as a task, which can be sent to a child process."""

from dataclasses import dataclass, replace

from rotbench.checks import geometry, kernels, operations
from rotbench.checks.evaluate import LossRaised, finding_of
from rotbench.checks.examine import examine
from rotbench.checks.findings import Finding
from rotbench.checks.records import Behaviour, Check, Settings, Topic
from rotbench.losses.adapting import adapt
from rotbench.losses.loss import Loss
from rotbench.losses.preserving import preserved
from rotloss.arguments import Backend

Results = list[Check | Behaviour]


@dataclass(frozen=True, eq=False)
class Task:
    loss: Loss | None  # None stands for a row of the geometry
    topic: Topic  # REFERENCE, KERNEL, COMPILE, or RUNS for all other checks and the traits
    backend: Backend | None = None
    dtype: str = ""
    brief: bool = False  # another setting of a loss, on fewer pairs
    row: str = ""  # one of geometry.ROWS, or operations.ASSIGNMENT

    @property
    def label(self) -> str:
        return self.loss.label if self.loss else self.row

    @property
    def activity(self) -> str:
        """What the progress display shows."""
        words = {Topic.COMPILE: "compiling for GPUs", Topic.RUNS: "checks and traits"}
        return f"{self.label}: {words.get(self.topic, self.empty_check().name)}"

    def needed(self, settings: Settings) -> Settings:
        """Leave out the reference of --like where it is not used, since a child might fail to import it."""
        return settings if self.topic is Topic.RUNS else replace(settings, like=None)

    def empty_check(self) -> Check:
        return Check(self.label, self.topic, self.backend, self.dtype)

    def ended(self, *failures: Finding, skipped: str = "") -> Results:
        """Return what stands for its results if it has none."""
        return [replace(self.empty_check(), failures=list(failures), skipped=skipped)]


def _check_row(task: Task, settings: Settings) -> Check:
    if task.row == operations.ASSIGNMENT:
        if task.backend:
            return operations.check_operations(task.empty_check(), settings)
        return operations.check_assignment_reference(settings)
    if task.backend:
        return geometry.check_geometry(task.row, task.backend, task.dtype, settings)
    return geometry.check_oracle(task.row, settings)


def _results(task: Task, settings: Settings) -> Results:
    if task.topic is Topic.COMPILE:
        from rotbench.checks import compilation  # it needs Triton

        if task.loss:
            return [compilation.check_compiles(task.loss, settings, task.brief)]
        return [compilation.check_geometry_compiles(task.row, settings)]
    if task.loss is None:
        return [_check_row(task, settings)]
    loss = adapt(task.loss, settings.device)
    if task.topic is Topic.RUNS:
        return examine(loss, settings)
    if task.brief:
        settings = replace(settings, pairs=max(1, settings.pairs // 8))
    if task.backend:
        return [kernels.check_kernel(loss, task.backend, task.dtype, settings, task.brief)]
    return [kernels.check_reference(loss, settings)]


def run(task: Task, settings: Settings) -> Results:
    if task.backend == "cpu" or task.topic is Topic.REFERENCE:  # a child process must not touch the GPU
        settings = replace(settings, device="cpu")
    try:
        with preserved((loss.users_code for loss in (task.loss, settings.like) if loss), settings.device):
            return _results(task, settings)
    except LossRaised as raised:
        return task.ended(raised.failure)
    except (Exception, SystemExit) as error:
        return task.ended(finding_of(error))
