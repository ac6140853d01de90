"""Choose the backend for a tensor. Each backend is imported on first use."""

import gc
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from rotloss.formula.kernel import Kernel
from rotloss.torch_internals import assume_constant_result

_HAS_TRITON = find_spec("triton") is not None

# Held while a backend is imported or compiles. A fork waits for it, or the child would inherit locks
# that no thread of its own will release.
compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release
    )


@contextmanager
def compilation() -> Iterator[None]:
    """Hold the lock, and pause the garbage collector, which would keep scanning a long formula's objects."""
    with compiling:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@cache
def launcher(backend: str, shape: str, function: str = "launch") -> Any:
    """Return a backend's function for the shape "elementwise", "pairwise", "nms" or "search"."""
    with compiling:
        return getattr(import_module(f"rotloss.{'cpu' if backend == 'cpu' else 'gpu'}.{shape}"), function)


def all_pairs(kernel: Kernel, numbers: tuple[float, ...], a: Tensor, b: Tensor, backend: str) -> Tensor:
    """Return a kernel's (..., N, M) values, for (..., N, width) and (..., M, width) boxes, in one launch."""
    dtype = getattr(torch, kernel.dtype)
    if a.ndim + b.ndim > 4 and a.shape[:-2] != b.shape[:-2]:  # A traced program has left its checks behind.
        raise ValueError(f"boxes of shapes {tuple(a.shape)} and {tuple(b.shape)} are not in equal batches")
    if not (a.numel() and b.numel()):
        return a.new_zeros((*a.shape[:-1], b.shape[-2]), dtype=dtype)
    if a.dtype is not dtype or b.dtype is not dtype:
        a, b = a.detach().to(dtype), b.detach().to(dtype)
    if backend == "cpu" and not a.is_cpu:
        return all_pairs(kernel, numbers, a.detach().cpu(), b.detach().cpu(), backend).to(a.device)
    if a.ndim > 3:
        values = all_pairs(kernel, numbers, a.flatten(0, -3), b.flatten(0, -3), backend)
        return values.unflatten(0, a.shape[:-2]).detach()
    return launcher(backend, "pairwise")(kernel, numbers, a, b)


@cache
def _obstacle(device: torch.device) -> str | None:
    """Return the reason why Triton cannot serve a device, if there is one."""
    if device.type != "cuda":
        return f"it has no kernels for {device.type} devices"
    if not _HAS_TRITON:
        return "Triton is not installed"
    with compiling:
        return import_module("rotloss.gpu.probe").obstacle(device)


def native(tensor: Tensor) -> str | None:
    """Return the backend that can read a tensor where it is, or None."""
    if tensor.is_cpu:
        return "cpu"
    return None if _obstacle(tensor.device) else "triton"


@cache
def _default(device: torch.device) -> str:
    if not (obstacle := _obstacle(device)):
        return "triton"
    message = f"rotloss cannot run on {device}, so boxes are copied to the CPU and back: {obstacle}"
    warnings.warn(message, RuntimeWarning, stacklevel=6)
    return "cpu"


@assume_constant_result
def _default_untraced(device: torch.device) -> str:
    return _default(device)


def choose(backend: str | None, tensor: Tensor) -> str:
    if backend is None:
        return "cpu" if tensor.is_cpu else _default_untraced(tensor.device)
    if backend == "triton" and not _HAS_TRITON:
        raise RuntimeError("backend='triton' needs the triton package, which is not installed")
    if backend != "cpu" and backend != "triton":
        raise ValueError(f"backend must be 'cpu', 'triton' or None, not {backend!r}")
    return backend
