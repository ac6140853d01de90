"""Counting the operators that would make the host wait for a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These read a value, or return a tensor whose size depends on one. `pairs` is rotloss's list of pairs.
WAITING = {"nonzero", "_local_scalar_dense", "masked_select", "_unique2", "bincount", "pairs"}


class Waits(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.__name__.partition(".")[0]
        masked = name == "index" and any(x is not None and x.dtype is torch.bool for x in arguments[1])
        self.count += masked or name in WAITING
        return function(*arguments, **keywords or {})
