from typing import TYPE_CHECKING, Any

import click

from rotbench.cli import options
from rotbench.cli.boxes import boxes_given, boxes_options, with_profile
from rotbench.cli.output import placeholder_report, progress, reports
from rotbench.losses.traits import TRAITS

if TYPE_CHECKING:
    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document

detached_option = click.option(
    "--detached", is_flag=True, help="Your loss detaches on purpose: test only that its gradient raises IoU."
)
waive_option = click.option(
    "--waive",
    multiple=True,
    metavar="NAME",
    help="Leave out this family of pairs or this scenario, such as zero-sided, 'negative side' or autocast. "
    "The report says so. Repeatable.",
)


@click.command("verify")
@options.loss_option
@options.backend_option
@options.device_option
@options.tsize_option
@click.option("--pairs", type=click.IntRange(1, 100_000), default=500, help="Pairs in each family of boxes.")
@options.seed_option
@click.option(
    "--like",
    metavar="LOSS",
    help="Also compare with this reference: a built-in loss (kld:tau=1), or "
    "your own in PyTorch or NumPy (file.py:fn).",
)
@click.option(
    "--expect",
    multiple=True,
    metavar="TRAIT",
    help=f"Fail unless the loss has this trait, or lacks it after not-: {', '.join(TRAITS)}. Repeatable.",
)
@detached_option
@waive_option
@click.option(
    "--thorough",
    is_flag=True,
    help="Also compile for sm_80 and gfx942 and, without --loss, check each loss's other settings.",
)
@click.option("-v", "--verbose", is_flag=True, help="Also show every check's pairs, allowance and registers.")
@reports
@boxes_options
def command(
    losses: tuple[str, ...], device: str | None, annotations: "Annotations | None", **settings: Any
) -> tuple["Document", bool]:
    """Check that each loss is right, and measure how it behaves.

    Exits with 0 if all is well, 1 if a check fails, and 2 for bad usage.
    """
    from rotbench.checks import run
    from rotbench.checks.report import document, unfinished

    device = options.pick_device(device, settings["backend"])
    boxes = annotations.boxes if annotations else None
    with placeholder_report(unfinished()), progress() as update:
        report = run.verify(*losses, device=device, boxes=boxes, progress=update, **settings)
    report.options |= boxes_given()
    return with_profile(document(report), annotations), report.passed
