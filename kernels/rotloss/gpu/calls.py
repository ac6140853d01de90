"""A kernel call as data, so that it can be run on a device, interpreted, or only compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from rotloss.gpu.kernels import elementwise_kernel

# Triton decides this from TRITON_INTERPRET when a kernel is defined.
INTERPRETED = not isinstance(elementwise_kernel, triton.JITFunction)


class Call(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    warps: int


_recorded: ContextVar[list[Call] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Within this, calls are listed and not run, so their outputs hold no results."""
    recorded: list[Call] = []
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)


def matrix(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *tensor.stride()


def run(call: Call, device: torch.device) -> None:
    launch = call.kernel[(call.programs,)]
    if (recorded := _recorded.get()) is not None:
        recorded.append(call)
    elif INTERPRETED:
        with np.errstate(all="ignore"):  # both sides of every `where` are computed
            launch(*call.arguments)
    elif device.type != "cuda":
        raise RuntimeError(
            f"backend='triton' cannot take {device.type} tensors, "
            "unless TRITON_INTERPRET=1 is set before Python starts"
        )
    else:
        with torch.cuda.device(device):
            launch(*call.arguments, num_warps=call.warps)
