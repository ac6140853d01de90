"""The shape of the trees that NMS and the search build: blocks of LANES nodes, from the leaves up."""

import numpy as np

from rotloss.cpu.code import Array, Code, Scalar
from rotloss.cpu.machine import LANES

MAX_LEVELS = 16
_FEW = 700  # Up to this many boxes, a better order would take longer to find than it saves.


def packing(boxes: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return an order with neighbours together: by group, then in upright strips, then down each strip.

    The first two numbers of any kind of box are a point of it. The groups are numbered from 0.
    """
    count = len(boxes)
    if count <= _FEW:
        return boxes[:, 0].argsort()
    groups = np.zeros(count, np.int64) if groups is None else groups.astype(np.int64)
    position = np.empty((2, count), np.int64)
    for axis in (0, 1):
        position[axis, np.argsort(boxes[:, axis])] = np.arange(count)
    strips = (np.sqrt(np.bincount(groups) / LANES) / 2 + 1).astype(np.int64)  # Each group has its own number.
    strip = groups * strips.max() + position[0] * strips[groups] // count
    return np.argsort(strip * count + position[1])


def max_blocks(count: int) -> int:
    """Return an upper limit on the number of blocks in the tree over `count` boxes."""
    return count // (LANES - 1) + MAX_LEVELS


def levels(code: Code, count: Scalar) -> tuple[Array, Scalar]:
    """Generate the first block of each level, followed by the number of blocks, and the number of levels."""
    starts, depth, nodes = code.local_array(MAX_LEVELS + 1, "int64"), code.variable(0), code.variable(count)
    starts[0] = 0
    with code.while_(lambda: (nodes > 1) | (depth == 0)):
        nodes.set((nodes + (LANES - 1)) // LANES)
        starts[depth + 1] = starts[depth] + nodes
        depth.add(1)
    return starts, depth.get()
