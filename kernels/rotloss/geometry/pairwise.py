"""The IoU of every box of one set with every box of another."""

import torch
from torch import Tensor

from rotloss import backends, tensors
from rotloss.arguments import Backend
from rotloss.formula.kernel import Kernel
from rotloss.losses.iou import iou, outline, skew_iou

IOU = {
    torch.float32: Kernel(iou, "float32", symmetric=True, prefilter=outline),
    torch.float64: Kernel(iou, "float64", symmetric=True, prefilter=outline),
}


def _matrix(a: Tensor, b: Tensor, backend: str) -> Tensor:
    if not (a.shape[0] and b.shape[0]):
        return a.new_zeros(a.shape[0], b.shape[0])
    return backends.launcher(backend, "pairwise")(IOU[a.dtype], (), a, b)


_traceable = torch.library.custom_op("rotloss::pairwise_skew_iou", _matrix, mutates_args=())
_traceable.register_fake(lambda a, b, backend: a.new_empty(a.shape[0], b.shape[0]))


def pairwise_skew_iou(a: Tensor, b: Tensor, *, backend: Backend | None = None) -> Tensor:
    """The (N, M) exact IoU of (N, 5) and (M, 5) boxes.

    If either requires a gradient, the pairs that overlap are computed again by `skew_iou`, which
    is slower and synchronises with a GPU. Detach the boxes for matching and assignment.
    """
    tensors.check_list("a", a)
    tensors.check_list("b", b)
    tensors.check_device("b", b, "a", a)
    tensors.refuse_tangents(a, b)
    chosen, dtype = backends.choose(backend, a), tensors.working_dtype(a, b)
    device = "cpu" if chosen == "cpu" else a.device
    matrix = _traceable if tensors.is_traced() else _matrix
    out = matrix(a.detach().to(device, dtype), b.detach().to(device, dtype), chosen).to(a.device)
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        rows, columns = out.nonzero(as_tuple=True)
        out = out.index_put((rows, columns), skew_iou(a[rows], b[columns], backend=backend))
    return out
