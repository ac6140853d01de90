"""One part of a run of `verify` as a task, run here or in a child process.

Triton's interpreter and its compiler exclude each other, and are chosen before it is imported, so
each gets a process. That also turns a kernel that crashes into a failed check.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

import rotloss
import rotref
from rotbench.checks import assignment, geometry, kernels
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


def _environment(interpret: bool, folder: str) -> dict[str, str]:
    roots = [str(Path(package.__path__[0]).parent) for package in (rotloss, rotref)]
    roots.append(str(Path(__file__).parents[2]))
    paths = dict.fromkeys(filter(None, [*sys.path, *roots]))  # so that a user's modules are found again
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": os.pathsep.join(paths)}
    if not os.access(os.environ.get("TRITON_HOME") or Path.home(), os.W_OK):
        environment.setdefault("TRITON_CACHE_DIR", folder)
    return environment


@contextmanager
def in_child(tasks: list[Task], settings: Settings, interpret: bool) -> Iterator[Iterator[Findings]]:
    """Start the tasks at once, and yield an iterator that waits for each result."""
    with tempfile.TemporaryDirectory() as folder:
        orders, log = Path(folder, "tasks"), Path(folder, "log")
        like = settings.like if any(task.column == EXAMINE for task in tasks) else None
        orders.write_bytes(pickle.dumps((tasks, replace(settings, like=like))))
        with log.open("wb") as errors:
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", str(orders)]
            child = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, env=_environment(interpret, folder)
            )

        def results() -> Iterator[Findings]:
            assert child.stdout
            for i, task in enumerate(tasks):
                try:
                    yield pickle.load(child.stdout)
                except (EOFError, pickle.UnpicklingError):
                    last_words = f"exit code {child.wait()}: {log.read_text(errors='replace').strip()[-400:]}"
                    yield task.ended(Failure("its process died", got=last_words))
                    yield from (rest.ended(skipped="an earlier kernel crashed") for rest in tasks[i + 1 :])
                    return

        with child:
            try:
                yield results()
            finally:
                child.kill()


def serve() -> None:
    """The child's side of `in_child`."""
    from rotbench.checks import no_gpu

    torch.set_num_threads(1)
    no_gpu.prepare_process(interpret=os.environ["TRITON_INTERPRET"] == "1")
    with os.fdopen(os.dup(1), "wb") as pipe, no_gpu.stand_in_driver():
        os.dup2(2, 1)  # whatever a compiler or a user's file prints must stay out of the results
        tasks, settings = pickle.loads(Path(sys.argv[1]).read_bytes())
        for task in tasks:
            pickle.dump(run(task, settings), pipe)
            pipe.flush()
