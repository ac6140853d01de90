"""The compiled loop that looks up each detection in the tree of labels that `candidates` builds."""

from functools import cache
from typing import NamedTuple

from rotloss.cpu.code import Array, Code, Scalar, Variable
from rotloss.cpu.jobs import Job, Layout, Worker

_REACH = 0.67  # the search distance from a detection's centre, in side lengths: just over 1/2 + 1/6
_AREAS = 2.001  # boxes whose areas differ by a larger factor cannot reach an IoU of 1/2
_ROUNDING = 1e-14  # the rounding error of a position, relative to its distance from the origin
_FIELDS = ("tree", "boxes", "axes", "groups", "starts", "pairs", "state", "leaves", "count", "capacity")


class _Rectangle(NamedTuple):
    """A rectangle around a detection. It spans `left` to `right` along (ux, uy), and `low` to `high` across.

    The spans are measured from the detection's first point, in multiples of the length of (ux, uy).
    """

    ux: Scalar
    uy: Scalar
    left: Scalar
    right: Scalar
    low: Scalar
    high: Scalar
    area: Scalar  # The area of the detection itself.


def _around_rectangle(box: Array, cos: Scalar, sin: Scalar) -> _Rectangle:
    right, high = abs(box[2]) / 2, abs(box[3]) / 2
    return _Rectangle(cos, sin, 0 - right, right, 0 - high, high, 4 * right * high)


def _around_corners(code: Code, box: Array) -> _Rectangle:
    """Return the rectangle that encloses four corners and is parallel to their longest edge."""
    ux = uy = left = right = low = high = code.variable(0.0).get()
    for k in range(0, 8, 2):
        dx, dy = box[k] - box[(k + 2) % 8], box[k + 1] - box[(k + 3) % 8]
        longer = dx * dx + dy * dy > ux * ux + uy * uy
        ux, uy = code.where(longer, dx, ux), code.where(longer, dy, uy)
    for k in range(2, 8, 2):
        dx, dy = box[k] - box[0], box[k + 1] - box[1]
        along, across = dx * ux + dy * uy, dy * ux - dx * uy
        left, right = code.minimum(left, along), code.maximum(right, along)
        low, high = code.minimum(low, across), code.maximum(high, across)
    area = abs((box[4] - box[0]) * (box[7] - box[3]) - (box[5] - box[1]) * (box[6] - box[2])) / 2
    return _Rectangle(ux, uy, left, right, low, high, area)


def _push_roots(code: Code, stack: Array, first: Scalar, last: Scalar) -> Variable:
    """Push the fewest nodes that cover the leaves in `range(first, last)`, and return their number."""
    start, stop, depth = code.variable(first), code.variable(last), code.variable(0)
    with code.while_(lambda: start < stop):
        stack[depth] = start
        depth.add(start & 1)
        stack[depth] = stop - 1
        depth.add(stop & 1)
        start.set((start + 1) >> 1)
        stop.set(stop >> 1)
    return depth


def _list_labels(code: Code, job: Job, width: int, detection: Scalar, pair_count: Variable) -> None:
    """Add the labels of the detection's image and class that lie near it to the list of pairs."""
    box, axes = job.array("boxes", "float64").offset(detection * width), job.array("axes", "float64")
    if width == 5:
        rectangle = _around_rectangle(box, axes[detection], axes[job["count"] + detection])
    else:
        rectangle = _around_corners(code, box)
    (ux, uy, left, right, low, high, area), x, y = rectangle, box[0], box[1]
    smallest, largest = area / _AREAS, _AREAS * (right - left) * (high - low) / (ux * ux + uy * uy)
    slack = _ROUNDING * (abs(x) + abs(y)) * (abs(ux) + abs(uy))
    along, across = _REACH * (right - left) + slack, _REACH * (high - low) + slack
    middle_u, middle_v = (left + right) / 2, (low + high) / 2

    leaves, pairs, stack = job["leaves"], job.array("pairs", "int64"), code.local_array(256, "int64")
    starts = job.array("starts", "int64").offset(job.array("groups", "int64")[detection])
    depth = _push_roots(code, stack, starts[0] + leaves, starts[1] + leaves)
    with code.while_(lambda: depth > 0):
        depth.add(-1)
        index = stack[depth]
        node = job.array("tree", "float64").offset(6 * index)
        half_x, half_y = (node[3] - node[0]) / 2, (node[4] - node[1]) / 2
        dx, dy = node[0] - x + half_x, node[1] - y + half_y
        near = abs(dx * ux + dy * uy - middle_u) <= along + half_x * abs(ux) + half_y * abs(uy)
        near &= abs(dy * ux - dx * uy - middle_v) <= across + half_x * abs(uy) + half_y * abs(ux)
        with code.when(near & (node[2] < largest) & (node[5] > smallest)):  # noqa: SIM117
            with code.either(index < leaves) as (inner, leaf):
                with inner:
                    stack[depth], stack[depth + 1] = 2 * index, 2 * index + 1
                    depth.add(2)
                with leaf:
                    pairs[pair_count], pairs[job["capacity"] + pair_count] = detection, index - leaves
                    pair_count.add(1)


def _search_labels(code: Code, job: Job, width: int) -> None:
    """Continue from the detection in `state[0]` for as long as the list of pairs has room."""
    state, groups, starts = (job.array(name, "int64") for name in ("state", "groups", "starts"))
    detection, pair_count = code.variable(state[0]), code.variable(0)

    def has_room() -> Scalar:
        group = groups[code.minimum(detection, job["count"] - 1)]
        return pair_count + starts[group + 1] - starts[group] <= job["capacity"]

    with code.while_(lambda: (detection < job["count"]) & has_room()):
        _list_labels(code, job, width, detection.get(), pair_count)
        detection.add(1)
    state[0], state[1] = detection, pair_count


@cache
def search_worker(width: int) -> Worker:
    """Return the worker for detections that have `width` numbers each."""
    return Worker(_search_labels, Layout(_FIELDS), width)
