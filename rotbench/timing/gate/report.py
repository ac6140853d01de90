"""The gate's verdicts as tables, and as JUnit XML."""

import re
from collections.abc import Sequence
from statistics import median
from typing import Any
from xml.etree import ElementTree

from rotbench.output import environment
from rotbench.output.tables import Block, Cell, Document, Mark, Table
from rotbench.output.wording import counted
from rotbench.timing.gate.baseline import BaselineVerdict
from rotbench.timing.gate.verdicts import TARGET, CodeVerdict, Counts, PairedVerdict, Verdict
from rotbench.timing.ratios import CONFIDENCE
from rotbench.timing.report import duration
from rotbench.timing.repository import Revision

_CASE_COLUMNS = ("result", "loss", "call", "batch")


def _record(verdict: Verdict) -> dict[str, Any]:
    outcome = {"status": verdict.status, "reason": verdict.reason, "accepted": verdict.accepted}
    return verdict.case._asdict() | {"case": verdict.name} | outcome


def _status(verdict: Verdict) -> Mark:
    word = "pass" if verdict.status == "ok" else verdict.status
    return Mark(word.upper(), "bad") if verdict.failed else Mark(word, "good")


def _case_cells(verdict: Verdict) -> list[Cell]:
    return [_status(verdict), verdict.case.label, verdict.case.call, f"{verdict.case.batch:,}"]


def _reasons(verdicts: Sequence[Verdict]) -> list[Cell]:
    """List the reasons for the verdicts. A reason that several cases of a loss share is given once."""
    lines: dict[object, Cell] = {}
    for verdict in verdicts:
        case, tone = verdict.case, "bad" if verdict.failed else "quiet"
        is_untimed = isinstance(verdict, PairedVerdict) and not verdict.ratio
        if verdict.status in ("slower", "unclear"):
            lines[case] = Mark(f"{case.label}, {case.call}, batch {case.batch:,}: {verdict.reason}", tone)  # type: ignore[arg-type]
        elif verdict.failed or verdict.status == "new" or is_untimed:
            subject = verdict.name if isinstance(verdict, CodeVerdict) else case.label
            line = Mark(f"{subject}: {verdict.reason}", tone)  # type: ignore[arg-type]
            lines.setdefault((case.label, verdict.summary or verdict.reason), line)
        if verdict.accepted:
            lines.setdefault(case.label, f"Accepted for {case.label}: {verdict.accepted}")
    return list(lines.values())


def _document(
    verdicts: Sequence[Verdict], blocks: list[Block], notes: list[Cell], data: dict[str, Any]
) -> Document:
    failed, cases = sum(verdict.failed for verdict in verdicts), counted(len(verdicts), "case")
    ending = Mark(f"FAIL: {failed} of {cases}.", "bad") if failed else Mark(f"PASS: {cases}.", "good")
    notes = [*_reasons(verdicts), *notes]
    blocks = [*blocks, "", *notes, *([""] if notes else []), ending]
    records = [*data["verdicts"], *data.get("gpu_code", ())]
    return Document("gate", blocks, records, {"passed": not failed} | data)


def _baseline_record(verdict: BaselineVerdict) -> dict[str, Any]:
    timed = verdict.status in ("ok", "faster", "slower")
    return _record(verdict) | {
        "baseline_seconds": None if verdict.recorded.absent else verdict.recorded.serial_seconds,
        "seconds": verdict.serial_seconds if timed else None,
        "ratio": verdict.serial_ratio if timed else None,
        "ratio_on_all_threads": verdict.parallel_ratio if timed else None,
        "ratio_of_means": verdict.mean_ratio if timed else None,
        "measurements": verdict.looks,
    }


def _baseline_table(verdicts: list[BaselineVerdict], threshold: float, threads: int) -> Table:
    rows = []
    for verdict in verdicts:
        record = _baseline_record(verdict)
        before, ratio, parallel = record["baseline_seconds"], record["ratio"], record["ratio_on_all_threads"]
        row = [*_case_cells(verdict), duration(before) if before else ""]
        row += [duration(before * ratio), f"{ratio - 1:+.0%}"] if ratio else ["", ""]
        if threads > 1:
            row.append(f"{parallel - 1:+.0%}" if parallel else Mark("cores busy" if ratio else "", "quiet"))
        rows.append(row)
    columns = [*_CASE_COLUMNS, "baseline", "now", "change"]
    title = f"Best time on one thread, corrected for the machine's speed (up to {threshold:+.0%} passes)"
    return Table(title, columns + ([f"on {threads} threads"] if threads > 1 else []), rows, labels=3)


