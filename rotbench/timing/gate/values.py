"""Check whether a case still gives the right results."""

from dataclasses import replace

from rotbench.timing import fingerprint
from rotbench.timing.fingerprint import Change, Fingerprint
from rotbench.timing.measure import Trial
from rotbench.timing.workload import Workload


def find_change(workload: Workload, trial: Trial | None, earlier: Fingerprint) -> Change | None:
    """Check the timed call. With a `trial`, also compare its loss with the results of an earlier version."""
    if reason := workload.problem() or (trial and trial.unsteady()):
        return Change(reason)
    return fingerprint.compare(trial.loss, trial.setup.backend, earlier) if trial else None


def find_late_change(workload: Workload, trial: Trial, earlier: Fingerprint) -> Change | None:
    """Check a loss that has been timed. It may go wrong only after many calls, so its state is not reset."""
    trial.loss = replace(trial.loss, state=None)
    return find_change(workload, trial, earlier)
