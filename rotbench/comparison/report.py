"""A comparison as one document: the answer, its table, the failures, and then each command's part."""

import shlex
from dataclasses import replace
from typing import Any

from rotbench.checks import report as checks
from rotbench.checks.failures import fields
from rotbench.checks.records import Topic
from rotbench.checks.safe import describe_fault
from rotbench.comparison import table
from rotbench.comparison.run import FIT, Gap, LossComparison
from rotbench.comparison.summary import Evidence, summary
from rotbench.curves.plots.scatter import draw_scatter
from rotbench.curves.plots.sweeps import draw_sweeps
from rotbench.fitting import report as fitting
from rotbench.fitting.plot import draw_convergence
from rotbench.fitting.run import OVERALL
from rotbench.output import environment
from rotbench.output.tables import Block, Cell, Document, Heading, Mark, Picture, Table, wrapped
from rotbench.timing import plot
from rotbench.timing import report as timing

_OF_VERIFY = ("tsize", "seed", "device", "detached", "waive", "boxes", "format", "image-size")
_OF_EVERY_STEP = ("seed", "boxes", "format", "image-size")


def _gaps(comparison: LossComparison) -> list[Gap]:
    """List the missing results, including losses that `speed` refused to time or that broke a descent."""
    gaps = comparison.gaps + [
        Gap(found.case.shown, "speed", found.problem) for found in comparison.timings if found.problem
    ]
    gaps += [
        Gap(fit.loss, "fit", describe_fault(fit.loss, fit.fault).removeprefix(f"{fit.loss}: "))
        for fit in comparison.fits
        if fit.fault and fit.figures[OVERALL].broken
    ]
    return list({(gap.loss, gap.step): gap for gap in reversed(gaps)}.values())[::-1]


def _failures(verified: checks.Report, gaps: list[Gap], options: dict[str, Any]) -> list[Cell]:
    shared = [word for name in _OF_EVERY_STEP if options[name] for word in (f"--{name}", str(options[name]))]
    lines: list[Cell] = []
    for label, spec in verified.specs.items():  # one at a time, since only so many failures are told
        own = [check for check in verified.checks if check.loss == label]
        lines += checks.describe_failures(replace(verified, checks=own))
        always_raises = any(
            "ordinary" in failure.families
            for check in own
            if check.topic is Topic.RUNS
            for failure in check.failures
        )
        # Every later step would only tell of that exception again.
        for gap in (gap for gap in gaps if gap.loss == label and (gap.fatal or not always_raises)):
            skipped = "Its later steps were not run." if gap.fatal and gap.step != "speed" else ""
            again = shlex.join(["rotbench", gap.step, "--loss", spec, *shared])
            lines.append(Mark("\n" + wrapped(f"FAIL {label}, {gap.step}: {gap.reason}"), "bad"))
            lines.append(fields({"where": gap.where, "note": skipped, "repeat": again}))
    ran = sum(check.status == "pass" for check in verified.checks)
    lines = lines or [Mark(f"None. All {ran} checks passed, and every step finished.", "good")]
    if options["waive"]:
        lines.append(f"\nWaived, and so not checked: {', '.join(options['waive'])}.")
    return lines


def _curves(comparison: LossComparison) -> list[Block]:
    if not comparison.curves:
        return []
    *sweeps, scatter = comparison.series
    return [
        Heading("Curves"),
        Picture(
            "curves",
            "Each loss against one kind of error",
            draw_sweeps(sweeps, comparison.curves, comparison.target),
            "The wide grey line is 1 − IoU. Where a curve is flat, the loss gives no gradient. "
            "A step in the boundary panel is a jump.",
        ),
        Picture(
            "scatter",
            "Each loss against IoU",
            draw_scatter(scatter, comparison.curves),
            "Here centre, size and angle all differ. The thinner the cloud, the closer the loss is to IoU.",
        ),
    ]


def _fit(comparison: LossComparison, fitted: Document) -> list[Block]:
    overall, by_case, *_ = (block for block in fitted.blocks if isinstance(block, Table))
    note = "Each box starts at an upright anchor, and moves on its own. Higher and earlier is better."
    picture = Picture("fit", "IoU during gradient descent", draw_convergence(comparison.fits), note)
    return [Heading("Fit"), picture, overall, by_case]


def _speed(comparison: LossComparison, where: dict[str, Any]) -> list[Block]:
    if not (timed := [found for found in comparison.timings if not found.problem]):
        return []
    note = "Higher is faster. In a small batch, most of the time is PyTorch's own overhead."
    if not all(loss.has_kernels for loss in comparison.losses):
        note += " rotloss.fuse can turn a loss in plain PyTorch into one kernel."
    picture = Picture("speed", "Pairs per second", plot.draw(timed, environment.headline(where)), note)
    _, *blocks = timing.document(timed, where).blocks
    return [Heading("Speed"), picture, *blocks]


def document(
    comparison: LossComparison,
    trained: Document | None,
    options: dict[str, Any],
    where: dict[str, Any],
    repeat: str,
) -> Document:
    """Build the report.

    `trained` is the document of a `train` folder, and `repeat` is the command that reproduces this report.
    """
    where = where | ({"threads": 1} if comparison.busy else {})
    specs = {loss.label: loss.spec for loss in comparison.losses}
    asked: dict[str, Any] = {name: options[name] for name in _OF_VERIFY} | {"expect": []}
    verified = checks.Report(comparison.checks, comparison.behaviour, where, asked, specs, list(specs))
    usual = FIT | {"losses": list(specs.values())}
    fitted = fitting.document(comparison.fits, options | usual, repeat) if comparison.fits else None
    parts = {
        "verify": checks.document(verified).data,
        "fit": fitted.data if fitted else {"losses": []},
        "speed": timing.document(comparison.timings, where).data,
    }
    rows, gaps = table.rows(specs, **parts), _gaps(comparison)
    failing = {check.loss for check in verified.failed} | {gap.loss for gap in gaps}
    leaders = trained.data["leaders"] if trained else None
    own = [loss.label for loss in comparison.losses if loss.users_code]
    disturbed = comparison.busy or any(found.disturbed for found in comparison.timings)
    answer = summary(Evidence(rows, failing, own, table.call_seconds(parts["speed"]), disturbed, leaders))

    choosing = table.table(rows, failing)
    if options["boxes"]:
        choosing.note += (
            f"\nThe correlation, spread, IoU and time are measured on {options['boxes']}. "
            "The three traits before them are measured on built-in boxes."
        )
    blocks: list[Block] = [*answer, choosing]
    blocks += [Heading("Training"), *trained.blocks] if trained else []
    blocks += [Heading("Failures"), *_failures(verified, gaps, options)]
    blocks += [
        *_curves(comparison),
        *(_fit(comparison, fitted) if fitted else []),
        *_speed(comparison, where),
    ]
    blocks += [
        Heading("How this was measured"),
        f"{environment.headline(where)}; seed {options['seed']}\n{where['datetime']}",
        "To repeat it:",
        f"  {repeat}",
    ]
    records = [row._asdict() | {"passed": row.loss not in failing} for row in rows]
    data = {"passed": not failing, **where, "repeat": repeat, "options": options}
    data |= {"summary": [" ".join(line.text.split()) for line in answer], "losses": records}
    data |= {"unfinished": [gap._asdict() for gap in gaps], **parts, "train": trained and trained.data}
    return Document("report", blocks, records, data, title="Which loss should I use?")
