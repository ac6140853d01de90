"""Timing several functions in interleaved rounds, so that whatever disturbs one disturbs all."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

Work = Callable[[], object]
BURST = 0.002  # seconds: long enough for the clock, short enough to fit between interruptions
BURSTS = 4  # in a row, so that most find the caches as a training loop would leave them
_FEWEST_ROUNDS = 3
_SLOW = 25 * BURST  # a call that takes longer is a sample by itself
_VERY_SLOW = 0.25  # seconds: such a call is itself an average over more than a hundred bursts
_AGREEMENT = 0.1  # two very slow calls that are this close need no third
_SETTLED_SAMPLES, _SETTLED_ERROR = 20, 0.02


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

    @property
    def are_enough(self) -> bool:
        """Whether this is a very slow function, whose further samples would add little."""
        if len(self.seconds) < 2 or self.best < _VERY_SLOW:
            return False
        return len(self.seconds) >= _FEWEST_ROUNDS or max(self.seconds) <= (1 + _AGREEMENT) * self.best

    @property
    def are_settled(self) -> bool:
        """Whether the median is known to 2%. Its standard error is 0.93 interquartile ranges over √n."""
        size = len(self.seconds)
        enough = size >= (_SETTLED_SAMPLES if self.best < BURST * 2 else _FEWEST_ROUNDS)
        return self.are_enough or (enough and 0.93 * self.spread / size**0.5 <= _SETTLED_ERROR)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _first_samples(burst: Callable[[int], float], earlier_call: float | None) -> tuple[Samples, int]:
    """Time a function to choose the calls per burst. Also return the bursts per round."""
    once = burst(1)
    if once < _SLOW:
        once = min(burst(1) for _ in range(3 if once < 10 * BURST else 1))
    if earlier_call and (both := Samples([earlier_call, once], 1)).are_enough:
        return both, 1
    samples = Samples([once] if once >= _SLOW else [], max(1, round(BURST / once)))
    return samples, 1 if once > 10 * BURST else BURSTS


def interleave(
    works: Mapping[str, Work],
    seconds: float,
    device: str = "cpu",
    after_round: Work = lambda: None,
    waited: Callable[[], float] = lambda: 0.0,
    first_calls: Mapping[str, float] | None = None,
    until_settled: bool = False,
) -> dict[str, Samples]:
    """Time the functions for about `seconds`. Each must have run once before, and gets three samples or more.

    `waited` is a clock of the time that is not to count. `first_calls` holds the seconds of each function's
    earlier call. A very slow function needs only two samples if they agree, and that call may be one of them.
    With `until_settled`, the rounds end as soon as every median is precise.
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
    with _without_garbage_collection():
        samples, bursts = {}, {}
        for name, work in works.items():
            samples[name], bursts[name] = _first_samples(partial(burst, work), (first_calls or {}).get(name))
        end = perf_counter() + seconds
        for rounds in count(1):
            in_time = perf_counter() < end
            for name, work in works.items():
                found = samples[name]
                if not found.are_enough and (in_time or len(found.seconds) < _FEWEST_ROUNDS * bursts[name]):
                    found.seconds.extend(burst(work, found.calls) for _ in range(bursts[name]))
            after_round()
            finished = all(
                found.are_settled if until_settled else found.are_enough for found in samples.values()
            )
            if rounds >= _FEWEST_ROUNDS and (finished or perf_counter() >= end):
                break
    return samples
