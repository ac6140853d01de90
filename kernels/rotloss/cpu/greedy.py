"""The launcher for greedy suppression.

Neighbours are packed into vectors, and vectors into bunches, each with its bounds, so that a kept
box is compared only with the few vectors that it touches.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from rotloss.cpu import jobs, lanes
from rotloss.cpu.lanes import LANES
from rotloss.formula.pairs import PairVariant, plan

_BUNCH = 16  # vectors
_LAYOUT = jobs.Layout("boxes bounds vectors bunches places ranks dropped count", "threshold")


@cache
def _compiled(variant: PairVariant) -> Any:
    first, second, _, value = map(lanes.enrol, plan(variant))

    def worker(job: Any) -> None:
        count, threshold, boxes = job.count, job.threshold, (job.boxes, 5, 1)
        vector_count = (count + LANES - 1) // LANES
        bunch_count = (vector_count + _BUNCH - 1) // _BUNCH
        own = carray(jobs.pointer(job.bounds), (6, count), np.float64)
        vectors = carray(jobs.pointer(job.vectors), (6, vector_count), np.float64)
        bunches = carray(jobs.pointer(job.bunches), (6, bunch_count), np.float64)
        places = carray(jobs.pointer(job.places), count, np.int64)
        ranks = carray(jobs.pointer(job.ranks), count, np.int64)
        dropped = carray(jobs.pointer(job.dropped), count, np.bool_)

        def touches(i: int, table: Any, j: int) -> bool:
            across = (own[0, i] <= table[3, j]) & (table[0, j] <= own[3, i])
            down = (own[1, i] <= table[4, j]) & (table[1, j] <= own[4, i])
            return across & down & (own[2, i] <= table[5, j]) & (table[2, j] <= own[5, i])

        for rank in range(count):
            i = places[rank]
            if dropped[i]:
                continue
            state = lanes.apply(first, (lanes.load(boxes, i, 1, 5, 8),))
            for bunch in range(bunch_count):
                if not touches(i, bunches, bunch):
                    continue
                stop = (bunch + 1) * _BUNCH
                for vector in range(bunch * _BUNCH, stop if stop < vector_count else vector_count):
                    if not touches(i, vectors, vector):
                        continue
                    at, rivals = vector * LANES, 0
                    size = LANES if at + LANES < count else count - at
                    for lane in range(size):
                        j = at + lane
                        rivals |= (touches(i, own, j) & (ranks[j] > rank) & (not dropped[j])) << lane
                    if rivals:
                        others = lanes.apply(second, (lanes.load(boxes, at, size, 5, 8),))
                        overlaps = lanes.apply(value, (state, others))
                        for lane in range(size):
                            dropped[at + lane] |= (rivals >> lane & 1 != 0) & (
                                lanes.item(overlaps, lane) > threshold
                            )

    return jobs.compile_worker(worker, _LAYOUT)


def _packing(boxes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """An order with neighbours together: by group, then in upright strips, then down each strip."""
    count = len(boxes)
    position = np.empty((2, count), np.int64)
    for axis in (0, 1):
        position[axis, np.argsort(boxes[:, axis])] = np.arange(count)
    strips = int(np.sqrt(count / (groups.max() + 1) / LANES)) + 1
    return np.argsort((groups * strips + position[0] * strips // count) * count + position[1])


def _merged(bounds: np.ndarray, size: int) -> np.ndarray:
    starts = np.arange(0, bounds.shape[1], size)
    return np.concatenate([np.fmin.reduceat(bounds[:3], starts, 1), np.fmax.reduceat(bounds[3:], starts, 1)])


def launch(variant: PairVariant, ranked: Tensor, ranked_groups: Tensor | None, threshold: float) -> Tensor:
    """Which of some float64 boxes, best first, are kept. Groups are numbered from 0."""
    count = len(ranked)
    groups = np.zeros(count, np.int64) if ranked_groups is None else ranked_groups.numpy()
    ranks = _packing(ranked.numpy(), groups)
    places = np.empty(count, np.int64)
    places[ranks] = np.arange(count)
    boxes, groups = ranked.numpy().take(ranks, 0), groups[ranks]
    x, y, w, h, theta = boxes.T
    with np.errstate(invalid="ignore", over="ignore"):
        cos, sin = (abs(f(torch.from_numpy(theta)).numpy()) for f in (torch.cos, torch.sin))
        dx, dy = (abs(w) * cos + abs(h) * sin) / 2, (abs(w) * sin + abs(h) * cos) / 2
        bounds = np.stack([x - dx, y - dy, groups, x + dx, y + dy, groups])
    vectors = _merged(bounds, LANES)
    arrays = (
        boxes,
        bounds,
        vectors,
        _merged(vectors, _BUNCH),
        places,
        ranks,
        dropped := np.zeros(count, bool),
    )
    _compiled(variant)(_LAYOUT.job(*(array.ctypes.data for array in arrays), count, threshold))
    return torch.from_numpy(~dropped[places])
