"""Rerunning a baseline's cases, and a verdict with its reason for each.

Noise only ever adds time, so the best time of many short rounds is compared, as a ratio to the
calibration's best in those rounds. One thread is always judged. All threads are judged too, but only
while every one of them has a core, since a parallel loop waits for its slowest thread.
"""

import math
from dataclasses import dataclass, field

import torch

from rotbench.errors import InputError
from rotbench.losses.process import ProcessState, settings_restored
from rotbench.losses.under_test import resolve
from rotbench.output.environment import threads
from rotbench.output.progress import Progress, silent
from rotbench.output.wording import counted
from rotbench.timing import fingerprint
from rotbench.timing.calibration import AllThreads, calibrated
from rotbench.timing.calls import why_it_failed
from rotbench.timing.clock import Work
from rotbench.timing.gate.values import find_change, find_late_change
from rotbench.timing.gate.verdicts import Verdict
from rotbench.timing.measure import NEEDS_GPU, Setup, Trial, prepare
from rotbench.timing.saved import Baseline, Recorded
from rotbench.timing.scenes import GEOMETRY
from rotbench.timing.workload import OURS

# Seconds for the first look at a case, and for each further look at a suspect.
LOOKS = (0.4, 0.8, 1.2, 2.0)
# The best time cannot see a stall in one call of many, and the mean can. It is noisier, by up to this factor.
_MEAN_NOISE = 1.5


@dataclass
class BaselineVerdict(Verdict):
    recorded: Recorded = field(kw_only=True)
    looks: int = 0
    # The best times so far. On all threads, only those taken while the cores were free.
    seconds: float = math.inf
    serial_seconds: float = math.inf
    calibration: float = math.inf
    relative_mean: float = math.inf
    free_looks: int = 0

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


def check_comparable(baseline: Baseline, device: str) -> int:
    """Refuse a baseline from another kind of device. Return the number of threads to run on."""
    gpu = None if device == "cpu" else torch.cuda.get_device_name(device)
    if gpu != baseline.gpu:
        raise InputError(f"the baseline was made on {baseline.gpu or 'a CPU'}, and this is {gpu or 'a CPU'}")
    if gpu is None and baseline.threads > torch.get_num_threads():
        raise InputError(
            f"the baseline was made on {counted(baseline.threads, 'thread')}, "
            f"and this run has {torch.get_num_threads()}: "
            f"set OMP_NUM_THREADS={baseline.threads}, or record it again"
        )
    return torch.get_num_threads() if gpu else baseline.threads


def _decide(verdict: BaselineVerdict, threshold: float) -> None:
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


def _time(verdict: BaselineVerdict, work: Work, device: str, team: AllThreads | None) -> None:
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


def _look(
    verdict: BaselineVerdict, setup: Setup, threshold: float, accept_values: bool, team: AllThreads | None
) -> None:
    recorded = verdict.recorded
    trial = _users_trial(recorded, setup)
    if trial and trial.loss.needs_gpu:
        verdict.status, verdict.reason = "missing", NEEDS_GPU
        return
    workload = trial.workload() if trial else prepare(recorded.case, setup)
    first = not verdict.looks
    if first and verdict.note_change(find_change(workload, trial, recorded.fingerprint), accept_values):
        return
    if recorded.absent:
        verdict.status, verdict.reason = "new", f"it runs, and the baseline lacks it ({recorded.absent})"
        return
    work = workload.providers[OURS]
    work()
    _time(verdict, work, setup.device, team)
    _decide(verdict, threshold)
    if trial and first:
        with threads(1):
            verdict.note_change(find_late_change(workload, trial, recorded.fingerprint), accept_values)


def judge(
    baseline: Baseline,
    setup: Setup,
    threshold: float,
    accept_values: bool = False,
    progress: Progress = silent,
) -> list[BaselineVerdict]:
    """Return a verdict on each case.

    A case that looks slower is measured again after all the others, when a brief disturbance should be over.
    """
    verdicts = [BaselineVerdict(recorded.case, recorded=recorded) for recorded in baseline.cases]
    settings = ProcessState("cpu").settings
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
    if changed := settings.changes():
        for verdict in waiting:
            verdict.reason += f"\n  Importing a loss has changed {' and '.join(changed)}"
    return verdicts
