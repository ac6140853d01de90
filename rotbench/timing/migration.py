"""Bringing the JSON of a baseline from an earlier release up to date. No other module knows those layouts."""

from typing import Any

import numpy as np

from rotbench.boxes.families import Pairs
from rotbench.checks import rule
from rotbench.checks.evaluate import Batch, Outcome
from rotbench.losses import process
from rotbench.timing.fingerprint import packed_rows
from rotbench.timing.precheck import TOLERANCE


def _first_fingerprint(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 saved up to 16 ordinary pairs as lists, with no allowed errors."""
    count = len(saved["value"])
    arrays = {name: np.array(saved[name], float) for name in {"pred", "target", "value", *saved}}
    for name, numbers in arrays.items():
        if numbers.shape != ((count,) if name == "value" else (count, 5)):
            raise ValueError(f"a fingerprint's {name} has the wrong shape")
    pairs = Pairs(arrays["pred"].astype("float32"), arrays["target"].astype("float32"))
    batch, outcome = Batch.of(*pairs), Outcome(arrays["value"], arrays.get("gradient"))
    return {
        "name": f"the {count} recorded pairs",
        "call": "gradient" if "gradient" in saved else "forward",
        "batch": count,
        "mean": "nan",
        "has_gradient": "gradient" in saved,
        "dead_rows_move": False,
        "rows": packed_rows(
            pairs, outcome, rule.allowances(outcome, batch, TOLERANCE, rule.Typical.of(outcome, batch))
        ),
    }


def _migrate_recording(recording: dict[str, Any]) -> None:
    """Version 0.2.0 watched only the generators. What a baseline did not watch cannot be shown to be new."""
    unchanged = [] if recording.get("moves_generator", True) else [process.GENERATORS]
    recording.setdefault("global_changes", [name for name in process.NAMES if name not in unchanged])


def migrate(data: dict[str, Any]) -> None:
    """Fill in, in place, what earlier releases did not write."""
    data.setdefault("boxes", {}).setdefault("rules", 1)  # the rules by which its annotations were read
    for row in data["untimed"]:
        row.setdefault("display_name", "")
    for entry in data["benchmarks"]:
        entry["params"].setdefault("display_name", "")
        extra = entry["extra_info"]
        extra.setdefault("relative_mean", None)
        extra.setdefault("passes_weights", False)
        if isinstance(extra.get("fingerprint"), dict):
            extra["fingerprint"] = [_first_fingerprint(extra["fingerprint"])]
        for recording in extra.get("fingerprint") or ():
            _migrate_recording(recording)
