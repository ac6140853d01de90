"""Compute average precision from arrays in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rotbench.annotations.records import Flags, Floats, check_range, is_ignore_class
from rotbench.errors import InputError, unknown
from rotbench.output.progress import Progress, silent
from rotbench.scoring import matching
from rotbench.scoring.candidates import Indices
from rotbench.scoring.matching import GroupedBoxes
from rotbench.scoring.protocols import FORMS, Protocol, get_protocol
from rotbench.scoring.rectangles import mmrotate_rectangles

THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
# Rounded as in DOTA's and COCO's own code, where a recall of exactly 0.3 misses 0.30000000000000004.
_RECALLS = {"11-point": np.arange(0, 1.1, 0.1), "101-point": np.linspace(0, 1, 101)}
_TIE = 1e-9  # an IoU this close to a threshold equals it, so that rounding does not decide


class Detections(NamedTuple):
    """A detector's output on a whole data set, with one row per detection.

    Each field is a list, a NumPy array or a detached CPU tensor.

    Attributes:
        images: (N,) the image of each detection, as integers or names.
        classes: (N,) the class of each detection, as integers or names.
        boxes: (N, 5) boxes as (cx, cy, w, h, theta in radians), or corners with shape (N, 8) or (N, 4, 2).
        scores: (N,) the confidence of each detection.
    """

    images: ArrayLike
    classes: ArrayLike
    boxes: ArrayLike
    scores: ArrayLike


class Labels(NamedTuple):
    """The ground truth of a whole data set, with one row per object.

    Attributes:
        images: (M,) the image of each object, identified in the same way as in `Detections`.
        classes: (M,) the class of each object, identified in the same way as in `Detections`.
        boxes: (M, 5) boxes as (cx, cy, w, h, theta in radians), or corners with shape (M, 8) or (M, 4, 2).
        difficult: (M,) optional flags of the objects that DOTA's rules do not require a detector to find.
        ignored: (M,) optional flags of the regions that are neither an object nor background.
    """

    images: ArrayLike
    classes: ArrayLike
    boxes: ArrayLike
    difficult: ArrayLike | None = None
    ignored: ArrayLike | None = None


@dataclass(frozen=True)
class ClassScore:
    """The average precision of one class.

    Attributes:
        labels: The number of labels that a detector must find.
        difficult: The number of labels that are ignored, such as difficult objects under DOTA's rules.
        detections: The number of detections that were scored.
        ap: The AP, from 0 to 1, by IoU threshold. It is empty if the class has no label to find.
    """

    labels: int
    difficult: int
    detections: int
    ap: dict[float, float]


@dataclass(frozen=True)
class Scores:
    """The average precision of every class, and their means. All values are from 0 to 1.

    Attributes:
        form: How the precision-recall curve was summarised: "11-point", "101-point" or "area".
        classes: The result of each class.
        mean_ap: The mean over the classes that have an AP, by IoU threshold.
    """

    form: str
    classes: dict[int | str, ClassScore]
    mean_ap: dict[float, float]

    @property
    def map50(self) -> float:
        """The mean AP at an IoU threshold of 0.5."""
        return self.mean_ap[0.5]

    @property
    def map75(self) -> float:
        """The mean AP at an IoU threshold of 0.75."""
        return self.mean_ap[0.75]

    @property
    def map50_95(self) -> float:
        """The mean AP, averaged over the IoU thresholds 0.5, 0.55, …, 0.95."""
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


def _numbered(detected: np.ndarray, labelled: np.ndarray, name: str) -> tuple[list, Indices, Indices]:
    """Return the distinct values in order, and both columns as indices into them."""
    if detected.dtype.kind == labelled.dtype.kind == "i":
        both = np.concatenate([detected, labelled], dtype=np.int64)
        if int(both.max()) - (least := int(both.min())) < 4 * len(both):  # a table is faster than a sort
            both -= least
            used = np.bincount(both) > 0
            distinct, indices = np.flatnonzero(used) + least, (np.cumsum(used) - 1)[both]
        else:
            distinct, indices = np.unique(both, return_inverse=True)
        return distinct.tolist(), indices[: len(detected)], indices[len(detected) :]
    # Equal names mostly lie side by side, so only the first of each run goes through Python.
    runs = [np.flatnonzero(np.append(len(x) > 0, x[1:] != x[:-1])) for x in (detected, labelled)]
    heads = [column[starts].tolist() for column, starts in zip((detected, labelled), runs, strict=True)]
    try:
        ordered = sorted({*heads[1]} | {*heads[0]})
    except TypeError:
        raise InputError(f"the {name} of detections and labels must be all numbers or all names") from None
    index = {value: i for i, value in enumerate(ordered)}
    first, second = (
        np.fromiter(map(index.__getitem__, values), np.intp).repeat(np.diff(starts, append=len(column)))
        for values, starts, column in zip(heads, runs, (detected, labelled), strict=True)
    )
    return ordered, first, second


def _named(classes: list, names: Sequence[str]) -> list[str]:
    if unnamed := [number for number in classes if number not in range(len(names))]:
        raise InputError(f"class {unnamed[0]!r} is not an index into the {len(names)} names")
    named = [names[int(number)] for number in classes]
    if len(set(named)) < len(named):
        raise InputError(f"two classes have the name {max(named, key=named.count)!r}")
    return named


def _counts_from(sorted_scores: Floats, least: Floats) -> Indices:
    """Count the scores that are at least as high as each value of `least`."""
    return len(sorted_scores) - np.searchsorted(sorted_scores, least)


def _average_precisions(scores: Floats, hits: Floats, ignored: list[Floats], form: str) -> Floats:
    """Compute one class's AP at each threshold, with one point of the curve per distinct score.

    For each threshold, `hits` has the score at which each label is found, or −∞, and `ignored` has the
    scores of the detections that match a difficult label. Precision peaks at hits, so no other point counts.
    """
    hits, wanted = np.sort(hits), hits.shape[1]
    hit_counts = np.arange(wanted, 0, -1)  # among equal scores, the first entry counts all of those hits
    counted = _counts_from(np.sort(scores), hits)
    for row, skipped in enumerate(ignored):
        counted[row] -= _counts_from(np.sort(skipped), hits[row])
    precision = np.divide(hit_counts, counted, out=np.zeros(hits.shape), where=hits > -np.inf)
    envelope = np.maximum.accumulate(precision, axis=1)[:, ::-1]
    if form == "area":
        return envelope.sum(1) / wanted
    return envelope[:, np.searchsorted(hit_counts[::-1] / wanted, _RECALLS[form])].mean(1)


def _rows_by_class(classes: Indices, count: int) -> list[Indices]:
    order = np.argsort(classes.astype(np.min_scalar_type(count)), kind="stable")  # a radix sort
    return np.split(order, np.bincount(classes, minlength=count).cumsum()[:-1])


class _ClassMatches(NamedTuple):
    images: Indices  # one entry per detection, as in the next two fields
    scores: Floats
    excused: Indices  # bit i is set if it counts as neither right nor wrong at threshold i
    label_images: Indices  # the image of each label that is not difficult
    hits: Floats  # (thresholds, those labels)
    difficult_images: Indices

    def ap(self, form: str) -> Floats:
        rows = np.flatnonzero(self.excused)
        levels = range(int(self.excused.max(initial=0)).bit_length())
        ignored = [self.scores[rows[self.excused[rows] & (1 << level) > 0]] for level in levels]
        return _average_precisions(self.scores, self.hits, ignored, form)

    def repeated(self, counts: Indices) -> "_ClassMatches":
        """Return the matches with each image repeated `counts` times."""
        per_detection, per_label = counts[self.images], counts[self.label_images]
        of_detections = (
            self.images.repeat(per_detection),
            self.scores.repeat(per_detection),
            self.excused.repeat(per_detection),
        )
        of_labels = self.label_images.repeat(per_label), self.hits.repeat(per_label, 1)
        difficult = self.difficult_images.repeat(counts[self.difficult_images])
        return _ClassMatches(*of_detections, *of_labels, difficult)


@dataclass(frozen=True)
class Matches:
    """Detections matched to labels, from which AP can be computed without the boxes."""

    images: list  # the images that have a detection or a label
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
        """Return a bootstrap sample, in which each of `images` is scored `counts` times."""
        return Matches(
            self.images, {key: own.repeated(np.asarray(counts)) for key, own in self.classes.items()}
        )


def _flags(values: ArrayLike | None, name: str, rows: int) -> Flags:
    return np.zeros(rows, bool) if values is None else _column(values, name, rows).astype(np.float64) != 0


def _untied(scores: Floats, images: Indices) -> Floats:
    """Replace the scores by their ranks. As in COCO's code, a tie goes to the earlier image and row."""
    ranks = np.empty(len(scores))
    ranks[np.lexsort((images, -scores))] = -np.arange(len(scores))
    return ranks


