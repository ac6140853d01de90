"""The jobs that `gate --base` runs in a process that has loaded one version of the code."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import rotloss
from rotbench.errors import InputError, describe_exception, needs_gpu_driver
from rotbench.losses.loading import CannotImport
from rotbench.losses.process import settings_restored
from rotbench.losses.under_test import resolve
from rotbench.timing import fingerprint
from rotbench.timing.calls import why_it_failed
from rotbench.timing.cases import Case, make_cases
from rotbench.timing.clock import Samples, Timer, interleave
from rotbench.timing.fingerprint import Change
from rotbench.timing.gate import values
from rotbench.timing.gate.verdicts import Counts
from rotbench.timing.gate.versions import Version
from rotbench.timing.measure import Setup, Trial, prepare
from rotbench.timing.scenes import GEOMETRY
from rotbench.timing.workload import OURS

_WEAR = 0.05  # seconds for which a user's loss is called before it is checked again
_timer: list[Timer] = []


class Failure(NamedTuple):
    """The result of a job that raised."""

    reason: str
    cannot_import: bool = False  # the code is there, but importing it fails
    needs_gpu: bool = False


class Checked(NamedTuple):
    change: Change | None = None
    recordings: list[dict[str, Any]] = []  # noqa: RUF012
    passes_weights: bool = True


def attempt(job: Callable[[], Any]) -> Any:
    """Return the job's result, or a `Failure`."""
    try:
        return job()
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError):
            return Failure(str(error), isinstance(error, CannotImport), needs_gpu_driver(str(error)))
        if isinstance(error, ImportError):  # rotloss imports its backends on first use
            return Failure(describe_exception(error), cannot_import=True)
        return Failure(why_it_failed(error), needs_gpu=needs_gpu_driver(str(error)))


def set_up(threads: int, without_gpu: str) -> None:
    """Set up a worker. `without_gpu` is "interpreter" or "compiler" if the worker replaces a missing GPU."""
    torch.set_num_threads(threads)
    if without_gpu:
        from rotbench.checks import no_gpu

        no_gpu.prepare_process(without_gpu == "interpreter")


def _in_repository(case: Case, version: Version) -> Case:
    """Refuse code that both versions would share, and give a user's file the same path in both."""
    address = None if case.call in GEOMETRY else resolve(case.loss).address
    if address and address.place.endswith(".py"):
        file = Path(address.place).expanduser().resolve()
    else:
        file = Path(getattr(sys.modules[address.place] if address else rotloss, "__file__", None) or "/")
    if not version.holds(file):
        advice = (
            "Install your package with `pip install -e`"
            if address
            else "Name your loss with --loss FILE.py:FUNCTION"
        )
        raise InputError(
            f"{case.call if case.call in GEOMETRY else case.label} comes from {file}, which is not in the "
            f"repository {version.root}, so it is the same in both versions. {advice}"
        )
    if not (address and address.place.endswith(".py")):
        return case
    spec = case.loss.removesuffix(str(address)) + str(address._replace(place=os.path.relpath(file)))
    return case if spec == case.loss else case._replace(loss=spec, display_name=case.shown)


def list_cases(
    version: Version, losses: tuple[str, ...], calls: tuple[str, ...], batches: tuple[int, ...], tsize: int
) -> list[Case]:
    """List the cases.

    By default, a loss gets its two smallest batch sizes, and another operation its smallest.
    """
    sizes: dict[Case, list[Case]] = {}
    for case in make_cases(losses, calls, batches, [tsize]):
        sizes.setdefault(case._replace(batch=0), []).append(_in_repository(case, version))
    most = {key: len(batches) or (1 if key.call in GEOMETRY else 2) for key in sizes}
    return [case for key, cases in sizes.items() for case in cases[: most[key]]]


def _trial(case: Case, setup: Setup, passes_weights: bool = True) -> Trial | None:
    return None if case.call in GEOMETRY else Trial(case, setup, withhold_weights=not passes_weights)


def record(case: Case, setup: Setup, compare_values: bool, all_scenarios: bool) -> Checked:
    """Check a case in the base version, and record the results of its loss."""
    trial = _trial(case, setup)
    with settings_restored():
        workload = trial.workload() if trial else prepare(case, setup)
        change = values.find_change(workload, trial if compare_values else None, [])
        recordings = []
        if trial and compare_values and not change:
            recordings = list(map(fingerprint.as_json, trial.record(all_scenarios)))
    return Checked(change, recordings, not trial or trial.loss.takes_weight)


def check(case: Case, setup: Setup, base: Checked, compare_values: bool, is_timed: bool) -> Checked:
    """Check a case in the working tree, and compare its loss with the base version's recordings."""
    trial = _trial(case, setup, base.passes_weights)
    earlier = list(map(fingerprint.from_json, base.recordings))
    with settings_restored():
        workload = trial.workload() if trial else prepare(case, setup)
        change = values.find_change(workload, trial if compare_values else None, earlier)
        may_wear = compare_values and is_timed and (not change or change.only_values)
        if trial and trial.loss.users_code and may_wear:
            interleave({OURS: workload.providers[OURS]}, _WEAR, setup.device)
            change = values.find_late_change(workload, trial, earlier) or change
    return Checked(change)


def count_gpu_code(case: Case, device: str, seed: int) -> Counts | None:
    from rotbench.timing.gate import gpu_code  # it needs Triton

    if case.call in GEOMETRY:
        return gpu_code.count(lambda: prepare(case, Setup("cpu", "triton", seed)).providers[OURS]())
    with gpu_code.ignoring_launches():  # adapting a loss calls it in other ways too
        trial = Trial(case, Setup(device, "triton", seed))  # a user's loss may accept only GPU tensors
    return gpu_code.count(trial.work(trial.inputs()))


def start_timing(case: Case, setup: Setup, passes_weights: bool) -> None:
    trial = _trial(case, setup, passes_weights)
    work = (trial.workload() if trial else prepare(case, setup)).providers[OURS]
    for _ in range(2):  # the first call compiles, and Python specialises the code in the next
        work()
    _timer[:] = [Timer(work, setup.device)]


def take_turn() -> Samples:
    return _timer[0].turn()
