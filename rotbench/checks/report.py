"""What `verify` found, and that as tables and text: the verdict first, and the failures last."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from rotbench.boxes.families import Boxes
from rotbench.checks import failures, geometry, repeat
from rotbench.checks.records import QUANTITIES, Behaviour, Check, gpu_targets
from rotbench.losses.traits import OF_THE_GRADIENT, TRAITS
from rotbench.output import environment
from rotbench.output.tables import Block, Cell, Document, Mark, Table, as_text, plain, wrapped
from rotbench.output.wording import counted

_KERNEL_COLUMNS = {"reference": "reference", "cpu": "CPU", "triton": "Triton", "compile": "compiles"}
_ASKED = {
    "runs": "no exception is raised",
    "finite": "no NaN or infinity",
    "gradient": "against finite differences",
    "gradient, coarsely": "against differences in float32",
    "downhill": "gradient steps raise IoU",
    "float32 against float64": "digits lost to rounding",
    "pair by pair": "repeatable, independent, inputs intact",
    "weights": "weight, avg_factor and dead rows",
    "like": "against that reference",
    "traits": "those that --expect names",
    "compile": "for {targets}",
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
    return repeat.command(spec, check.name, report.options)


def describe_failures(report: Report) -> list[Cell]:
    return failures.describe(report.failed, lambda check: repeat_command(report, check))


def _verdict(report: Report) -> Mark:
    ran = [check for check in report.checks if check.status != "skipped"]
    skipped = f", {len(report.checks) - len(ran)} skipped" * (len(ran) < len(report.checks))
    result = "PASS:" if report.passed else f"FAIL: {len(report.failed)} of"
    lines = [f"{result} {counted(len(ran), 'check')}{skipped}."]
    for name in QUANTITIES:
        if compared := [check for check in ran if name in check.differences]:
            check = max(compared, key=lambda check: check.differences[name])
            greatest, allowed = check.differences[name]
            place = f"{check.loss}, " * (len(report.named) != 1) + check.name
            sizes = f"{greatest:.2g} (up to {allowed:g} allowed)"
            lines.append(wrapped(f"Greatest relative difference of a {name}: {sizes}, in {place}"))
    for check in report.checks:
        if check.name in ("gradient", "downhill") and check.skipped.startswith("it has no gradient"):
            lines.append(
                wrapped(f"{check.loss} has no gradient, so it cannot train; only values were checked.")
            )
    if waived := report.options.get("waive"):
        lines.append(wrapped(f"Waived, and so not checked: {', '.join(waived)}."))
    return Mark("\n".join(lines), "good" if report.passed else "bad")


def _result(checks: list[Check]) -> Mark:
    statuses = {check.status for check in checks}
    if "fail" in statuses:
        return Mark("FAIL", "bad")
    return Mark("pass", "good") if "pass" in statuses else Mark("skipped" * bool(checks), "quiet")


def _error(checks: list[Check], name: str) -> str:
    sizes = [check.differences[name].greatest for check in checks if name in check.differences]
    return f"{max(sizes):.1e}" if sizes else ""


def _gpu_targets(report: Report) -> str:
    return ", ".join(gpu_targets(report.options.get("thorough", False)))


def _has_kernels(report: Report) -> set[str]:
    return {check.loss for check in report.checks if check.name.split()[0] in ("cpu", "triton")}


def _kernel_table(report: Report) -> list[Table]:
    """The settings that --thorough adds are folded into their loss's row."""
    rows: dict[str, dict[str, list[Check]]] = defaultdict(lambda: defaultdict(list))
    losses = _has_kernels(report)
    shown = [
        check for check in report.checks if check.loss in losses and check.name.split()[0] in _KERNEL_COLUMNS
    ]
    for check in shown:
        rows[check.loss if report.named else check.loss.partition(":")[0]][check.name.split()[0]].append(
            check
        )
    columns = [name for name in _KERNEL_COLUMNS if any(name in row for row in rows.values())]
    body: list[list[Cell]] = []
    for label, row in rows.items():
        errors = [_error(row["cpu"] + row["triton"], name) for name in QUANTITIES]
        body.append([label, *(_result(row[name]) for name in columns), *errors])
    notes = ["Errors are the greatest relative differences in float32 and float64, away from kinks."]
    if rows.keys() & geometry.ROWS:
        notes.append("Rows geometry to 3D are exact IoU and NMS, against Shapely; geometry is on rectangles.")
    if "compile" in columns:
        notes.append(f"With no GPU, Triton ran in its interpreter, and compiled for {_gpu_targets(report)}.")
    notes += dict.fromkeys(f"Skipped: {check.skipped}." for check in shown if check.skipped)
    headings = ["loss", *(_KERNEL_COLUMNS[name] for name in columns), "value error", "gradient error"]
    return [Table("Kernels against the float64 reference", headings, body, "\n".join(notes))] if rows else []


def _audit_tables(report: Report) -> list[Table]:
    by_loss: dict[str, list[Check]] = defaultdict(list)
    kernels = _has_kernels(report)
    for check in report.checks:
        in_kernel_table = check.loss in kernels and check.name.split()[0] in _KERNEL_COLUMNS
        if not in_kernel_table and (check.name != "traits" or report.options["expect"] or check.skipped):
            by_loss[check.loss].append(check)
    tables = []
    for loss, checks in by_loss.items():
        skipped: dict[str, list[str]] = defaultdict(list)
        rows: list[list[Cell]] = []
        for check in checks:
            if check.status == "skipped":
                skipped[check.skipped].append(check.name)
                continue
            asked = _ASKED["like" if check.name.startswith("like ") else check.name]
            asked = asked.format(targets=_gpu_targets(report))
            asked += f" ({check.detail})" * bool(check.detail and check.name != "compile")
            rows.append([check.name, _result([check]), asked, *(_error([check], x) for x in QUANTITIES)])
        notes = [f"Skipped {'; '.join(names)}: {reason}." for reason, names in skipped.items()]
        names = {check.name: check.status for check in checks}
        if names.get("compile", "skipped") != "skipped":
            notes.append("With no GPU, its kernels ran in Triton's interpreter.")
        title = f"{loss}, in plain PyTorch" if loss in kernels and "runs" in names else loss
        columns = ["check", "result", "what is checked", "value error", "gradient error"]
        tables.append(Table(f"Checks of {title}", columns, rows, "\n".join(notes), labels=3))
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
    """A few losses are columns, beside what each trait means. Many are rows."""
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
    """Of the losses that were asked for, unless a failure shows the same pair."""
    failing = {
        (check.loss, failure.what.partition(":")[0]) for check in report.failed for failure in check.failures
    }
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
        return record | {f"{name}_error": found.greatest for name, found in check.differences.items()}

    def full(check: Check) -> dict[str, Any]:
        again = {"repeat": repeat_command(report, check)} if check.failures else {}
        return flat(check) | {"failures": list(map(asdict, check.failures))} | again

    def traits(found: Behaviour) -> dict[str, Any]:
        lacking = {name: asdict(pair) for name, pair in found.witnesses.items() if not found.traits[name]}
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
        *_kernel_table(report),
        *_audit_tables(report),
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
