"""Rewrite the table of docs/choosing.md from the results of verify, speed and fit."""

import json
import re
from pathlib import Path

from rotbench.output.formats import markdown_table
from rotbench.output.tables import Table
from rotbench.timing.workloads import OURS

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "choosing.md"


def table() -> Table:
    verify, speed, fit = (
        json.loads((ROOT / "results" / f"{name}.json").read_bytes()) for name in ("verify", "speed", "fit")
    )
    timed = [entry["extra_info"] for entry in speed["benchmarks"]]
    largest = [row for row in sorted(timed, key=lambda row: row["batch"]) if row["provider"] == OURS]
    rates = {row["loss"]: row["pairs_per_second"] for row in largest}
    fitted = {found["loss"]: found for found in fit["losses"]}
    rows = []
    for found in sorted(verify["behaviour"], key=lambda found: found["figures"]["spread"]):
        loss, traits, figures = found["loss"], found["traits"], found["figures"]
        jumps = "no" if traits["smooth"] else "in gradient"
        row = [loss, jumps if traits["continuous"] else f"by {figures['jump']:.1f}"]
        row += ["no" if traits["squares"] else "yes", "yes" if traits["pulls"] else "no"]
        row += [f"{figures['rank_correlation']:.3f}", f"{figures['spread']:.3f}"]
        row += [
            f"{part['mean_iou']:.3f}" for part in (fitted[loss]["cases"]["ordinary"], fitted[loss]["overall"])
        ]
        rows.append([*row, f"{1e9 / rates[loss]:.3g} ns"])
    columns = ["loss", "jumps", "ignores a square's angle", "pulls disjoint boxes", "rank", "spread"]
    return Table("", [*columns, "fit, ordinary", "fit, all", "cost a pair"], rows, labels=4)


def page() -> str:
    text = PAGE.read_text(encoding="utf-8")
    return re.sub(
        r"(?<=<!-- table -->\n).*(?=<!-- end -->)", lambda _: markdown_table(table()) + "\n", text, flags=re.S
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
