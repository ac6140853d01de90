"""The results of `verify`, and their tables and text. The verdict comes first, and the failures last."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rotbench.boxes.families import Boxes
from rotbench.checks import failures, geometry, repeat
from rotbench.checks.findings import Quantity
from rotbench.checks.records import Behaviour, Check, Topic, gpu_targets
from rotbench.losses.traits import GRADIENT_TRAITS, TRAIT_HEADINGS, TRAITS
from rotbench.output import environment
from rotbench.output.tables import Block, Cell, Document, Mark, Table, as_text, plain, wrapped
from rotbench.output.wording import counted

_KERNEL_TOPICS = (Topic.REFERENCE, Topic.KERNEL, Topic.COMPILE)
_KERNEL_COLUMNS = {
    Topic.REFERENCE: "reference\nself-check",
    "cpu": "CPU\nkernel",
    "triton": "Triton\nkernel",
    Topic.COMPILE: "compiles\nfor a GPU",
}
_ERROR_COLUMNS = ["value\nerror", "gradient\nerror"]
_REQUIREMENTS = {
    Topic.RUNS: "it returns a value and a gradient for each pair",
    Topic.FINITE: "no value or gradient is NaN or infinite",
    Topic.GRADIENT: "the gradient matches finite differences",
    Topic.COARSE_GRADIENT: "the gradient matches float32 differences",
    Topic.DOWNHILL: "gradient descent steps raise IoU",
    Topic.PRECISION: "rounding errors in float32 are small",
    Topic.CALLS: "a pair's result is the same in any batch or call",
    Topic.WEIGHTS: "reduction, weight and avg_factor are applied",
    Topic.LIKE: "values and gradients match that reference",
    Topic.TRAITS: "it has the traits that --expect names",
    Topic.COMPILE: "its Triton kernels compile for {targets}",
}
_FIGURES = {
    "rank_correlation": ("rank\ncorrelation\nwith 1 − IoU", ".3f"),
    "downhill": ("gradient\nsteps that\nraise IoU", ".0%"),
}
_MORE_FIGURES = {
    "jump": ("largest jump of the value", ".3g"),
    "match": ("loss when the prediction equals the target", ".2g"),
    "spread": ("RMS error of IoU estimated from the loss", ".3f"),
    "near_match_gradient": ("largest gradient near a match", ".2g"),
}
_TRAITS_ARE_NOT_FAILURES = 'A trait marked "no" below is a property of that loss, not a failure.'


@dataclass(repr=False)
class Report:
    """The results of `verify`. A report is true if nothing failed, and prints as the command does."""

    checks: list[Check]
    behaviour: list[Behaviour]
    environment: dict[str, Any]
    options: dict[str, Any]  # the command-line options that repeat the run
    specs: dict[str, str] = field(default_factory=dict)  # by label: what --loss takes, if anything does
    named: list[str] = field(default_factory=list)  # the labels that were asked for; none in a full run
    caller: str = ""  # what repeats the run where --loss cannot name the loss
    targets: Boxes | None = None
    verbose: bool = False

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if check.failures]

    @property
    def passed(self) -> bool:
        return not self.failed

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return as_text(document(self))

    def __repr__(self) -> str:
        return "\n".join(map(plain, [_verdict(self), *describe_failures(self)]))


def repeat_command(report: Report, check: Check) -> str:
    spec = "skew_iou" if check.loss in geometry.ROWS else report.specs.get(check.loss)
    if not spec:
        return report.caller
    if report.targets is not None and not report.options.get("boxes"):
        report.options |= repeat.saved_boxes(report.targets)
    return repeat.command(spec, check, report.options)


def describe_failures(report: Report) -> list[Cell]:
    return failures.describe(report.failed, lambda check: repeat_command(report, check))


def _warnings(report: Report) -> Iterator[str]:
    """Yield what a reader must know about the run, whatever its verdict."""
    for behaviour in report.behaviour:
        if not behaviour.has_gradient and report.passed:
            yield f"{behaviour.loss} has no gradient, so it cannot train; only values were checked."
        if behaviour.figures["rank_correlation"] < -0.5:
            yield f"Warning: {behaviour.loss} rises as the overlap improves. Check its sign."
    if waived := report.options.get("waive"):
        yield f"Waived, and so not checked: {', '.join(waived)}."


def _verdict(report: Report) -> Mark:
    ran = sum(check.status != "skipped" for check in report.checks)
    checks = counted(ran, "check")
    summary = f"PASS: {checks} passed" if report.passed else f"FAIL: {len(report.failed)} of {checks} failed"
    if skipped := len(report.checks) - ran:
        summary += f", {skipped} skipped"
    lines = [f"{summary}."]
    if report.passed and any(False in behaviour.traits.values() for behaviour in report.behaviour):
        lines.append(_TRAITS_ARE_NOT_FAILURES)
    lines += _warnings(report)
    return Mark("\n".join(map(wrapped, lines)), "good" if report.passed else "bad")


def _result(checks: list[Check]) -> Mark:
    statuses = {check.status for check in checks}
    if "fail" in statuses:
        return Mark("FAIL", "bad")
    if "pass" in statuses:
        return Mark("pass", "good")
    return Mark("skipped" if checks else "", "quiet")


def _errors(checks: list[Check]) -> list[str]:
    """Return the greatest error of a value and of a gradient."""
    cells = []
    for quantity in Quantity:
        sizes = [check.differences[quantity].greatest for check in checks if quantity in check.differences]
        cells.append(f"{max(sizes):.1e}" if sizes else "")
    return cells


def _error_note(checks: list[Check]) -> str:
    """Explain the two error columns, with the limits of the checks that have the largest errors."""
    limits = []
    for quantity in Quantity:
        if sizes := [check.differences[quantity] for check in checks if quantity in check.differences]:
            limits.append(f"{max(sizes).allowed:.0e} for {quantity!s}s")
    if not limits:
        return ""
    return f"Errors are the largest relative differences. Limits: {', '.join(limits)}."


def _gpu_targets(report: Report) -> str:
    return ", ".join(gpu_targets(report.options.get("thorough", False)))


def _split(report: Report) -> tuple[list[Check], list[Check]]:
    """Return the checks that the table of kernels shows, and the others."""
    losses = {check.loss for check in report.checks if check.topic is Topic.KERNEL}
    of_kernels, others = [], []
    for check in report.checks:
        if check.loss in losses and check.topic in _KERNEL_TOPICS:
            of_kernels.append(check)
        elif check.topic is not Topic.TRAITS or report.options["expect"] or check.skipped:
            others.append(check)
    return of_kernels, others


def _kernel_notes(report: Report, checks: list[Check]) -> str:
    notes = [_error_note(checks)]
    if any(check.loss in geometry.ROWS for check in checks):
        notes.append("The rows from geometry (rectangles) to 3D compare exact IoU and NMS with Shapely.")
    if any(check.topic is Topic.COMPILE for check in checks):
        notes.append(
            f"No GPU was used: Triton ran in its interpreter and compiled for {_gpu_targets(report)}."
        )
    notes += dict.fromkeys(f"Skipped: {check.skipped}." for check in checks if check.skipped)
    return "\n".join(filter(None, notes))


def _kernel_table(report: Report, checks: list[Check]) -> Table:
    """Build the table of kernels. The settings that --thorough adds are merged into their loss's row."""
    rows: dict[str, dict[object, list[Check]]] = defaultdict(lambda: defaultdict(list))
    for check in checks:
        label = check.loss if report.named else check.loss.partition(":")[0]
        rows[label][check.backend or check.topic].append(check)
    columns = [column for column in _KERNEL_COLUMNS if any(column in row for row in rows.values())]
    body: list[list[Cell]] = [
        [label, *(_result(row[column]) for column in columns), *_errors(row["cpu"] + row["triton"])]
        for label, row in rows.items()
    ]
    headings = ["loss", *(_KERNEL_COLUMNS[column] for column in columns), *_ERROR_COLUMNS]
    return Table(
        "Kernels compared with their float64 references", headings, body, _kernel_notes(report, checks)
    )


