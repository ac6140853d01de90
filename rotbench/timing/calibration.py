"""Measure the machine's current speed with a fixed workload, which is timed between a loss's rounds.

On the CPU, that workload has its own process. A setting in a user's file, such as autograd's anomaly
detection, then slows only the loss. On a GPU it runs in this process, because a cluster may allow only one
process per GPU.
"""

import atexit
import math
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter, process_time, thread_time
from typing import NamedTuple

import numpy as np
import torch

from rotbench.checks.child import ONE_THREAD, Child
from rotbench.output.environment import threads
from rotbench.timing.clock import BURST, BURSTS, KNOWS_WAITING, Samples, Work, interleave, move_to_this_core

# A new workload makes old baselines incomparable, so it needs a new number.
VERSION = 1


class Calibrated(NamedTuple):
    """A function's times on one thread, and the calibration's in the same rounds."""

    samples: Samples
    best: float
    relative_mean: float | None  # the function's mean over the calibration's, where waiting is known

    def joined(self, other: "Calibrated") -> "Calibrated":
        """Combine two measurements, keeping the best times of both and the mean of the quieter one."""
        samples = Samples(self.samples.seconds + other.samples.seconds, self.samples.calls)
        return min(self, other, key=lambda each: each.best)._replace(samples=samples)


@cache
def _workload(device: str) -> tuple[Callable[[int], float], int]:
    """Return a function that times a burst of calls, and the number of calls in a burst."""
    small = torch.linspace(0, 1, 64, dtype=torch.float32, device=device).requires_grad_()
    large = torch.linspace(0, 1, 2**15 if device == "cpu" else 2**22, dtype=torch.float32, device=device)
    out = torch.empty_like(large)

    def burst(calls: int) -> float:
        """Time the workload.

        Like a loss, it is about half the overhead of small operators and half arithmetic.
        """
        start = perf_counter()
        for _ in range(calls):
            torch.autograd.grad(((small * small + small).sigmoid() * small).sum(), small)
            for _ in range(4):
                torch.sigmoid(large, out=out)
        if device != "cpu":
            torch.cuda.synchronize(device)
        return (perf_counter() - start) / calls

    return burst, max(1, round(BURST / min(burst(1) for _ in range(20))))


def _time_workload(device: str) -> tuple[float, float]:
    """Return the workload's best time and its mean processor time over a few short bursts."""
    with torch.autograd.set_detect_anomaly(False):
        burst, calls = _workload(device)
        start = thread_time()
        best = min(burst(calls) for _ in range(BURSTS))
        return best, (thread_time() - start) / (calls * BURSTS)


@cache
def start(device: str) -> Child | None:
    """Call this before a user's file is imported, which might change the environment."""
    if device != "cpu":
        return None
    child = Child(ONE_THREAD)
    atexit.register(child.close)
    return child


def _ask(device: str) -> tuple[float, float]:
    child = start(device)
    if child is None:
        return _time_workload(device)
    move_to_this_core(child.pid)
    return child.run(partial(_time_workload, device))


def calibrated(work: Work, seconds: float, device: str) -> Calibrated:
    """Time a function and the calibration on one thread, which other work disturbs least.

    On Linux, the time spent waiting for a core is left out.
    """
    answers = []
    _ask(device)  # its process may still be starting
    with threads(1):
        found = interleave({"work": work}, seconds, device, lambda: answers.append(_ask(device)))
    samples, (best, mean) = found["work"], np.transpose(answers)
    return Calibrated(
        samples, float(best.min()), float(np.mean(samples.seconds) / mean.mean()) if KNOWS_WAITING else None
    )


def cores_are_free() -> bool:
    """Return whether each of PyTorch's threads gets a core to itself."""
    large = torch.ones(2**16 * torch.get_num_threads())
    large.sigmoid_()
    begun, used = perf_counter(), process_time()
    while (passed := perf_counter() - begun) < 0.05:
        large.sigmoid_()
    return process_time() - used > 0.92 * passed * torch.get_num_threads()


def machine_is_busy() -> bool:
    """Return whether other work holds a core for longer than a moment."""
    return not any(cores_are_free() for _ in range(3))


class AllThreads:
    """Times a function on all threads, beside a fixed loop that shows whether each thread has a whole core.

    A virtual machine's cores can be two halves of one for seconds at a time, and its system cannot tell.
    """

    _SHARE = 2**18  # numbers for each thread: enough that starting the threads does not count

    def __init__(self, limit: float) -> None:
        self._limit, self._alone = limit, math.inf

    def best(self, work: Work, seconds: float) -> float | None:
        """Return the best time, or None if the cores were shared.

        They were shared if the loop took over `limit` times as long as one thread's part takes alone.
        """
        if not cores_are_free():
            return None
        large = torch.ones(self._SHARE * torch.get_num_threads()).sigmoid_()
        with threads(1):
            alone = interleave({"loop": large[: self._SHARE].sigmoid_}, 0)["loop"]
        self._alone = min(self._alone, alone.best)
        found = interleave({"work": work, "loop": large.sigmoid_}, seconds)
        whole = found["loop"].best <= self._limit * self._alone
        return found["work"].best if whole and cores_are_free() else None
