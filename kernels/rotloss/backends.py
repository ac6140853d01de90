"""Which backend serves a tensor. Each is imported on first use."""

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
def launcher(backend: str, shape: str) -> Any:
    """The `launch` function of a backend for "elementwise", "pairwise" or "nms"."""
    with compiling:
        return import_module(f"rotloss.{'cpu' if backend == 'cpu' else 'gpu'}.{shape}").launch


def all_pairs(kernel: Kernel, numbers: tuple[float, ...], a: Tensor, b: Tensor, backend: str) -> Tensor:
    """Return a kernel's (..., N, M) values, for (..., N, width) and (..., M, width) boxes, in one launch."""
    dtype = getattr(torch, kernel.dtype)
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
def _default(device: torch.device) -> str:
    obstacle: str | None
    if device.type != "cuda":
        obstacle = f"it has no kernels for {device.type} devices"
    elif not _HAS_TRITON:
        obstacle = "Triton is not installed"
    else:
        with compiling:
            obstacle = import_module("rotloss.gpu.probe").obstacle(device)
    if not obstacle:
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