def _audit_table(report: Report, title: str, checks: list[Check]) -> Table:
    skipped: dict[str, list[str]] = defaultdict(list)
    rows: list[list[Cell]] = []
    notes = [_error_note(checks)]
    for check in checks:
        if check.status == "skipped":
            skipped[check.skipped].append(f'"{check.name}"')
            continue
        if check.topic is Topic.COMPILE:
            notes.append("No GPU was used: its kernels ran in Triton's interpreter.")
        elif check.detail:
            notes.append(f'In "{check.name}": {check.detail}.')
        requirement = _REQUIREMENTS[check.topic].format(targets=_gpu_targets(report))
        rows.append([check.name, _result([check]), requirement, *_errors([check])])
    notes += [f"Skipped {', '.join(names)}: {reason}." for reason, names in skipped.items()]
    columns = ["check", "result", "passes if", *_ERROR_COLUMNS]
    return Table(f"Checks of {title}", columns, rows, "\n".join(filter(None, notes)), labels=3)


def _check_tables(report: Report) -> list[Table]:
    of_kernels, others = _split(report)
    tables = [_kernel_table(report, of_kernels)] if of_kernels else []
    for loss in dict.fromkeys(check.loss for check in others):
        own = [check for check in others if check.loss == loss]
        fused = any(check.loss == loss for check in of_kernels) and own[0].topic is Topic.RUNS
        tables.append(_audit_table(report, f"{loss}, in plain PyTorch" if fused else loss, own))
    return tables


