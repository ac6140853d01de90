"""The results of `verify`, and their tables and text. The verdict comes first, and the failures last."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from rotbench.boxes.families import Boxes
from rotbench.checks import failures, geometry, repeat
from rotbench.checks.findings import Quantity
from rotbench.checks.records import Behaviour, Check, Topic, gpu_targets
from rotbench.losses.traits import OF_THE_GRADIENT, TRAITS
from rotbench.output import environment
from rotbench.output.tables import Block, Cell, Document, Mark, Table, as_text, plain, wrapped
from rotbench.output.wording import counted

_KERNEL_TOPICS = (Topic.REFERENCE, Topic.KERNEL, Topic.COMPILE)
_KERNEL_COLUMNS = {Topic.REFERENCE: "reference", "cpu": "CPU", "triton": "Triton", Topic.COMPILE: "compiles"}
_ASKED = {
    Topic.RUNS: "no exception is raised",
    Topic.FINITE: "no NaN or infinity",
    Topic.GRADIENT: "against finite differences",
    Topic.COARSE_GRADIENT: "against differences in float32",
    Topic.DOWNHILL: "gradient steps raise IoU",
    Topic.PRECISION: "digits lost to rounding",
    Topic.CALLS: "same results however it is called",
    Topic.WEIGHTS: "weight, avg_factor and zero weights",
    Topic.LIKE: "against that reference",
    Topic.TRAITS: "those that --expect names",
    Topic.COMPILE: "for {targets}",
}
_FIGURES = {
    "rank_correlation": ("rank correlation\nwith 1 − IoU", ".3f"),
    "downhill": ("gradient steps\nthat raise IoU", ".0%"),
}
_MORE_FIGURES = {
    "jump": ("largest jump", ".3g"),
    "match": ("loss when the prediction equals the target", ".2g"),
    "spread": ("RMS error of IoU estimated from the loss", ".3f"),
    "near_match_gradient": ("largest gradient near a match", ".2g"),
}


@dataclass(repr=False)
class Report:
    """All that `verify` found. It is true if nothing failed, and prints as the command does."""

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


def _verdict(report: Report) -> Mark:
    ran = [check for check in report.checks if check.status != "skipped"]
    counts = counted(len(ran), "check")
    if skipped := len(report.checks) - len(ran):
        counts += f", {skipped} skipped"
    lines = [f"PASS: {counts}." if report.passed else f"FAIL: {len(report.failed)} of {counts}."]
    for quantity in Quantity:
        if compared := [check for check in ran if quantity in check.differences]:
            check = max(compared, key=lambda check: check.differences[quantity])
            greatest, allowed = check.differences[quantity]
            place = check.name if len(report.named) == 1 else f"{check.loss}, {check.name}"
            sizes = f"{greatest:.2g} (up to {allowed:g} allowed)"
            lines.append(f"Greatest relative difference of a {quantity!s}: {sizes}, in {place}")
    for behaviour in report.behaviour:
        if not behaviour.has_gradient:
            lines.append(f"{behaviour.loss} has no gradient, so it cannot train; only values were checked.")
    if waived := report.options.get("waive"):
        lines.append(f"Waived, and so not checked: {', '.join(waived)}.")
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
    notes = ["Errors are the greatest relative differences in float32 and float64, away from kinks."]
    if any(check.loss in geometry.ROWS for check in checks):
        notes.append("Rows geometry to 3D are exact IoU and NMS, against Shapely; geometry is on rectangles.")
    if any(check.topic is Topic.COMPILE for check in checks):
        notes.append(f"With no GPU, Triton ran in its interpreter, and compiled for {_gpu_targets(report)}.")
    notes += dict.fromkeys(f"Skipped: {check.skipped}." for check in checks if check.skipped)
    return "\n".join(notes)


def _kernel_table(report: Report, checks: list[Check]) -> Table:
    """The settings that --thorough adds are folded into their loss's row."""
    rows: dict[str, dict[object, list[Check]]] = defaultdict(lambda: defaultdict(list))
    for check in checks:
        label = check.loss if report.named else check.loss.partition(":")[0]
        rows[label][check.backend or check.topic].append(check)
    columns = [column for column in _KERNEL_COLUMNS if any(column in row for row in rows.values())]
    body: list[list[Cell]] = [
        [label, *(_result(row[column]) for column in columns), *_errors(row["cpu"] + row["triton"])]
        for label, row in rows.items()
    ]
    headings = ["loss", *(_KERNEL_COLUMNS[column] for column in columns), "value error", "gradient error"]
    return Table("Kernels against the float64 reference", headings, body, _kernel_notes(report, checks))


def _audit_table(report: Report, title: str, checks: list[Check]) -> Table:
    skipped: dict[str, list[str]] = defaultdict(list)
    rows: list[list[Cell]] = []
    notes = []
    for check in checks:
        if check.status == "skipped":
            skipped[check.skipped].append(check.name)
            continue
        asked = _ASKED[check.topic].format(targets=_gpu_targets(report))
        if check.topic is Topic.COMPILE:
            notes.append("With no GPU, its kernels ran in Triton's interpreter.")
        elif check.detail:
            asked += f" ({check.detail})"
        rows.append([check.name, _result([check]), asked, *_errors([check])])
    notes[:0] = [f"Skipped {'; '.join(names)}: {reason}." for reason, names in skipped.items()]
    columns = ["check", "result", "what is checked", "value error", "gradient error"]
    return Table(f"Checks of {title}", columns, rows, "\n".join(notes), labels=3)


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

    columns = ["loss", "check", "result", "", "pairs", "at a kink", "error / allowed"]
    note = (
        "A pair at a kink may also be off by 4 times what a rounding of its input changes in the reference."
    )
    return Table("Every check", columns, list(map(row, report.checks)), note, labels=4)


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
                "Traits, as --expect names them",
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
        note = "\n".join(f"{trait}: {TRAITS[trait]}" for trait in traits)
        return Table(title, ["loss", *traits, *(words for words, _ in figures.values())], rows, note)

    return [
        table(
            "Traits of the value, as --expect names them", [x for x in TRAITS if x not in OF_THE_GRADIENT], {}
        ),
        table("Traits of the gradient, and agreement with IoU", list(OF_THE_GRADIENT), _FIGURES),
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
            lines.append(f"\n{found.loss} is not {trait}. Here it has {found.witnesses[trait].got}:")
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
