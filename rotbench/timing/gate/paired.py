"""Comparing the working tree with a git revision.

A case is slower if the whole confidence interval of its time ratio lies above the threshold. Each pair of
new processes gives one ratio, so the interval covers the differences between processes as well as the noise.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from rotbench.errors import InputError
from rotbench.output.progress import Progress, silent
from rotbench.timing.cases import Case
from rotbench.timing.clock import Samples, alternate, move_to_this_core
from rotbench.timing.fingerprint import Change
from rotbench.timing.gate import jobs
from rotbench.timing.gate.jobs import Checked, Failure
from rotbench.timing.gate.verdicts import CodeVerdict, PairedVerdict
from rotbench.timing.gate.versions import Version
from rotbench.timing.gate.workers import Worker, Workers
from rotbench.timing.measure import Setup
from rotbench.timing.repository import Revision
from rotbench.timing.scenes import GEOMETRY

SECONDS = 0.1  # for which one pair of processes times one case
BASE, NOW = "base", "now"
_WHERE = {BASE: "in the base", NOW: "in the working tree"}


@dataclass(frozen=True)
class Request:
    losses: tuple[str, ...] = ()
    calls: tuple[str, ...] = ("gradient",)
    batches: tuple[int, ...] = ()
    tsize: int = 50
    setup: Setup = field(default_factory=Setup)
    threshold: float = 0.1
    threads: int = 1
    accept_values: bool = False
    allow_missing: bool = False
    # What is compared.
    values: bool = True
    time: bool = True
    gpu_code: bool = True


class _Failed(Exception):
    def __init__(self, side: str, failure: Failure) -> None:
        self.side, self.failure = side, failure


def _run(worker: Worker, side: str, job: Callable[..., Any], *arguments: Any) -> Any:
    if isinstance(result := worker.run(job, *arguments), Failure):
        raise _Failed(side, result)
    return result


class _Run:
    def __init__(self, revision: Revision, export: Path, request: Request, progress: Progress) -> None:
        self.revision, self.request, self.progress = revision, request, progress
        self.versions = {BASE: Version(revision.root, export), NOW: Version(revision.root, revision.root)}
        self.workers = Workers(self.versions[NOW], request.threads)
        self.passes_weights: dict[Case, bool] = {}

    def worker(self, side: str, without_gpu: str = "") -> Worker:
        return Worker(self.workers, self.versions[side], without_gpu)

    def list_cases(self) -> list[Case]:
        request = self.request
        asked = self.versions[NOW], request.losses, request.calls, request.batches, request.tsize
        for without_gpu in ("", "compiler"):  # a file may ask for the GPU when it is imported
            with self.worker(NOW, without_gpu) as worker:
                cases = worker.run(jobs.list_cases, *asked)
            if not isinstance(cases, Failure):
                return cases
            if not cases.needs_gpu:
                break
        raise InputError(cases.reason)

    def why_new(self, failure: Failure) -> str:
        """Return why the base has nothing to compare with. If that may hide a slowdown, refuse to go on."""
        if failure.cannot_import and not self.request.allow_missing:
            raise InputError(
                f"the code at {self.revision} cannot be imported here ({failure.reason}). Install what it "
                "needs, choose a later revision, or pass --allow-missing to check only the working tree"
            )
        return f"there is nothing to compare it with at {self.revision}: {failure.reason}"

    def _examine(
        self, side: str, cases: list[Case], job: Callable[[Worker, Case, bool], Any]
    ) -> dict[Case, Any]:
        """Return each case's result, and whether it can be timed. What needs a GPU is interpreted."""
        results = {}
        with self.worker(side) as worker, self.worker(side, "interpreter") as interpreter:
            for done, case in enumerate(cases):
                self.progress(f"checking {case.name} {_WHERE[side]}", done, len(cases))
                result = job(worker, case, True)
                needs_gpu = isinstance(result, Failure) and result.needs_gpu
                results[case] = (job(interpreter, case, False) if needs_gpu else result), not needs_gpu
                if side == BASE and isinstance(results[case][0], Failure):
                    self.why_new(results[case][0])
        return results

    def check(self, verdicts: list[PairedVerdict]) -> list[PairedVerdict]:
        """Compare the results of the two versions, and return the cases that are left to be timed."""
        request, cases = self.request, [verdict.case for verdict in verdicts]
        first_of_loss = {case.label: case for case in reversed(cases)}

        def record(worker: Worker, case: Case, _: bool) -> Any:
            all_scenarios = case == first_of_loss[case.label]
            result = worker.run(jobs.record, case, request.setup, request.values, all_scenarios)
            return Failure(result.change.reason) if isinstance(result, Checked) and result.change else result

        def check(worker: Worker, case: Case, is_timed: bool) -> Any:
            earlier = before[case][0] if isinstance(before[case][0], Checked) else Checked()
            self.passes_weights[case] = earlier.passes_weights
            return worker.run(jobs.check, case, request.setup, earlier, request.values, is_timed)

        before = self._examine(BASE, cases, record)
        after = self._examine(NOW, cases, check)
        for verdict in verdicts:
            (base, timed_before), (now, timed_now) = before[verdict.case], after[verdict.case]
            change = Change(now.reason) if isinstance(now, Failure) else now.change
            if verdict.note_change(change, request.accept_values):
                continue
            if isinstance(base, Failure):
                verdict.status, verdict.reason = "new", self.why_new(base)
            elif not request.time:
                verdict.status, verdict.reason = "ok", "only its results were compared"
            elif not (timed_before and timed_now):
                verdict.status, verdict.reason = (
                    "ok",
                    "it is not timed, because its Triton kernel needs a GPU",
                )
        return [verdict for verdict in verdicts if verdict.status == "unfinished"]

    def _time_case(self, case: Case, workers: dict[str, Worker]) -> dict[str, float]:
        """Return each side's mean time. A median would not see a call that stalls now and then."""
        for side, worker in workers.items():
            _run(worker, side, jobs.start_timing, case, self.request.setup, self.passes_weights[case])
        if self.request.threads == 1:
            move_to_this_core(*(worker.pid for worker in workers.values()))
        turns: dict[str, Callable[[], Samples]] = {
            side: partial(_run, worker, side, jobs.take_turn) for side, worker in workers.items()
        }
        *_, samples = alternate(turns, SECONDS * len(turns) / 2, fewest_rounds=2)
        return {side: fmean(each.seconds) for side, each in samples.items()}

    def _time_pair(self, verdicts: list[PairedVerdict], number: int) -> None:
        """Time the cases in one new process of each version."""
        sides = [NOW, BASE] if number % 2 else [BASE, NOW]
        # A cluster may allow only one process on a GPU, so there one version ends before the other starts.
        groups = [sides] if self.request.setup.device == "cpu" else [[side] for side in sides]
        for group in groups:
            with ExitStack() as stack:
                workers = {side: stack.enter_context(self.worker(side)) for side in group}
                for done, verdict in enumerate(verdicts):
                    self.progress(f"timing {verdict.name}, pair {number + 1}", done, len(verdicts))
                    if verdict.status == "unfinished":
                        self._add_times(verdict, workers)

    def _add_times(self, verdict: PairedVerdict, workers: dict[str, Worker]) -> None:
        try:
            for side, seconds in self._time_case(verdict.case, workers).items():
                (verdict.base_seconds if side == BASE else verdict.seconds).append(seconds)
        except _Failed as failed:
            if failed.side == BASE:
                verdict.status, verdict.reason = "new", self.why_new(failed.failure)
            else:
                verdict.status, verdict.reason = "wrong", failed.failure.reason

    def time(self, verdicts: list[PairedVerdict]) -> None:
        number = 0
        while verdicts := [verdict for verdict in verdicts if verdict.status == "unfinished"]:
            self._time_pair(verdicts, number)
            number += 1
            for verdict in verdicts:
                if verdict.status == "unfinished":
                    verdict.decide(self.request.threshold)

    def compare_gpu_code(self, cases: list[Case], progress: Progress = silent) -> list[CodeVerdict]:
        """Compare the compiled GPU code, with one case for each loss, call and operation."""
        chosen: dict[tuple[str, str], Case] = {}
        for case in cases:
            chosen.setdefault((case.call, "" if case.call in GEOMETRY else case.label), case)
        setup, counts = self.request.setup, {}
        for side in (BASE, NOW):
            with self.worker(side, "compiler") as worker:
                for done, case in enumerate(chosen.values()):
                    progress(f"compiling {case.name} for a GPU, {_WHERE[side]}", done, len(chosen))
                    counts[side, case] = worker.run(jobs.count_gpu_code, case, setup.device, setup.seed)
        verdicts = []
        for case in chosen.values():
            verdict, before, after = CodeVerdict(case), counts[BASE, case], counts[NOW, case]
            if isinstance(after, Failure):
                verdict.status, verdict.reason = "wrong", f"compiling it for a GPU failed: {after.reason}"
            elif isinstance(before, Failure):
                verdict.status, verdict.reason, verdict.counts = "new", self.why_new(before), after
            else:
                verdict.decide(before, after)
            if verdict.failed or verdict.counts or verdict.base_counts:
                verdicts.append(verdict)
        return verdicts


def compare(
    revision: Revision, request: Request, progress: Progress = silent
) -> tuple[list[PairedVerdict], list[CodeVerdict]]:
    """Return the verdicts on the cases' results and times, and those on their compiled GPU code."""
    with tempfile.TemporaryDirectory(prefix="rotbench-gate-") as folder, ThreadPoolExecutor(1) as pool:
        run = _Run(revision, Path(folder).resolve() / revision.root.name, request, progress)
        try:
            progress(f"loading {revision}", 0, 1)
            revision.export(run.versions[BASE].files)
            cases = run.list_cases()
            compiled = (
                [x for x in cases if x.call != "score"] if request.gpu_code and find_spec("triton") else []
            )
            verdicts = [PairedVerdict(case) for case in cases] if request.time or request.values else []
            # The compiler can use another core, unless the timings need them all or a file may use the GPU.
            in_background = verdicts and request.threads == 1 and request.setup.device == "cpu"
            background = pool.submit(run.compare_gpu_code, compiled) if in_background else None
            run.time(run.check(verdicts))
            progress("compiling for a GPU", 0, 1)
            return verdicts, background.result() if background else run.compare_gpu_code(compiled, progress)
        finally:
            run.workers.stop()
