import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rotbench.cli import options
from rotbench.cli.boxes import boxes_given, boxes_options, with_profile
from rotbench.cli.output import progress, reports
from rotbench.cli.pictures import PicturePath, drawn
from rotbench.errors import InputError
from rotbench.timing.cases import (
    BASELINES,
    CALLS,
    MOST_ROWS,
    USUAL_BASELINES,
    Case,
    check_batches,
    make_cases,
)
from rotbench.timing.scenes import GEOMETRY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document
    from rotbench.timing.measure import Measurement, Setup


def _unloadable(losses: tuple[str, ...]) -> dict[str, str]:
    from rotbench.losses.under_test import resolve

    reasons = {}
    for loss in losses:
        try:
            resolve(loss)
        except InputError as error:
            reasons[loss] = str(error)
    return reasons


def _refuse_the_interpreter(backend: str | None, device: str) -> None:
    interpreted = backend == "triton" if device == "cpu" else os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted:
        raise InputError(
            "the triton backend is timed only on a GPU, never in the interpreter; choose --backend cpu"
        )


def _measure_all(
    cases: list[Case], setup: "Setup", against: list[str], missing: dict[str, str]
) -> list["Measurement"]:
    from rotbench.timing.measure import Measurement, look_again, measure

    measurements = []
    with progress() as update:
        for done, case in enumerate(cases):
            update(case.name, done, len(cases))
            if case.loss in missing:
                measurements.append(Measurement(case, problem=missing[case.loss]))
            else:
                measurements.append(measure(case, setup, against))
        if setup.for_gate:
            look_again(measurements, setup, update)
    return measurements


@click.command("speed")
@options.loss_option
@click.option(
    "--like",
    metavar="REFERENCE",
    help="Check your loss against this, and time the two: your own reference in PyTorch or NumPy "
    "(file.py:fn), or one of ours.",
)
@options.backend_option
@options.device_option
@click.option(
    "--tsize", "tsizes", type=options.WholeNumbers(8, 512), default="50", help="Grid sizes of eel and piou."
)
@click.option(
    "--batch",
    "batches",
    type=options.WholeNumbers(1, MOST_ROWS),
    help="Pairs in a call.  [default: three sizes]",
)
@click.option(
    "--call",
    "calls",
    type=options.Names((*CALLS, *GEOMETRY)),
    default="gradient",
    help="How to call each loss, or which work on boxes to time instead.",
)
@click.option(
    "--against",
    "baselines",
    type=options.Names((*BASELINES, "none")),
    default=",".join(USUAL_BASELINES),
    help="What to compare with: the plain formula in eager PyTorch, in NumPy or under torch.compile, the "
    "other libraries that are installed (peers), or a loss that does nothing (floor).",
)
@click.option(
    "--allow-missing",
    is_flag=True,
    help="Do not fail on a loss that cannot be loaded or is wrong. The gate then takes it for a new loss.",
)
@options.seed_option
@click.option(
    "--plot", type=PicturePath(), help="Draw throughput against batch size and tsize, as PNG, SVG or PDF."
)
@reports
@boxes_options
def command(
    losses: tuple[str, ...],
    like: str | None,
    backend: str | None,
    device: str | None,
    tsizes: tuple[int, ...],
    batches: tuple[int, ...] | None,
    calls: tuple[str, ...],
    baselines: tuple[str, ...],
    allow_missing: bool,
    seed: int,
    plot: Path | None,
    annotations: "Annotations | None",
) -> tuple["Document", bool]:
    """Time each loss beside its baselines, after checking its result.

    Exits with 1 if a result is wrong. The --json file is a baseline for `rotbench gate`.
    """
    check_batches(calls, batches or ())
    import torch

    from rotbench.checks.reference import load_reference
    from rotbench.losses.sweeps import expand_sweeps
    from rotbench.losses.under_test import resolve
    from rotbench.operations import geometry
    from rotbench.output import environment
    from rotbench.timing import calibration, peers, report
    from rotbench.timing.measure import Setup

    device = options.pick_device(device, backend)
    _refuse_the_interpreter(backend, device)
    paths = click.get_current_context().params
    one_thread = bool(paths["json_path"] or paths["csv_path"])  # the tables do not show that time
    # These come before any user's file is imported, which might change the threads or the environment.
    is_busy = device == "cpu" and torch.get_num_threads() > 1 and calibration.machine_is_busy()
    if is_busy:  # threads that wait for a busy core would make each call take a whole time slice
        click.get_current_context().with_resource(environment.threads(1))
    if one_thread:
        calibration.start(device)
    where = environment.describe(
        device, seed, peers.PACKAGES + geometry.PACKAGES if "peers" in baselines else ()
    )
    losses = tuple(expand_sweeps(losses))
    missing = _unloadable(losses) if allow_missing else {}
    losses = tuple(loss for loss in losses if loss not in missing)
    cases = make_cases(losses, calls, batches or (), tsizes, missing)
    if like and not missing and all(resolve(loss).has_reference for loss in losses):
        raise InputError("--like names the reference of your own loss: add --loss FILE.py:FUNCTION")
    setup = Setup(
        device,
        backend,
        seed,
        annotations.boxes if annotations else None,
        like=load_reference(like, tsizes[0], device) if like else None,
        rivals=[case for case in cases if case.loss not in missing],
        for_gate=bool(paths["json_path"]),
        one_thread=one_thread,
    )
    measurements = _measure_all(cases, setup, [name for name in baselines if name != "none"], missing)
    for found in measurements:
        found.excused = allow_missing

    def draw() -> "Figure":
        from rotbench.timing import plot

        return plot.draw(measurements, environment.headline(where))

    document = report.document(
        measurements, where | {"options": {"backend": backend, "like": like} | boxes_given()}
    )
    if is_busy:
        document.blocks.append(
            "Other work was using some of the cores, so PyTorch and rotloss ran on one thread."
        )
    document.blocks[1:1] = drawn(plot, "speed", "Pairs a second", draw)
    return with_profile(document, annotations), allow_missing or not any(
        found.problem for found in measurements
    )
