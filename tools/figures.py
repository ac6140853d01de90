"""Rewrite the manual's tables from results/.

A page marks the place of one with the lines `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import csv
import json
import re
from pathlib import Path
from typing import Any

from rotbench.comparison import table
from rotbench.output.formats import markdown_table
from rotbench.timing.report import duration, provider_name
from rotbench.timing.workload import OURS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.S)
# The README's rows: their words, their file in results/, and their case in it.
_HEADLINES = [
    ("`eel`, 2,048 pairs, `tsize` 50", "headline-eel", "eel", "gradient"),
    ("`kld`, 16,384 pairs", "headline-kld", "kld", "gradient"),
    ("A [fused](examples/fused_loss.py) loss, 16,384 pairs", "headline-fused", "", "gradient"),
    ("2,000 × 2,000 exact IoUs, scattered", "headline-geometry", "scattered", "pairwise"),
    ("Rotated NMS, 2,000 clustered boxes", "headline-geometry", "clustered", "nms"),
]
_SHOWN_BY_VERIFY = ("eel", "modulated_5p", "smooth_l1", "skew_iou", "kld")


def _text(name: str) -> str:
    return (ROOT / "results" / name).read_text(encoding="utf-8")


def _json(name: str) -> Any:
    return json.loads(_text(f"{name}.json"))


def _factor(ratio: float) -> str:
    return f"{ratio:,.{1 if ratio < 10 else 0}f}×"


def _headline(words: str, file: str, loss: str, call: str) -> str:
    rows = [
        row
        for row in csv.DictReader(_text(f"{file}.csv").splitlines())
        if loss in (row["loss"], "") and row["call"] == call and row["status"] in ("ok", "differs")
    ]
    (ours,) = (row for row in rows if row["provider"] == OURS)
    others = [
        f"{provider_name(row['provider'])} {_factor(float(row['time_over_ours']))}"
        + ("\\*" if row["status"] == "differs" else "")
        for row in rows
        if not row["provider"].startswith(OURS)
    ]
    return (
        f"| {words} | [{duration(float(ours['median_seconds']))}](results/{file}.md) | {', '.join(others)} |"
    )


def speed() -> str:
    rows = [_headline(*row) for row in _HEADLINES]
    (machine,) = {_text(f"{file}.md").splitlines()[2].rstrip("\\") for _, file, _, _ in _HEADLINES}
    note = f"Measured by `make results` on an {machine}. A loss's time is for its value and gradient. "
    note += "The figures in a row come from one run."
    if any("\\*" in row for row in rows):
        note += " \\* It gives a different result."
    return "\n".join(["| Work | Time | Faster than |", "| --- | ---: | --- |", *rows, "", note])


def step() -> str:
    return _text("training-step.md").strip()


def verify() -> str:
    """The first table of its report, for a few losses, and its verdict."""
    text = _text("verify.md")
    head, rule, *rows = re.findall(r"(?:^\|.*\n)+", text, flags=re.M)[0].splitlines()
    shown = [row for row in rows if row.split("|")[1].strip() in _SHOWN_BY_VERIFY]
    return "\n".join(
        [head, rule, *shown, "", *re.findall(r"^(?:\*\*)?(?:PASS|FAIL)[^\\\n]*", text, flags=re.M)[-1:]]
    )


def choosing() -> str:
    results = {name: _json(name) for name in ("verify", "fit", "speed")}
    losses = [found["loss"] for found in results["verify"]["behaviour"]]
    return markdown_table(table.table(table.rows(losses, **results)))


def training() -> str:
    """The losses' AP, without the times, and the papers' claims."""
    losses, claims = re.findall(r"(?:^\|.*\n)+", _text("train-ssdd.md"), flags=re.M)
    rows = [line.split("|") for line in losses.splitlines()]
    return "\n".join([*("|".join([*row[:2], *row[3:6], ""]) for row in rows), "", claims.strip()])


def refreshed(page: Path) -> str:
    tables = {"step": step, "speed": speed, "verify": verify, "choosing": choosing, "training": training}
    return _BLOCK.sub(lambda found: f"{found[1]}{tables[found[2]]()}\n{found[3]}", page.read_text("utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page), encoding="utf-8")
