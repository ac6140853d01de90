import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rotbench.cli import options
from rotbench.cli.boxes import parse_image_size, protect_data_set
from rotbench.cli.output import OutputPath, progress, protect, reports, save
from rotbench.output.files import is_stream, write_atomically

if TYPE_CHECKING:
    from rotbench.output.tables import Document


def _share(ctx: click.Context, param: click.Parameter, text: str) -> float:
    """25%, 25 and 0.25 are the same; a bare 1 could be either 1% or 100%."""
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf or (1 <= number < 5 and "%" not in text):
        raise click.BadParameter(f"write {text!r} as a percentage above 0, such as 25%")
    return number / 100 if "%" in text or number >= 5 else number


@click.command("gate")
@click.argument("path", metavar="BASELINE.json", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--threshold", default="25%", callback=_share, metavar="PERCENT", help="How much slower a case may get."
)
@click.option(
    "--accept-values",
    is_flag=True,
    help="Pass your loss although its values or gradients have changed. All else is still checked.",
)
@click.option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.  [default: the baseline's kind]")
@click.option("--junit", type=OutputPath(), help="Write the verdicts as JUnit XML.")
@reports
def command(
    path: Path, threshold: float, accept_values: bool, device: str | None, junit: Path | None
) -> tuple["Document", bool]:
    """Rerun the cases of a saved `speed --json`, and fail if one is wrong, missing or slower.

    Exits with 0 if none is, 1 if one is, and 2 if the baseline is damaged or from another kind of
    device. It imports the losses that the baseline names, so use only baselines that you trust.
    """
    from rotbench.annotations import read_boxes
    from rotbench.output import environment
    from rotbench.timing import calibration
    from rotbench.timing.gate import judge, report
    from rotbench.timing.measure import Setup
    from rotbench.timing.saved import read_baseline

    baseline = read_baseline(path)
    device = options.pick_device(device or (None if baseline.gpu else "cpu"))
    judge.check_comparable(baseline, device)
    calibration.start(device)
    targets, given = None, baseline.boxes
    if given["boxes"]:
        for check in (protect, protect_data_set):
            check(Path(given["boxes"]), "'--boxes' of the baseline")
        size, rules = parse_image_size(given["image-size"]), int(given["rules"] or 1)
        targets = read_boxes(Path(given["boxes"]), given["format"], size, rules=rules).boxes
    where, setup = environment.describe(device, baseline.seed), Setup(device, None, baseline.seed, targets)

    def reported(verdicts: list[judge.Verdict]) -> "Document":
        if junit:
            write_atomically(junit, report.junit(verdicts))
        return report.document(verdicts, threshold, where)

    # If a loss kills the process, an earlier run's files must not be left saying that it passed.
    given_paths = [
        x for x in click.get_current_context().params.values() if isinstance(x, Path) and x != path
    ]
    if not any(map(is_stream, given_paths)):
        save(reported([judge.Verdict(recorded) for recorded in baseline.cases]))
    with progress() as update:
        verdicts = judge.judge(baseline, setup, threshold, accept_values, update)
    return reported(verdicts), not any(verdict.failed for verdict in verdicts)
