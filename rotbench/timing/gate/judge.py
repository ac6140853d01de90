"""Rerunning a baseline's cases, and a verdict with its reason for each.

Noise only ever adds time, so the best time of many short rounds is compared, as a ratio to the
calibration's best in those rounds. One thread is always judged. All threads are judged too, but only
while every one of them has a core, since a parallel loop waits for its slowest thread.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from rotbench.errors import InputError, describe_exception
from rotbench.losses.under_test import resolve
from rotbench.output.environment import threads
from rotbench.output.progress import Progress, silent
from rotbench.timing import precheck
from rotbench.timing.calibration import cores_are_free
from rotbench.timing.cases import GEOMETRY
from rotbench.timing.clock import interleave
from rotbench.timing.measure import Setup, against_calibration, prepare
from rotbench.timing.saved import Baseline, Recorded
from rotbench.timing.workloads import OURS

# Seconds for the first look at a case, and for each further look at a suspect.
LOOKS = (0.2, 0.6, 1.2, 2.0)
Status = Literal["ok", "faster", "slower", "wrong", "missing"]


@dataclass
class Verdict:
    recorded: Recorded
    status: Status = "ok"
    reason: str = ""
    looks: int = 0
    # The best times so far. On all threads, only those taken while the cores were free.
    seconds: float = math.inf
    serial_seconds: float = math.inf
    calibration: float = math.inf
    free_looks: int = 0

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "faster")

    @property
    def serial_ratio(self) -> float:
        return (
            self.serial_seconds / self.recorded.serial_seconds * self.recorded.calibration / self.calibration
        )

    @property
    def parallel_ratio(self) -> float | None:
        return (
            self.seconds / self.recorded.seconds * self.recorded.calibration / self.calibration
            if self.free_looks
            else None
        )


def check_comparable(baseline: Baseline, device: str) -> None:
    gpu = None if device == "cpu" else torch.cuda.get_device_name(device)
    if gpu != baseline.gpu:
        raise InputError(f"the baseline was made on {baseline.gpu or 'a CPU'}, and this is {gpu or 'a CPU'}")
    if gpu is None and baseline.threads != torch.get_num_threads():
        raise InputError(
            f"the baseline was made on {baseline.threads} threads, "
            f"and this run has {torch.get_num_threads()}: "
            f"set OMP_NUM_THREADS={baseline.threads}, or record it again"
        )


def _decide(verdict: Verdict, threshold: float, threaded: bool) -> None:
    serial, parallel, limit = verdict.serial_ratio, verdict.parallel_ratio, 1 + threshold
    looks = f"{verdict.looks} measurement{'s' * (verdict.looks > 1)}"
    if serial > limit:
        verdict.status, verdict.reason = "slower", f"{serial - 1:.0%} slower at its best in {looks}"
    elif parallel and parallel > limit and verdict.free_looks == verdict.looks:
        verdict.status, verdict.reason = (
            "slower",
            f"{parallel - 1:.0%} slower on all threads in {looks}, though not on one",
        )
    else:
        verdict.status = "faster" if serial < 1 / limit else "ok"
        verdict.reason = (
            "consider a new baseline" if verdict.status == "faster" else f"within {threshold:.0%}"
        )
        verdict.reason += f", after {looks}" * (verdict.looks > 1)
        verdict.reason += "; one thread only, as cores were busy" * (
            threaded and verdict.free_looks < verdict.looks
        )


def _look(verdict: Verdict, setup: Setup, threshold: float) -> None:
    case, fingerprint = verdict.recorded.case, verdict.recorded.fingerprint
    providers, _, problem, _ = prepare(case, setup)
    work = providers[OURS]
    result = work()
    if not verdict.looks:
        with threads(1):
            reason = problem(result)
        if fingerprint and not reason:
            reason = precheck.change_since(resolve(case.loss), fingerprint, setup.device)
        if reason:
            verdict.status, verdict.reason = "wrong", reason
            return
    seconds = LOOKS[verdict.looks]
    verdict.looks += 1
    serial, calibration = against_calibration(work, setup, seconds)
    verdict.serial_seconds, verdict.calibration = (
        min(verdict.serial_seconds, serial.best),
        min(verdict.calibration, calibration),
    )
    threaded = setup.device == "cpu" and torch.get_num_threads() > 1
    if threaded and cores_are_free():
        best = interleave({OURS: work}, seconds / 2)[OURS].best
        if cores_are_free():
            verdict.seconds, verdict.free_looks = min(verdict.seconds, best), verdict.free_looks + 1
    _decide(verdict, threshold, threaded)


def judge(baseline: Baseline, setup: Setup, threshold: float, progress: Progress = silent) -> list[Verdict]:
    """Suspects are measured again only after all the others, by when a passing disturbance is over."""
    verdicts = [Verdict(recorded) for recorded in baseline.cases]
    for verdict in verdicts:
        try:
            if verdict.recorded.case.call not in GEOMETRY:
                resolve(verdict.recorded.case.loss, verdict.recorded.case.tsize)
        except InputError as error:
            verdict.status, verdict.reason = "missing", str(error)
    waiting = [verdict for verdict in verdicts if not verdict.failed]
    for look in range(len(LOOKS)):
        for done, verdict in enumerate(waiting):
            progress(verdict.recorded.case.name + ", again" * bool(look), done, len(waiting))
            try:
                _look(verdict, setup, threshold)
            except Exception as error:
                verdict.status, verdict.reason = "wrong", f"it raised {describe_exception(error)}"
        waiting = [verdict for verdict in waiting if verdict.status == "slower"]
    return verdicts
