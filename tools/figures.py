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
    ("`eel`, 512 pairs", "headline-eel", "eel", "gradient", 512),
    ("`eel`, 8,192 pairs", "headline-eel", "eel", "gradient", 8192),
    ("`kld`, 512 pairs", "headline-kld", "kld", "gradient", 512),
    ("`kld`, 16,384 pairs", "headline-kld", "kld", "gradient", 16384),
    ("`kld`, 262,144 pairs", "headline-kld", "kld", "gradient", 262144),
    ("A [fused](examples/fused_loss.py) loss, 512 pairs", "headline-fused", "", "gradient", 512),
    ("The same, 16,384 pairs", "headline-fused", "", "gradient", 16384),
    ("IoU matrix, 2,000 × 2,000 boxes", "headline-geometry", "scattered", "pairwise", 2000),
    ("NMS, 100 boxes", "headline-geometry", "clustered", "nms", 100),
    ("NMS, 2,000 boxes", "headline-geometry", "clustered", "nms", 2000),
]


def _text(name: str) -> str:
    return (ROOT / "results" / name).read_text(encoding="utf-8")


def _json(name: str) -> Any:
    return json.loads(_text(f"{name}.json"))


def _headline(words: str, file: str, loss: str, call: str, batch: int) -> str:
    """Return a row that compares one case with the fastest alternative that was timed."""
    rows = [
        row
        for row in csv.DictReader(_text(f"{file}.csv").splitlines())
        if loss in (row["loss"], "")
        and (row["call"], int(row["batch"])) == (call, batch)
        and row["status"] in ("ok", "differs")
    ]
    (own,) = (row for row in rows if row["provider"] == OURS)
    others = [row for row in rows if not row["provider"].startswith(OURS)]
    fastest = min(others, key=lambda row: float(row["time_over_ours"]))
    ratio = float(fastest["time_over_ours"])
    verdict = f"{ratio:.1f}× faster" if ratio >= 1 else f"{1 / ratio:.1f}× slower"
    time = f"[{duration(float(own['median_seconds']))}](results/{file}.md)"
    return f"| {words} | {time} | {provider_name(fastest['provider'])} | {verdict} |"


def speed() -> str:
    rows = [_headline(*row) for row in _HEADLINES]
    (machine,) = {_text(f"{row[1]}.md").splitlines()[2].rstrip("\\") for row in _HEADLINES}
    note = f"Measured by `make results` on an {machine}. A loss's time is for its value and gradient."
    head = ["| Work | Time | Fastest alternative | rotloss is |", "| --- | ---: | --- | ---: |"]
    return "\n".join([*head, *rows, "", note])


def choosing() -> str:
    results = {name: _json(name) for name in ("verify", "fit", "speed")}
    losses = [found["loss"] for found in results["verify"]["behaviour"]]
    return markdown_table(table.table(table.rows(losses, **results)))


def refreshed(page: Path) -> str:
    tables = {"speed": speed, "choosing": choosing}
    return _BLOCK.sub(lambda found: f"{found[1]}{tables[found[2]]()}\n{found[3]}", page.read_text("utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page), encoding="utf-8")
