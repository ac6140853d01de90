"""Checking and timing one case."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from rotbench.boxes.families import Boxes, Pairs
from rotbench.checks import memory
from rotbench.checks.inputs import Inputs
from rotbench.checks.observing import caller
from rotbench.checks.reference import Reference, reference_of
from rotbench.errors import describe_exception
from rotbench.losses.adapting import adapt
from rotbench.losses.loss import Loss
from rotbench.losses.process import settings_restored
from rotbench.losses.under_test import resolve
from rotbench.output.environment import threads
from rotbench.output.progress import Progress, silent
from rotbench.timing import baselines, calibration, fingerprint, graphs, operations, precheck
from rotbench.timing.calibration import Calibrated, calibrated, machine_is_busy
from rotbench.timing.calls import timed_pairs, timed_scenario, why_it_failed, work_of
from rotbench.timing.cases import Case
from rotbench.timing.clock import KNOWS_WAITING, Samples, Work, interleave
from rotbench.timing.fingerprint import Fingerprint
from rotbench.timing.ratios import Ratio
from rotbench.timing.scenes import GEOMETRY
from rotbench.timing.workload import OURS, Workload

SERIAL = "rotloss, one thread"
RIVAL = "loss "  # and its label: another loss of the run, timed beside a user's
_NO_WARM_UP = ("eager", "numpy")  # these compile nothing, and the pilot batch has already run them
_PILOT = 256  # rows, from which a large case's memory is estimated
NEEDS_GPU = "its Triton kernel needs a GPU; without one, `rotbench gate --base` compares its compiled code"


@dataclass(frozen=True)
class Setup:
    device: str = "cpu"
    backend: str | None = None
    seed: int = 0
    targets: Boxes | None = None
    seconds: float = 0.5  # for each case
    like: Reference | None = None  # the reference of users' losses
    rivals: Sequence[Case] = ()  # the run's cases, if a user's loss is to be timed beside the others
    for_gate: bool = False  # record what users' losses give
    one_thread: bool = True  # also time the loss on one thread, beside the calibration


@dataclass
class Timing:
    samples: Samples
    peak_bytes: int | None = None
    agrees: bool = True  # with the result of the loss under test


@dataclass
class Measurement:
    case: Case
    timings: dict[str, Timing] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # provider: why
    problem: str = ""  # why the loss was not timed
    excused: bool = False  # that problem does not fail the run
    like: str = ""  # the reference that the user named
    calibration: Calibrated | None = None
    fingerprint: Fingerprint = field(default_factory=list)
    unsteady: str = ""  # why there is no fingerprint
    passes_weights: bool = False
    disturbed: bool = False  # other work held some of the cores

    def speedup(self, baseline: str) -> Ratio:
        """Return a baseline's time over that of the loss, from the rounds that they shared."""
        return self.timings[baseline].samples.over(self.timings[OURS].samples)


class Trial:
    """A loss's case: the pairs, and the way in which it is called on them."""

    def __init__(
        self,
        case: Case,
        setup: Setup,
        pairs: Pairs | None = None,
        withhold_weights: bool = False,
        loss: Loss | None = None,
    ) -> None:
        """Prepare a case. Pass `loss` for a function that cannot be loaded by name, such as a lambda."""
        self.case, self.setup = case, setup
        self.loss = adapt(loss or resolve(case.loss, case.tsize), setup.device)
        if withhold_weights and not self.loss.has_kernels:  # they are applied outside, as in the baseline
            self.loss = replace(self.loss, weight_shapes=())
        self.scenario = timed_scenario(case)
        self.pairs = pairs or timed_pairs(case, setup.seed, setup.targets)
        self.like = reference_of(self.loss) if self.loss.has_reference else setup.like

    def inputs(self) -> Inputs:
        """Return new tensors, because a loss that overwrites them may change nothing the second time."""
        return self.scenario.inputs(self.pairs, self.setup.device)

    def work(self, inputs: Inputs) -> Work:
        mean = caller(self.loss, self.scenario, inputs, self.setup.backend)
        return work_of(mean, inputs, self.scenario.gradient)

    def problem(self) -> str:
        return precheck.problem(self.loss, self.scenario, self.inputs(), self.setup.backend, self.like)

    def unsteady(self) -> str:
        return precheck.unsteady(self.loss, self.scenario, self.inputs(), self.setup.backend)

    def record(self, all_scenarios: bool = True) -> Fingerprint:
        setup = self.setup
        return fingerprint.record(
            self.loss, setup.backend, self.scenario, self.pairs, setup.seed, setup.targets, all_scenarios
        )

    def workload(self, against: Collection[str] = ()) -> Workload:
        inputs = self.inputs()
        providers: dict[str, Work] = {OURS: self.work(inputs)}
        providers |= baselines.providers(self.loss, self.like, inputs, self.scenario.gradient, against)
        if against and not self.loss.has_reference:
            for other in self.setup.rivals:
                name = RIVAL + other.label
                if other.call == self.case.call and other.label != self.case.label and name not in providers:
                    providers[name] = Trial(other, self.setup).work(self.inputs())
        return Workload(providers, self.problem, partial(precheck.agrees, self.scenario, inputs))


def prepare(case: Case, setup: Setup, against: Collection[str] = ()) -> Workload:
    if case.call in GEOMETRY:
        return operations.workload(case, setup.seed, setup.device, setup.backend, against)
    return Trial(case, setup).workload(against)


