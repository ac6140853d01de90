"""A kernel call as data, so that it can be run on a device, interpreted, or only compiled."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from rotloss.formula.op import DType
from rotloss.gpu.cache import despite_a_damaged_cache
from rotloss.gpu.kernels.blocks import load

# Triton decides this from TRITON_INTERPRET when a kernel is defined.
INTERPRETED = not isinstance(load, triton.JITFunction)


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
    tensor = tensor.resolve_neg()
    return tensor, *tensor.stride()


def numbers(values: tuple[float, ...], dtype: DType) -> tuple[Any, ...]:
    """Numbers as arguments. Triton passes a float as float32, so a float64 goes as two halves of its bits.

    Those are made large and odd, or Triton would compile again for small or round ones.
    """
    if dtype == "float32":
        return tuple(map(float, values))
    halves = (struct.unpack(">2I", struct.pack(">d", value)) for value in values)
    return tuple(tuple(1 << 40 | half << 1 | 1 for half in pair) for pair in halves)


class Hardware(NamedTuple):
    wave: int  # threads in a warp
    multiprocessors: int


@cache
def hardware(device: torch.device) -> Hardware:
    """Calls that are compiled and not run are laid out as for an H100."""
    if device.type != "cuda":
        return Hardware(32, 132)
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.warp_size, properties.multi_processor_count)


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
            despite_a_damaged_cache(lambda: launch(*call.arguments, num_warps=call.warps), call.kernel)
