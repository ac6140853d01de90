"""Bring the files of earlier releases up to date as they are read. No other module knows their layouts.

Each `migrate_` function fills in, in place, what an earlier release did not write.
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rotbench.checks import rule
from rotbench.checks.evaluate import Batch, Outcome
from rotbench.losses import process
from rotbench.losses.weighted import split_weight

_FIRST_RULES = 1  # Releases 0.1.0 and 0.2.0 read annotations by these rules, and did not record the number.


def _first_fingerprint(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert a recording of version 0.1.0, which saved up to 16 ordinary pairs and no allowed errors."""
    count = len(saved["value"])
    arrays = {name: np.array(saved[name], float) for name in {"pred", "target", "value", *saved}}
    for name, numbers in arrays.items():
        if numbers.shape != ((count,) if name == "value" else (count, 5)):
            raise ValueError(f"a fingerprint's {name} has the wrong shape")
    batch = Batch.of(arrays["pred"], arrays["target"]).astype("float32")
    outcome = Outcome(arrays["value"], arrays.get("gradient"))
    allowed = rule.allowances(outcome, batch, rule.TOLERANCES["float32"], rule.Typical.of(outcome, batch))
    columns = [batch.pred, batch.target, outcome.value, arrays.get("gradient", np.zeros((count, 5))), allowed]
    return {
        "name": f"the {count} recorded pairs",
        "call": "gradient" if "gradient" in saved else "forward",
        "batch": count,
        "mean": "nan",
        "has_gradient": "gradient" in saved,
        "dead_rows_move": False,
        "rows": base64.b64encode(np.column_stack(columns).astype("<f4").tobytes()).decode(),
    }


def _migrate_recording(recording: dict[str, Any]) -> None:
    """Convert a recording of version 0.2.0, which watched only the random generators.

    A change of any other global state cannot be shown to be new, so it is allowed.
    """
    unchanged = [] if recording.get("moves_generator", True) else [process.GENERATORS]
    recording.setdefault("global_changes", [name for name in process.NAMES if name not in unchanged])


def migrate_baseline(data: dict[str, Any]) -> None:
    """Migrate the JSON of `rotbench speed`."""
    data.setdefault("boxes", {}).setdefault("rules", _FIRST_RULES)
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


def migrate_fit(data: dict[str, Any]) -> None:
    """Migrate the JSON of `rotbench fit`. Earlier releases used one learning rate for every figure.

    They did not record how often each case occurs in the user's boxes, so aerial labels give the weights.
    """
    from rotbench.fitting.cases import AERIAL_SHARES
    from rotbench.fitting.run import TUNED

    for entry in (entry for entry in data["losses"] if "weighted" not in entry):
        cases, rate = entry["cases"], entry["step_size"]
        for figures in (entry["overall"], *cases.values()):
            figures.update({f"{name}_lr": rate for name in TUNED})
        present = {case: share for case, share in AERIAL_SHARES.items() if case in cases}
        shares = {case: share / sum(present.values()) for case, share in present.items()}
        mean = sum(share * cases[case]["mean_iou"] for case, share in shares.items())
        entry["weighted"] = {"mean_iou": mean, "mean_iou_std": None, "mean_iou_lr": rate, "shares": shares}


def migrate_experiment(record: dict[str, Any]) -> None:
    """Migrate the experiment.json of a `train` folder."""
    for key, default in (("in_words", ""), ("notes", []), ("rules", _FIRST_RULES)):
        record.setdefault(key, default)


def migrate_run(record: dict[str, Any], read_checkpoint: Callable[[], Mapping[str, Any]]) -> None:
    """Migrate a run.json. Version 0.1.0 kept the loss, the seed and the head only in the checkpoint."""
    if missing := {"loss", "seed", "head"} - record.keys():
        checkpoint = read_checkpoint()
        record.update({key: checkpoint[key] for key in missing})
    for key, default in (("sources", {}), ("packages", {}), ("restarted", False)):
        record.setdefault(key, default)


def migrate_checkpoint(state: dict[str, Any]) -> None:
    """Migrate a checkpoint.pt. Earlier releases did not look for state that they could not save."""
    state.setdefault("loss_unsaved", [])


def rename_loss_folders(root: Path, name: str, shorter_names: Mapping[str, Sequence[Path]]) -> None:
    """Give `name` to the folders that an earlier release made for the same loss, with any weight.

    Args:
        root: The folder of the experiment.
        name: The name of the loss's folder, which is a digest of everything that defines the loss.
        shorter_names: Names that are digests of less, each with the files that it does not cover. Version
            0.1.0 left out the files that a loss imports, and 0.2.0 the versions of packages. A folder keeps
            its old name if one of those files was edited after its checkpoints were saved.
    """
    for old_name, uncovered in shorter_names.items():
        for old in [path for path in root.iterdir() if split_weight(path.name)[0] == old_name]:
            new = old.with_name(name + old.name.removeprefix(old_name))
            saved = [path.stat().st_mtime for path in old.glob("seed*/checkpoint.pt")]
            unedited = saved and all(path.stat().st_mtime < min(saved) for path in uncovered)
            if unedited and not new.exists():
                old.rename(new)
