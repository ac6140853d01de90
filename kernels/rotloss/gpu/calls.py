"""A kernel call as data, so that it can be run on a device, interpreted, or only compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from rotloss.gpu.binding import BoundKernel
from rotloss.gpu.cache import despite_a_damaged_cache
from rotloss.gpu.kernels.blocks import load

# Triton decides this from TRITON_INTERPRET when a kernel is defined.
INTERPRETED = not isinstance(load, triton.JITFunction)
_INT32_MAX = 2**31 - 1


class Call(NamedTuple):
    kernel: BoundKernel
    programs: int
    arguments: tuple[Any, ...]  # The compile-time arguments are not included.
    warps: int


_recorded: ContextVar[list[Call] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording() -> Iterator[list[Call]]:
    """List calls instead of running them. The outputs of those calls hold no results."""
    recorded: list[Call] = []
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)


def count(boxes: Tensor, axis: int = -2) -> int:
    """Return the number of boxes along an axis, for a kernel that indexes them with 32 bits."""
    if (size := boxes.shape[axis]) > _INT32_MAX:
        raise ValueError(f"on a GPU, a set can have at most {_INT32_MAX:,} boxes, not {size:,}")
    return size


def matrix(tensor: Tensor) -> tuple[Tensor, int, int]:
    """Return a matrix as a kernel argument. The rare one that a kernel cannot read in place is copied."""
    row_stride, column_stride = tensor.stride()[-2:]
    if tensor.is_neg() or row_stride > _INT32_MAX or column_stride > _INT32_MAX:
        return matrix(tensor.clone(memory_format=torch.contiguous_format))
    return tensor, row_stride, column_stride


def numbers(values: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(map(float, values))


class Hardware(NamedTuple):
    wave: int  # The number of threads in a warp.
    multiprocessors: int


@cache
def hardware(device: torch.device) -> Hardware:
    """Describe the GPU of a tensor. Calls that are only compiled are laid out as for an H100."""
    if device.type != "cuda":
        return Hardware(32, 132)
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.warp_size, properties.multi_processor_count)


@cache
def _driver() -> Any:
    """Return Triton's driver. Triton compiles a part of it on first use, and keeps that in its cache too."""
    return despite_a_damaged_cache(lambda: triton.runtime.driver.active)


def on_default_stream(device: torch.device) -> bool:
    return device.type == "cuda" and _driver().get_current_stream(device.index) == 0


def run(call: Call, device: torch.device) -> None:
    kernel, programs, arguments, warps = call
    if (recorded := _recorded.get()) is not None:
        recorded.append(call)
    elif INTERPRETED:
        with np.errstate(all="ignore"):  # Both branches of every `where` are computed.
            kernel.function[(programs,)](*arguments, *kernel.constants)
    elif device.type != "cuda":
        raise RuntimeError(
            f"backend='triton' cannot take {device.type} tensors, "
            "unless TRITON_INTERPRET=1 is set before Python starts"
        )
    elif device.index == _driver().get_current_device():
        kernel[(programs,)](*arguments, num_warps=warps)
    else:
        with torch.cuda.device(device):
            kernel[(programs,)](*arguments, num_warps=warps)
