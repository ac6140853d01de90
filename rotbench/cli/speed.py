import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rotbench.cli import options
from rotbench.cli.boxes import boxes_given, boxes_options, with_profile
from rotbench.cli.output import progress, reports
from rotbench.cli.pictures import PicturePath
from rotbench.errors import InputError
from rotbench.timing.cases import (
    BASELINES,
    CALLS,
    GEOMETRY,
    MOST_ROWS,
    USUAL_BASELINES,
    largest_batch,
    make_cases,
)

if TYPE_CHECKING:
    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document


@click.command("speed")
@options.loss_option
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
    help="How to call each loss; or pairwise or nms, to time those.",
)
@click.option(
    "--against",
    "baselines",
    type=options.Names((*BASELINES, "none")),
    default=",".join(USUAL_BASELINES),
    help="Baselines. compile is torch.compile; peers are the other libraries that are installed.",
)
@options.seed_option
@click.option(
    "--plot", type=PicturePath(), help="Draw throughput against batch size and tsize, as PNG or SVG."
)
@reports
@boxes_options
def command(
    losses: tuple[str, ...],
    backend: str | None,
    device: str | None,
    tsizes: tuple[int, ...],
    batches: tuple[int, ...] | None,
    calls: tuple[str, ...],
    baselines: tuple[str, ...],
    seed: int,
    plot: Path | None,
    annotations: "Annotations | None",
) -> tuple["Document", bool]:
    """Time each loss beside its baselines, after checking its result.

    Exits with 1 if a result is wrong. The --json file is a baseline for `rotbench gate`.
    """
    for call in calls:
        if max(batches or [0]) > largest_batch(call):
            raise InputError(f"--call {call} takes a --batch of at most {largest_batch(call)}")
    from rotbench.output import environment
    from rotbench.timing import geometry, peers, report
    from rotbench.timing.measure import Setup, measure

    device = options.pick_device(device, backend)
    if (backend == "triton" and device == "cpu") or (
        device != "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    ):
        raise InputError(
            "the triton backend is timed only on a GPU, never in the interpreter; choose --backend cpu"
        )
    cases = make_cases(losses, calls, batches or (), tsizes)
    setup = Setup(device, backend, seed, annotations.boxes if annotations else None)
    measurements = []
    with progress() as update:
        for done, case in enumerate(cases):
            update(case.name, done, len(cases))
            measurements.append(measure(case, setup, baselines))
    where = environment.describe(
        device, seed, peers.PACKAGES + geometry.PACKAGES if "peers" in baselines else ()
    )
    if plot:
        from rotbench.output import canvas
        from rotbench.timing.plot import draw

        canvas.save(draw(measurements, environment.headline(where)), plot)
    document = report.document(measurements, where | {"options": {"backend": backend} | boxes_given()})
    return with_profile(document, annotations), not any(found.problem for found in measurements)
