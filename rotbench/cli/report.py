"""rotbench report"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli import options
from rotbench.cli.boxes import boxes_given, boxes_options, with_profile
from rotbench.cli.output import command_line, progress, reports
from rotbench.cli.verify import detached_option, waive_option
from rotbench.errors import InputError, shorten_path
from rotbench.output.files import check_writable
from rotbench.timing.cases import MOST_ROWS

if TYPE_CHECKING:
    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document


def _pdf_path(folder: str, name: str) -> Path:
    """The prefix keeps it from replacing the pictures of `curves` or `train`."""
    return Path(folder, f"report-{name}.pdf")


@click.command("report", short_help="Answer which loss to use, in one page.")
@options.loss_option
@click.option(
    "--train",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Add the tables of this finished `rotbench train` folder.",
)
@click.option("--pdf", type=click.Path(file_okay=False), help="Write each picture into this folder, as PDF.")
@click.option("--seeds", type=click.IntRange(1, 100), default=1, help="Seeds of the fit.")
@click.option(
    "--batch",
    "batches",
    type=options.WholeNumbers(1, MOST_ROWS),
    help="Pairs in a timed call.  [default: three sizes]",
)
@detached_option
@waive_option
@click.option(
    "--timeout",
    type=click.IntRange(1, 10**6),
    default=300,
    help="Seconds after which one step of one loss is stopped, and reported as a failure.",
)
@options.tsize_option
@options.seed_option
@options.device_option
@reports
@boxes_options
def command(
    train: Path | None, pdf: str | None, annotations: "Annotations | None", **given: Any
) -> tuple["Document", bool]:
    """Check, draw, fit and time each loss, and say which to try first. --html writes it all as one page.

    Exits with 1 if a loss has a failure. The report is written all the same.
    """
    from rotbench.checks.records import Settings
    from rotbench.checks.run import waived_families
    from rotbench.comparison import report, run
    from rotbench.losses.sweeps import expand_sweeps
    from rotbench.losses.under_test import resolve_all
    from rotbench.losses.weighted import split_weight
    from rotbench.output import canvas, environment
    from rotbench.output.tables import Picture

    if pdf is not None:
        try:
            check_writable(_pdf_path(pdf, "curves"))
        except OSError as error:
            raise InputError(f"cannot write into {shorten_path(pdf)}: {error.strerror}") from error
    trained = None
    if train:
        from rotbench.detector.report import folder_document

        trained = folder_document(train)
    device, waived = options.pick_device(given["device"]), waived_families(given["waive"])
    where = environment.describe(device, given["seed"])  # before a user's file can change the threads
    # A weight, as `train` takes it, matters only beside a class loss.
    losses = resolve_all([split_weight(text)[0] for text in expand_sweeps(given["losses"])], given["tsize"])
    boxes = annotations.boxes if annotations else None
    settings = Settings(
        seed=given["seed"], device=device, targets=boxes, waived=waived, detached=given["detached"]
    )
    with progress() as update:
        found = run.compare(
            losses, settings, given["seeds"], given["batches"] or (), given["timeout"], update
        )
    given |= {"device": device, "waive": list(waived), "train": train and str(train), **boxes_given()}
    document = report.document(found, trained, given, where, command_line())
    for block in document.blocks:
        if pdf is not None and isinstance(block, Picture):
            canvas.save(block.figure, _pdf_path(pdf, block.name))
    return with_profile(document, annotations, at=len(document.blocks)), document.data["passed"]
