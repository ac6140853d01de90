"""The command `rotbench verify`."""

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
    "--detached",
    is_flag=True,
    help="Use this if your loss calls detach() on purpose. Its gradient must then raise the IoU, but need "
    "not match finite differences.",
)
waive_option = click.option(
    "--waive",
    multiple=True,
    metavar="NAME",
    help="Skip this family of pairs or this way of calling the loss, such as zero-sided, 'negative side' or "
    "autocast. The report lists what was skipped. Repeat the option for more names.",
)


@click.command(
    "verify",
    short_help="Check that each loss is correct, and measure how it behaves.",
    epilog="\b\nExamples:\n  rotbench verify\n  rotbench verify --loss my_losses.py:my_loss --boxes labelTxt",
)
@options.loss_option
@options.backend_option
@options.device_option
@options.tsize_option
@click.option(
    "--pairs",
    type=click.IntRange(1, 100_000),
    default=500,
    help="Number of pairs of boxes in each family, such as thin, tiny or identical boxes.",
)
@options.seed_option
@click.option(
    "--like",
    metavar="LOSS",
    help="Also compare the loss with this reference, which is a built-in loss (kld:tau=1) or your own "
    "function in PyTorch or NumPy (file.py:fn).",
)
@click.option(
    "--expect",
    multiple=True,
    metavar="TRAIT",
    help=f"Fail unless the loss has this trait: {', '.join(TRAITS)}. Write not-TRAIT to require the "
    "opposite. Repeat the option for more traits.",
)
@detached_option
@waive_option
@click.option(
    "--thorough",
    is_flag=True,
    help="Also compile the kernels for sm_80 and gfx942 GPUs. Without --loss, also check each built-in loss "
    "with other parameters than its defaults.",
)
@click.option(
    "-v",
    "--verbose",
    is_flag=True,
    help="List every check, with its number of pairs, its error, and the registers that a GPU kernel uses.",
)
@reports
@boxes_options
def command(
    losses: tuple[str, ...], device: str | None, annotations: "Annotations | None", **settings: Any
) -> tuple["Document", bool]:
    """Check that each loss is correct, and measure how it behaves.

    The kernels of a built-in loss are compared with its NumPy reference. Your own loss is checked for NaN,
    wrong gradients and rounding errors, and a failure names the line of code that caused it.

    The exit status is 0 if every check passes, 1 if a check fails, and 2 for invalid input.
    """
    from rotbench.checks import run
    from rotbench.checks.report import document, unfinished

    device = options.pick_device(device, settings["backend"])
    boxes = annotations.boxes if annotations else None
    with placeholder_report(unfinished()), progress() as update:
        report = run.verify(*losses, device=device, boxes=boxes, progress=update, **settings)
    report.options |= boxes_given()
    return with_profile(document(report), annotations), report.passed
