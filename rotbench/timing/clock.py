"""Timing several functions in short alternating rounds, so that whatever disturbs one disturbs all."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from rotbench.timing.ratios import Ratio, paired_ratio

Work = Callable[[], object]
BURST = 0.002  # seconds: long enough for the clock, short enough to fit between interruptions
BURSTS = 4  # in one turn, so that most find the caches as a training loop would leave them
_SLOW = 25 * BURST  # a call that takes longer needs no warm-up, so every call of it is a sample
_FEWEST_ROUNDS = 3
_PRECISION = 1.1  # a ratio is settled once the ends of its interval are within this factor
_SCHEDULER = Path("/proc/thread-self/schedstat")  # its second number: nanoseconds spent waiting for a core
KNOWS_WAITING = _SCHEDULER.exists()


class Samples(NamedTuple):
    seconds: list[float]  # per call, one for each burst
    calls: int  # in a burst
    bursts: int = 1  # in a round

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
    def by_round(self) -> list[float]:
        return np.median(np.reshape(self.seconds, (-1, self.bursts)), 1).tolist()

    def over(self, other: "Samples") -> Ratio:
        """Return these times divided by others from the same rounds."""
        return paired_ratio(self.by_round, other.by_round)


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, as it does in training.

    glibc keeps blocks only up to the largest size that it has seen. Without this, page faults would depend on
    which case came before.
    """
    np.empty(2**25 - 2**16, np.uint8)


class Timer:
    """Times one function, a turn at a time. The function must have run once before.

    `earlier_call` is the time of that call, which is used as a sample if the function is very slow.
    """

    def __init__(self, work: Work, device: str = "cpu", earlier_call: float = 0.0) -> None:
        self._work, self._device = work, device
        keep_freed_memory()
        (once,) = self._time(1, 1)
        self._unused = [once] if once >= _SLOW else []
        if min(once, earlier_call) >= 5 * _SLOW:
            self._unused.append(earlier_call)
        elif once < 10 * BURST:
            once = min(self._time(1, 3))
        self.calls = max(1, round(BURST / once))
        self.bursts = max(1, min(BURSTS, round(2 * BURSTS * BURST / once)))

    def _finish(self) -> None:
        if self._device != "cpu":
            torch.cuda.synchronize(self._device)

    def _time(self, calls: int, bursts: int) -> list[float]:
        seconds = []
        with _without_garbage_collection(), _waiting_clock(self._device) as waited:
            for _ in range(bursts):
                self._finish()
                start, before = perf_counter(), waited()
                for _ in range(calls):
                    self._work()
                self._finish()
                lost = waited() - before  # read within the other clock's span, so that it is never too much
                seconds.append((perf_counter() - start - lost) / calls)
        return seconds

    def turn(self) -> Samples:
        seconds = [self._unused.pop()] if self._unused else self._time(self.calls, self.bursts)
        return Samples(seconds, self.calls, self.bursts)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _waiting_clock(device: str) -> Iterator[Callable[[], float]]:
    """Yield a clock of the seconds that this thread has waited for a core, while no work could be done."""
    with ExitStack() as stack:
        if KNOWS_WAITING and device == "cpu" and torch.get_num_threads() == 1:
            file = stack.enter_context(_SCHEDULER.open("rb")).fileno()
            yield lambda: int(os.pread(file, 99, 0).split()[1]) / 1e9
        else:
            yield lambda: 0.0


def move_to_this_core(*processes: int) -> None:
    """Pin other processes to this thread's core on Linux, because cores can differ in speed."""
    with suppress(OSError):
        core = Path("/proc/thread-self/stat").read_bytes().rpartition(b")")[2].split()[36]
        for process in processes:
            os.sched_setaffinity(process, {int(core)})


def alternate(
    turns: Mapping[str, Callable[[], Samples]], seconds: float, fewest_rounds: int = _FEWEST_ROUNDS
) -> Iterator[dict[str, Samples]]:
    """Give each function one turn per round, until the turns add up to `seconds`.

    The order is reversed in every other round, so that a steady drift favours none. The samples so far are
    yielded after each round.
    """
    samples: dict[str, Samples] = {}
    spent = 0.0
    for done in count(1):
        for name in list(turns)[:: 1 if done % 2 else -1]:
            turn = turns[name]()
            samples.setdefault(name, turn._replace(seconds=[])).seconds.extend(turn.seconds)
            spent += sum(turn.seconds) * turn.calls
        yield samples
        if done >= fewest_rounds and spent >= seconds:
            return


def _are_settled(samples: dict[str, Samples]) -> bool:
    """Return whether each function's ratio to the first is precise.

    With a single function, its own time must be precise.
    """
    first, *others = samples.values()
    if (rounds := len(first.by_round)) < _FEWEST_ROUNDS:
        return False
    ratios = [other.over(first) for other in others] or [paired_ratio(first.by_round, [1] * rounds)]
    return all(ratio.high <= _PRECISION * ratio.low for ratio in ratios)


def interleave(
    works: Mapping[str, Work],
    seconds: float,
    device: str = "cpu",
    after_round: Work = lambda: None,
    first_calls: Mapping[str, float] | None = None,
    until_settled: bool = False,
) -> dict[str, Samples]:
    """Time functions of this process for about `seconds`, and for at least three rounds.

    `first_calls` holds the seconds of each function's earlier call. With `until_settled`, the rounds end as
    soon as every ratio is precise.
    """
    turns = {name: Timer(work, device, (first_calls or {}).get(name, 0)).turn for name, work in works.items()}
    for samples in alternate(turns, seconds):
        after_round()
        if until_settled and _are_settled(samples):
            break
    return samples
