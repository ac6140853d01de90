"""The value behind each element of each tensor in a trace.

Values are kept by storage, so views and in-place operators need no rules: they share memory as in PyTorch.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rotloss.formula import ieee, op
from rotloss.formula.op import Value
from rotloss.formula.tracing.axes import Array
from rotloss.torch_internals import storage_address

MOST_ELEMENTS = 512  # In one tensor, for one pair.
LARGEST_WHOLE_FLOAT = 2**24  # Up to here, float32 holds every whole number.


def each(function: Callable[..., Any], *arrays: Any) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def convert(value: Value, dtype: op.DType) -> Value:
    if value.dtype == dtype:
        return value
    if value.name == "constant":
        return constant(value.literal or 0, dtype)
    if dtype == "bool":
        return ~op.equal(value, 0)
    if value.dtype == "bool":
        return op.where(value, op.constant(1, dtype), 0)
    if dtype == "int64":  # LLVM leaves the result undefined for other numbers.
        value = op.where(abs(value) < 2.0**63, value, -(2.0**63))
    return op.cast(value, dtype)


def constant(number: float, dtype: op.DType) -> Value:
    number = math.nan if number != number else np.dtype(dtype).type(number).item()
    if is_negative_zero(number):  # As a literal it would compare equal to 0.0, and be merged with that.
        return op.rounded(-op.constant(0, dtype))
    return op.constant(number, dtype)


def is_negative_zero(number: float) -> bool:
    return number == 0 and math.copysign(1, number) < 0


def is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool


class Memory:
    def __init__(self, dtype: op.DType) -> None:
        self.dtype = dtype
        # A number that varies goes through PyTorch as a token: an unusual value by which it is recognised.
        self.tokens: dict[float, Value] = {}
        self.claimed: set[float] = set()
        self._tensors: list[Tensor] = []  # Kept alive, so that no address is used twice.
        self._values: dict[int, Array] = {}  # For all storages but those that hold constants.
        self._differentiable: set[int] = set()

    def dtype_of(self, tensor: Tensor) -> op.DType:
        """Return the type of a tensor's values. Integers are floats until arithmetic makes them int64."""
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize < 4):
            raise NotImplementedError(f"kernels compute in float32 or float64, not in {tensor.dtype}")
        names: dict[Any, op.DType] = {torch.float32: "float32", torch.float64: "float64", torch.bool: "bool"}
        return names.get(tensor.dtype, self.dtype)

    def is_token(self, number: Any) -> bool:
        return type(number) in (int, float) and number in self.tokens

    def number(self, number: float, dtype: op.DType) -> Value:
        if self.is_token(number):
            self.claimed.add(number)
            return convert(self.tokens[number], dtype)
        return constant(number, dtype)

    def number_for(self, tensor: Tensor, number: float) -> Value:
        """Return a number as an element of a tensor."""
        is_large = is_integer(tensor) and abs(number) > LARGEST_WHOLE_FLOAT
        return self.number(number, "int64" if is_large else self.dtype_of(tensor))

    def varies(self, tensor: Tensor) -> bool:
        return storage_address(tensor) in self._values

    def carries_gradient(self, tensor: Tensor) -> bool:
        return storage_address(tensor) in self._differentiable

    def _view(self, tensor: Tensor) -> Array:
        if not self.varies(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.itemsize
            self._values[storage_address(tensor)] = self.read(tensor.as_strided((size,), (1,), 0))
            self._tensors.append(tensor)
        values = self._values[storage_address(tensor)][tensor.storage_offset() :]
        strides = [values.itemsize * step for step in tensor.stride()]
        return np.lib.stride_tricks.as_strided(values, tensor.shape, strides)

    def read(self, tensor: Tensor) -> Array:
        if self.varies(tensor):
            view = self._view(tensor)
            if any(value is None for value in view.flat):
                raise NotImplementedError("it reads a result that kernels do not compute")
            return view.copy()
        numbers = np.array(tensor.tolist(), object).reshape(tensor.shape)
        return each(lambda x: self.number_for(tensor, x), numbers)

    def write(self, tensor: Tensor, values: Any, differentiable: bool) -> None:
        """Store values. `differentiable` says whether autograd records the operator that writes them."""
        if values is None:
            self._view(tensor)[...] = None
            return
        dtype, view = self.dtype_of(tensor), self._view(tensor)
        kept = ("int64", "float64") if is_integer(tensor) else ()
        values = each(lambda x: x if x.dtype in kept else convert(x, dtype), np.asarray(values, object))
        values = (
            values.reshape(tensor.shape) if values.size == view.size else np.broadcast_to(values, view.shape)
        )
        if differentiable and tensor.is_floating_point():
            self._differentiable.add(storage_address(tensor))
        elif self.carries_gradient(tensor):  # Autograd goes on as if nothing had changed.
            values = each(lambda new, old: op.with_grads(new, [old], [1]), values, view)
        view[...] = values


def to_whole(value: Value) -> Value:
    return ieee.trunc(value) if value.dtype.startswith("float") else value
