"""Measure how much memory a call needs, and how much is available."""

import math
import os
import tracemalloc
from collections.abc import Callable
from itertools import accumulate
from time import perf_counter
from typing import Any

import torch

from rotbench.boxes.families import family
from rotbench.losses.calling import differentiate
from rotbench.losses.loss import Loss
from rotbench.output.environment import memory_size

Work = Callable[[], object]

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop


def peak_bytes(work: Work, device: str) -> int:
    """Return the peak memory of one call, including its results but not its inputs."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        tracemalloc.start()  # NumPy's arrays are seen by this, and tensors by the profiler
        try:
            work()
            arrays = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert profile.kineto_results is not None
    events = sorted(
        (e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return arrays + max(accumulate((event.nbytes() for event in events), initial=0))


def traced_call(work: Work, device: str) -> tuple[Any, int, float]:
    """Call a function once, and return its result, its peak memory and its seconds."""
    result, seconds = None, 0.0

    def timed() -> None:
        nonlocal result, seconds
        start = perf_counter()
        result = work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        seconds = perf_counter() - start

    peak = peak_bytes(timed, device)
    return result, peak, seconds


def budget(device: str) -> int:
    """Return half of the available memory, which leaves room for an error in an estimate."""
    if device != "cpu":
        return torch.cuda.mem_get_info(device)[0] // 2
    return memory_size() // 2


def fits(loss: Loss, rows: int) -> bool:
    """Return whether a call on this many rows fits in memory, by extrapolating from two small batches."""
    if loss.has_kernels:
        return True

    def peak(count: int) -> int:
        pred, target = (
            torch.tensor(x, device=loss.device) for x in family("ordinary", count, 0, loss.widest_dtype)
        )
        if loss.no_gradient:
            return peak_bytes(lambda: loss(pred, target), loss.device)
        return peak_bytes(lambda: differentiate(lambda boxes: loss(boxes, target), pred), loss.device)

    try:
        small, large = peak(128), peak(512)
    except Exception:  # the scenario itself will show what is wrong
        return True
    # An IoU matrix, of which the diagonal is taken, grows with the square of the batch.
    power = math.log(max(large, 1) / max(small, 1), 4)
    return large * (rows / 512) ** min(max(power, 1), 2) < budget(loss.device) / 2
