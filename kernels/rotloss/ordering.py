"""Stable orders by falling value. On the host NumPy does the work, since its calls cost far less."""

from math import inf, nan

import numpy as np
import torch
from torch import Tensor

from rotloss import tensors

_FEW = 400  # Up to this many values, one stable sort is faster than making integer keys.


def host_order(values: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Return the indices by int64 group, then by falling value with NaN last, then by position."""
    keys, count = -values if values.dtype.kind == "f" else ~values, len(values)
    if count > _FEW and keys.dtype.kind == "f" and keys.itemsize <= 4:
        shift = count.bit_length()
        if groups is None or (groups.min() >= 0 and int(groups.max()).bit_length() + shift <= 32):
            # NumPy sorts plain integers with vector instructions, ten times as fast as it sorts stably.
            bits = np.where(np.isnan(keys), np.float32(nan), keys + np.float32(0)).view(np.int32)
            rising = (bits ^ (bits >> 31 | np.int32(-(2**31)))).view(np.uint32).astype(np.uint64)
            if groups is not None:
                rising |= groups.view(np.uint64) << 32
            packed = rising << shift | np.arange(count, dtype=np.uint64)
            packed.sort()
            return (packed & (1 << shift) - 1).view(np.int64)
    return keys.argsort(kind="stable") if groups is None else np.lexsort((keys, groups))


def group_numbers(groups: np.ndarray) -> np.ndarray:
    """Number the groups with integers from 0 to less than their length. NaN is in a group of its own."""
    if groups.dtype.kind != "f" and groups.min() >= 0 and groups.max() < len(groups):
        return groups
    return np.unique(groups, return_inverse=True, equal_nan=False)[1]


def is_on_host(tensor: Tensor) -> bool:
    """Return whether NumPy may stand in for PyTorch on this tensor."""
    return tensor.is_cpu and not tensors.is_traced()


def ranking(scores: Tensor) -> Tensor:
    """Do what `host_order` does without groups, on any device and in a traced program."""
    if not scores.is_floating_point():
        return torch.argsort(scores.long(), descending=True, stable=True)
    # CUDA sorts a NaN whose sign bit is set first, so each becomes a plain one.
    return torch.argsort(scores.detach().neg().nan_to_num(nan, inf, -inf), stable=True)
