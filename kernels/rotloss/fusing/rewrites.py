"""Calls that are recorded as other calls. A rewrite returns `NotImplemented` to leave a call as it is."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rotloss.fusing import functions


def _loss(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Split a loss into its elementwise part, which joins the kernel, and its reduction."""
    reduction = kwargs.get("reduction")
    is_legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    if reduction not in ("mean", "sum") or is_legacy:
        return NotImplemented
    values = function(*args, **{**kwargs, "reduction": "none"})
    return values.mean() if reduction == "mean" else values.sum()


def _one_hot(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """PyTorch's version reads the labels to check their range."""
    labels, *classes = *args, *kwargs.values()
    if not classes or classes[0] < 0:
        return NotImplemented
    return (labels.unsqueeze(-1) == torch.arange(classes[0], device=labels.device)).long()


def _new_tensor(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if len(args) != 2 or not isinstance(args[1], np.ndarray):
        return NotImplemented
    return torch.tensor(args[1], **{"dtype": args[0].dtype, "device": args[0].device, **kwargs})


def _numel(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0].numel()


REWRITES: dict[str, Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]] = {
    **dict.fromkeys(functions.LOSSES, _loss),
    "one_hot": _one_hot,
    "new_tensor": _new_tensor,
    "numel": _numel,
}