def baseline_document(verdicts: list[BaselineVerdict], threshold: float, where: dict[str, Any]) -> Document:
    table = _baseline_table(verdicts, threshold, where["threads"] if where["device"] == "cpu" else 1)
    notes: list[Cell] = []
    if any(len(verdict.recorded.fingerprint) == 1 for verdict in verdicts):
        notes.append(
            Mark("This baseline holds only 16 of a loss's results. A new one holds thousands.", "quiet")
        )
    data = {"threshold": threshold, **where, "verdicts": list(map(_baseline_record, verdicts))}
    return _document(verdicts, [environment.headline(where), table], notes, data)


def _paired_record(verdict: PairedVerdict) -> dict[str, Any]:
    ratio = verdict.ratio
    return _record(verdict) | {
        "baseline_seconds": ratio and median(verdict.base_seconds),
        "seconds": ratio and median(verdict.base_seconds) * ratio.estimate,
        "ratio": ratio and ratio.estimate,
        "ratio_low": ratio and ratio.low,
        "ratio_high": ratio and ratio.high,
        "measurements": len(verdict.seconds),
    }


def _paired_table(verdicts: list[PairedVerdict], threshold: float) -> Table:
    rows = []
    for verdict in verdicts:
        figures: list[Cell] = ["", "", "", ""]
        if verdict.ratio:
            change, low, high = (f"{round(100 * (ratio - 1)):+}%" for ratio in verdict.ratio)
            record = _paired_record(verdict)
            figures = [
                duration(record["baseline_seconds"]),
                duration(record["seconds"]),
                change,
                f"{low} to {high}",
            ]
        rows.append([*_case_cells(verdict), *figures])
    columns = [*_CASE_COLUMNS, "base", "now", "change", "interval"]
    note = f"A case fails if the whole {CONFIDENCE:.0%} confidence interval is above +{100 * threshold:g}%."
    return Table("Time of one call", columns, rows, note, labels=3)


def _code_record(verdict: CodeVerdict) -> dict[str, Any]:
    sides = {"baseline_": verdict.base_counts, "": verdict.counts}
    return _record(verdict) | {
        prefix + name: counts and getattr(counts, name)
        for prefix, counts in sides.items()
        for name in Counts._fields
    }


def _code_table(verdicts: list[CodeVerdict]) -> Table:
    def cell(verdict: CodeVerdict, index: int) -> str:
        before, now = (f"{x[index]:,}" if x else "none" for x in (verdict.base_counts, verdict.counts))
        return now if before == now else f"{before} → {now}"

    rows: list[list[Cell]] = [
        [_status(verdict), verdict.subject, *(cell(verdict, index) for index in range(len(Counts._fields)))]
        for verdict in verdicts
    ]
    columns = ["result", "kernels of", "instructions", "registers", "bytes spilled"]
    note = "These are counts in the compiled code, and not times. Only a new spill fails."
    return Table(f"GPU code for {TARGET}", columns, rows, note, labels=2)


def paired_document(
    verdicts: list[PairedVerdict],
    code: list[CodeVerdict],
    revision: Revision,
    threshold: float,
    where: dict[str, Any],
) -> Document:
    blocks: list[Block] = [f"{environment.headline(where)}\nThe working tree against {revision}"]
    if verdicts:
        blocks.append(_paired_table(verdicts, threshold))
    if code:
        blocks.append(_code_table(code))
    data = {"threshold": threshold, "base": revision.commit, **where}
    data |= {"verdicts": list(map(_paired_record, verdicts)), "gpu_code": list(map(_code_record, code))}
    return _document([*verdicts, *code], blocks, [], data)


def junit(verdicts: Sequence[Verdict]) -> bytes:
    def legal(text: str) -> str:
        return re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", text)  # XML has no way to write these

    root = ElementTree.Element("testsuites")
    failures = sum(verdict.failed for verdict in verdicts)
    suite = ElementTree.SubElement(
        root, "testsuite", name="rotbench gate", tests=str(len(verdicts)), failures=str(failures), errors="0"
    )
    for verdict in verdicts:
        case = ElementTree.SubElement(suite, "testcase", classname="rotbench.gate", name=legal(verdict.name))
        if verdict.failed:
            ElementTree.SubElement(case, "failure", type=verdict.status, message=legal(verdict.reason))
        else:
            ElementTree.SubElement(case, "system-out").text = legal(verdict.reason)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
