"""The shape of the trees that NMS and the search build: blocks of LANES nodes, from the leaves up."""

from itertools import pairwise

import numpy as np

from rotloss.cpu.machine import LANES


def packing(boxes: np.ndarray) -> np.ndarray:
    """An order with neighbours together: by group, then in upright strips, then down each strip.

    The first two numbers of any kind of box are a point of it.
    """
    count, groups = len(boxes), boxes[:, -1].astype(np.int64)
    position = np.empty((2, count), np.int64)
    for axis in (0, 1):
        position[axis, np.argsort(boxes[:, axis])] = np.arange(count)
    strips = (np.sqrt(np.bincount(groups) / LANES) / 2 + 1).astype(np.int64)  # of each group
    strip = groups * strips.max() + position[0] * strips[groups] // count
    return np.argsort(strip * count + position[1])


def level_starts(count: int) -> np.ndarray:
    """The first block of each level of the tree over `count` boxes, and last the number of blocks."""
    starts = [0]
    while count > 1 or len(starts) == 1:
        count = -(-count // LANES)
        starts.append(starts[-1] + count)
    return np.array(starts)


def children(count: int) -> np.ndarray:
    """For each node, the block below it, or −1."""
    starts = level_starts(count)
    blocks = np.full(starts[-1] * LANES, -1)
    for below, own in pairwise(starts[:-1]):
        blocks[own * LANES :][: own - below] = np.arange(below, own)
    return blocks
