"""Which backend serves a tensor. Each is imported on first use, since both are slow to import."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

_HAS_TRITON = find_spec("triton") is not None


@cache
def launcher(backend: str, shape: str) -> Any:
    """The `launch` function of a backend for "elementwise", "pairwise" or "nms"."""
    return import_module(f"rotloss.{'cpu' if backend == 'cpu' else 'gpu'}.{shape}").launch


@cache
def _warn_once(device: str) -> None:
    message = f"rotloss has no kernels for this {device} device, so boxes are copied to the CPU and back"
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def choose(backend: str | None, tensor: Tensor) -> str:
    if backend is None:
        if tensor.is_cpu:
            return "cpu"
        if tensor.is_cuda and _HAS_TRITON:
            return "triton"
        _warn_once(tensor.device.type)
        return "cpu"
    if backend == "triton" and not _HAS_TRITON:
        raise RuntimeError("backend='triton' needs the triton package, which is not installed")
    if backend != "cpu" and backend != "triton":
        raise ValueError(f"backend must be 'cpu', 'triton' or None, not {backend!r}")
    return backend
