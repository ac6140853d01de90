"""The gate's verdicts as a table, and as JUnit XML."""

import re
from typing import Any
from xml.etree import ElementTree

from rotbench.output import environment
from rotbench.output.tables import Block, Cell, Document, Mark, Table
from rotbench.output.wording import counted
from rotbench.timing.gate.judge import Verdict
from rotbench.timing.report import duration


def _record(verdict: Verdict) -> dict[str, Any]:
    timed = verdict.status in ("ok", "faster", "slower")
    return verdict.recorded.case._asdict() | {
        "case": verdict.recorded.case.name,
        "status": verdict.status,
        "reason": verdict.reason,
        "accepted": verdict.accepted,
        "baseline_seconds": None if verdict.recorded.absent else verdict.recorded.serial_seconds,
        "seconds": verdict.serial_seconds if timed else None,
        "ratio": verdict.serial_ratio if timed else None,
        "ratio_on_all_threads": verdict.parallel_ratio if timed else None,
        "ratio_of_means": verdict.mean_ratio if timed else None,
        "measurements": verdict.looks,
    }


def _table(verdicts: list[Verdict], threshold: float, threads: int) -> Table:
    rows: list[list[Cell]] = []
    for verdict in verdicts:
        case, record = verdict.recorded.case, _record(verdict)
        word = "pass" if verdict.status == "ok" else verdict.status
        status = Mark(word.upper(), "bad") if verdict.failed else Mark(word, "good")
        before, ratio, parallel = (
            record[key] for key in ("baseline_seconds", "ratio", "ratio_on_all_threads")
        )
        row: list[Cell] = [
            status,
            case.label,
            case.call,
            f"{case.batch:,}",
            duration(before) if before else "",
        ]
        row += [duration(before * ratio), f"{ratio - 1:+.0%}"] if ratio else ["", ""]
        if threads > 1:
            row.append(f"{parallel - 1:+.0%}" if parallel else Mark("cores busy" if ratio else "", "quiet"))
        rows.append(row)
    columns = ["result", "loss", "call", "batch", "baseline", "now", "change"]
    title = f"Best time on one thread, corrected for the machine's speed (up to {threshold:+.0%} passes)"
    return Table(title, columns + ([f"on {threads} threads"] if threads > 1 else []), rows, labels=3)


def _reasons(verdicts: list[Verdict]) -> list[Cell]:
    """Where several cases of a loss went wrong, the first tells of all."""
    lines: dict[object, Cell] = {}
    for verdict in verdicts:
        case = verdict.recorded.case
        if verdict.status == "slower":
            lines[case] = Mark(f"{case.label}, {case.call}, batch {case.batch:,}: {verdict.reason}", "bad")
        elif verdict.failed or verdict.status == "new":
            line = Mark(f"{case.label}: {verdict.reason}", "bad" if verdict.failed else "quiet")
            lines.setdefault((case.label, verdict.summary or verdict.reason), line)
        if verdict.accepted:
            lines.setdefault(case.label, f"Accepted for {case.label}: {verdict.accepted}")
    if any(len(verdict.recorded.fingerprint) == 1 for verdict in verdicts):
        lines["old"] = Mark(
            "This baseline holds only 16 of a loss's results. A new one holds thousands.", "quiet"
        )
    return list(lines.values())


def document(verdicts: list[Verdict], threshold: float, where: dict[str, Any]) -> Document:
    records = list(map(_record, verdicts))
    table = _table(verdicts, threshold, where["threads"] if where["device"] == "cpu" else 1)
    failed, cases = sum(verdict.failed for verdict in verdicts), counted(len(verdicts), "case")
    ending = Mark(f"FAIL: {failed} of {cases}.", "bad") if failed else Mark(f"PASS: {cases}.", "good")
    data = {"passed": not failed, "threshold": threshold, **where, "verdicts": records}
    reasons = _reasons(verdicts)
    blocks: list[Block] = [
        environment.headline(where),
        table,
        "",
        *reasons,
        *([""] if reasons else []),
        ending,
    ]
    return Document("gate", blocks, records, data)


def junit(verdicts: list[Verdict]) -> bytes:
    def legal(text: str) -> str:
        return re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", text)  # XML has no way to write these

    root = ElementTree.Element("testsuites")
    failures = sum(verdict.failed for verdict in verdicts)
    suite = ElementTree.SubElement(
        root, "testsuite", name="rotbench gate", tests=str(len(verdicts)), failures=str(failures), errors="0"
    )
    for verdict in verdicts:
        case = ElementTree.SubElement(
            suite, "testcase", classname="rotbench.gate", name=legal(verdict.recorded.case.name)
        )
        if verdict.failed:
            ElementTree.SubElement(case, "failure", type=verdict.status, message=legal(verdict.reason))
        else:
            ElementTree.SubElement(case, "system-out").text = legal(verdict.reason)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
