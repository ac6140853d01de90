"""One cell of the correctness table as a task, run here or in a child process.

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
from typing import Any, NamedTuple

import torch

import rotbench
import rotloss
import rotref
from rotbench.checks import geometry, kernels
from rotbench.checks.evaluate import LossRaised
from rotbench.checks.records import Check, Failure, Settings
from rotbench.errors import describe_exception
from rotbench.losses.under_test import resolve


class Task(NamedTuple):
    loss: str  # one of ours, or "geometry"
    column: str  # "reference", "compile", or a backend and a dtype
    brief: bool = False  # another setting of a loss, on fewer pairs


def _run(task: Task, settings: Settings) -> Check:
    column: Any = task.column.split()
    if task.column == "compile":
        from rotbench.checks import compilation

        if task.loss == geometry.NAME:
            return compilation.check_geometry_compiles()
        return compilation.check_compiles(resolve(task.loss), not task.brief)
    if task.loss == geometry.NAME:
        return (
            geometry.check_oracle(settings)
            if task.column == "reference"
            else geometry.check_geometry(column[0], column[1], settings)
        )
    loss = resolve(task.loss)
    if task.brief:
        settings = replace(settings, pairs=max(1, settings.pairs // 8))
    if task.column == "reference":
        return kernels.check_reference(loss, settings)
    return kernels.check_kernel(loss, column[0], column[1], settings, not task.brief)


def run(task: Task, settings: Settings) -> Check:
    if task.column.startswith("cpu"):
        settings = replace(settings, device="cpu")
    try:
        return _run(task, settings)
    except LossRaised as raised:
        return Check(task.loss, task.column, failures=[raised.failure])
    except Exception as error:
        return Check(
            task.loss,
            task.column,
            failures=[Failure("it raised an exception", got=describe_exception(error))],
        )


def _environment(interpret: bool, folder: str) -> dict[str, str]:
    roots = [str(Path(package.__path__[0]).parent) for package in (rotbench, rotloss, rotref)]
    paths = filter(None, [os.environ.get("PYTHONPATH"), *roots])
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": os.pathsep.join(paths)}
    if not os.access(os.environ.get("TRITON_HOME") or Path.home(), os.W_OK):
        environment.setdefault("TRITON_CACHE_DIR", folder)
    return environment


@contextmanager
def in_child(tasks: list[Task], settings: Settings, interpret: bool) -> Iterator[Iterator[Check]]:
    """Start the tasks at once, and yield an iterator that waits for each result."""
    with tempfile.TemporaryDirectory() as folder:
        orders, log = Path(folder, "tasks"), Path(folder, "log")
        orders.write_bytes(pickle.dumps((tasks, settings)))
        with log.open("wb") as errors:
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", str(orders)]
            child = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, env=_environment(interpret, folder)
            )

        def results() -> Iterator[Check]:
            assert child.stdout
            for i, task in enumerate(tasks):
                try:
                    yield pickle.load(child.stdout)
                except (EOFError, pickle.UnpicklingError):
                    last_words = f"exit code {child.wait()}: {log.read_text(errors='replace').strip()[-400:]}"
                    yield Check(
                        task.loss, task.column, failures=[Failure("its process died", got=last_words)]
                    )
                    yield from (
                        Check(*rest[:2], skipped="an earlier kernel crashed") for rest in tasks[i + 1 :]
                    )
                    return

        with child:
            try:
                yield results()
            finally:
                child.kill()


def serve() -> None:
    """The child's side of `in_child`."""
    tasks, settings = pickle.loads(Path(sys.argv[1]).read_bytes())
    torch.set_num_threads(1)
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # whatever a compiler prints must stay out of the results
        for task in tasks:
            pickle.dump(run(task, settings), pipe)
            pipe.flush()
