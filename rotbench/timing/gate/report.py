"""The gate's verdicts as a table, and as JUnit XML."""

import re
from typing import Any
from xml.etree import ElementTree

from rotbench.output import environment
from rotbench.output.tables import Cell, Document, Mark, Table
from rotbench.timing.gate.judge import Verdict
from rotbench.timing.report import duration


def _record(verdict: Verdict) -> dict[str, Any]:
    timed = verdict.status not in ("wrong", "missing")
    return verdict.recorded.case._asdict() | {
        "case": verdict.recorded.case.name,
        "status": verdict.status,
        "reason": verdict.reason,
        "baseline_seconds": verdict.recorded.serial_seconds,
        "seconds": verdict.serial_seconds if timed else None,
        "ratio": verdict.serial_ratio if timed else None,
        "ratio_on_all_threads": verdict.parallel_ratio if timed else None,
        "measurements": verdict.looks,
    }


def document(verdicts: list[Verdict], threshold: float, where: dict[str, Any]) -> Document:
    records = list(map(_record, verdicts))
    rows: list[list[Cell]] = []
    for verdict, record in zip(verdicts, records, strict=True):
        status = Mark(verdict.status.upper(), "bad") if verdict.failed else Mark(verdict.status, "good")
        times = [duration(record[key]) if record[key] else "" for key in ("baseline_seconds", "seconds")]
        changes = [
            f"{record[key] - 1:+.0%}" if record[key] else "" for key in ("ratio", "ratio_on_all_threads")
        ]
        rows.append([verdict.recorded.case.name, status, verdict.reason, *times, *changes])
    note = "Times are the best on one thread. Changes are relative to a calibration timed in the same rounds."
    table = Table(
        "Against the baseline",
        ["case", "verdict", "reason", "was", "now", "change", "all threads"],
        rows,
        note,
        labels=3,
    )
    failed = sum(verdict.failed for verdict in verdicts)
    ending = (
        Mark(f"\nFAIL: {failed} of {len(verdicts)} cases.", "bad")
        if failed
        else Mark(f"\nPASS: {len(verdicts)} cases.", "good")
    )
    data = {"passed": not failed, "threshold": threshold, **where, "verdicts": records}
    return Document("gate", [environment.headline(where), table, ending], records, data)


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
