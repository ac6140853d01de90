"""Lists of the pairs that matter: boxes that overlap, and points inside boxes."""

from functools import cache

import torch
from torch import Tensor

from rotloss import backends, tensors
from rotloss.arguments import Backend, choice
from rotloss.formula import op
from rotloss.formula.elementary import cos_sin, into_axes, pick
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Row, Value
from rotloss.formula.pairwise import Interval, upright
from rotloss.formula.search import Search
from rotloss.geometry.iou import FLAT, MODES, Mode, iou_kernel, outline

_UPRIGHT = 4  # the numbers in (x1, y1, x2, y2)


def precision(dtype: torch.dtype) -> op.DType:
    return "float64" if dtype is torch.float64 else "float32"


def check_threshold(threshold: float) -> float:
    if not tensors.is_number(threshold) or not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be a number from 0 to 1, not {threshold!r}")
    return float(threshold)


def box_bounds(box: Row, threshold: Value) -> list[Interval]:
    return [(box[0], box[2]), (box[1], box[3])] if len(box) == _UPRIGHT else upright(outline(box))


def _upright_overlap(a: Row, b: Row, anchor: None, mode: str) -> Value:
    """Rounded as PyTorch rounds, since assigners treat the many anchors of exactly equal IoU alike."""
    w, h = (op.maximum(op.minimum(a[i + 2], b[i + 2]) - op.maximum(a[i], b[i]), 0) for i in (0, 1))
    own, other = (op.rounded((box[2] - box[0]) * (box[3] - box[1])) for box in (a, b))
    shared = op.rounded(w * h)
    return op.rounded(shared / (own if mode == "iof" else own + other - shared))


@cache
def overlap_search(dtype: torch.dtype, widths: tuple[int, int], mode: str) -> Search:
    if _UPRIGHT in widths:
        kernel = Kernel(_upright_overlap, precision(dtype), widths, options=(mode,))
    else:
        kernel = iou_kernel(dtype, widths, mode)
    return Search(kernel, box_bounds, box_bounds)


def _inside(box: Row, point: Row, anchor: None) -> Value:
    if len(box) == 5:
        u, v = into_axes(point[0] - box[0], point[1] - box[1], *cos_sin(box[4]))
        inside = (abs(u) <= 0.5 * abs(box[2])) & (abs(v) <= 0.5 * abs(box[3]))
    else:
        first, second = box[2:4], box[6:]
        inside = _along(box[:2], first, second, point) & _along(box[:2], second, first, point)
    return op.where(inside, op.constant(1, box[0].dtype), 0)


def _along(start: Row, end: Row, other: Row, point: Row) -> Value:
    """Whether the point's shadow falls on an edge. No product is fused, so every device decides alike.

    An edge of no length runs at right angles to the other edge from `start`, which ends at `other`.
    """
    collapsed = op.equal(start[0], end[0]) & op.equal(start[1], end[1])
    direction = pick(
        collapsed, (start[1] - other[1], other[0] - start[0]), (end[0] - start[0], end[1] - start[1])
    )

    def projected(p: Row) -> Value:
        x, y = (op.rounded((p[i] - start[i]) * direction[i]) for i in (0, 1))
        return x + y

    return (projected(point) >= 0) & (projected(point) <= projected(end))


def _rectangle_bounds(box: Row, threshold: Value) -> list[Interval]:
    """Of a box, or of corners with room for their rounding."""
    if len(box) == 5:
        return upright(outline(box))
    room = op.by_dtype(threshold, 2e-6, 4e-15) * op.maximum(*map(abs, box))
    return [(op.minimum(*box[i::2]) - room, op.maximum(*box[i::2]) + room) for i in (0, 1)]


def _point_bounds(point: Row, threshold: Value) -> list[Interval]:
    return [(x, x) for x in point]


@cache
def point_search(dtype: torch.dtype, width: int) -> Search:
    return Search(Kernel(_inside, precision(dtype), (width, 2)), _rectangle_bounds, _point_bounds)


def run_search(
    search: Search, threshold: float, a: Tensor, b: Tensor, backend: Backend | None, listing: bool = True
) -> tuple[Tensor, ...]:
    """What the launchers return, for any boxes on any device."""
    if (
        torch.compiler.is_compiling()
    ):  # the length of a list depends on the data, so it is left out of the graph
        return torch.compiler.disable(run_search)(search, threshold, a, b, backend, listing)
    chosen, dtype, home = backends.choose(backend, a), getattr(torch, search.kernel.dtype), a.device
    if not (len(a) and len(b)):
        nothing = tuple(a.new_empty(0, dtype=kind) for kind in (torch.int64, torch.int64, dtype))
        return nothing if listing else (a.new_zeros(len(a), dtype=torch.bool),)
    a, b = (boxes.detach().to("cpu" if chosen == "cpu" else home, dtype).resolve_neg() for boxes in (a, b))
    return tuple(x.to(home) for x in backends.launcher(chosen, "search")(search, threshold, a, b, listing))


def overlapping_pairs(
    a: Tensor, b: Tensor, threshold: float = 0.0, mode: Mode = "iou", *, backend: Backend | None = None
) -> tuple[Tensor, ...]:
    """(i, j, IoU) of each a[i] and b[j] whose exact IoU is above `threshold`, sorted by i and then j.

    Each set is (N, 5) boxes or (N, 8) corners, or both are (N, 4) upright boxes as (x1, y1, x2, y2).
    `mode` is as in `pairwise_skew_iou`. A box that holds NaN or infinity overlaps nothing.
    It is fastest if `b` is the larger set and has neighbours together, as a grid of anchors has.
    """
    tensors.check_list("a", a, (_UPRIGHT, *FLAT))
    tensors.check_list("b", b, (_UPRIGHT,) if a.shape[1] == _UPRIGHT else FLAT)
    tensors.check_device("b", b, "a", a)
    widths = a.shape[1], b.shape[1]
    search = overlap_search(tensors.working_dtype(a, b), widths, choice("mode", mode, MODES))
    return run_search(search, check_threshold(threshold), a, b, backend)


def points_in_boxes(boxes: Tensor, points: Tensor, *, backend: Backend | None = None) -> tuple[Tensor, ...]:
    """(i, j) of each points[j] inside boxes[i] or on its edge, sorted by i and then j.

    `boxes` is (N, 5), or (N, 8) for the corners of rectangles, in order around each. `points` is (M, 2).
    A box or point that holds NaN or infinity is in no pair.
    """
    tensors.check_list("boxes", boxes, FLAT)
    tensors.check_list("points", points, (2,))
    tensors.check_device("points", points, "boxes", boxes)
    search = point_search(tensors.working_dtype(boxes, points), boxes.shape[1])
    return run_search(search, 0.0, boxes, points, backend)[:2]
