"""Rerunning a baseline's cases, and a verdict with its reason for each.

Noise only ever adds time, so the best time of many short rounds is compared, as a ratio to the
calibration's best in those rounds. One thread is always judged. All threads are judged too, but only
while every one of them has a core, since a parallel loop waits for its slowest thread.
"""

import math
import sys
from dataclasses import dataclass, replace
from typing import Literal

import torch

from rotbench.errors import InputError
from rotbench.losses.process import settings_restored
from rotbench.losses.under_test import resolve
from rotbench.output.environment import threads
from rotbench.output.progress import Progress, silent
from rotbench.output.wording import counted
from rotbench.timing import fingerprint
from rotbench.timing.calibration import AllThreads, calibrated
from rotbench.timing.calls import why_it_failed
from rotbench.timing.clock import Work
from rotbench.timing.fingerprint import Change
from rotbench.timing.measure import Setup, Trial, prepare
from rotbench.timing.saved import Baseline, Recorded
from rotbench.timing.scenes import GEOMETRY
from rotbench.timing.workload import OURS, Workload

# Seconds for the first look at a case, and for each further look at a suspect.
LOOKS = (0.4, 0.8, 1.2, 2.0)
# The best time cannot see a stall in one call of many, and the mean can. It is noisier, by up to this factor.
_MEAN_NOISE = 1.5
Status = Literal["ok", "faster", "new", "slower", "wrong", "missing", "unfinished"]


@dataclass
class Verdict:
    recorded: Recorded
    status: Status = "unfinished"
    reason: str = "the gate ended before it had judged this case"
    summary: str = ""  # the reason without its row and pair, if it has them
    accepted: str = ""  # a change of values that the user allowed
    looks: int = 0
    # The best times so far. On all threads, only those taken while the cores were free.
    seconds: float = math.inf
    serial_seconds: float = math.inf
    calibration: float = math.inf
    relative_mean: float = math.inf
    free_looks: int = 0

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "faster", "new")

    @property
    def machine(self) -> float:
        """Above 1 if the machine is slower now than for the baseline."""
        return self.calibration / self.recorded.calibration

    @property
    def serial_ratio(self) -> float:
        # A neighbour on the same core slows the calibration more than it slows some kernels.
        # So if the baseline met one, a loss is expected to gain only the root of the calibration's gain.
        return self.serial_seconds / self.recorded.serial_seconds / max(self.machine, self.machine**0.5)

    @property
    def parallel_ratio(self) -> float | None:
        # No gain is expected: this time was not recorded in the calibration's rounds.
        return self.seconds / self.recorded.seconds / max(self.machine, 1) if self.free_looks else None

    @property
    def mean_ratio(self) -> float | None:
        then = self.recorded.relative_mean
        return self.relative_mean / then if then and self.relative_mean < math.inf else None


def check_comparable(baseline: Baseline, device: str) -> None:
    gpu = None if device == "cpu" else torch.cuda.get_device_name(device)
    if gpu != baseline.gpu:
        raise InputError(f"the baseline was made on {baseline.gpu or 'a CPU'}, and this is {gpu or 'a CPU'}")
    if gpu is None and baseline.threads != torch.get_num_threads():
        raise InputError(
            f"the baseline was made on {counted(baseline.threads, 'thread')}, "
            f"and this run has {torch.get_num_threads()}: "
            f"set OMP_NUM_THREADS={baseline.threads}, or record it again"
        )


def _process_settings() -> set[str]:
    """Those that a user's file might change, and that slow every loss."""
    settings = {
        "torch.autograd.set_detect_anomaly(True)": torch.is_anomaly_enabled(),
        "torch.use_deterministic_algorithms(True)": torch.are_deterministic_algorithms_enabled(),
        f"torch.set_num_threads({torch.get_num_threads()})": True,
        "a profiler or a debugger": sys.gettrace() or sys.getprofile() or torch.autograd._profiler_enabled(),
    }
    return {name for name, on in settings.items() if on}


def _decide(verdict: Verdict, threshold: float) -> None:
    serial, parallel, mean = verdict.serial_ratio, verdict.parallel_ratio, verdict.mean_ratio
    limit, looks = 1 + threshold, counted(verdict.looks, "measurement")
    verdict.status = "slower"
    if serial > limit:
        verdict.reason = f"{serial - 1:.0%} slower at its best in {looks}"
    elif parallel and parallel > limit and (verdict.free_looks > 1 or verdict.looks < len(LOOKS)):
        free = counted(verdict.free_looks, "measurement")
        verdict.reason = f"{parallel - 1:.0%} slower on all threads in {free}, though not on one"
    elif mean and mean > limit * _MEAN_NOISE:
        verdict.reason = (
            f"{mean - 1:.0%} slower on average in {looks}, though not at its best: some calls stall"
        )
    elif parallel and parallel > limit:
        verdict.status, verdict.reason = "ok", "slower on all threads, but the cores were free only once"
    elif verdict.serial_seconds / verdict.recorded.serial_seconds < min(verdict.machine, 1) / limit:
        verdict.status, verdict.reason = "faster", "consider a new baseline"
    else:
        verdict.status, verdict.reason = "ok", f"within {threshold:.0%}"


