"""Calling a user's loss as they wrote it: a function, or a module with PyTorch's or MMRotate's signature."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rotbench.errors import InputError
from rotbench.losses.loading import signature_of

# MMRotate's KFLoss takes the decoded boxes under these names, after the two that it regresses.
_DECODED = {"pred_decode": 0, "targets_decode": 1}
_SUPPLIED = ("anchor", "weight", "avg_factor", "reduction", "reduction_override", *_DECODED)


class NotPerPair(ValueError):
    """A user's function ran, but returned something else than one value per pair."""


class LossExited(RuntimeError):
    """A user's function called sys.exit()."""


class UserCall:
    """A way to call a user's loss. Its signature is read only once, because these calls are timed."""

    def __init__(self, label: str, function: Callable[..., Any], parameters: dict[str, Any]) -> None:
        arguments = signature_of(function)
        free = {name: x for name, x in list(arguments.items())[2:] if name not in parameters}
        required = [
            name
            for name, x in free.items()
            if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        ]
        for name in required:
            if name not in _SUPPLIED:
                raise InputError(f"{label} needs a value for {name}: add :{name}=VALUE to its name")
        # A `weight` whose default is a number scales the loss. It is no weight for each pair.
        self.takes_weight = "weight" in required or ("weight" in free and free["weight"].default is None)
        self.takes_avg_factor = "avg_factor" in free
        self.like_mmrotate = "reduction_override" in arguments
        self.takes_anchor, self.needs_anchor = "anchor" in free, "anchor" in required
        self.required = required
        self._decoded = {name: side for name, side in _DECODED.items() if name in free}
        self._calls = {
            reduction: self._reducing(function, parameters, arguments, reduction)
            for reduction in ("none", "mean", "sum")
        }
        self._calls["own"] = function, parameters  # it reduces as it has been set to
        self.reduces = self._calls["none"] != self._calls["mean"]

    @staticmethod
    def _reducing(
        function: Callable[..., Any], parameters: dict[str, Any], arguments: dict[str, Any], reduction: str
    ) -> tuple[Callable[..., Any], dict[str, Any]]:
        for keyword in ("reduction_override", "reduction"):
            if keyword in arguments:
                return function, parameters | {keyword: reduction}
        own = getattr(function, "reduction", None)
        if isinstance(function, torch.nn.Module) and isinstance(own, str) and own != reduction:
            function = copy.copy(function)  # the user's own keeps its setting
            function.reduction = reduction  # type: ignore[assignment]
        return function, parameters

    def __call__(self, reduction: str, pred: Any, target: Any, **keywords: Any) -> Any:
        function, parameters = self._calls[reduction]
        for name, side in self._decoded.items():
            keywords[name] = (pred, target)[side]
        if self.needs_anchor and keywords.get("anchor") is None:
            keywords["anchor"] = target
        if "avg_factor" in self.required:
            keywords.setdefault("avg_factor", None)
        try:
            return function(pred, target, **parameters, **keywords)
        except SystemExit as error:
            raise LossExited(
                f"it called sys.exit({'' if error.code is None else repr(error.code)})"
            ) from error

    def one_per_pair(self, out: object, pred: Tensor) -> Tensor:
        if not isinstance(out, Tensor):
            raise NotPerPair(
                f"it returned a {type(out).__name__}, not a tensor with one value per pair; "
                "wrap it in a function that returns only that tensor"
            )
        shape = pred.shape[:-1]
        if out.shape == shape:
            return out
        if not pred.numel() and out.numel() == 1 and out == 0:  # from a guard such as `return pred.sum() * 0`
            return out.reshape(()).expand(shape)
        if self.reduces and out.shape == pred.shape:  # as L1Loss does: one term for each number of the box
            return out.sum(-1)
        if out.shape != (*shape, 1) and not out.numel() == len(pred) == 1:
            advice = '; give it a `reduction` argument that takes "none"' if out.ndim == 0 else ""
            raise NotPerPair(
                f"it returned shape {tuple(out.shape)} for {len(pred)} pairs, not one value per pair{advice}"
            )
        return out.reshape(shape)


def weighted_mean(
    per_pair: Callable[..., Tensor],
    anchor: Tensor | None,
    weight: Tensor | None,
    avg_factor: float | Tensor | None,
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the mean of a function of (pred, target, anchor), as a careful user would write it.

    Weights with columns come from a dense head and are mostly 0, so the other rows are selected first.
    """
    if weight is None:
        return lambda pred, target: per_pair(pred.to(target.dtype), target, anchor).mean()
    divisor = len(weight) if avg_factor is None else avg_factor
    if weight.ndim == 1:
        return lambda pred, target: (per_pair(pred, target, anchor) * weight).sum() / divisor

    def of_live_rows(pred: Tensor, target: Tensor) -> Tensor:
        rows = weight[:, 0].nonzero()[:, 0]
        return (per_pair(pred[rows], target[rows], None) * weight[rows].mean(1)).sum() / divisor

    return of_live_rows


def differentiate(
    function: Callable[[Tensor], Tensor],
    pred: Tensor,
    upstream: Callable[[Tensor], Tensor] = torch.ones_like,
    backwards: int = 1,
) -> tuple[Tensor, Tensor | None]:
    """Return the result and its gradient by `pred` alone, so that a user's parameters get none.

    The function gets `pred`'s own memory, and may write to it as to any tensor that a network has computed.
    `upstream` makes the gradient of the result. Of several `backwards`, the last one counts.
    """
    leaf = pred.detach().clone().requires_grad_()
    value = function(pred.detach().copy_(leaf))
    if not value.requires_grad:
        return value, None
    try:
        for remaining in reversed(range(backwards)):
            (gradient,) = torch.autograd.grad(value, leaf, upstream(value), remaining > 0, allow_unused=True)
        return value, gradient
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
    function(leaf.clone()).backward(upstream(value))  # a reentrant checkpoint allows no other way
    return value, leaf.grad
