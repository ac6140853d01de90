"""An aerial image full of small objects, as label assignment and NMS see it."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rotbench.boxes.families import Boxes, jittered, log_uniform

SIDE, STRIDES = 1024, (8, 16, 32)


def objects(rng: Generator, count: int, side: int = SIDE) -> Boxes:
    """Return boxes like DOTA's vehicles and ships: 20 to 60 pixels long, and a third to a half as wide."""
    length = log_uniform(rng, 20, 60, count)
    shape = (length, length / rng.uniform(2, 3, count), rng.uniform(0, np.pi / 2, count))
    return np.column_stack([rng.uniform(0, side, (count, 2)), *shape])


def anchors(side: int = SIDE) -> NDArray:
    """Return rows of (x, y, stride) for the cell centres of a feature pyramid, by level and then by row."""
    levels = [(np.indices((side // s, side // s)).reshape(2, -1)[::-1].T, s) for s in STRIDES]
    return np.vstack([np.column_stack([(cells + 0.5) * s, np.full(len(cells), s)]) for cells, s in levels])


def predictions(rng: Generator, side: int = SIDE) -> Boxes:
    """Return a box near each anchor, a few strides long."""
    x, y, stride = anchors(side).T
    return jittered(rng, np.column_stack([x, y, 4 * stride, 2 * stride, rng.uniform(0, np.pi, len(x))]), 0.15)


def detections(rng: Generator, found: Boxes, each: int = 10) -> Boxes:
    """Return a cluster of boxes around each object. The first box of every cluster comes first."""
    return jittered(rng, np.tile(found, (each, 1)), 0.1)
