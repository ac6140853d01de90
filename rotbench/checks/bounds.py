"""Checking every load and store in Triton's interpreter against the tensors that the kernel was given.

On a GPU, an access outside them reads garbage, corrupts another tensor or does nothing, depending on what
lies there. It is therefore checked before it is made.
"""

import traceback
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import triton
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter

from rotbench.checks.evaluate import OutOfBounds
from rotbench.losses.source import shown_line
from rotbench.output.wording import counted

_NOT_THE_KERNEL = (Path(triton.__file__).parent, Path(__file__))
# The builder's methods that touch memory: what each does, and the positions of its pointers and its mask.
_ACCESSES = {
    "create_masked_load": ("load", 0, 1),
    "create_masked_store": ("store", 0, 2),
    "create_atomic_rmw": ("atomic operation", 1, 3),
    "create_atomic_cas": ("atomic operation", 0, None),
}
_extents: list[tuple[int, int, str]] = []  # the first and last byte of each tensor of the running kernel


def _tensors(name: str, argument: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(argument, tuple):
        for part in argument:
            yield from _tensors(name, part)
    elif isinstance(tensor := getattr(argument, "base", argument), Tensor):  # a descriptor has a base
        yield name, tensor


def _extent(name: str, tensor: Tensor) -> tuple[int, int, str]:
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    elements = span if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size() - 1, name


def _kernel_line() -> str:
    for frame, line in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if not any(map(path.is_relative_to, _NOT_THE_KERNEL)):
            return shown_line(path, line)
    return ""


def _nearest(address: int) -> str:
    places = [(first - address, f"before the start of {name}") for first, _, name in _extents]
    places += [(address - last, f"past the end of {name}") for _, last, name in _extents]
    distance, place = min((place for place in places if place[0] > 0), default=(0, ""))
    return f"; the first is {counted(distance, 'byte')} {place}" if place else ""


def _check(action: str, addresses: NDArray, size: int) -> None:
    if not addresses.size:
        return
    low, high = int(addresses.min()), int(addresses.max()) + size - 1
    if any(first <= low and high <= last for first, last, _ in _extents):
        return
    inside = np.zeros(addresses.shape, bool)  # one block of pointers may point into several tensors
    for first, last, _ in _extents:
        inside |= (addresses >= first) & (addresses + (size - 1) <= last)
    if inside.all():
        return
    stray = int(addresses[~inside][0])
    count = f"{(~inside).sum():,} of its {addresses.size:,} addresses lie outside every tensor"
    raise OutOfBounds(action, f"{count}{_nearest(stray)}", _kernel_line())


def _checked(
    method: Callable[..., Any], action: str, pointers_at: int, mask_at: int | None
) -> Callable[..., Any]:
    def access(builder: Any, *arguments: Any, **keywords: Any) -> Any:
        pointers = arguments[pointers_at]
        addresses = pointers.data
        if mask_at is not None:
            addresses = addresses[np.broadcast_to(arguments[mask_at].data, addresses.shape).astype(bool)]
        _check(action, addresses, max(1, pointers.get_element_ty().primitive_bitwidth // 8))
        return method(builder, *arguments, **keywords)

    return access


@cache
def check_accesses() -> None:
    """Make every later launch in this process raise `OutOfBounds` in place of a bad access."""
    to_host = interpreter.GridExecutor._init_args_hst

    def noting_tensors(executor: Any, arguments: Any, keywords: Any) -> Any:
        arguments, keywords = to_host(executor, arguments, keywords)
        named = dict(zip(executor.arg_names, arguments, strict=False)) | keywords
        _extents[:] = [_extent(*each) for name, value in named.items() for each in _tensors(name, value)]
        return arguments, keywords

    interpreter.GridExecutor._init_args_hst = noting_tensors
    for name, access in _ACCESSES.items():
        setattr(
            interpreter.InterpreterBuilder,
            name,
            _checked(getattr(interpreter.InterpreterBuilder, name), *access),
        )