def match(
    detections: Detections,
    labels: Labels,
    progress: Progress = silent,
    names: Sequence[str] | None = None,
    protocol: str | Protocol = "dota",
) -> Matches:
    """Match detections to labels at every IoU threshold. The arguments are those of `score`."""
    rules = get_protocol(protocol)
    boxes, label_boxes = _boxes(detections.boxes, "detections.boxes"), _boxes(labels.boxes, "labels.boxes")
    if rules.rectangles and label_boxes.shape[1] == 8:
        label_boxes = mmrotate_rectangles(label_boxes)
    confidence = _column(detections.scores, "detections.scores", len(boxes)).astype(np.float64)
    check_range(confidence, lambda row: f"detections.scores[{row}]")
    difficult = _flags(labels.difficult, "labels.difficult", len(label_boxes))
    ignored = _flags(labels.ignored, "labels.ignored", len(label_boxes))
    difficult = ignored if rules.count_difficult else difficult | ignored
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
    if rules.max_detections is not None:
        keep = matching.ranks_in_groups(confidence, groups) < rules.max_detections
        boxes, confidence = boxes[keep], confidence[keep]
        images, classes, groups = images[keep], classes[keep], groups[keep]

    thresholds = np.add(THRESHOLDS, -_TIE if rules.inclusive else _TIE)
    detected, labelled = GroupedBoxes(boxes, groups), GroupedBoxes(label_boxes, label_groups)
    if rules.coco_matching:
        confidence = _untied(confidence, images)
        outcome = matching.match_free(
            detected, confidence, labelled, difficult, ignored, thresholds, progress
        )
    else:
        outcome = matching.match_best(detected, confidence, labelled, difficult, thresholds, progress)
    hits, matched, excused = outcome
    # A region of a class such as DontCare is ignored for every class.
    classless = ignored & np.array([is_ignore_class(str(key)) for key in keys])[label_classes]
    if classless.any():
        regions = GroupedBoxes(label_boxes, label_images).rows(classless)
        overlap = matching.covered_shares if rules.coco_matching else matching.best_ious
        excused |= (
            matching.thresholds_passed(overlap(GroupedBoxes(boxes, images), regions), thresholds) & ~matched
        )

    by_class = {}
    rows = zip(keys, _rows_by_class(classes, count), _rows_by_class(label_classes, count), strict=True)
    for key, own, own_labels in sorted(rows, key=lambda row: row[0]):
        wanted, others = own_labels[~difficult[own_labels]], own_labels[difficult[own_labels]]
        of_labels = label_images[wanted], hits[:, wanted], label_images[others]
        by_class[key] = _ClassMatches(images[own], confidence[own], excused[own], *of_labels)
    return Matches(image_keys, by_class)


