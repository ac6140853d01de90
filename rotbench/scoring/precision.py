"""Average precision from arrays in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rotbench.annotations.records import Floats, check_range
from rotbench.errors import InputError, unknown
from rotbench.output.progress import Progress, silent
from rotbench.scoring.candidates import Indices
from rotbench.scoring.matching import best_labels

THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
FORMS = ("11-point", "area")
# As DOTA's script computes them. The fourth is 0.30000000000000004, which a recall of exactly 0.3 misses.
_RECALLS = np.arange(0, 1.1, 0.1)
_TIE = 1e-9  # an IoU must exceed the threshold, and rounding must not decide one that equals it


class Detections(NamedTuple):
    """Images and classes are integers or names. Boxes are (N, 5), or corners as (N, 8) or (N, 4, 2)."""

    images: ArrayLike
    classes: ArrayLike
    boxes: ArrayLike
    scores: ArrayLike


class Labels(NamedTuple):
    images: ArrayLike
    classes: ArrayLike
    boxes: ArrayLike
    difficult: ArrayLike | None = None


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


def _boxes(boxes: ArrayLike, name: str) -> Floats:
    values = np.asarray(boxes, np.float64)
    if values.size == 0 or values.shape[1:] == (4, 2):
        values = values.reshape(-1, 8)
    if values.shape[1:] not in ((5,), (8,)):
        raise InputError(f"{name} has shape {values.shape}; expected (N, 5), (N, 8) or (N, 4, 2)")
    check_range(values, lambda row: f"{name}[{row}]")
    return values


def _column(values: ArrayLike, name: str, rows: int) -> np.ndarray:
    column = np.asarray(values)
    if column.shape != (rows,):
        raise InputError(f"{name} has shape {column.shape}; expected one value for each of the {rows} boxes")
    return column


def _numbered(found: np.ndarray, true: np.ndarray, name: str) -> tuple[list, Indices, Indices]:
    """The distinct values in order, and both columns as indices into them."""
    if found.dtype.kind == true.dtype.kind == "i":
        both = np.concatenate([found, true], dtype=np.int64)
        if int(both.max()) - (least := int(both.min())) < 4 * len(both):  # a table is faster than a sort
            both -= least
            used = np.bincount(both) > 0
            distinct, indices = np.flatnonzero(used) + least, (np.cumsum(used) - 1)[both]
        else:
            distinct, indices = np.unique(both, return_inverse=True)
        return distinct.tolist(), indices[: len(found)], indices[len(found) :]
    # Equal names mostly lie side by side, so only the first of each run goes through Python.
    runs = [np.flatnonzero(np.append(len(x) > 0, x[1:] != x[:-1])) for x in (found, true)]
    heads = [column[starts].tolist() for column, starts in zip((found, true), runs, strict=True)]
    try:
        ordered = sorted({*heads[1]} | {*heads[0]})
    except TypeError:
        raise InputError(f"the {name} of detections and labels must be all numbers or all names") from None
    index = {value: i for i, value in enumerate(ordered)}
    first, second = (
        np.fromiter(map(index.__getitem__, values), np.intp).repeat(np.diff(starts, append=len(column)))
        for values, starts, column in zip(heads, runs, (found, true), strict=True)
    )
    return ordered, first, second


def _named(classes: list, names: Sequence[str]) -> list[str]:
    if unnamed := [number for number in classes if number not in range(len(names))]:
        raise InputError(f"class {unnamed[0]!r} is no index into the {len(names)} names")
    named = [names[int(number)] for number in classes]
    if len(set(named)) < len(named):
        raise InputError(f"two classes have the name {max(named, key=named.count)!r}")
    return named


def _counts_from(sorted_scores: Floats, least: Floats) -> Indices:
    """How many of the scores are at least each of `least`."""
    return len(sorted_scores) - np.searchsorted(sorted_scores, least)


def _average_precisions(scores: Floats, hits: Floats, ignored: list[Floats], form: str) -> Floats:
    """One class's AP at each threshold, with one point of the curve for each distinct score.

    For each threshold, `hits` has the score at which each label is found, or −∞, and `ignored` has the
    scores of the detections that match a difficult label. Precision peaks at hits, so no other point counts.
    """
    hits, wanted = np.sort(hits), hits.shape[1]
    found = np.arange(wanted, 0, -1)  # of hits with one score, the first here has the count of them all
    counted = _counts_from(np.sort(scores), hits)
    for row, skipped in enumerate(ignored):
        counted[row] -= _counts_from(np.sort(skipped), hits[row])
    precision = np.divide(found, counted, out=np.zeros(hits.shape), where=hits > -np.inf)
    envelope = np.maximum.accumulate(precision, axis=1)[:, ::-1]
    if form == "area":
        return envelope.sum(1) / wanted
    return envelope[:, np.searchsorted(found[::-1] / wanted, _RECALLS)].mean(1)


def _rows_by_class(classes: Indices, count: int) -> list[Indices]:
    order = np.argsort(classes.astype(np.min_scalar_type(count)), kind="stable")  # a radix sort
    return np.split(order, np.bincount(classes, minlength=count).cumsum()[:-1])


class _ClassMatches(NamedTuple):
    images: Indices  # of each detection, like the next two
    scores: Floats
    excused: Indices  # at so many thresholds it matches a difficult label
    label_images: Indices  # of each label that is not difficult
    hits: Floats  # (thresholds, those labels)
    difficult_images: Indices

    def ap(self, form: str) -> Floats:
        rows = np.flatnonzero(self.excused)
        ignored = [self.scores[rows[self.excused[rows] > i]] for i in range(self.excused.max(initial=0))]
        return _average_precisions(self.scores, self.hits, ignored, form)

    def repeated(self, counts: Indices) -> "_ClassMatches":
        """With each image so many times."""
        found, true = counts[self.images], counts[self.label_images]
        of_detections = self.images.repeat(found), self.scores.repeat(found), self.excused.repeat(found)
        of_labels = self.label_images.repeat(true), self.hits.repeat(true, 1)
        difficult = self.difficult_images.repeat(counts[self.difficult_images])
        return _ClassMatches(*of_detections, *of_labels, difficult)


@dataclass(frozen=True)
class Matches:
    """Detections matched to labels: all that AP needs."""

    images: list  # those with a detection or a label
    classes: dict[int | str, _ClassMatches]

    def scores(self, form: str) -> Scores:
        if form not in FORMS:
            raise unknown("form", form, FORMS)
        scored = {}
        for key, own in self.classes.items():
            ap = dict(zip(THRESHOLDS, own.ap(form).tolist(), strict=True)) if len(own.label_images) else {}
            scored[key] = ClassScore(len(own.label_images), len(own.difficult_images), len(own.scores), ap)
        mean_ap = {t: fmean(result.ap[t] for result in scored.values() if result.ap) for t in THRESHOLDS}
        return Scores(form, scored, mean_ap)

    def repeated(self, counts: ArrayLike) -> "Matches":
        """As if each of `images` had been scored so many times: a sample for a bootstrap."""
        return Matches(
            self.images, {key: own.repeated(np.asarray(counts)) for key, own in self.classes.items()}
        )


def match(
    detections: Detections, labels: Labels, progress: Progress = silent, names: Sequence[str] | None = None
) -> Matches:
    boxes, label_boxes = _boxes(detections.boxes, "detections.boxes"), _boxes(labels.boxes, "labels.boxes")
    confidence = _column(detections.scores, "detections.scores", len(boxes)).astype(np.float64)
    check_range(confidence, lambda row: f"detections.scores[{row}]")
    flags = np.zeros(len(label_boxes)) if labels.difficult is None else labels.difficult
    difficult = _column(flags, "labels.difficult", len(label_boxes)).astype(np.float64) != 0
    if difficult.all():
        raise InputError("there is nothing to find: no label, or only difficult ones")
    (image_keys, images, label_images), (keys, classes, label_classes) = (
        _numbered(
            _column(getattr(detections, field), f"detections.{field}", len(boxes)),
            _column(getattr(labels, field), f"labels.{field}", len(label_boxes)),
            field,
        )
        for field in ("images", "classes")
    )
    if names is not None:
        keys = _named(keys, names)
    count = len(keys)
    _, groups, label_groups = _numbered(
        images * count + classes, label_images * count + label_classes, "groups"
    )
    label, iou = best_labels(boxes, groups, label_boxes, label_groups, progress)

    # A detection's label does not depend on the other detections. So a label is found at the best score
    # among those that match it, and the order of equal scores changes nothing. `passed` counts
    # the thresholds that each IoU is above.
    passed = (iou > np.add(THRESHOLDS, _TIE)[:, None]).sum(0, np.uint8).astype(np.intp)
    matched = np.flatnonzero(passed)
    hits = np.full((len(THRESHOLDS), len(label_boxes)), -np.inf)
    np.maximum.at(
        hits.ravel(), (passed[matched] - 1) * len(label_boxes) + label[matched], confidence[matched]
    )
    hits = np.maximum.accumulate(hits[::-1])[::-1]
    passed[matched] *= difficult[label[matched]]  # from here on, with a difficult label

    by_class = {}
    rows = zip(keys, _rows_by_class(classes, count), _rows_by_class(label_classes, count), strict=True)
    for key, found, true in sorted(rows, key=lambda row: row[0]):
        wanted = true[~difficult[true]]
        of_labels = label_images[wanted], hits[:, wanted], label_images[true[difficult[true]]]
        by_class[key] = _ClassMatches(images[found], confidence[found], passed[found], *of_labels)
    return Matches(image_keys, by_class)


def score(
    detections: Detections,
    labels: Labels,
    form: str = "11-point",
    progress: Progress = silent,
    *,
    names: Sequence[str] | None = None,
) -> Scores:
    """AP for each class at each of THRESHOLDS. With `names`, the classes are indices into it."""
    return match(detections, labels, progress, names).scores(form)
