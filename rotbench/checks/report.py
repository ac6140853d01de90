"""A report of `verify` as tables and text."""

import math
import shlex
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from rotbench.checks import geometry
from rotbench.checks.records import Behaviour, Check, Failure, Report
from rotbench.output import environment
from rotbench.output.tables import Cell, Document, Mark, Table

_COLUMNS = {
    "reference": "reference",
    "cpu float32": "cpu f32",
    "cpu float64": "cpu f64",
    "triton float32": "triton f32",
    "triton float64": "triton f64",
    "compile": "compiles",
}
_DEFAULTS = {"tsize": 50, "pairs": 500, "device": "cpu"}
_MOST_FAILURES = 8


def _verdict(check: Check) -> Mark:
    if check.status != "pass":
        return Mark("FAIL", "bad") if check.failures else Mark("skipped", "quiet")
    return Mark(f"ok {check.detail}" if check.worst is None else f"ok {check.worst:.2f}", "good")


def _kernel_table(report: Report) -> list[Table]:
    """The settings that a full run adds are folded into their loss's row."""
    rows: dict[str, dict[str, Check]] = defaultdict(dict)
    named = {found.loss for found in report.behaviour} | {
        check.loss for check in report.checks if check.name == "traits"
    }
    for check in report.checks:
        if check.name in _COLUMNS:
            label = check.loss if check.loss in named else check.loss.partition(":")[0]
            cell = Check(label, check.name, skipped=check.skipped, detail=check.detail)
            rows[label].setdefault(check.name, cell).absorb(check)
    if not rows:
        return []
    columns = [name for name in _COLUMNS if any(name in row for row in rows.values())]
    body: list[list[Cell]] = []
    for label, row in rows.items():
        kernels = [check for name, check in row.items() if " " in name]
        counts = (sum(check.pairs for check in kernels), sum(check.nudged for check in kernels))
        body.append([label, *(_verdict(row[name]) for name in columns), *(f"{count:,}" for count in counts)])
    note = "Figures: the most that a pair used of its allowed error. Nudged: pairs at a kink or near one."
    if geometry.NAME in rows:
        note += " Geometry: skew_iou, pairwise_skew_iou, order_corners and nms."
    if "compile" in columns:
        note += (
            " No GPU was used: the Triton kernels ran in the interpreter,"
            " and were compiled for sm_80, sm_90 and gfx942."
        )
    reasons = dict.fromkeys(
        check.skipped for check in report.checks if check.name in _COLUMNS and check.skipped
    )
    note += "".join(f" Skipped: {reason}." for reason in reasons)
    return [
        Table("Is it right?", ["loss", *(_COLUMNS[name] for name in columns), "pairs", "nudged"], body, note)
    ]


def _audit_tables(report: Report) -> list[Table]:
    by_loss: dict[str, list[Check]] = defaultdict(list)
    for check in report.checks:
        if check.name not in _COLUMNS and (check.name != "traits" or check.skipped):
            by_loss[check.loss].append(check)

    def row(check: Check) -> list[Cell]:
        where = dict.fromkeys(name for failure in check.failures for name in failure.families)
        remarks = [f"{check.pairs:,} pairs", f"{check.nudged:,} nudged" * bool(check.nudged), check.detail]
        return [
            check.name,
            _verdict(check),
            check.skipped or ", ".join(where) or ", ".join(filter(None, remarks)),
        ]

    return [
        Table(f"Is {loss} right?", ["check", "result", ""], list(map(row, checks)), labels=3)
        for loss, checks in by_loss.items()
    ]


def yes_no(holds: bool | None) -> Cell:
    return Mark("n/a", "quiet") if holds is None else "yes" if holds else "no"


def figure(found: Behaviour, name: str, form: str) -> Cell:
    number = found.figures.get(name, math.nan)
    return Mark("n/a", "quiet") if math.isnan(number) else format(number, form)


def _behaviour_tables(report: Report) -> list[Table | Cell]:
    def shape(found: Behaviour) -> list[Cell]:
        jump = (
            "pole"
            if not found.traits["bounded"]
            else "none"
            if found.traits["continuous"]
            else figure(found, "jump", ".3g")
        )
        match = "0" if found.traits["zero"] else figure(found, "match", ".2g")
        invariances = {"translation": "shift", "scale": "scale", "rotation": "turn", "rewriting": "rewrite"}
        kept = " ".join(word for trait, word in invariances.items() if found.traits[trait]) or "none"
        agreement = figure(found, "rank_correlation", ".3f"), figure(found, "spread", ".3f")
        return [found.loss, kept, jump, *agreement, match, yes_no(found.traits["minimum"])]

    def slope(found: Behaviour) -> list[Cell]:
        traits = (yes_no(found.traits[trait]) for trait in ("smooth", "pulls", "squares"))
        return [
            found.loss,
            figure(found, "downhill", ".0%"),
            *traits,
            figure(found, "near_match_gradient", ".2g"),
        ]

    if not report.behaviour:
        return []
    poles = [
        f"{found.loss} has a pole: {found.figures['pole_distance']:g} rad from it, "
        f"its value is {found.figures['near_pole']:.2g}"
        + (
            f" and its gradient {found.figures['boundary_gradient']:.2g}."
            if "boundary_gradient" in found.figures
            else "."
        )
        for found in report.behaviour
        if not found.traits["bounded"]
    ]
    return [
        Table(
            "How does its value behave?",
            ["loss", "invariant to", "jump", "rank", "spread", "match", "least"],
            list(map(shape, report.behaviour)),
            "Jump: the largest as a box turns or moves. Rank: correlation with 1 − IoU. "
            "Spread: IoU left unexplained by a "
            "monotone fit. Match: the cost of a perfect one. Least: nothing costs less.",
            labels=2,
        ),
        *poles,
        Table(
            "How does its gradient behave?",
            ["loss", "raises IoU", "no jump", "pulls disjoint", "turns squares", "near a match"],
            list(map(slope, report.behaviour)),
            "Raises IoU: the share of pairs where a small step downhill does. "
            "Near a match: its largest norm there.",
        ),
    ]


