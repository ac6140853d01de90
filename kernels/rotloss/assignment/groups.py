"""Choices within the groups of a list, such as each object's pairs. Nothing here waits for a GPU."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rotloss import tensors


def _checked(values: Tensor, groups: Tensor) -> Tensor:
    """The values, with NaN as the least of them."""
    for name, column in (("values", values), ("groups", groups)):
        if not isinstance(column, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(column).__name__}")
    if values.ndim != 1 or groups.shape != values.shape:
        shapes = f"{tuple(values.shape)} and {tuple(groups.shape)}"
        raise ValueError(f"values and groups must both have shape (N,), not {shapes}")
    if not values.is_floating_point() or groups.dtype is not torch.int64:
        raise TypeError(f"values must be floats and groups int64, not {values.dtype} and {groups.dtype}")
    tensors.check_device("groups", groups, "values", values)
    return values.detach().nan_to_num(-math.inf, math.inf, -math.inf)


def _order(values: Tensor, groups: Tensor) -> Tensor:
    """The indices by group, then by falling value, then by position. No value is NaN."""
    if not tensors.is_traced() and values.is_cpu and values.dtype is not torch.float64 and len(values):
        # NumPy sorts plain integers with vector instructions, ten times as fast as PyTorch's two sorts.
        numbers, shift = groups.resolve_neg().numpy(), len(values).bit_length()
        if numbers.min() >= 0 and int(numbers.max()).bit_length() + shift <= 32:
            bits = (0 - values.float().numpy()).view(np.int32)
            rising = (bits ^ (bits >> 31 | np.int32(-(2**31)))).view(np.uint32)
            keys = (numbers.view(np.uint64) << 32 | rising) << shift | np.arange(len(bits), dtype=np.uint64)
            keys.sort()
            return torch.from_numpy((keys & (1 << shift) - 1).view(np.int64))
    order = values.argsort(descending=True, stable=True)
    return order[groups[order].argsort(stable=True)]


def rank_in_groups(values: Tensor, groups: Tensor) -> Tensor:
    """Each value's place among those of its group, from 0 for the largest. `rank < k` is a top-k.

    Of equal values the earlier comes first, and NaN counts as −∞.
    """
    order = _order(_checked(values, groups), groups)
    ordered, places = groups.index_select(0, order), torch.arange(order.shape[0], device=order.device)
    begins_group = ordered != pad(ordered, (1, 0))[:-1]
    # torch.export cannot record `cummax` of a list that may be empty, so a zero goes in front.
    starts = pad(places * begins_group, (1, 0)).cummax(0).values[1:]
    return torch.empty_like(order).scatter_(0, order, places - starts)


def best_in_groups(values: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of the groups 0 to count − 1, its largest value and the first index that holds it.

    An empty group gives −∞ and −1. NaN counts as −∞.
    """
    values = _checked(values, groups)
    best = values.new_full((count,), -math.inf).scatter_reduce_(0, groups, values, "amax")
    places = torch.arange(values.shape[0], device=values.device)
    places = places.where(values == best.index_select(0, groups), values.shape[0])
    return best, groups.new_full((count,), -1).scatter_reduce_(0, groups, places, "amin", include_self=False)