def _details(report: Report) -> Table:
    def row(check: Check) -> list[Cell]:
        worst = "" if check.worst is None else f"{check.worst:.2g}"
        counts = (f"{count:,}" if check.pairs else "" for count in (check.pairs, check.nudged))
        return [check.loss, check.name, _result([check]), check.skipped or check.detail, *counts, worst]

    columns = ["loss", "check", "result", "details", "pairs", "pairs at\na kink", "error /\nallowed"]
    note = "At a kink, rounding the input already changes the reference, so a larger error is allowed there."
    return Table("All checks", columns, list(map(row, report.checks)), note, labels=4)


def yes_no(holds: bool | None) -> Cell:
    return Mark("n/a", "quiet") if holds is None else "yes" if holds else "no"


def figure(found: Behaviour, name: str, form: str) -> Cell:
    number = found.figures.get(name, math.nan)
    return Mark("n/a", "quiet") if math.isnan(number) else format(number, form)


def _behaviour_tables(report: Report) -> list[Table]:
    """Show one or two losses as columns, beside the meaning of each trait, and more losses as rows."""
    losses, figures = report.behaviour, _FIGURES | (_MORE_FIGURES if report.verbose else {})
    if not losses:
        return []
    if len(losses) <= 2:
        rows = [
            [trait, meaning, *(yes_no(x.traits[trait]) for x in losses)] for trait, meaning in TRAITS.items()
        ]
        rows += [
            ["", words.replace("\n", " "), *(figure(x, name, form) for x in losses)]
            for name, (words, form) in figures.items()
        ]
        return [
            Table(
                "Traits (require one with --expect TRAIT)",
                ["trait", "meaning", *(x.loss for x in losses)],
                rows,
                labels=2,
            )
        ]

    def table(title: str, traits: list[str], figures: dict[str, tuple[str, str]]) -> Table:
        rows = [
            [x.loss, *(yes_no(x.traits[trait]) for trait in traits)]
            + [figure(x, name, form) for name, (_, form) in figures.items()]
            for x in losses
        ]
        note = f"The names for --expect, from left to right: {', '.join(traits)}." if traits else ""
        headings = [TRAIT_HEADINGS[trait] for trait in traits] + [words for words, _ in figures.values()]
        return Table(title, ["loss", *headings], rows, note)

    return [
        table("Traits of the value", [trait for trait in TRAITS if trait not in GRADIENT_TRAITS], {}),
        table("Traits of the gradient, and agreement with IoU", list(GRADIENT_TRAITS), _FIGURES),
        *([table("More figures", [], _MORE_FIGURES)] if report.verbose else []),
    ]


def _jumps(report: Report) -> list[Cell]:
    """Show a jump of each loss that the user named, unless a failure shows the same pair."""
    failing = {(check.loss, failure.subject) for check in report.failed for failure in check.failures}
    lines: list[Cell] = []
    for found in report.behaviour:
        trait = "continuous" if found.traits["bounded"] else "bounded"
        asked = report.verbose or found.loss in report.named
        if asked and not found.traits[trait] and (found.loss, trait) not in failing:
            lines.append(f"\n{found.loss} is not {trait}. At this pair it has {found.witnesses[trait].got}:")
            lines.append(failures.pair_text(found.witnesses[trait]))
    return lines


def document(report: Report) -> Document:
    def flat(check: Check) -> dict[str, Any]:
        record = {"loss": check.loss, "check": check.name, "status": check.status}
        record |= {name: getattr(check, name) for name in ("pairs", "nudged", "worst", "skipped", "detail")}
        return record | {f"{name!s}_error": found.greatest for name, found in check.differences.items()}

    def full(check: Check) -> dict[str, Any]:
        again = {"repeat": repeat_command(report, check)} if check.failures else {}
        return flat(check) | {"failures": [failure.as_json() for failure in check.failures]} | again

    def traits(found: Behaviour) -> dict[str, Any]:
        lacking = {name: pair.as_json() for name, pair in found.witnesses.items() if not found.traits[name]}
        return {
            "loss": found.loss,
            "traits": found.traits,
            "figures": found.figures,
            "counterexamples": lacking,
        }

    records = list(map(flat, report.checks))
    records += [{"loss": x.loss, "check": "behaviour", **x.traits, **x.figures} for x in report.behaviour]
    blocks: list[Block] = [
        _verdict(report),
        *_check_tables(report),
        *([_details(report)] if report.verbose else []),
        *_behaviour_tables(report),
        *_jumps(report),
        Mark(f"\n{environment.headline(report.environment)}; seed {report.options['seed']}", "quiet"),
        *describe_failures(report),
    ]
    data = {"passed": report.passed, **report.environment, "options": report.options}
    data |= {"checks": list(map(full, report.checks)), "behaviour": list(map(traits, report.behaviour))}
    return Document("verify", blocks, records, data)


def unfinished() -> Document:
    data = {"passed": False, "unfinished": True, "checks": [], "behaviour": []}
    verdict = Mark("FAIL: the run ended before it had finished.", "bad")
    return Document("verify", [verdict], [{"status": "unfinished"}], data)
