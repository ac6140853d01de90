"""How fast the machine is right now, by a fixed workload that is timed between a loss's rounds.

That workload has a process of its own. Whatever a user's file switches on, such as autograd's anomaly
detection, then slows the loss and not the measure that it is held against.
"""

import atexit
import math
import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

import numpy as np
import torch

from rotbench.output.environment import threads
from rotbench.timing.clock import Samples, Work, interleave

# A new workload makes old baselines incomparable, so it needs a new number.
VERSION = 1
_SCHEDULER = Path("/proc/thread-self/schedstat")  # its second number: nanoseconds spent waiting for a core


class Calibrated(NamedTuple):
    """A function's times on one thread, and the calibration's in the same rounds."""

    samples: Samples
    best: float
    relative_mean: float | None  # the function's mean over the calibration's, where waiting is known

    def joined(self, other: "Calibrated") -> "Calibrated":
        """The bests of both, and the mean of the quieter."""
        samples = self.samples._replace(seconds=self.samples.seconds + other.samples.seconds)
        return min(self, other, key=lambda each: each.best)._replace(samples=samples)


@cache
def start(device: str) -> subprocess.Popen[bytes]:
    """Call it before a user's file is imported, which might change the environment."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("calibration_worker.py")), device]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def stop() -> None:
        with worker:
            worker.kill()

    atexit.register(stop)
    return worker


def _ask(worker: subprocess.Popen[bytes]) -> list[float]:
    assert worker.stdin
    assert worker.stdout
    with suppress(OSError):  # on Linux, run it on this thread's core: cores differ, as do their neighbours
        core = Path("/proc/thread-self/stat").read_bytes().rpartition(b")")[2].split()[36]
        os.sched_setaffinity(worker.pid, {int(core)})
    worker.stdin.write(b"\n")
    if not (answer := worker.stdout.readline()):
        raise ChildProcessError("the process that measures the machine's speed has ended")
    return list(map(float, answer.split()))


def calibrated(work: Work, seconds: float, device: str) -> Calibrated:
    """On one thread, which a busy neighbour disturbs least. On Linux, waiting for a core does not count."""
    worker, answers = start(device), []
    _ask(worker)  # it may still be starting
    with threads(1), _SCHEDULER.open("rb") if _SCHEDULER.exists() else nullcontext() as file:

        def waited() -> float:
            return int(os.pread(file.fileno(), 99, 0).split()[1]) / 1e9 if file else 0.0

        found = interleave({"work": work}, seconds, device, lambda: answers.append(_ask(worker)), waited)
    samples, (best, mean) = found["work"], np.transpose(answers)
    return Calibrated(
        samples, float(best.min()), float(np.mean(samples.seconds) / mean.mean()) if file else None
    )


def cores_are_free() -> bool:
    """Whether every one of torch's threads gets a core to itself."""
    large = torch.ones(2**16 * torch.get_num_threads())
    large.sigmoid_()
    begun, used = perf_counter(), process_time()
    while (passed := perf_counter() - begun) < 0.05:
        large.sigmoid_()
    return process_time() - used > 0.92 * passed * torch.get_num_threads()


class AllThreads:
    """Times a function on all threads, beside a fixed loop that shows whether each thread has a whole core.

    A virtual machine's cores can be two halves of one for seconds at a time, and its system cannot tell.
    """

    _SHARE = 2**18  # numbers for each thread: enough that starting the threads does not count

    def __init__(self, limit: float) -> None:
        self._limit, self._alone = limit, math.inf

    def best(self, work: Work, seconds: float) -> float | None:
        """None if the loop took over `limit` times as long as one thread's share does alone."""
        if not cores_are_free():
            return None
        large = torch.ones(self._SHARE * torch.get_num_threads()).sigmoid_()
        with threads(1):
            alone = interleave({"loop": large[: self._SHARE].sigmoid_}, 0)["loop"]
        self._alone = min(self._alone, alone.best)
        found = interleave({"work": work, "loop": large.sigmoid_}, seconds)
        whole = found["loop"].best <= self._limit * self._alone
        return found["work"].best if whole and cores_are_free() else None
