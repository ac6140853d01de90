"""Calls that are recorded as other calls. A rewrite returns `NotImplemented` to leave a call as it is."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rotloss.fusing import functions


def _unreduced(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the elementwise part of a loss that reduces, which joins the kernel, or else None."""
    is_legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    if kwargs.get("reduction") not in ("mean", "sum", "batchmean") or is_legacy:
        return None
    return function(*args, **{**kwargs, "reduction": "none"})


def _loss(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    for name, is_valid in (("beta", kwargs.get("beta", 0) >= 0), ("delta", kwargs.get("delta", 1) > 0)):
        if is_valid is False:  # PyTorch sees only the first value of a number that varies.
            raise RuntimeError(f"{function.__name__} does not support {name}={kwargs[name]}")
    if kwargs.get("weight") is not None and function.__name__ in ("l1_loss", "mse_loss"):
        return NotImplemented  # These divide by the sum of their weights.
    if (values := _unreduced(function, args, kwargs)) is None:
        return NotImplemented
    if kwargs["reduction"] == "batchmean" and values.ndim > 1:
        values = values.flatten(1).sum(1)
    return values.sum() if kwargs["reduction"] == "sum" else values.mean()


def _cross_entropy(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Rewrite a cross-entropy, whose mean leaves out the labels that it ignores."""
    if kwargs.get("weight") is not None or (values := _unreduced(function, args, kwargs)) is None:
        return NotImplemented
    if kwargs["reduction"] == "sum":
        return values.sum()
    if args[1].is_floating_point():
        return values.mean()
    return values.sum() / (args[1] != kwargs["ignore_index"]).sum()


def _one_hot(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Rewrite `one_hot` without PyTorch's check of the labels' range.

    A label that is out of range gives NaN.
    """
    labels, *classes = *args, *kwargs.values()
    if not classes or classes[0] < 0:
        return NotImplemented
    labels = labels.unsqueeze(-1)
    is_valid = (labels >= 0) & (labels < classes[0])
    matches = labels == torch.arange(classes[0], device=labels.device)
    return torch.where(is_valid, matches.float(), torch.nan).long()  # A kernel holds these as floats.


def _new_tensor(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if len(args) != 2 or not isinstance(args[1], np.ndarray):
        return NotImplemented
    return torch.tensor(args[1], **{"dtype": args[0].dtype, "device": args[0].device, **kwargs})


def _numel(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0].numel()


REWRITES: dict[str, Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]] = {
    **dict.fromkeys(functions.LOSSES, _loss),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _cross_entropy),
    "one_hot": _one_hot,
    "new_tensor": _new_tensor,
    "numel": _numel,
}
