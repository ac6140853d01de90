"""Turn scores into the report of `rotbench score`."""

from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np

from rotbench.annotations.records import is_ignore_class
from rotbench.output.tables import Document, Table
from rotbench.output.wording import counted, some_of
from rotbench.scoring.files import Task1
from rotbench.scoring.precision import Scores
from rotbench.scoring.protocols import PROTOCOLS, Protocol
from rotbench.scoring.rectangles import has_opencv

_COUNTS = ("labels", "difficult", "detections")
_FIGURES = {"ap50": "AP50", "ap75": "AP75", "ap50_95": "AP50:95"}


def _figures(ap: dict[float, float]) -> dict[str, Any]:
    return dict(zip(_FIGURES, (ap[0.5], ap[0.75], fmean(ap.values())) if ap else (None,) * 3, strict=True))


def document(scores: Scores, task: Task1, protocol: Protocol = PROTOCOLS["dota"]) -> Document:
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
    unlabelled = [name for name, record in classes.items() if not record["labels"]]
    notes = {
        "No detections, so counted as 0": [
            name for name, r in classes.items() if r["labels"] and not r["detections"]
        ],
        "No label to find, so left out of mAP": [name for name in unlabelled if not is_ignore_class(name)],
        "Regions that are ignored for every class": [name for name in unlabelled if is_ignore_class(name)],
        f"Skipped {counted(len(skipped), 'other file')}": skipped,
    }
    sentences = [f"{what}: {some_of(names)}." for what, names in notes.items() if names] + task.notes
    if protocol.rectangles and not has_opencv():
        sentences.append(
            "OpenCV is not installed, so a label that has two least-area rectangles may get another one"
            " than in MMRotate; install opencv-python-headless to get the same."
        )
    if dropped := len(np.asarray(task.detections.scores)) - totals["detections"]:
        sentences.append(
            f"Kept the best {protocol.max_detections:,} detections per image and class, which left out"
            f" {dropped:,}; --max-detections sets that limit."
        )
    if totals["detections"] and not scores.map50:
        sentences.append(
            "No detection matches a label: check that both use the same pixels and the same classes."
        )
    rules = scores.form if protocol.name == "dota" else f"{scores.form}, {protocol.name} protocol"
    table = Table(
        title=f"Average precision ({rules}) on {counted(task.images, 'image')}",
        columns=["class", *_COUNTS, *_FIGURES.values()],
        rows=rows,
        note="\n".join(sentences),
    )
    data = {
        "form": scores.form,
        "protocol": asdict(protocol) | {"form": scores.form},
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
