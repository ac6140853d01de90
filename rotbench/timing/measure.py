"""Checking and timing one case."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from rotbench.boxes.families import Boxes
from rotbench.errors import describe_exception
from rotbench.losses.under_test import resolve
from rotbench.output.environment import threads
from rotbench.timing import geometry, graphs, memory, precheck, workloads
from rotbench.timing.calibration import calibration, cores_are_free
from rotbench.timing.cases import GEOMETRY, Case
from rotbench.timing.clock import Samples, Work, interleave
from rotbench.timing.workloads import OURS, Inputs, Providers, Result

SERIAL = "rotloss, one thread"
_PILOT = 256  # rows, from which a large case's memory is estimated


@dataclass(frozen=True)
class Setup:
    device: str = "cpu"
    backend: str | None = None
    seed: int = 0
    targets: Boxes | None = None
    seconds: float = 0.5  # for each case


@dataclass
class Timing:
    samples: Samples
    peak_bytes: int | None = None
    agrees: bool = True  # with our result


@dataclass
class Measurement:
    case: Case
    timings: dict[str, Timing] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # provider: why
    problem: str = ""  # why the loss was not timed
    calibration: float = 0.0  # its best time, in the same rounds
    fingerprint: dict[str, Any] | None = None
    disturbed: bool = False  # other work held some of the cores

    def speedup(self, baseline: str) -> float:
        return self.timings[baseline].samples.median / self.timings[OURS].samples.median


class Prepared(NamedTuple):
    providers: Providers
    inputs: Inputs | None
    problem: Callable[[Result], str]
    agrees: Callable[[Result, Result], bool]


def prepare(case: Case, setup: Setup, baselines: Collection[str] = ()) -> Prepared:
    if case.call in GEOMETRY:
        providers, problem, agrees = geometry.prepare(
            case, setup.seed, setup.device, setup.backend, baselines
        )
        return Prepared(providers, None, problem, agrees)
    loss = resolve(case.loss, case.tsize)
    inputs = workloads.loss_inputs(case, setup.seed, setup.device, setup.targets)
    providers = workloads.loss_providers(loss, inputs, baselines, setup.backend)
    return Prepared(
        providers,
        inputs,
        lambda result: precheck.loss_problem(loss, inputs, result, setup.backend),
        partial(precheck.agrees, inputs),
    )


def _too_large(case: Case, setup: Setup, baselines: Collection[str]) -> dict[str, str]:
    """The providers that would not fit, judged from a small batch."""
    pilot = case._replace(batch=8 if case.tsize else _PILOT)
    if case.batch <= pilot.batch or case.call == "sparse":
        return {}
    growth = (case.batch / pilot.batch) ** (2 if case.call in GEOMETRY else 1)
    needs = {}
    for name, work in prepare(
        pilot, setup, {"eager" if name == "compile" else name for name in baselines}
    ).providers.items():
        if name in ("eager", "numpy", "mmrotate", "ultralytics", "torchvision") or (
            name == OURS and not _is_ours(case)
        ):
            try:
                work()
            except Exception:  # the full run will raise it again, and report it
                continue
            needs[name] = memory.peak_bytes(work, setup.device) * growth
    if "compile" in baselines:  # it keeps at most what eager does
        needs["compile"] = needs.get("eager", needs.get(OURS, 0))
    return {
        name: f"needs about {size / 2**30:.0f} GiB"
        for name, size in needs.items()
        if size > memory.budget(setup.device)
    }


def _is_ours(case: Case) -> bool:
    return case.call in GEOMETRY or resolve(case.loss).record is not None


def against_calibration(work: Work, setup: Setup, seconds: float) -> tuple[Samples, float]:
    """On one thread, which a busy neighbour disturbs least; and the calibration's best time meanwhile."""
    with threads(1):
        samples = interleave({"work": work, "calibration": calibration(setup.device)}, seconds, setup.device)
    return samples["work"], samples["calibration"].best


def measure(case: Case, setup: Setup, baselines: Collection[str]) -> Measurement:
    with threads(1):
        found = Measurement(case, skipped=_too_large(case, setup, baselines))
    if OURS in found.skipped:
        return found
    providers, inputs, problem, agrees = prepare(case, setup, baselines)
    found.skipped = {name: why for name, why in found.skipped.items() if name in providers}
    try:
        before = inputs.target.clone() if inputs else None
        ours = providers[OURS]()
        with threads(1):
            found.problem = problem(ours)
        if inputs and before is not None and not torch.equal(inputs.target, before):
            found.problem = "it overwrites its target"
        if inputs and not _is_ours(case):
            found.fingerprint = precheck.fingerprint(resolve(case.loss), inputs)
    except Exception as error:
        found.problem = f"it raised {describe_exception(error)}"
        if any(words in str(error) for words in ("does not require grad", "allow_unused")):  # autograd's
            found.problem = "it has no gradient"
        if "grad" in found.problem:
            found.problem += "; time its value alone with --call forward"
    if found.problem:
        return found

    works, agreement, peaks = {}, {}, {}
    for name, work in providers.items():
        if name not in found.skipped:
            try:
                agreement[name] = name in (OURS, "floor") or agrees(ours, work())
                peaks[name], works[name] = memory.peak_bytes(work, setup.device), work
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in a peer's Rust is no Exception
                found.skipped[name] = describe_exception(error)
    for name, samples in interleave(works, setup.seconds, setup.device).items():
        found.timings[name] = Timing(samples, peaks[name], agreement[name])
    found.disturbed = setup.device == "cpu" and not (cores_are_free() or cores_are_free())
    serial, found.calibration = against_calibration(works[OURS], setup, setup.seconds / 2)
    found.timings[SERIAL] = Timing(serial)
    if inputs and setup.device != "cpu" and case.call == "gradient" and _is_ours(case):
        alone = graphs.time_kernel(resolve(case.loss, case.tsize), inputs, setup.seconds / 2)
        found.timings |= {name: Timing(samples) for name, samples in alone.items()}
        torch.cuda.empty_cache()
    return found