def repeat_command(report: Report, check: Check) -> str:
    words = ["rotbench", "verify", "--loss", "skew_iou" if check.loss == geometry.NAME else check.loss]
    backend = "triton" if check.name == "compile" else check.name.split()[0]
    words += ["--backend", backend] if backend in ("cpu", "triton") else []
    for name, value in report.options.items():
        if name == "device" and backend == "cpu":
            continue
        if value is True:
            words.append(f"--{name}")
        elif name == "seed" or (value and value != _DEFAULTS.get(name)):
            words += [f"--{name}", ",".join(value) if isinstance(value, list) else str(value)]
    return shlex.join(words)


def _failure_text(failure: Failure) -> str:
    def extent(name: str) -> str:
        error = failure.errors.get(name, math.nan)
        size = f"{error:,.1%}" if "gradient" in failure.what else f"{error:.2g}"
        return f"{name} ({failure.families[name]}{f', by up to {size}' * (0 < error < math.inf)})"

    families = ", ".join(map(extent, failure.families))
    fields = {"in": families, "pred": failure.pred, "target": failure.target, "anchor": failure.anchor}
    fields |= {"expected": failure.expected, "got": failure.got, "note": failure.hint}
    return "".join(f"  {name:<9}{value}\n" for name, value in fields.items() if value)


def _ending(report: Report) -> list[Cell]:
    failures = [(check, failure) for check in report.failed for failure in check.failures]
    # One fault in a formula fails on every backend and dtype, so each kind is shown before any repeats.
    seen: dict[tuple[str, str], int] = defaultdict(int)
    ranked: list[tuple[int, int, Check, Failure]] = []
    for check, failure in failures:
        seen[check.loss, failure.what] += 1
        ranked.append((seen[check.loss, failure.what], len(ranked), check, failure))
    lines: list[Cell] = []
    for _, _, check, failure in sorted(ranked)[:_MOST_FAILURES]:
        lines.append(Mark(f"\nFAIL {check.loss}, {check.name}: {failure.what}", "bad"))
        lines.append(f"{_failure_text(failure)}  repeat   {repeat_command(report, check)}")
    if len(failures) > _MOST_FAILURES:
        lines.append(f"\n{len(failures) - _MOST_FAILURES} more failures are in the --json output.")
    counts = {
        status: sum(check.status == status for check in report.checks)
        for status in ("pass", "fail", "skipped")
    }
    skipped = f", {counts['skipped']} skipped" * bool(counts["skipped"])
    if report.passed:
        declared = any(check.name == "traits" and not check.skipped for check in report.checks)
        return [
            Mark(
                f"\nPASS: {counts['pass']} checks{skipped}{'; every trait is as expected' * declared}.",
                "good",
            )
        ]
    return [
        *lines,
        Mark(f"\nFAIL: {counts['fail']} of {counts['pass'] + counts['fail']} checks{skipped}.", "bad"),
    ]


def summary(report: Report) -> str:
    return "\n".join(line.text if isinstance(line, Mark) else line for line in _ending(report)).strip()


def document(report: Report) -> Document:
    def flat(check: Check) -> dict[str, Any]:
        return {"loss": check.loss, "check": check.name, "status": check.status} | {
            name: getattr(check, name) for name in ("pairs", "nudged", "worst", "skipped", "detail")
        }

    def full(check: Check) -> dict[str, Any]:
        repeat = {"repeat": repeat_command(report, check)} if check.failures else {}
        return flat(check) | {"failures": list(map(asdict, check.failures))} | repeat

    behaviour = [
        {"loss": found.loss, "traits": found.traits, "figures": found.figures} for found in report.behaviour
    ]
    records = list(map(flat, report.checks))
    records += [
        {"loss": found.loss, "check": "behaviour", **found.traits, **found.figures}
        for found in report.behaviour
    ]
    heading = f"{environment.headline(report.environment)}; seed {report.options['seed']}"
    blocks = [
        heading,
        *_kernel_table(report),
        *_audit_tables(report),
        *_behaviour_tables(report),
        *_ending(report),
    ]
    data = {"passed": report.passed, **report.environment, "options": report.options}
    return Document(
        "verify", blocks, records, data | {"checks": list(map(full, report.checks)), "behaviour": behaviour}
    )
