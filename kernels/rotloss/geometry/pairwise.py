"""The IoU of every box of one set with every box of another."""

from torch import Tensor

from rotloss import backends, shapes, tensors
from rotloss.arguments import Backend, choice
from rotloss.arrays import accepts_arrays
from rotloss.geometry import operators
from rotloss.geometry.iou import FLAT, MODES, SOLID, Mode, iou_kernel, row_gradients

_PAIRS_AT_A_TIME = 1 << 18  # in the backward pass, which copies both boxes of each


def _matrix(a: Tensor, b: Tensor, backend: str, mode: str = "iou") -> Tensor:
    return backends.all_pairs(iou_kernel(a.dtype, (a.shape[-1], b.shape[-1]), mode), (), a, b, backend)


def _gradient(upstream: Tensor, moving: Tensor, fixed: Tensor, backend: str, mode: str, side: int) -> Tensor:
    total, weights = moving.new_zeros(moving.shape), upstream.mT if side else upstream
    for pairs in weights.nonzero().split(_PAIRS_AT_A_TIME):
        *batch, rows, columns = indices = pairs.unbind(1)
        boxes = moving[(*batch, rows)], fixed[(*batch, columns)]
        for axis, index in enumerate(batch):
            rows = rows + index * total.shape[axis + 1 : -1].numel()
        total.flatten(0, -2).index_add_(0, rows, row_gradients(weights[indices], *boxes, backend, mode, side))
    return total


_operator = operators.register("pairwise_skew_iou", _matrix, _gradient, pairwise=True)


def _all_pairs(a: Tensor, b: Tensor, mode: str, widths: tuple[int, ...], backend: Backend | None) -> Tensor:
    a, b = shapes.as_sets(("a", "b"), a, b, widths)
    tensors.refuse_tangents(a, b)
    return operators.call(_operator, a, b, backend, mode)


@accepts_arrays
def pairwise_skew_iou(a: Tensor, b: Tensor, mode: Mode = "iou", *, backend: Backend | None = None) -> Tensor:
    """Compute the exact IoU of every box of one set with every box of another.

    Args:
        a: (N, 5) boxes, or corners of shape (N, 8) or (N, 4, 2). Leading axes make a batch of such sets.
        b: M boxes in any of those forms. The batch axes of the two sets are broadcast together.
        mode: With "iof", the overlap is divided by the area of the box of `a`, and not by the union.
        backend: "triton" or "cpu". By default it follows the device.

    Returns:
        The (..., N, M) values, which are differentiable in both sets. NumPy arrays give an array.

    Examples:
        >>> pairwise_skew_iou(torch.rand(8, 900, 5), torch.rand(8, 40, 5)).shape
        torch.Size([8, 900, 40])
    """
    return _all_pairs(a, b, choice("mode", mode, MODES), FLAT, backend)


@accepts_arrays
def pairwise_skew_iou_3d(a: Tensor, b: Tensor, *, backend: Backend | None = None) -> Tensor:
    """Compute the exact IoU of every 3D box of one set with every box of another.

    Args:
        a: Boxes of shape (..., N, 7), as in `skew_iou_3d`.
        b: Boxes of shape (..., M, 7). The batch axes of the two sets are broadcast together.
        backend: "triton" or "cpu". By default it follows the device.

    Returns:
        The (..., N, M) values, which are differentiable in both sets. NumPy arrays give an array.

    Examples:
        >>> rotloss.pairwise_skew_iou_3d(torch.rand(100, 7), torch.rand(20, 7)).shape
        torch.Size([100, 20])
    """
    return _all_pairs(a, b, "iou", SOLID, backend)
