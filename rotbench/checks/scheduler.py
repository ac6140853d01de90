"""Running the tasks of `verify` on all cores.

Triton's interpreter and its compiler exclude each other, and are chosen before Triton is imported, so each
needs a child process. That also turns a kernel that crashes into a failed check. Every core keeps one child
for as long as there is work of its kind, because starting one takes over a second.
"""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import torch

from rotbench.checks import tasks
from rotbench.checks.child import ONE_THREAD, Child, Died
from rotbench.checks.findings import Kind
from rotbench.checks.records import Finding, Settings
from rotbench.checks.tasks import Results, Task
from rotbench.output.environment import memory_size, threads
from rotbench.output.progress import Progress

_MOST_CHILDREN = 16  # with more, the longest task would still set the time
_BYTES_PER_CHILD = 2**30  # a child uses about half of this


class Place(Enum):
    HERE = auto()
    ANY_CHILD = auto()
    INTERPRETER = auto()
    COMPILER = auto()


class Job(NamedTuple):
    """Tasks that run in one process, one after another, so that they can share the reference's results."""

    place: Place
    tasks: list[Task]


def _prepare_triton(interpret: bool) -> None:
    from rotbench.checks import no_gpu  # it needs Triton

    no_gpu.prepare_process(interpret)


class _Scheduler:
    def __init__(self, jobs: list[Job], settings: Settings, progress: Progress) -> None:
        self.settings, self.progress = settings, progress
        self.waiting = {place: deque(job for job in jobs if job.place is place) for place in Place}
        self.total = sum(len(job.tasks) for job in jobs)
        self.results: dict[Task, Results] = {}
        self._running: list[Task] = []
        self._children: set[Child] = set()
        self._stopped = False
        self._lock = threading.Lock()

    def _take(self, place: Place) -> Job | None:
        with self._lock:
            return self.waiting[place].popleft() if self.waiting[place] and not self._stopped else None

    def _show(self) -> None:
        if self._running:
            label = "; ".join(task.activity for task in self._running[-2:])
            self.progress(label, len(self.results), self.total)

    def _begin(self, task: Task) -> None:
        with self._lock:
            self._running.append(task)
            self._show()

    def _finish(self, task: Task, results: Results) -> None:
        with self._lock:
            self._running.remove(task)
            self.results[task] = results
            self._show()

    def _start_child(self, place: Place) -> Child:
        with self._lock:
            child = Child(ONE_THREAD | {"TRITON_INTERPRET": str(int(place is Place.INTERPRETER))})
            self._children.add(child)
        return child

    def _serve(self, place: Place) -> None:
        """Run the jobs of this kind in one child, and then those that any child can run."""
        child, job = None, self._take(place)
        with ExitStack() as stack:
            while job:
                for task in job.tasks:
                    if self._stopped:
                        return
                    self._begin(task)
                    try:
                        if child is None:
                            child = stack.enter_context(self._start_child(place))
                            if place is not Place.ANY_CHILD:
                                child.run(partial(_prepare_triton, place is Place.INTERPRETER))
                        results = child.run(partial(tasks.run, task, task.needed(self.settings)))
                    except Died as died:
                        failure = Finding(Kind.DIED, got=f"it {died.how}", where=died.last_words)
                        child, results = None, task.ended(failure)
                    self._finish(task, results)
                job = self._take(place) or self._take(Place.ANY_CHILD)

    def work_in_children(self, number: int) -> None:
        """Run the tasks in child processes.

        Half of them start with Triton's compiler and half with its interpreter, and then they swap.
        """
        first, second = Place.INTERPRETER, Place.COMPILER
        for place in (second, first, Place.ANY_CHILD) if number % 2 else (first, second, Place.ANY_CHILD):
            self._serve(place)

    def work_here(self) -> None:
        while job := self._take(Place.HERE):
            for task in job.tasks:
                self._begin(task)
                self._finish(task, tasks.run(task, self.settings))

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for child in self._children:
                child.kill()


def run_jobs(jobs: list[Job], settings: Settings, progress: Progress) -> dict[Task, Results]:
    """Run the jobs on as many cores as PyTorch has threads. The longest jobs should come first."""
    scheduler = _Scheduler(jobs, settings, progress)
    elsewhere = sum(job.place is not Place.HERE for job in jobs)
    if not elsewhere:
        scheduler.work_here()
        return scheduler.results
    cores = torch.get_num_threads()
    count = max(1, min(cores, elsewhere, _MOST_CHILDREN, memory_size() // _BYTES_PER_CHILD - 1))
    # Threads that wait for a core that a child has taken would slow everything down.
    with threads(max(1, cores - count)), ThreadPoolExecutor(count) as pool:
        try:
            workers = [pool.submit(scheduler.work_in_children, number) for number in range(count)]
            scheduler.work_here()
            for worker in workers:
                worker.result()
        finally:
            scheduler.stop()
    return scheduler.results
