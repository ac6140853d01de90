"""Average precision from arrays in memory."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rotbench.annotations.records import Floats, check_range
from rotbench.annotations.task1 import Detections, Labels
from rotbench.errors import InputError, unknown
from rotbench.output.progress import Progress, silent
from rotbench.scoring.matching import Indices, best_labels
from rotref.corners import box_corners

THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
FORMS = ("11-point", "area")
# As DOTA's script computes them. The fourth is 0.30000000000000004, which a recall of exactly 0.3 misses.
_RECALLS = np.arange(0, 1.1, 0.1)
_TIE = 1e-9  # an IoU must exceed the threshold, and rounding must not decide one that equals it


@dataclass(frozen=True)
class ClassScore:
    labels: int  # those that are not difficult
    difficult: int
    detections: int
    ap: dict[float, float]  # by IoU threshold; empty where there is no label to find


@dataclass(frozen=True)
class Scores:
    form: str
    classes: dict[int | str, ClassScore]
    mean_ap: dict[float, float]  # by IoU threshold, over the classes that have an AP

    @property
    def map50(self) -> float:
        return self.mean_ap[0.5]

    @property
    def map75(self) -> float:
        return self.mean_ap[0.75]

    @property
    def map50_95(self) -> float:
        return fmean(self.mean_ap.values())


def _quads(boxes: ArrayLike, name: str) -> Floats:
    values = np.asarray(boxes, np.float64)
    if values.size == 0 or values.shape[1:] == (4, 2):
        values = values.reshape(-1, 8)
    if values.shape[1:] not in ((5,), (8,)):
        raise InputError(f"{name} has shape {values.shape}; expected (N, 5), (N, 8) or (N, 4, 2)")
    check_range(values, lambda row: f"{name}[{row}]")
    return values if values.shape[1] == 8 else box_corners(values).reshape(-1, 8)


def _column(values: ArrayLike, name: str, rows: int) -> np.ndarray:
    column = np.asarray(values)
    if column.shape != (rows,):
        raise InputError(f"{name} has shape {column.shape}; expected one value for each of the {rows} boxes")
    return column


def _numbered(
    found: ArrayLike, true: ArrayLike, name: str, rows: tuple[int, int]
) -> tuple[list, Indices, Indices]:
    """The distinct values in order, and both columns as indices into them."""
    columns = (
        _column(found, f"detections.{name}", rows[0]).tolist(),
        _column(true, f"labels.{name}", rows[1]).tolist(),
    )
    try:
        distinct = sorted({*columns[1]} | {*columns[0]})
    except TypeError:
        raise InputError(f"the {name} of detections and labels must be all numbers or all names") from None
    index = {value: i for i, value in enumerate(distinct)}
    first, second = (np.fromiter(map(index.__getitem__, column), np.intp) for column in columns)
    return distinct, first, second


def _average_precision(
    label: Indices, matched: NDArray[np.bool_], difficult: NDArray[np.bool_], form: str
) -> float:
    """`label` and `matched` are by falling score. A match with a difficult label counts neither way."""
    counted = np.ones(len(label), bool)
    counted[matched] = ~difficult[label[matched]]
    claims = np.flatnonzero(matched & counted)
    hits = np.sort(claims[np.unique(label[claims], return_index=True)[1]])  # later claims are duplicates
    found, wanted = np.arange(1, len(hits) + 1), np.count_nonzero(~difficult)
    # Precision peaks at hits, so the other ranks need no look.
    precision = np.maximum.accumulate((found / np.cumsum(counted)[hits])[::-1])[::-1]
    if form == "area":
        return float(precision.sum() / wanted)
    return float(np.append(precision, 0)[np.searchsorted(found / wanted, _RECALLS)].mean())


def _rows_by_class(classes: Indices, count: int) -> list[Indices]:
    order = np.argsort(classes, kind="stable")
    return np.split(order, np.searchsorted(classes[order], np.arange(1, count)))


def score(
    detections: Detections, labels: Labels, form: str = "11-point", progress: Progress = silent
) -> Scores:
    """AP for each class at each of THRESHOLDS."""
    if form not in FORMS:
        raise unknown("form", form, FORMS)
    quads, label_quads = _quads(detections.boxes, "detections.boxes"), _quads(labels.boxes, "labels.boxes")
    rows = len(quads), len(label_quads)
    confidence = _column(detections.scores, "detections.scores", rows[0]).astype(np.float64)
    check_range(confidence, lambda row: f"detections.scores[{row}]")
    flags = np.zeros(rows[1]) if labels.difficult is None else labels.difficult
    difficult = _column(flags, "labels.difficult", rows[1]).astype(np.float64) != 0
    if difficult.all():
        raise InputError("there is nothing to find: no label, or only difficult ones")
    _, images, label_images = _numbered(detections.images, labels.images, "images", rows)
    names, classes, label_classes = _numbered(detections.classes, labels.classes, "classes", rows)

    scored, done = {}, 0
    for name, found, true in zip(
        names,
        _rows_by_class(classes, len(names)),
        _rows_by_class(label_classes, len(names)),
        strict=True,
    ):
        ap, wanted = {}, int(np.count_nonzero(~difficult[true]))
        if wanted:
            # Unstable on purpose: DOTA's script makes this very call, and the order of ties moves AP.
            found = found[np.argsort(-confidence[found])]
            label, iou, start = np.zeros(len(found), np.intp), np.zeros(len(found)), 0
            for batch in best_labels(
                quads[found], images[found], label_quads[true], label_images[true], THRESHOLDS[0]
            ):
                stop = start + len(batch[0])
                label[start:stop], iou[start:stop] = batch
                start = stop
                progress(str(name), done + stop, rows[0])
            ap = {t: _average_precision(label, iou > t + _TIE, difficult[true], form) for t in THRESHOLDS}
        scored[name] = ClassScore(wanted, len(true) - wanted, len(found), ap)
        done += len(found)
    mean_ap = {t: fmean(result.ap[t] for result in scored.values() if result.ap) for t in THRESHOLDS}
    return Scores(form, scored, mean_ap)
