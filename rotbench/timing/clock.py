"""Timing several functions in interleaved rounds, so that whatever disturbs one disturbs all."""

import gc
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

Work = Callable[[], object]
_BURST = 0.002  # seconds: long enough for the clock, short enough to fit between interruptions
_BURSTS = 4  # in a row, so that most find the caches as a training loop would leave them
_FEWEST_ROUNDS = 3


class Samples(NamedTuple):
    seconds: list[float]  # per call, one for each burst
    calls: int  # in a burst

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def best(self) -> float:
        return min(self.seconds)

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        return float(np.subtract(*np.percentile(self.seconds, [75, 25]))) / self.median


def _burst(work: Work, calls: int, device: str) -> float:
    wait = (lambda: None) if device == "cpu" else (lambda: torch.cuda.synchronize(device))
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def interleave(works: Mapping[str, Work], seconds: float, device: str = "cpu") -> dict[str, Samples]:
    """For about `seconds`, and at least three rounds. Each function must have run once before."""
    # glibc keeps freed memory only up to the largest block that it has seen. Training has seen large
    # ones; without this, page faults would depend on which case came before.
    np.empty(2**25 - 2**16, np.uint8)
    collecting = gc.isenabled()
    gc.disable()
    try:
        samples, bursts = {}, {}
        for name, work in works.items():
            once = _burst(work, 1, device)
            if once < 25 * _BURST:
                once = min(_burst(work, 1, device) for _ in range(3))
            slow = once > 10 * _BURST
            samples[name] = Samples([once] if once >= 25 * _BURST else [], max(1, round(_BURST / once)))
            bursts[name] = 1 if slow else _BURSTS
        end = time.perf_counter() + seconds
        rounds = 0
        while rounds < _FEWEST_ROUNDS or time.perf_counter() < end:
            rounds += 1
            for name, work in works.items():
                found = samples[name]
                if len(found.seconds) < _FEWEST_ROUNDS or found.best < 1:  # three of a very slow one will do
                    found.seconds.extend(_burst(work, found.calls, device) for _ in range(bursts[name]))
        return samples
    finally:
        if collecting:
            gc.enable()
