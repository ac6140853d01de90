"""List the boxes that overlap, and the points that lie inside boxes."""

import math
from functools import cache

import torch
from torch import Tensor

from rotloss import backends, shapes, tensors
from rotloss.arguments import Backend, choice
from rotloss.arrays import accepts_arrays
from rotloss.assignment.containment import point_search
from rotloss.formula import op
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Row, Value
from rotloss.formula.pairwise import Interval, upright
from rotloss.formula.search import Search
from rotloss.geometry.iou import FLAT, MODES, Mode, iou_kernel, outline
from rotloss.geometry.nms import check_threshold
from rotloss.tensors import precision

_UPRIGHT = 4  # the numbers in (x1, y1, x2, y2)


def box_bounds(box: Row, threshold: Value) -> list[Interval]:
    """Return the upright bounds. A box with no width gets none, so that zero padding costs no time."""
    if len(box) == _UPRIGHT:
        x, y = (box[0], box[2]), (box[1], box[3])
        flat = (box[2] <= box[0]) | (box[3] <= box[1])
    else:
        x, y = upright(outline(box))
        sides = (
            box[2:4] if len(box) == 5 else [op.maximum(*box[i::2]) - op.minimum(*box[i::2]) for i in (0, 1)]
        )
        flat = op.equal(sides[0], 0) | op.equal(sides[1], 0)
    return [(op.where(flat, math.nan, x[0]), op.where(flat, math.nan, x[1])), y]


def _upright_overlap(a: Row, b: Row, anchor: None, mode: str) -> Value:
    """Compute the IoU of upright boxes, rounded exactly as PyTorch rounds it.

    Assigners treat anchors of exactly equal IoU alike, so ties must be preserved.
    """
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


def run_search(
    search: Search, threshold: float, a: Tensor, b: Tensor, backend: str, listing: bool = True
) -> tuple[Tensor, ...]:
    """Run a backend's launcher on two non-empty sets of boxes, and return the result on their device."""
    dtype, launch = getattr(torch, search.kernel.dtype), backends.launcher(backend, "search")
    if backend == "cpu" and not a.is_cpu:
        results = run_search(search, threshold, a.cpu(), b.cpu(), backend, listing)
        return tuple(result.to(a.device) for result in results)
    return launch(search, threshold, tensors.plain(a, dtype), tensors.plain(b, dtype), listing)


def _empty_pairs(a: Tensor, b: Tensor, count: int | torch.SymInt) -> tuple[Tensor, Tensor, Tensor]:
    i, j, values = (
        a.new_empty(count, dtype=x) for x in (torch.int64, torch.int64, tensors.working_dtype(a, b))
    )
    return i, j, values


def _pairs(a: Tensor, b: Tensor, threshold: float, mode: str, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """List the pairs. `mode` is "iou" or "iof" if `b` holds boxes, and that of `point_search` otherwise."""
    if not (a.shape[0] and b.shape[0]):
        return _empty_pairs(a, b, 0)
    dtype, widths = tensors.working_dtype(a, b), (a.shape[1], b.shape[1])
    if mode in MODES:
        search = overlap_search(dtype, widths, mode)
    else:
        search = point_search(precision(dtype), widths[0], mode)
    i, j, values = run_search(search, threshold, a, b, backend)
    return i, j, values


# The host waits for the number of pairs, which a CUDA graph cannot capture.
_pairs_operator = torch.library.custom_op(
    "rotloss::pairs", _pairs, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_pairs_operator.register_fake(lambda a, b, *_: _empty_pairs(a, b, torch.library.get_ctx().new_dynamic_size()))


def _list_pairs(
    a: Tensor, b: Tensor, threshold: float, mode: str, backend: Backend | None
) -> tuple[Tensor, ...]:
    if tensors.is_traced():
        return _pairs_operator(a.detach(), b.detach(), threshold, mode, backends.choose(backend, a))
    return _pairs(a, b, threshold, mode, backends.choose(backend, a))


@accepts_arrays
def overlapping_pairs(
    a: Tensor, b: Tensor, threshold: float = 0.0, mode: Mode = "iou", *, backend: Backend | None = None
) -> tuple[Tensor, ...]:
    """List the pairs of boxes whose exact IoU is above a threshold, without computing the whole matrix.

    A box that holds NaN or infinity overlaps nothing. The search is fastest if `b` is the larger set and its
    neighbouring rows are close together in the image, as in a grid of anchors.

    Args:
        a: Boxes of shape (N, 5), corners of shape (N, 8) or (N, 4, 2), or upright boxes of shape (N, 4) as
            (x1, y1, x2, y2).
        b: M boxes in one of those forms. If one set holds upright boxes, both must.
        threshold: The IoU that a pair must exceed.
        mode: With "iof", the overlap is divided by the area of the box of `a`, and not by the union.
        backend: "triton" or "cpu". By default it follows the device.

    Returns:
        The indices into `a`, the indices into `b`, and the IoUs. They are sorted by the two indices.

    Examples:
        >>> anchors = torch.tensor([[50.0, 0, 4, 2, 0], [0, 0, 2, 2, 0]])
        >>> rotloss.assignment.overlapping_pairs(torch.tensor([[0.0, 0, 4, 2, 0]]), anchors)
        (tensor([0]), tensor([1]), tensor([0.5000]))
    """
    a = shapes.as_list("a", a, (_UPRIGHT, *FLAT))
    b = shapes.as_list("b", b, (_UPRIGHT,) if a.shape[1] == _UPRIGHT else FLAT)
    tensors.check_device("b", b, "a", a)
    return _list_pairs(a, b, check_threshold(threshold), choice("mode", mode, MODES), backend)


@accepts_arrays
def points_in_boxes(boxes: Tensor, points: Tensor, *, backend: Backend | None = None) -> tuple[Tensor, ...]:
    """List the points that lie inside each box or on its edge.

    A box or point that holds NaN or infinity is in no pair.

    Args:
        boxes: Boxes of shape (N, 5), or the corners of any quadrilaterals, of shape (N, 8) or (N, 4, 2).
        points: Points of shape (M, 2), as (x, y).
        backend: "triton" or "cpu". By default it follows the device.

    Returns:
        The indices into `boxes` and the indices into `points`, sorted by box and then by point.

    Examples:
        >>> points = torch.tensor([[1.0, 0], [9, 9], [-1, 0.5]])
        >>> rotloss.assignment.points_in_boxes(torch.tensor([[0.0, 0, 4, 2, 0]]), points)
        (tensor([0, 0]), tensor([0, 2]))
    """
    boxes = shapes.as_list("boxes", boxes, FLAT)
    points = shapes.as_list("points", points, (2,))
    tensors.check_device("points", points, "boxes", boxes)
    return _list_pairs(boxes, points, 0.0, "inside", backend)[:2]


def points_in_rectangles(
    corners: Tensor, points: Tensor, backend: Backend | None = None
) -> tuple[Tensor, ...]:
    """Do what `points_in_boxes` does, for (N, 8) corners that are known to go around rectangles.

    A point is projected on two edges, so that one on an edge is rounded as Ultralytics rounds it.
    """
    return _list_pairs(corners, points, 0.0, "projected", backend)[:2]
