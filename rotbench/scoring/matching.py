"""For each detection, the label that it overlaps most."""

import numpy as np
import shapely
import torch

import rotloss
from rotbench.annotations.records import Floats
from rotbench.output.progress import Progress
from rotbench.scoring.candidates import Indices, candidates, corners_of, turn_products

_EQUAL = 1e-12  # IoUs this close differ by rounding, which depends on the processor
_BLOCK = 4096  # rows whose temporaries stay in the cache


def _without_spikes(quads: Floats) -> Floats:
    """Where an edge doubles back on the one before, the last bit decides between a dent and a crossing.

    Shapely decides that exactly, and these rare quadrilaterals become the triangles that it takes them for.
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


def best_labels(
    boxes: Floats, groups: Indices, label_boxes: Floats, label_groups: Indices, progress: Progress
) -> tuple[Indices, Floats]:
    """Each detection's best label in its group, and their IoU. An IoU of 1/2 or less may be given as 0."""
    boxes, label_boxes = _without_spikes(boxes), _without_spikes(label_boxes)
    label, best = np.full(len(boxes), len(label_boxes)), np.zeros(len(boxes))
    for i, j, done in candidates(boxes, groups, label_boxes, label_groups):
        found, true = torch.from_numpy(boxes.take(i, 0)), torch.from_numpy(label_boxes.take(j, 0))
        iou = rotloss.skew_iou(true, found).numpy()
        np.maximum.at(best, i, iou)
        wins = iou >= best[i] - _EQUAL
        np.minimum.at(label, i[wins], j[wins])  # of equal labels the first, as in DOTA's script
        progress("matching", done, len(boxes))
    return label, best
