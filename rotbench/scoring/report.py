"""Scores as a report."""

from statistics import fmean
from typing import Any

from rotbench.output.tables import Document, Table
from rotbench.output.wording import counted, some_of
from rotbench.scoring.files import Task1
from rotbench.scoring.precision import Scores

_COUNTS = ("labels", "difficult", "detections")
_FIGURES = {"ap50": "AP50", "ap75": "AP75", "ap50_95": "AP50:95"}


def _figures(ap: dict[float, float]) -> dict[str, Any]:
    return dict(zip(_FIGURES, (ap[0.5], ap[0.75], fmean(ap.values())) if ap else (None,) * 3, strict=True))


def document(scores: Scores, task: Task1) -> Document:
    classes: dict[str, dict[str, Any]] = {
        str(name): {key: getattr(result, key) for key in _COUNTS} | _figures(result.ap)
        for name, result in scores.classes.items()
    }
    totals = {key: sum(record[key] for record in classes.values()) for key in _COUNTS}
    records = [{"class": name} | record for name, record in classes.items()]
    records.append({"class": "mAP"} | totals | _figures(scores.mean_ap))
    rows = [
        [
            record["class"],
            *(f"{record[key]:,}" for key in _COUNTS),
            *("-" if record[key] is None else f"{record[key]:.4f}" for key in _FIGURES),
        ]
        for record in records
    ]
    skipped = [str(path) for path in task.skipped_files]
    notes = {
        "No detections, so counted as 0": [
            name for name, r in classes.items() if r["labels"] and not r["detections"]
        ],
        "No label to find, so left out of mAP": [name for name, r in classes.items() if not r["labels"]],
        f"Skipped {counted(len(skipped), 'other file')}": skipped,
    }
    sentences = [f"{what}: {some_of(names)}." for what, names in notes.items() if names] + task.notes
    if totals["detections"] and not scores.map50:
        sentences.append(
            "No detection hit a label: check that both use the same pixels and the same classes."
        )
    table = Table(
        title=f"Average precision ({scores.form}) on {counted(task.images, 'image')}",
        columns=["class", *_COUNTS, *_FIGURES.values()],
        rows=rows,
        note="\n".join(sentences),
    )
    data = {
        "form": scores.form,
        "map50": scores.map50,
        "map75": scores.map75,
        "map50_95": scores.map50_95,
        "map_by_iou": scores.mean_ap,
        "images": task.images,
        **totals,
        "classes": {
            str(name): classes[str(name)] | {"ap_by_iou": r.ap} for name, r in scores.classes.items()
        },
        "skipped_files": skipped,
        "notes": task.notes,
    }
    return Document("score", [table], records, data)
