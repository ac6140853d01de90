"""The NMS launcher.

Neighbours are packed together, and a tree of rectangles is built around them, so that a kept box meets only
the boxes that it may drop. Those pairs are queued, and judged a full vector at a time.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rotloss.cpu import jobs, trees, vectors
from rotloss.cpu.code import INT64, Code, Scalar, Variable
from rotloss.cpu.emit import emit
from rotloss.cpu.jobs import Job, Layout, Worker
from rotloss.cpu.machine import LANES
from rotloss.cpu.vectors import Bundle, Bundles, filled, vector_type
from rotloss.formula import op
from rotloss.formula.elementary import into_axes
from rotloss.formula.kernel import Kernel
from rotloss.formula.nms import ROUNDING, Region, may_exceed, plan, region
from rotloss.formula.pairwise import Split, indicator
from rotloss.formula.program import Program, record

_FIELDS = ("boxes", "itemsize", "groups", "order", "packing", "count", "memory")
# A node is a `Region`, followed by the worst rank below it of a box that is still in doubt. That rank is
# negative if there is no such box. A block holds LANES nodes field by field, so that each field is a vector.
_COS, _SIN, _LEAST_GROUP = (Region._fields.index(name) for name in ("cos", "sin", "least_group"))
_RANK = len(Region._fields)
_NODE = _RANK + 1
_FREE, _QUEUED, _DROPPED = range(3)
_NEXT = jobs.FINISHED  # This counter holds the first rank that is not settled.
_KEPT = jobs.TAKEN  # This one holds the number of kept boxes, at the end.
_VISITS_PER_CALL = 500_000  # About ten milliseconds of visits to nodes, before Python checks for Ctrl-C.
_VECTOR = vector_type("float64", LANES)


class _Programs(NamedTuple):
    leaf: Program  # box -> its region
    extents: Program  # (*node, cos, sin) -> what a node around it must cover, along those axes
    worth_a_visit: Program  # (*a box's node, *another node, threshold) -> whether it may drop a box there
    exceeds: Split


def _leaf(kernel: Kernel) -> Program:
    box = op.inputs(kernel.widths[0] + 1, "float64")
    return record(box, region(kernel, box))


def _extents() -> Program:
    """Return a node's limits.

    The lower ones are negated, so that the maximum of every output encloses several nodes.
    """
    inputs = op.inputs(_NODE + 2, "float64")
    node, (rank, cos, sin) = Region(*inputs[:_RANK]), inputs[_RANK:]
    along, across = map(abs, into_axes(node.cos, node.sin, cos, sin))
    u, v = into_axes(node.x, node.y, cos, sin)
    du, dv = node.a * along + node.b * across, node.a * across + node.b * along
    limits = [du - u, u + du, dv - v, v + dv, -node.least_area, -node.least_group]
    limits += [node.greatest_area, node.greatest_group, rank]
    return record(inputs, [op.where((rank >= 0) & op.equal(x, x), x, -math.inf) for x in limits])


def _worth_a_visit() -> Program:
    box, node, (threshold,) = (op.inputs(width, "float64") for width in (_NODE, _NODE, 1))
    test = (box[_RANK] < node[_RANK]) & may_exceed(Region(*box[:_RANK]), Region(*node[:_RANK]), threshold)
    return record([*box, *node, threshold], [indicator(test)])


class _Suppression:
    """The generator of the worker. A box's rank is its position by score, and its place is its leaf."""

    def __init__(self, code: Code, job: Job, programs: _Programs, width: int) -> None:
        self.code, self.programs, self.width = code, programs, width
        self.count, self.numbers = job["count"], job.parameters("float64", LANES)
        self.levels, self.depth = trees.levels(code, self.count)
        self.blocks = self.levels[self.depth]
        self.job, self.order = job, job.array("order", "int64")
        self.ranks = job.array("packing", "int64")  # `rank_boxes` turns these indices into ranks.
        # `_memory_size` gives the total length of these arrays.
        self.ranked = job.array("memory", "float64")
        self.marks = job.array("memory", "int64").offset(self.count * width)
        self.places = self.marks.offset(self.count)
        self.queue = self.places.offset(self.count)  # The ranks of a kept box and a rival alternate in it.
        self.stack = self.queue.offset(2 * (self.count + LANES))
        self.children = self.stack.offset(self.blocks)  # For each block, the block below its first node.
        end = Scalar(code, code.ptrtoint(self.children.offset(self.blocks).pointer, INT64))
        self.tree = Bundles(code, [_VECTOR] * _NODE, address=(end + 63) & -64)
        self.queued = code.variable(0)

    def _gather(self, count: Scalar, rank_of: Callable[[Scalar], Scalar]) -> Bundle:
        boxes = vectors.stored(self.code, [filled(_VECTOR, 0)] * self.width)
        with self.code.for_(0, count) as lane:
            box = self.ranked.offset(rank_of(lane) * self.width)
            for column in range(self.width):
                boxes.column(0, column)[lane] = box[column]
        return boxes[0]

    def rank_boxes(self) -> None:
        """Copy the boxes in the order of their ranks, as float64 and followed by their groups."""
        code, job, width = self.code, self.job, self.width - 1
        with code.for_(0, self.count) as rank:
            index, row = self.order[rank], self.ranked.offset(rank * self.width)
            for dtype, itemsize in (("float32", 4), ("float64", 8)):
                with code.when(job["itemsize"] == itemsize), code.for_(0, width) as column:
                    row[column] = job.array("boxes", dtype)[index * width + column].astype("float64")
            row[width] = 0
            with code.when(job["groups"] != 0):
                row[width] = job.array("groups", "int64")[index].astype("float64")
            self.places[index] = rank  # This array is not in use yet.
        with code.for_(0, self.count) as place:
            self.ranks[place] = self.places[self.ranks[place]]

    def list_kept_boxes(self) -> Scalar:
        """Move the indices of the kept boxes to the start of the order, and return their number."""
        kept = self.code.variable(0)
        with self.code.for_(0, self.count) as rank:
            self.order[kept] = self.order[rank]
            kept.add((self.marks[rank] != _DROPPED).astype("int64"))
        return kept

    def fill_leaves(self) -> None:
        code, tree = self.code, self.tree
        with code.for_(0, self.count, LANES) as first:
            block, count = first // LANES, code.minimum(self.count - first, LANES)
            leaves = emit(code, self.programs.leaf, self._gather(count, lambda i: self.ranks[first + i]))
            tree[block] = [*leaves, filled(_VECTOR, -1)]
            with code.for_(0, count) as lane:
                rank = self.ranks[first + lane]
                self.places[rank], self.marks[rank] = first + lane, _FREE
                with code.when(tree.column(block, _LEAST_GROUP)[lane] >= 0):
                    tree.column(block, _RANK)[lane] = rank.astype("float64")

    def _enclose(self, block: Scalar, lane: Scalar, below: Scalar) -> None:
        """Fit a node around its children: upright, or turned like one of them if that is tighter."""
        code, tree = self.code, self.tree
        cos, sin, smallest = code.variable(1.0), code.variable(0.0), code.variable(math.inf)
        with code.for_(0, 2) as attempt:
            axes = [vectors.splat(cos, LANES), vectors.splat(sin, LANES)]
            limits = emit(code, self.programs.extents, tree[below] + axes)
            left, right, top, bottom, area, group, *greatest = (vectors.largest(code, x) for x in limits)
            u, v, a, b = (
                0.5 * (right - left),
                0.5 * (bottom - top),
                0.5 * (right + left),
                0.5 * (bottom + top),
            )
            # One distant child makes the centre and the sides too coarse to reach the other children.
            rounding = ROUNDING * (abs(u) + abs(v) + a + b)
            a, b = a + rounding, b + rounding
            with code.when((attempt == 0) | (a * b < smallest)):
                node = (u * cos - v * sin, u * sin + v * cos, a, b, cos, sin, 0 - area, 0 - group, *greatest)
                for field, number in enumerate(node):
                    tree.column(block, field)[lane] = number
                smallest.set(a * b)
            with code.for_(0, LANES) as child, code.when(tree.column(below, _RANK)[child] >= 0):
                cos.set(tree.column(below, _COS)[child])
                sin.set(tree.column(below, _SIN)[child])

    def fit_inner_nodes(self) -> None:
        code, levels = self.code, self.levels
        with code.for_(1, self.depth) as level:
            below, own = levels[level - 1], levels[level]
            self.tree[levels[level + 1] - 1] = [filled(_VECTOR, -1)] * _NODE  # This block may not be full.
            with code.for_(0, own - below) as node:
                block = own + node // LANES
                self.children[block] = below + node // LANES * LANES
                self._enclose(block, node % LANES, below + node)

    def judge_queued_pairs(self) -> None:
        """Take up to one vector of pairs from the queue, and drop each rival that overlaps too much."""
        code, (first, second, exceeds) = self.code, self.programs.exceeds
        count = code.minimum(self.queued, LANES)
        self.queued.set(self.queued - count)
        pairs = self.queue.offset(2 * self.queued)
        kept = emit(code, first, self._gather(count, lambda i: pairs[2 * i]) + self.numbers)
        rivals = emit(code, second, self._gather(count, lambda i: pairs[2 * i + 1]) + self.numbers)
        drops = vectors.nonzero(code, emit(code, exceeds, kept + rivals)[0])
        with code.for_each_bit(drops) as lane, code.when(lane < count):
            rival = pairs[2 * lane + 1]
            self.marks[rival] = _DROPPED
            self.tree.column(self.places[rival] // LANES, _RANK)[self.places[rival] % LANES] = -1

    def queue_rivals(self, rank: Scalar, visits: Variable) -> None:
        """Keep a box unless it was dropped, and queue every box that it may drop."""
        code, tree, stack = self.code, self.tree, self.stack
        own_block, own_lane = self.places[rank] // LANES, self.places[rank] % LANES
        with code.when(tree.column(own_block, _RANK)[own_lane] >= 0):
            own = tree.spread(own_block, own_lane)
            tree.column(own_block, _RANK)[own_lane] = -1
            stack[0] = self.blocks - 1
            depth = code.variable(1)
            with code.while_(lambda: depth > 0):
                depth.add(-1)
                visits.add(1)
                block = stack[depth]
                (hits,) = emit(code, self.programs.worth_a_visit, own + tree[block] + self.numbers[:1])
                with code.for_each_bit(vectors.nonzero(code, hits)) as lane:
                    node = block * LANES + lane
                    with code.either(node < self.count) as (leaf, inner):
                        with leaf:
                            rival = self.ranks[node]
                            self.queue[2 * self.queued], self.queue[2 * self.queued + 1] = rank, rival
                            self.marks[rival] = _QUEUED
                            self.queued.add(1)
                        with inner:
                            stack[depth] = self.children[block] + lane
                            depth.add(1)


def _nms(code: Code, job: Job, programs: _Programs, width: int) -> None:
    nms, count = _Suppression(code, job, programs, width), job["count"]
    rank, visits = code.variable(job.counters[_NEXT]), code.variable(0)
    with code.when(rank == 0):
        nms.rank_boxes()
        nms.fill_leaves()
    # Each call fits the nodes again, so that large boxes which are settled draw no more visits.
    nms.fit_inner_nodes()

    def has_work() -> Scalar:
        return (rank < count) & (
            visits <= _VISITS_PER_CALL + 4 * count
        )  # The last term pays for the fitting.

    with code.while_(lambda: has_work() | (nms.queued > 0)):
        in_doubt = nms.marks[code.minimum(rank, count - 1)] == _QUEUED
        must_judge = (nms.queued >= LANES) | ((nms.queued > 0) & (in_doubt | ~has_work()))
        with code.either(must_judge) as (judge, advance):
            with judge:
                nms.judge_queued_pairs()
                visits.add(10)
            with advance:
                nms.queue_rivals(rank.get(), visits)
                rank.add(1)
    job.counters[_NEXT] = rank
    with code.when(rank == count):
        job.counters[_KEPT] = nms.list_kept_boxes()


@cache
def _compiled(kernel: Kernel) -> Worker:
    programs = _Programs(_leaf(kernel), _extents(), _worth_a_visit(), plan(kernel).exceeds)
    return Worker(_nms, Layout(_FIELDS, kernel.parameters + 1), programs, kernel.widths[0] + 1)


def _memory_size(count: int, width: int) -> int:
    """Return the number of 8-byte elements in the worker's arrays, with room to align the tree."""
    return (width + 5) * count + 2 * LANES + trees.max_blocks(count) * (2 + _NODE * LANES) + 8


def kept(
    kernel: Kernel,
    numbers: tuple[float, ...],
    boxes: np.ndarray,
    order: np.ndarray,
    groups: np.ndarray | None,
) -> np.ndarray:
    """Return the indices of the kept boxes, best first.

    Args:
        kernel: The float64 measure of overlap.
        numbers: The threshold, then the kernel's parameters.
        boxes: One or more rows of any real type.
        order: The int64 indices of all boxes, best first. This array is overwritten.
        groups: The number of each box's group, counted from 0.
    """
    worker, (count, width), packing = _compiled(kernel), boxes.shape, trees.packing(boxes, groups)
    if boxes.dtype.char not in "fd" or not boxes.flags.carray:
        boxes = np.array(boxes, np.float64, order="C")
    groups = None if groups is None else groups.astype(np.int64)
    memory, address = np.empty(_memory_size(count, width), np.int64), jobs.address
    inputs = address(boxes), boxes.itemsize, 0 if groups is None else address(groups)
    job = worker.job(*inputs, address(order), address(packing), count, address(memory), *numbers)
    while job[_NEXT] < count:
        worker.function(job)
    return order[: job[_KEPT]]


def launch(kernel: Kernel, numbers: tuple[float, ...], ranked: Tensor) -> Tensor:
    """Return which boxes are kept. The boxes are float64, best first, and laid out as in `formula.nms`."""
    rows, is_kept = ranked.numpy(), np.zeros(len(ranked), bool)
    is_kept[kept(kernel, numbers, rows[:, :-1], np.arange(len(rows)), rows[:, -1])] = True
    return torch.from_numpy(is_kept)