def _too_large(case: Case, setup: Setup, against: Collection[str]) -> dict[str, str]:
    """Return the providers that would not fit into memory, as estimated from a small batch."""
    pilot = case._replace(batch=8 if case.tsize else _PILOT)
    if case.batch <= pilot.batch or case.call == "sparse":
        return {}
    providers = prepare(pilot, setup, {"eager" if name == "compile" else name for name in against}).providers
    if case.call in GEOMETRY:  # only these hold an N×N matrix of their own
        providers = {name: work for name, work in providers.items() if name in ("ultralytics", "torchvision")}
    elif resolve(case.loss).has_kernels:
        del providers[OURS]
    growth = (case.batch / pilot.batch) ** (2 if case.call in GEOMETRY else 1)
    needs = {}
    for name, work in providers.items():
        try:
            work()
        except Exception:  # the full run will raise it again, and report it
            continue
        needs[name] = memory.peak_bytes(work, setup.device) * growth
    if "compile" in against:  # it keeps at most what eager does
        needs["compile"] = needs.get("eager", needs.get(OURS, 0))
    return {
        name: f"needs about {size / 2**30:.0f} GiB"
        for name, size in needs.items()
        if size > memory.budget(setup.device)
    }


def _note_users_loss(found: Measurement, trial: Trial) -> None:
    setup = trial.setup
    found.like = setup.like.loss.label if setup.like else ""
    found.passes_weights = trial.loss.takes_weight
    if setup.for_gate:
        found.unsteady = trial.unsteady()
        if not found.unsteady:
            found.fingerprint = trial.record()


def _measure(found: Measurement, setup: Setup, against: Collection[str]) -> None:
    case = found.case
    with threads(1), settings_restored():
        too_large = _too_large(case, setup, against)
    trial = None if case.call in GEOMETRY else Trial(case, setup)
    if trial and trial.loss.needs_gpu:
        found.skipped = {OURS: NEEDS_GPU}
        return
    workload = trial.workload(against) if trial else prepare(case, setup, against)
    found.skipped = {name: why for name, why in too_large.items() if name in workload.providers}
    if OURS in found.skipped:
        return
    with threads(1):
        found.problem = workload.problem()
        if not found.problem and trial and not trial.loss.has_reference:
            _note_users_loss(found, trial)
    if found.problem:
        return
    _time(found, workload, setup)
    if trial and setup.device != "cpu" and case.call == "gradient" and trial.loss.has_kernels:
        alone = graphs.time_kernel(trial.loss, trial.inputs(), setup.seconds / 2)
        found.timings |= {name: Timing(samples) for name, samples in alone.items()}
        torch.cuda.empty_cache()


def _time(found: Measurement, workload: Workload, setup: Setup) -> None:
    providers, _, agrees = workload
    ours = providers[OURS]()
    works, agreement, peaks, first_calls = {}, {}, {}, {}
    for name, work in providers.items():
        if name not in found.skipped:
            try:
                if name not in (OURS, *_NO_WARM_UP):
                    work()
                theirs, peaks[name], first_calls[name] = memory.traced_call(work, setup.device)
                agreement[name] = name in (OURS, "floor") or name.startswith(RIVAL) or agrees(ours, theirs)
                works[name] = work
            except BaseException as error:  # a panic in a peer's Rust is no Exception
                if name == OURS or isinstance(error, KeyboardInterrupt):
                    raise
                found.skipped[name] = describe_exception(error)
    if setup.one_thread:  # first, since it waits for the calibration's process, which takes a core to start
        seconds = setup.seconds * (1 if setup.for_gate else 0.25)
        found.calibration = calibrated(works[OURS], seconds, setup.device)
    # The gate compares best times, which need all the rounds.
    timed = interleave(
        works, setup.seconds, setup.device, first_calls=first_calls, until_settled=not setup.for_gate
    )
    for name, samples in timed.items():  # JAX has an allocator of its own, which is not traced
        found.timings[name] = Timing(samples, None if name == "jax" else peaks[name], bool(agreement[name]))
    if found.calibration:
        found.timings[SERIAL] = Timing(found.calibration.samples)
    # On one thread, the time spent waiting for a core is left out, where the system reports it.
    is_exposed = setup.device == "cpu" and (torch.get_num_threads() > 1 or not KNOWS_WAITING)
    found.disturbed = is_exposed and machine_is_busy()


def measure(case: Case, setup: Setup, against: Collection[str]) -> Measurement:
    found = Measurement(case)
    if setup.one_thread:
        calibration.start(setup.device)
    try:
        with settings_restored():
            _measure(found, setup, against)
    except (Exception, SystemExit) as error:  # a backward hook can exit too
        found = Measurement(case, problem=why_it_failed(error))
    return found


def look_again(measurements: Sequence[Measurement], setup: Setup, progress: Progress = silent) -> None:
    """Time each case a second time, after the others.

    A baseline from a slow moment would let slowdowns pass.
    """
    for done, found in enumerate(measurements):
        if found.calibration:
            progress(f"{found.case.name}, again", done, len(measurements))
            try:
                (work := prepare(found.case, setup).providers[OURS])()
                found.calibration = found.calibration.joined(calibrated(work, setup.seconds, setup.device))
                found.timings[SERIAL] = Timing(found.calibration.samples)
            except (Exception, SystemExit) as error:
                found.problem, found.timings, found.calibration = why_it_failed(error), {}, None
