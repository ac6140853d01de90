"""Match detections to labels at each IoU threshold, by DOTA's rule or by COCO's."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
import torch

import rotloss
from rotbench.annotations.records import Flags, Floats
from rotbench.output.progress import Progress, silent
from rotbench.scoring.candidates import Indices, candidates, corners_of, turn_products
from rotloss.assignment import overlapping_pairs

_EQUAL = 1e-12  # IoUs this close differ by rounding, which depends on the processor
_BLOCK = 4096  # rows per block, chosen so that temporary arrays stay in the processor's cache


class GroupedBoxes(NamedTuple):
    """The detections or the labels. Only boxes with the same group number can match."""

    shapes: Floats
    groups: Indices

    def rows(self, rows: Indices | Flags) -> "GroupedBoxes":
        return GroupedBoxes(self.shapes[rows], self.groups[rows])


class MatchResult(NamedTuple):
    """The result of matching at every IoU threshold. In the bit masks, bit i stands for threshold i."""

    hits: Floats  # (thresholds, labels): the score of the detection that finds each label, or −∞
    matched: Indices  # a bit mask per detection: it matches a label
    excused: Indices  # a bit mask per detection: it counts as neither right nor wrong


def _without_spikes(quads: Floats) -> Floats:
    """Replace each quadrilateral with an edge that doubles back on the previous edge by a triangle.

    Whether such a shape is concave or self-intersecting depends on the last bit of its coordinates. Shapely
    decides that exactly, so its answer chooses the triangle.
    """
    if quads.shape[1] == 5:
        return quads
    original = quads
    for start in range(0, len(quads), _BLOCK):
        first, second = turn_products(*corners_of(original[start : start + _BLOCK]))
        turns = first - second
        straight = abs(turns) < 1e-14 * abs(first)
        if not straight.any():
            continue
        turns[straight] = 0
        rows = np.flatnonzero(straight.any(0) & (turns > 0).any(0) & (turns < 0).any(0))
        tip, rows = straight[:, rows].argmax(0), rows + start
        corners = original[rows].reshape(-1, 4, 2)
        each = np.arange(len(rows))
        reach = [abs(corners[each, (tip + step) % 4] - corners[each, tip]).sum(1) for step in (1, 3)]
        middle = (tip + np.where(reach[0] < reach[1], 1, 3)) % 4
        dropped = np.where(shapely.is_valid(shapely.polygons(corners)), tip, middle)
        corners[each, dropped] = corners[each, dropped - 1]
        quads = quads.copy() if quads is original else quads
        quads[rows] = corners.reshape(-1, 8)
    return quads


def _overlaps(
    detections: GroupedBoxes, labels: GroupedBoxes, progress: Progress, distinct: bool
) -> Iterator[tuple[Indices, Indices, Floats]]:
    """Yield batches of (detection, label, IoU) that include every pair whose IoU is at least 1/2."""
    boxes, label_boxes = _without_spikes(detections.shapes), _without_spikes(labels.shapes)
    for i, j, done in candidates(boxes, detections.groups, label_boxes, labels.groups, distinct):
        first, second = torch.from_numpy(label_boxes.take(j, 0)), torch.from_numpy(boxes.take(i, 0))
        yield i, j, rotloss.skew_iou(first, second).numpy()
        progress("matching", done, len(boxes))


def best_labels(
    boxes: Floats, groups: Indices, label_boxes: Floats, label_groups: Indices, progress: Progress
) -> tuple[Indices, Floats]:
    """Return each detection's best label in its group, and their IoU. An IoU below 1/2 may be given as 0."""
    label, best = np.full(len(boxes), len(label_boxes)), np.zeros(len(boxes))
    for i, j, iou in _overlaps(
        GroupedBoxes(boxes, groups), GroupedBoxes(label_boxes, label_groups), progress, True
    ):
        np.maximum.at(best, i, iou)
        wins = iou >= best[i] - _EQUAL
        np.minimum.at(label, i[wins], j[wins])  # the first of equal labels, as in DOTA's script
    return label, best


def best_ious(detections: GroupedBoxes, regions: GroupedBoxes) -> Floats:
    return best_labels(*detections, *regions, silent)[1]


def _passed(overlaps: Floats, thresholds: Floats) -> Indices:
    """Count the thresholds that each overlap is above."""
    return (overlaps > thresholds[:, None]).sum(0, np.uint8).astype(np.intp)


