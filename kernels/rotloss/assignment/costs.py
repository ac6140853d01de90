"""A loss of every prediction with every target, as matching by least cost needs."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor

from rotloss import backends, nn, tensors
from rotloss.arguments import Backend
from rotloss.dispatch import kernel_of
from rotloss.formula.elementary import saturate
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Value
from rotloss.formula.pairwise import plan
from rotloss.fusion import FusedLoss
from rotloss.geometry.iou import FLAT


@cache
def _as_row_by_row(kernel: Kernel) -> Kernel:
    """Our losses turn an overflow into the largest number. This refuses one that sums over pixels."""

    @wraps(kernel.formula)
    def formula(*arguments: Any) -> Value:
        return saturate(kernel.formula(*arguments))

    bounded = kernel._replace(formula=formula)
    plan(bounded)
    return bounded


def cost_matrix(
    loss: str | Callable[..., Tensor],
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    backend: Backend | None = None,
    **parameters: Any,
) -> Tensor:
    """The (N, M) values of a loss, by name or fused, for N predictions and M targets.

    `parameters` are the loss's own, and `anchor` has a row for each prediction. The losses that sum over
    pixels are refused. With an anchor, a gradient, or under `torch.compile`, it copies the boxes
    of all pairs, which is slower and takes about 10 times the matrix's memory.
    """
    given: Any = loss
    function = given if given in nn.FUNCTIONS.values() else nn._function(given)
    tensors.check_list("pred", pred, FLAT)
    tensors.check_list("target", target, FLAT)
    tensors.check_device("target", target, "pred", pred)
    tensors.refuse_tangents(pred, target)
    for name in ("weight", "reduction", "avg_factor"):
        if name in parameters:
            raise TypeError(f"cost_matrix takes no {name}: it returns every pair's value")
    dtype, rows, columns = tensors.working_dtype(pred, target), pred.shape[0], target.shape[0]
    # A fused loss recognises the expanded boxes below, and does not copy them either.
    if not (expands := tensors.is_traced() or isinstance(function, FusedLoss)):
        kernel, numbers = kernel_of(
            function, tensors.precision(dtype), (pred.shape[1], target.shape[1]), **parameters
        )
        kernel = _as_row_by_row(kernel)
    if expands or anchor is not None or not rows * columns or tensors.needs_gradient(pred, target):
        if anchor is not None:
            tensors.check_partner("anchor", anchor, (5,), "pred", pred)
            anchor = anchor[:, None].expand(-1, columns, -1)
        pred, target = pred[:, None].expand(-1, columns, -1), target.expand(rows, -1, -1)
        return function(pred, target, anchor=anchor, reduction="none", backend=backend, **parameters)
    chosen = backends.choose(backend, pred)
    a, b = (boxes.detach().to("cpu" if chosen == "cpu" else pred.device, dtype) for boxes in (pred, target))
    return backends.launcher(chosen, "pairwise")(kernel, numbers, a, b).to(pred.device)
