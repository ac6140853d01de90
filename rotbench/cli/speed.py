"""The command `rotbench speed`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rotbench.cli import options
from rotbench.cli.boxes import boxes_given, boxes_options, with_profile
from rotbench.cli.output import progress, reports
from rotbench.cli.pictures import PicturePath, drawn, figure_width_option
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


@click.command(
    "speed",
    short_help="Time each loss, and compare it with other implementations.",
    epilog="\b\nExamples:\n  rotbench speed --tsize 50\n"
    "  rotbench speed --loss kld --batch 512,16384 --against eager,compile",
)
@options.loss_option
@click.option(
    "--like",
    metavar="REFERENCE",
    help="Check your loss against this reference, and time both. The reference is a built-in loss, or your "
    "own function in PyTorch or NumPy (file.py:fn).",
)
@options.backend_option
@options.device_option
@click.option(
    "--tsize",
    "tsizes",
    type=options.WholeNumbers(8, 512),
    default="50",
    help="Sides, in pixels, of the square grid on which the losses eel and piou draw each pair of boxes.",
)
@click.option(
    "--batch",
    "batches",
    type=options.WholeNumbers(1, MOST_ROWS),
    help="Batch sizes to time, in pairs of boxes per call.  [default: three sizes that suit each loss]",
)
@click.option(
    "--call",
    "calls",
    type=options.Names((*CALLS, *GEOMETRY)),
    default="gradient",
    help="What to time: a way of calling each loss, or another operation such as pairwise IoU or NMS.",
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
    help="Do not fail if a loss cannot be loaded or is wrong. `rotbench gate` then treats it as a new loss.",
)
@options.seed_option
@click.option(
    "--plot",
    type=PicturePath(),
    help="Plot the throughput against the batch size and tsize in this PNG, SVG or PDF file.",
)
@figure_width_option("plot")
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
    """Time each loss, and compare it with other implementations of the same formula.

    Each result is checked before it is timed, and the exit status is 1 if one is wrong. The file that --json
    writes can be used as a baseline by `rotbench gate` and by pytest-benchmark.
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
    document.blocks[1:1] = drawn(plot, "speed", "Pairs per second", draw)
    return with_profile(document, annotations), allow_missing or not any(
        found.problem for found in measurements
    )
