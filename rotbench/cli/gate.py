"""The command `rotbench gate`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from rotbench.cli import options
from rotbench.cli.boxes import boxes_options, parse_image_size, protect_data_set
from rotbench.cli.output import OutputPath, progress, protect, reports, save
from rotbench.errors import InputError
from rotbench.output.files import is_stream, write_atomically
from rotbench.timing.cases import CALLS, MOST_ROWS, check_batches
from rotbench.timing.scenes import GEOMETRY

if TYPE_CHECKING:
    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document
    from rotbench.timing.gate.verdicts import Verdict

_BASE_THRESHOLD, _BASELINE_THRESHOLD = 0.1, 0.25
# A baseline file names its own cases and settings.
_ONLY_WITH_BASE = (
    *("losses", "calls", "batches", "tsize", "seed", "threads", "parts", "allow_missing"),
    *("boxes_path", "boxes_format", "image_size"),
)
_PARTS = ("values", "time", "gpu-code")


def _share(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    """Parse 25%, 25 or 0.25 as the same share. A bare 1 is refused, because it could be 1% or 100%."""
    if text is None:
        return None
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf or (1 <= number < 5 and "%" not in text):
        raise click.BadParameter(f"write {text!r} as a percentage above 0, such as 25%")
    return number / 100 if "%" in text or number >= 5 else number


def _finish(verdicts: Sequence["Verdict"], junit: Path | None) -> bool:
    """Write the JUnit file, and return whether the gate passes."""
    from rotbench.timing.gate import report

    if junit:
        write_atomically(junit, report.junit(verdicts))
    return not any(verdict.failed for verdict in verdicts)


def _against_baseline(
    path: Path, threshold: float, accept_values: bool, device: str | None, junit: Path | None
) -> tuple["Document", bool]:
    from rotbench.annotations import read_boxes
    from rotbench.output import environment
    from rotbench.timing import calibration
    from rotbench.timing.gate import report
    from rotbench.timing.gate.baseline import BaselineVerdict, check_comparable, judge
    from rotbench.timing.measure import Setup
    from rotbench.timing.saved import read_baseline

    baseline = read_baseline(path)
    device = options.pick_device(device or (None if baseline.gpu else "cpu"))
    threads = check_comparable(baseline, device)
    calibration.start(device)
    targets, given = None, baseline.boxes
    if given["boxes"]:
        for check in (protect, protect_data_set):
            check(Path(given["boxes"]), "'--boxes' of the baseline")
        size, rules = parse_image_size(given["image-size"]), int(given["rules"] or 1)
        targets = read_boxes(Path(given["boxes"]), given["format"], size, rules=rules).boxes
    where = environment.describe(device, baseline.seed) | {"threads": threads}

    # If a loss kills the process, an earlier run's files must not be left saying that it passed.
    outputs = [x for x in click.get_current_context().params.values() if isinstance(x, Path) and x != path]
    if not any(map(is_stream, outputs)):
        unfinished = [BaselineVerdict(recorded.case, recorded=recorded) for recorded in baseline.cases]
        _finish(unfinished, junit)
        save(report.baseline_document(unfinished, threshold, where))
    with progress() as update, environment.threads(threads):
        verdicts = judge(
            baseline, Setup(device, None, baseline.seed, targets), threshold, accept_values, update
        )
    return report.baseline_document(verdicts, threshold, where), _finish(verdicts, junit)


def _against_revision(
    base: str,
    device: str | None,
    junit: Path | None,
    seed: int,
    annotations: "Annotations | None",
    parts: tuple[str, ...],
    **asked: Any,
) -> tuple["Document", bool]:
    from rotbench.timing.repository import find_revision

    check_batches(asked["calls"], asked["batches"])
    revision = find_revision(base)

    from rotbench.output import environment
    from rotbench.timing.gate import paired, report
    from rotbench.timing.measure import Setup

    device = options.pick_device(device)
    where = environment.describe(device, seed) | {"threads": asked["threads"]}
    setup = Setup(device, None, seed, annotations.boxes if annotations else None)
    asked |= {part.replace("-", "_"): part in parts for part in _PARTS}
    request = paired.Request(setup=setup, **asked)
    with progress() as update:
        verdicts, code = paired.compare(revision, request, update)
    if not verdicts and not code:
        raise InputError("there is no GPU code to compare: no case launches a Triton kernel")
    document = report.paired_document(verdicts, code, revision, request.threshold, where)
    return document, _finish([*verdicts, *code], junit)


@click.command(
    "gate",
    short_help="Fail if a change has made a loss wrong or slower.",
    epilog="\b\nExamples:\n  rotbench gate --base main --loss my_losses.py:my_loss\n"
    "  rotbench gate baseline.json",
)
@click.argument(
    "path",
    metavar="[BASELINE.json]",
    required=False,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
)
@click.option(
    "--base", metavar="REV", help="The git revision to compare the working tree with, such as main."
)
@click.option(
    "--threshold",
    callback=_share,
    metavar="PERCENT",
    help="Largest slowdown that still passes.  [default: 10% with --base, 25% with a baseline]",
)
@click.option(
    "--accept-values",
    is_flag=True,
    help="Let your loss pass although its values or gradients have changed. The other checks still apply.",
)
@options.loss_option
@click.option(
    "--call",
    "calls",
    type=options.Names((*CALLS, *GEOMETRY)),
    default="gradient",
    help="How to call each loss, or which other operation on boxes to compare.",
)
@click.option(
    "--batch",
    "batches",
    type=options.WholeNumbers(1, MOST_ROWS),
    help="Batch sizes to time, in pairs of boxes per call.  [default: two sizes that suit each loss]",
)
@options.tsize_option
@click.option(
    "--compare",
    "parts",
    type=options.Names(_PARTS),
    default=",".join(_PARTS),
    help="What to compare between the two versions.",
)
@click.option("--threads", type=click.IntRange(1, 1024), default=1, help="Number of CPU threads to time on.")
@click.option(
    "--allow-missing",
    is_flag=True,
    help="If the code at --base cannot be imported, check only the working tree and report its cases as new.",
)
@options.seed_option
@click.option(
    "--device",
    metavar="DEVICE",
    help="Device to run on: cpu, cuda or cuda:N.  [default: the baseline's, or else a GPU if there is one]",
)
@click.option("--junit", type=OutputPath(), help="Write the verdicts to this file as JUnit XML.")
@reports
@boxes_options
def command(
    path: Path | None,
    base: str | None,
    threshold: float | None,
    batches: tuple[int, ...] | None,
    **given: Any,
) -> tuple["Document", bool]:
    """Fail if a change has made a loss wrong or slower.

    With --base, the working tree is compared with a git revision. Otherwise it is compared with
    BASELINE.json, a file that `rotbench speed --json` wrote. The command runs the code of that revision, or
    the losses that the file names, so use only revisions and files that you trust.

    The exit status is 0 if every case passes, 1 if one fails, and 2 if the revision or file cannot be used.
    """
    if (path is None) == (base is None):
        raise InputError(
            "give either --base REV, such as --base main, or a BASELINE.json from `speed --json`"
        )
    if base is not None:
        return _against_revision(base, threshold=threshold or _BASE_THRESHOLD, batches=batches or (), **given)
    assert path
    context = click.get_current_context()
    for param in context.command.params:
        if (
            param.name in _ONLY_WITH_BASE
            and context.get_parameter_source(param.name) is ParameterSource.COMMANDLINE
        ):
            raise InputError(f"{param.opts[0]} needs --base, because a baseline names its own cases")
    threshold = threshold or _BASELINE_THRESHOLD
    return _against_baseline(path, threshold, given["accept_values"], given["device"], given["junit"])
