"""NumPy arrays as the arguments and results of functions that are written for tensors."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class AcceptsArrays(Protocol[P, R_co]):
    """What a type checker knows about a function that `accepts_arrays` has wrapped."""

    __name__: str

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __call__(self, first: np.ndarray, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, first: Any, second: np.ndarray, /, *args: Any, **kwargs: Any) -> Any: ...


def _as_tensor(name: str, array: np.ndarray) -> Tensor:
    """Copy an array. PyTorch cannot share one that is reversed, read-only or in the other byte order."""
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(f"{name} takes arrays of real numbers with at most 64 bits, not of {array.dtype}")
    if hasattr(array, "mask"):
        raise TypeError(f"{name} would ignore the mask of a masked array: remove or fill the masked rows")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _call_with_arrays(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    devices = [value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]

    def converted(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        tensor = _as_tensor(function.__name__, value)
        return tensor.to(devices[0]) if devices else tensor

    result = function(*map(converted, args), **{key: converted(value) for key, value in kwargs.items()})
    if devices:
        return result
    return result.numpy(force=True) if isinstance(result, Tensor) else tuple(x.numpy() for x in result)


def accepts_arrays(function: Callable[P, R_co]) -> AcceptsArrays[P, R_co]:
    """Let a function take NumPy arrays in place of tensors.

    The results are arrays, unless one of the arguments is a tensor. Arrays are then copied to its device.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, np.ndarray):
                return _call_with_arrays(function, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile limits the compilations per code object, so the wrapped functions must not share one.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    update_wrapper(wrapper, function)
    return wrapper
