"""The command `rotbench report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli import options
from rotbench.cli.boxes import boxes_given, boxes_options, with_profile
from rotbench.cli.output import command_line, progress, reports
from rotbench.cli.pictures import figure_width_option, save_figure
from rotbench.cli.verify import detached_option, waive_option
from rotbench.errors import InputError, shorten_path
from rotbench.output.files import check_writable
from rotbench.timing.cases import MOST_ROWS

if TYPE_CHECKING:
    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document


def _pdf_path(folder: str, name: str) -> Path:
    """Return a figure's path. The prefix keeps it from replacing a figure of `curves` or `train`."""
    return Path(folder, f"report-{name}.pdf")


@click.command(
    "report",
    short_help="Compare losses in one report, and recommend one.",
    epilog="\b\nExample:\n  rotbench report --loss my_losses.py:my_loss --loss kld --html report.html",
)
@options.loss_option
@click.option(
    "--train",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Include the results of the finished runs in this folder, which `rotbench train` wrote.",
)
@click.option("--pdf", type=click.Path(file_okay=False), help="Write each figure into this folder as a PDF.")
@figure_width_option("pdf")
@click.option("--seeds", type=click.IntRange(1, 100), default=1, help="Number of seeds for fitting boxes.")
@click.option(
    "--batch",
    "batches",
    type=options.WholeNumbers(1, MOST_ROWS),
    help="Batch sizes to time, in pairs of boxes per call.  [default: three sizes, as in `rotbench speed`]",
)
@detached_option
@waive_option
@click.option(
    "--timeout",
    type=click.IntRange(1, 10**6),
    default=300,
    help="Time limit, in seconds, for each part of the report on one loss. A part that exceeds it fails.",
)
@options.tsize_option
@options.seed_option
@options.device_option
@reports
@boxes_options
def command(
    train: Path | None, pdf: str | None, annotations: "Annotations | None", **given: Any
) -> tuple["Document", bool]:
    """Compare losses in one report, and recommend which to try first.

    The command checks, plots, fits and times each loss. Add --html to get everything as one web page. If a
    loss fails a check, the report is still written, and the exit status is 1.
    """
    from rotbench.checks.records import Settings
    from rotbench.checks.run import waived_families
    from rotbench.comparison import report, run
    from rotbench.losses.sweeps import expand_sweeps
    from rotbench.losses.under_test import resolve_all
    from rotbench.losses.weighted import split_weight
    from rotbench.output import environment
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
    # A weight such as @5 matters only in `train`, where it balances the box loss against the class loss.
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
            save_figure(block.figure, _pdf_path(pdf, block.name))
    return with_profile(document, annotations, at=len(document.blocks)), document.data["passed"]
