"""NumPy arrays as the arguments and results of functions that are written for tensors."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
_USUAL = {np.dtype(name) for name in ("float32", "float64", "int64")}


class AcceptsArrays(Protocol[P, R_co]):
    """The type of a function that `accepts_arrays` has wrapped, for type checkers."""

    __name__: str

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __call__(self, first: np.ndarray, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, first: Any, second: np.ndarray, /, *args: Any, **kwargs: Any) -> Any: ...


def on_host(tensor: Tensor) -> np.ndarray:
    """Return a tensor's numbers as an array, which may share its memory."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):  # It requires a gradient, or has another device or a type of its own.
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _as_tensor(name: str, array: np.ndarray) -> Tensor:
    if type(array) is np.ndarray and array.dtype in _USUAL and array.flags.behaved:
        try:
            return torch.from_numpy(array)
        except ValueError:  # PyTorch cannot share the memory of a reversed array.
            pass
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(f"{name} takes arrays of real numbers with at most 64 bits, not of {array.dtype}")
    if hasattr(array, "mask"):
        raise TypeError(f"{name} would ignore the mask of a masked array: remove or fill the masked rows")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _call_with_arrays(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values, device = [*args, *kwargs.values()], None
    for value in values:
        if type(value) is not np.ndarray and isinstance(value, Tensor):
            device = value.device
            break
    for i, value in enumerate(values):
        if isinstance(value, np.ndarray):
            tensor = _as_tensor(function.__name__, value)
            # Autograd may keep a tensor for later, and would not notice a change to the array.
            values[i] = tensor if device is None else tensor.to(device, copy=True)
    keywords = dict(zip(kwargs, values[len(args) :], strict=True)) if kwargs else kwargs
    result = function(*values[: len(args)], **keywords)
    if device is not None:
        return result
    return tuple(map(on_host, result)) if type(result) is tuple else on_host(result)


def accepts_arrays(function: Callable[P, R_co]) -> AcceptsArrays[P, R_co]:
    """Let a function take NumPy arrays in place of tensors.

    The results are arrays, unless one of the arguments is a tensor. Arrays are then copied to its device.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, np.ndarray):
                return _call_with_arrays(function, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile limits the compilations per code object, so the wrapped functions must not share one.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    update_wrapper(wrapper, function)
    return wrapper
