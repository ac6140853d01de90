"""Rank and select values within groups, such as the pairs of each object. Nothing here waits for a GPU."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rotloss import tensors
from rotloss.arrays import accepts_arrays, on_host
from rotloss.ordering import host_order, is_on_host


def _checked(values: Tensor, groups: Tensor) -> Tensor:
    """Check the arguments, and return the values with NaN replaced by the lowest value."""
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


def _ranks_on_host(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    order, places = host_order(values, groups), np.arange(len(values))
    ordered, starts, ranks = groups.take(order), places.copy(), np.empty_like(places)
    starts[1:] *= ordered[1:] != ordered[:-1]
    ranks[order] = places - np.maximum.accumulate(starts)
    return ranks


@accepts_arrays
def rank_in_groups(values: Tensor, groups: Tensor) -> Tensor:
    """Rank each value within its group, starting at 0 for the largest.

    `rank < k` selects the top k of every group. Of equal values, the earlier comes first. NaN counts as −∞.

    Args:
        values: Numbers of shape (N,).
        groups: The group of each value, as int64 of shape (N,).

    Returns:
        The int64 ranks, of shape (N,).

    Examples:
        >>> rotloss.assignment.rank_in_groups(torch.tensor([0.2, 0.9, 0.5]), torch.tensor([0, 0, 1]))
        tensor([1, 0, 0])
    """
    values = _checked(values, groups)
    if is_on_host(values):
        return torch.from_numpy(_ranks_on_host(on_host(values), on_host(groups)))
    order = values.argsort(descending=True, stable=True)
    order = order[groups[order].argsort(stable=True)]
    ordered, places = groups.index_select(0, order), torch.arange(order.shape[0], device=order.device)
    begins_group = ordered != pad(ordered, (1, 0))[:-1]
    # torch.export cannot record `cummax` of a list that may be empty, so a zero goes in front.
    starts = pad(places * begins_group, (1, 0)).cummax(0).values[1:]
    return torch.empty_like(order).scatter_(0, order, places - starts)


@accepts_arrays
def best_in_groups(values: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Find the largest value of each group. NaN counts as −∞.

    Args:
        values: Numbers of shape (N,).
        groups: The group of each value, as int64 of shape (N,), from 0 to `count` − 1.
        count: Number of groups.

    Returns:
        Each group's largest value and the first index that holds it, both of shape (count,). An empty group
        gives −∞ and −1.

    Examples:
        >>> rotloss.assignment.best_in_groups(torch.tensor([0.2, 0.9, 0.5]), torch.tensor([0, 0, 2]), 3)
        (tensor([0.9000,   -inf, 0.5000]), tensor([ 1, -1,  2]))
    """
    values = _checked(values, groups)
    best = values.new_full((count,), -math.inf).scatter_reduce_(0, groups, values, "amax")
    places = torch.arange(values.shape[0], device=values.device)
    places = places.where(values == best.index_select(0, groups), values.shape[0])
    return best, groups.new_full((count,), -1).scatter_reduce_(0, groups, places, "amin", include_self=False)