def score(
    detections: Detections,
    labels: Labels,
    form: str | None = None,
    progress: Progress = silent,
    *,
    names: Sequence[str] | None = None,
    protocol: str | Protocol = "dota",
) -> Scores:
    """Compute each class's average precision at the IoU thresholds 0.5, 0.55, …, 0.95.

    Args:
        detections: The detections on all images.
        labels: The labels of all images.
        form: How to summarise the precision-recall curve: "11-point", "101-point" or "area". The default is
            the protocol's.
        progress: A function that is called with a description, the number of detections done and their total.
        names: If given, the classes are indices into this list, and the result uses the names.
        protocol: The rules to follow: "dota", "mmrotate", "coco" or a `Protocol`.

    Returns:
        The AP of each class, and the mean over the classes.

    Raises:
        InputError: If a field has the wrong shape or holds NaN, or if there is no label to find.

    Examples:
        >>> detections = Detections(images=[0], classes=[3], boxes=[[50, 50, 40, 10, 0]], scores=[0.9])
        >>> labels = Labels(images=[0], classes=[3], boxes=[[58, 50, 40, 10, 0]])
        >>> scores = score(detections, labels)  # The IoU is 2/3.
        >>> scores.map50, scores.map75
        (1.0, 0.0)
    """
    return match(detections, labels, progress, names, protocol).scores(form or get_protocol(protocol).form)
