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
from rotloss.formula.tracing.symbols import Source, Usage, read_tensors

MOST_ELEMENTS = 512  # in one tensor, for one pair
_NEVER_LIFTED = (0, 0.5, 1, 2, 3, 4)


def each(function: Callable[..., Any], *arrays: Any) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def convert(value: Value, dtype: op.DType) -> Value:
    if value.dtype == dtype:
        return value
    if value.name == "constant":
        return constant(value.literal or 0, dtype)
    if dtype == "bool":
        return ~op.equal(value, 0)
    return op.where(value, op.constant(1, dtype), 0) if value.dtype == "bool" else op.cast(value, dtype)


def constant(number: float, dtype: op.DType) -> Value:
    return op.constant(math.nan if number != number else np.dtype(dtype).type(number).item(), dtype)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Memory:
    def __init__(self, dtype: op.DType, usage: Usage, lift: bool) -> None:
        """If `lift`, constants become parameters too, since some follow from a number that may change."""
        self.dtype, self.usage, self._lift = dtype, usage, lift
        self.sources: dict[Value, Source] = {}  # the kernel's parameters
        self._lifted: dict[float, Value] = {}
        self._own: dict[int, Tensor] = {}  # made during the trace; kept, so that no address is used twice
        self._values: dict[int, Array] = {}  # of all storages but those that hold constants
        self._differentiable: set[int] = set()

    def dtype_of(self, tensor: Tensor) -> op.DType:
        """Whole numbers are held as floats."""
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize < 4):
            raise NotImplementedError(f"kernels compute in float32 or float64, not in {tensor.dtype}")
        names: dict[Any, op.DType] = {torch.float32: "float32", torch.float64: "float64", torch.bool: "bool"}
        return names.get(tensor.dtype, self.dtype)

    def parameter(self, source: Source) -> Value:
        (value,) = op.inputs(1, self.dtype)
        self.sources[value] = source
        return value

    def number(self, number: float, dtype: op.DType) -> Value:
        if (symbol := self.usage.claim(number)) is not None:
            return convert(self.parameter(symbol.source), dtype)
        if not self._lift or abs(number) in _NEVER_LIFTED or not 1e-37 < abs(number) < 1e38:
            return constant(number, dtype)
        if number not in self._lifted:
            self._lifted[number] = self.parameter(lambda _: number)
        return convert(self._lifted[number], dtype)

    def owns(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._own

    def varies(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._values

    def carries_gradient(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._differentiable

    def adopt(self, tensor: Tensor) -> None:
        self._own[_address(tensor)] = tensor

    def _view(self, tensor: Tensor) -> Array:
        if not self.varies(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.itemsize
            constants = self.read(tensor.as_strided((size,), (1,), 0)) if self.owns(tensor) else None
            self._values[_address(tensor)] = np.full(size, None) if constants is None else constants
        values = self._values[_address(tensor)][tensor.storage_offset() :]
        strides = [values.itemsize * step for step in tensor.stride()]
        return np.lib.stride_tricks.as_strided(values, tensor.shape, strides)

    def capture(self, tensor: Tensor) -> None:
        """A tensor from outside the function. Each call reads it anew."""
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        if size > MOST_ELEMENTS:
            raise NotImplementedError(f"it reads a tensor of over {MOST_ELEMENTS} numbers from outside")
        if size > 1 and not tensor.is_floating_point():  # probably indices, and not a count of steps
            places, known = self.usage.extend(tensor), read_tensors([tensor])
            self.usage.guards.append(lambda numbers: numbers[places.start : places.stop] == known)
        elif None in (view := self._view(tensor)):
            self.usage.guards.append(lambda _, old=tensor.requires_grad: tensor.requires_grad == old)  # type: ignore[misc]
            sources = (lambda numbers, at=at: numbers[at] for at in self.usage.extend(tensor))
            view.flat = [convert(self.parameter(source), self.dtype_of(tensor)) for source in sources]

    def read(self, tensor: Tensor) -> Array:
        if self.varies(tensor):
            if None in (view := self._view(tensor)):
                raise NotImplementedError("it reads a result that kernels do not compute")
            return view.copy()
        dtype = self.dtype_of(tensor)
        number = self.number if tensor.is_floating_point() else constant
        return each(lambda x: number(x, dtype), np.array(tensor.tolist(), object).reshape(tensor.shape))

    def write(self, tensor: Tensor, values: Any, differentiable: bool) -> None:
        """`differentiable` says whether autograd records the operator that writes."""
        if values is None:
            self._view(tensor)[...] = None
            return
        dtype, view = self.dtype_of(tensor), self._view(tensor)
        values = each(lambda x: convert(x, dtype), np.asarray(values, object))
        values = (
            values.reshape(tensor.shape) if values.size == view.size else np.broadcast_to(values, view.shape)
        )
        if differentiable and tensor.is_floating_point():
            self._differentiable.add(_address(tensor))
        elif self.carries_gradient(tensor):  # autograd goes on as if nothing had changed
            values = each(lambda new, old: op.with_grads(new, [old], [1]), values, view)
        view[...] = values


def to_whole(value: Value) -> Value:
    return value if value.dtype == "bool" else ieee.trunc(value)