def _time(verdict: Verdict, work: Work, device: str, team: AllThreads | None) -> None:
    seconds = LOOKS[verdict.looks]
    verdict.looks += 1
    found = calibrated(work, seconds, device)
    verdict.serial_seconds = min(verdict.serial_seconds, found.samples.best)
    verdict.calibration = min(verdict.calibration, found.best)
    verdict.relative_mean = min(verdict.relative_mean, found.relative_mean or math.inf)
    if team and (best := team.best(work, seconds / 2)):
        verdict.seconds, verdict.free_looks = min(verdict.seconds, best), verdict.free_looks + 1


def _users_trial(recorded: Recorded, setup: Setup) -> Trial | None:
    """Use the very pairs that were timed, and call the loss in the same way."""
    if recorded.case.call in GEOMETRY or resolve(recorded.case.loss).has_reference:
        return None
    pairs = fingerprint.timed_pairs(recorded.fingerprint)
    return Trial(recorded.case, setup, pairs, not recorded.passes_weights)


def _fault(verdict: Verdict, workload: Workload, trial: Trial | None, accept_values: bool) -> Change | None:
    if reason := workload.problem() or (trial and trial.unsteady()):
        return Change(reason)
    if trial is None:
        return None
    change = fingerprint.compare(trial.loss, trial.setup.backend, verdict.recorded.fingerprint)
    if not change or not change.only_values:
        return change
    if accept_values:
        verdict.accepted = change.reason + change.detail
        return None
    return change._replace(detail=f"{change.detail}\n  If you meant that, pass --accept-values.")


def _look(
    verdict: Verdict, setup: Setup, threshold: float, accept_values: bool, team: AllThreads | None
) -> None:
    recorded = verdict.recorded
    trial = _users_trial(recorded, setup)
    workload = trial.workload() if trial else prepare(recorded.case, setup)
    first = not verdict.looks
    fault = _fault(verdict, workload, trial, accept_values) if first else None
    if not fault and not recorded.absent:
        work = workload.providers[OURS]
        work()
        _time(verdict, work, setup.device, team)
        if trial and first:  # it may go wrong only after many calls, so its state is no longer reset
            trial.loss = replace(trial.loss, state=None)
            with threads(1):
                fault = _fault(verdict, workload, trial, accept_values)
    if fault:
        verdict.status, verdict.summary, verdict.reason = "wrong", fault.reason, fault.reason + fault.detail
    elif recorded.absent:
        verdict.status, verdict.reason = "new", f"it runs, and the baseline lacks it ({recorded.absent})"
    else:
        _decide(verdict, threshold)


def judge(
    baseline: Baseline,
    setup: Setup,
    threshold: float,
    accept_values: bool = False,
    progress: Progress = silent,
) -> list[Verdict]:
    """Suspects are measured again only after all the others, by when a passing disturbance is over."""
    verdicts, settings = [Verdict(recorded) for recorded in baseline.cases], _process_settings()
    for done, verdict in enumerate(verdicts):
        case = verdict.recorded.case
        progress(f"loading {case.label}", done, len(verdicts))
        try:
            if case.call not in GEOMETRY:
                resolve(case.loss, case.tsize)
        except InputError as error:
            verdict.status, verdict.reason = "missing", str(error)
    waiting = [verdict for verdict in verdicts if verdict.status != "missing"]
    team = AllThreads(1 + threshold) if setup.device == "cpu" and baseline.threads > 1 else None
    for look in range(len(LOOKS)):
        for done, verdict in enumerate(waiting):
            name = verdict.recorded.case.name
            progress(f"{name}, again" if look else name, done, len(waiting))
            try:
                with settings_restored():
                    _look(verdict, setup, threshold, accept_values, team)
            except (Exception, SystemExit) as error:
                verdict.status, verdict.reason = "wrong", why_it_failed(error)
        waiting = [verdict for verdict in waiting if verdict.status == "slower"]
    if changed := sorted(_process_settings() - settings):
        for verdict in waiting:
            verdict.reason += f"\n  A loss or its file has set {' and '.join(changed)}"
    return verdicts
