"""Timing several functions in interleaved rounds, so that whatever disturbs one disturbs all."""

import gc
from collections.abc import Callable, Mapping
from time import perf_counter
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


def interleave(
    works: Mapping[str, Work],
    seconds: float,
    device: str = "cpu",
    after_round: Work = lambda: None,
    waited: Callable[[], float] = lambda: 0.0,
) -> dict[str, Samples]:
    """For about `seconds`, and at least three rounds. Each function must have run once before.

    `waited` is a clock of the time that is not to count.
    """
    finish = (lambda: None) if device == "cpu" else (lambda: torch.cuda.synchronize(device))

    def burst(work: Work, calls: int) -> float:
        finish()
        start, before = perf_counter(), waited()
        for _ in range(calls):
            work()
        finish()
        lost = waited() - before  # read within the other clock's span, so that it is never too much
        return (perf_counter() - start - lost) / calls

    # glibc keeps freed memory only up to the largest block that it has seen. Training has seen large
    # ones; without this, page faults would depend on which case came before.
    np.empty(2**25 - 2**16, np.uint8)
    collecting = gc.isenabled()
    gc.disable()
    try:
        samples, bursts = {}, {}
        for name, work in works.items():
            once = burst(work, 1)
            if once < 25 * _BURST:
                once = min(burst(work, 1) for _ in range(3))
            samples[name] = Samples([once] if once >= 25 * _BURST else [], max(1, round(_BURST / once)))
            bursts[name] = 1 if once > 10 * _BURST else _BURSTS
        end = perf_counter() + seconds
        rounds = 0
        while rounds < _FEWEST_ROUNDS or perf_counter() < end:
            rounds += 1
            for name, work in works.items():
                found = samples[name]
                if len(found.seconds) < _FEWEST_ROUNDS or found.best < 1:  # three of a very slow one will do
                    found.seconds.extend(burst(work, found.calls) for _ in range(bursts[name]))
            after_round()
        return samples
    finally:
        if collecting:
            gc.enable()
