"""The processes in which `gate --base` runs each version of the code."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import rotloss
from rotbench.checks.child import Child, Died
from rotbench.checks.forks import ForkServer
from rotbench.timing.gate import jobs, versions
from rotbench.timing.gate.jobs import Failure
from rotbench.timing.gate.versions import Version

# Autograd imports symbolic_shapes on first use, which would take half a second in every worker.
_LIBRARIES = ("torch", "torch.fx.experimental.symbolic_shapes", "shapely", "llvmlite.binding", "rich.table")


@cache
def _server(rotloss_is_under_test: bool) -> ForkServer:
    """Start the server that workers are forked from. It imports the code that both versions share."""
    server = ForkServer(_LIBRARIES if rotloss_is_under_test else [*_LIBRARIES, jobs.__name__])
    atexit.register(server.close)
    return server


class Workers:
    """Starts the workers of one run, and ends them all when the run ends."""

    def __init__(self, working_tree: Version, threads: int) -> None:
        self._server, self._threads = _server(working_tree.holds(rotloss.__file__)), threads
        self._children: set[Child] = set()
        self._lock, self._stopped = threading.Lock(), False

    def start(self, version: Version, without_gpu: str) -> Child | Failure:
        with self._lock:
            if self._stopped:
                return Failure("the gate was interrupted")
            child = self._server.start_child()
            self._children.add(child)
        variables = os.environ | {"TRITON_INTERPRET": str(int(without_gpu == "interpreter"))}
        child.run(partial(versions.enter, version, Path.cwd(), list(filter(None, sys.path)), variables))
        if reason := child.run(partial(versions.try_import, jobs.__name__)):
            failure = Failure(reason, cannot_import=True)
        else:
            failure = child.run(partial(jobs.attempt, partial(jobs.set_up, self._threads, without_gpu)))
        if failure:
            self.end(child)
        return failure or child

    def end(self, child: Child) -> None:
        with self._lock:
            self._children.discard(child)
            child.close()

    def stop(self) -> None:
        """Kill every process, so that other threads stop waiting for their results."""
        with self._lock:
            self._stopped = True
            for child in self._children:
                child.kill()


class Worker:
    """Runs jobs on one version. Its process starts with the first job, and a new one follows a crash."""

    def __init__(self, workers: Workers, version: Version, without_gpu: str = "") -> None:
        self._start, self._end = partial(workers.start, version, without_gpu), workers.end
        self._child: Child | Failure | None = None

    @property
    def pid(self) -> int:
        assert isinstance(self._child, Child)
        return self._child.pid

    def run(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """Return the result of one of the functions in `jobs`, or a `Failure`."""
        try:
            self._child = self._child or self._start()
            if isinstance(self._child, Failure):
                return self._child
            return self._child.run(partial(jobs.attempt, partial(job, *arguments)))
        except Died as died:
            self.close()
            return Failure("\n  ".join(filter(None, [f"its process {died.how}", died.last_words])))

    def close(self) -> None:
        if isinstance(self._child, Child):
            self._end(self._child)
        self._child = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