def thresholds_passed(overlaps: Floats, thresholds: Floats) -> Indices:
    """Return a bit mask of the thresholds that each overlap is above."""
    return (1 << _passed(overlaps, thresholds)) - 1


def match_best(
    detections: GroupedBoxes,
    scores: Floats,
    labels: GroupedBoxes,
    difficult: Flags,
    thresholds: Floats,
    progress: Progress,
) -> MatchResult:
    """Match by DOTA's rule: each detection takes the label that it overlaps most, even if that is taken.

    A detection's label does not depend on the other detections. So a label is found at the best score
    among those that match it, and the order of equal scores changes nothing.
    """
    label, iou = best_labels(*detections, *labels, progress)
    passed = _passed(iou, thresholds)
    rows = np.flatnonzero(passed)
    hits = np.full((len(thresholds), len(difficult)), -np.inf)
    np.maximum.at(hits.ravel(), (passed[rows] - 1) * len(difficult) + label[rows], scores[rows])
    matched = (1 << passed) - 1
    excused = matched.copy()
    excused[rows] *= difficult[label[rows]]
    return MatchResult(np.maximum.accumulate(hits[::-1])[::-1], matched, excused)


def _starts(column: Indices) -> Indices:
    """Return the rows at which a column changes its value."""
    return np.flatnonzero(np.diff(column, prepend=-1))


def ranks_in_groups(scores: Floats, groups: Indices) -> Indices:
    """Return each detection's place in its group by falling score. Equal scores keep their order."""
    order = np.lexsort((-scores, groups))
    starts = _starts(groups[order])
    ranks = np.empty(len(order), np.intp)
    ranks[order] = np.arange(len(order)) - starts.repeat(np.diff(starts, append=len(order)))
    return ranks


def match_free(
    detections: GroupedBoxes,
    scores: Floats,
    labels: GroupedBoxes,
    difficult: Flags,
    crowds: Flags,
    thresholds: Floats,
    progress: Progress,
) -> MatchResult:
    """Match by COCO's rule: by falling score, each detection takes the best label that is still free.

    A detection prefers any other label to a difficult one, and takes the last of equal labels. A crowd
    excuses any number of detections that it covers. The groups are independent, so each step settles one
    detection of every group at every threshold.
    """
    batches = [(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0))]
    for i, j, iou in _overlaps(detections, labels, progress, False):
        near = (iou > thresholds[0]) & ~crowds[j]
        batches.append((i[near], j[near], iou[near]))
    i, j, iou = map(np.concatenate, zip(*batches, strict=True))
    ranks = ranks_in_groups(scores, detections.groups)[i]
    order = np.lexsort((-j, -np.round(iou / _EQUAL), difficult[j], i, ranks))

    hits = np.full((len(thresholds), len(difficult)), -np.inf)
    matched, excused = np.zeros((2, len(scores)), np.intp)
    for pairs in filter(len, np.split(order, _starts(ranks[order]))):
        possible = (iou[pairs] > thresholds[:, None]) & (hits[:, j[pairs]] == -np.inf)
        places = np.where(possible, np.arange(len(pairs)), len(pairs))
        first = np.minimum.reduceat(places, _starts(i[pairs]), axis=1)
        threshold, detection = np.nonzero(first < len(pairs))
        chosen = pairs[first[threshold, detection]]
        hits[threshold, j[chosen]] = scores[i[chosen]]
        np.add.at(matched, i[chosen], 1 << threshold)
        np.add.at(excused, i[chosen], difficult[j[chosen]] << threshold)
    if crowds.any():
        excused |= thresholds_passed(covered_shares(detections, labels.rows(crowds)), thresholds) & ~matched
    return MatchResult(hits, matched, excused)


def covered_shares(detections: GroupedBoxes, regions: GroupedBoxes) -> Floats:
    """Return the largest share of each detection's area that one region of its group covers."""
    shares = np.zeros(len(detections.shapes))
    order, region_order = np.argsort(detections.groups), np.argsort(regions.groups)
    groups, starts = np.unique(regions.groups[region_order], return_index=True)
    firsts, ends = (np.searchsorted(detections.groups[order], groups, side) for side in ("left", "right"))
    for first, end, own in zip(firsts, ends, np.split(region_order, starts[1:]), strict=True):
        if len(rows := order[first:end]):
            boxes, others = torch.from_numpy(detections.shapes[rows]), torch.from_numpy(regions.shapes[own])
            i, _, share = overlapping_pairs(boxes, others, 0.25, "iof")
            np.maximum.at(shares, rows[i.numpy()], share.numpy())
    return shares
