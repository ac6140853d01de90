"""A loss of every prediction with every target, as matching by least cost needs."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor

from rotloss import backends, nn, shapes, tensors
from rotloss.arguments import Backend
from rotloss.arrays import accepts_arrays
from rotloss.dispatch import kernel_of
from rotloss.formula import op
from rotloss.formula.elementary import saturate
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Value
from rotloss.formula.program import ancestry
from rotloss.fusion import FusedLoss, FusedModule
from rotloss.geometry.iou import FLAT


@cache
def _as_row_by_row(kernel: Kernel) -> Kernel | None:
    """Return an N×M kernel that gives the loss's usual values, or None for a sum over pixels.

    Like the loss itself, it turns an overflow into the largest finite number.
    """
    first, second, parameters = (op.inputs(n, kernel.dtype) for n in (*kernel.widths, kernel.parameters))
    if any(value.name == "sum" for value in ancestry([kernel(first, second, None, parameters)])):
        return None

    @wraps(kernel.formula)
    def formula(*arguments: Any) -> Value:
        return saturate(kernel.formula(*arguments))

    return kernel._replace(formula=formula)


def _function_and_settings(loss: Any) -> tuple[Callable[..., Tensor], dict[str, Any]]:
    if isinstance(loss, FusedLoss) or not isinstance(loss, nn.Loss):
        return loss if loss in nn.FUNCTIONS.values() else nn.function_of(loss), {}
    if type(loss).forward is not nn.Loss.forward:
        raise TypeError(
            f"{type(loss).__name__} has a forward of its own, which a cost matrix would skip: "
            "pass rotloss.fuse(module), or the module's name and settings"
        )
    return loss.function, {key: value for key, value in loss.settings().items() if key != "reduction"}


@accepts_arrays
def cost_matrix(
    loss: str | Callable[..., Tensor],
    pred: Tensor,
    target: Tensor,
    *,
    anchor: Tensor | None = None,
    backend: Backend | None = None,
    **parameters: Any,
) -> Tensor:
    """Compute a loss of every prediction with every target, for matching by least cost.

    With an anchor, with a gradient, under `torch.compile`, or for a loss that sums over pixels, the boxes of
    all pairs are copied. That is slower, and takes about 10 times the matrix's memory.

    Args:
        loss: A built-in loss (its name, its function, or a module of `rotloss.nn`), or a fused function or
            module. A module's reduction is ignored.
        pred: (N, 5) boxes, or corners of shape (N, 8) or (N, 4, 2) if the loss takes corners. Leading axes
            make a batch of such sets.
        target: M boxes in any of those forms. The batch axes of the two sets are broadcast together.
        anchor: One (..., N, 5) box per prediction, or boxes that broadcast to that shape.
        backend: "triton" or "cpu". By default it follows the device.
        **parameters: The loss's own parameters. They override a module's settings.

    Returns:
        The (..., N, M) values.

    Examples:
        >>> cost_matrix("kld", torch.rand(8, 900, 5), torch.rand(8, 40, 5), tau=1.0).shape
        torch.Size([8, 900, 40])
    """
    for name in ("weight", "reduction", "avg_factor"):
        if name in parameters:
            raise TypeError(f"cost_matrix takes no {name}: it returns every pair's value")
    function, settings = _function_and_settings(loss)
    parameters = settings | parameters
    if isinstance(function, FusedModule):
        function, parameters = nn.with_attributes(function, parameters)
    own_backend = parameters.pop("backend", None)
    backend = backend or own_backend
    a, b = shapes.as_sets(("pred", "target"), pred, target, FLAT)
    tensors.refuse_tangents(a, b)
    # A fused loss recognises the expanded boxes below, and does not copy them either.
    if not tensors.is_traced() and not isinstance(function, FusedLoss):
        dtype = tensors.precision(tensors.working_dtype(a, b))
        kernel, numbers = kernel_of(function, dtype, (a.shape[-1], b.shape[-1]), **parameters)
        if anchor is None and not tensors.needs_gradient(a, b) and (bounded := _as_row_by_row(kernel)):
            return backends.all_pairs(bounded, numbers, a, b, backends.choose(backend, a))
    pairs = (*a.shape[:-1], b.shape[-2], -1)
    if anchor is not None:
        anchor = shapes.as_partner("anchor", anchor, (5,), "pred", a).unsqueeze(-2).expand(pairs)
    a, b = a.unsqueeze(-2).expand(pairs), b.unsqueeze(-3).expand(pairs)
    # A fused function may be written for corners in either shape, so it gets the one that was given.
    a, b = (x.unflatten(-1, (4, 2)) if given.shape[-1] == 2 else x for x, given in ((a, pred), (b, target)))
    values = function(a, b, anchor=anchor, reduction="none", backend=backend, **parameters)
    if not isinstance(values, Tensor):
        raise TypeError(f"a cost matrix needs one result, but the loss returns a {type(values).__name__}")
    # A fused loss may return several terms per pair.
    return values.flatten(len(pairs) - 1).sum(-1) if values.ndim >= len(pairs) else values
