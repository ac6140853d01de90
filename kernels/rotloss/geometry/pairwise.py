"""The IoU of every box of one set with every box of another."""

from torch import Tensor

from rotloss import backends, tensors
from rotloss.arguments import Backend, choice
from rotloss.geometry import operators
from rotloss.geometry.iou import FLAT, MODES, SOLID, Mode, iou_kernel, row_gradients

_PAIRS_AT_A_TIME = 1 << 18  # in the backward pass, which copies both boxes of each


def _matrix(a: Tensor, b: Tensor, backend: str, mode: str = "iou") -> Tensor:
    if not (a.shape[0] and b.shape[0]):
        return a.new_zeros(a.shape[0], b.shape[0])
    kernel = iou_kernel(a.dtype, (a.shape[1], b.shape[1]), mode)
    return backends.launcher(backend, "pairwise")(kernel, (), a, b)


def _gradient(upstream: Tensor, moving: Tensor, fixed: Tensor, backend: str, mode: str, side: int) -> Tensor:
    total, weights = moving.new_zeros(moving.shape), upstream.T if side else upstream
    for pairs in weights.nonzero().split(_PAIRS_AT_A_TIME):
        rows, columns = pairs.unbind(1)
        grads = row_gradients(weights[rows, columns], moving[rows], fixed[columns], backend, mode, side)
        total.index_add_(0, rows, grads)
    return total


_operator = operators.register("pairwise_skew_iou", _matrix, _gradient, pairwise=True)


def _all_pairs(a: Tensor, b: Tensor, mode: str, widths: tuple[int, ...], backend: Backend | None) -> Tensor:
    for name, boxes in (("a", a), ("b", b)):
        tensors.check_list(name, boxes, widths)
    tensors.check_device("b", b, "a", a)
    tensors.refuse_tangents(a, b)
    return operators.call(_operator, a, b, backend, mode)


def pairwise_skew_iou(a: Tensor, b: Tensor, mode: Mode = "iou", *, backend: Backend | None = None) -> Tensor:
    """The (N, M) exact IoU of N boxes with M, differentiable in both. Each set is (…, 5) or (…, 8) corners.

    With mode="iof" the overlap is divided by the area of the box of `a`, in place of the union.
    """
    return _all_pairs(a, b, choice("mode", mode, MODES), FLAT, backend)


def pairwise_skew_iou_3d(a: Tensor, b: Tensor, *, backend: Backend | None = None) -> Tensor:
    """The (N, M) exact IoU of (N, 7) and (M, 7) boxes, which are written as for `skew_iou_3d`."""
    return _all_pairs(a, b, "iou", SOLID, backend)
