"""Workers, and the job records that are passed to them.

A worker is a serial function of one job record. It claims chunks of the job until none is left, so any
number of threads may run it, and its results do not depend on that number.
"""

import ctypes
import inspect
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from llvmlite import ir

from rotloss.cpu import machine
from rotloss.cpu.code import INT64, TYPES, Array, Code, Scalar
from rotloss.cpu.vectors import Bundle, Matrix, splat
from rotloss.formula.program import digest
from rotloss.tensors import precision
from rotloss.torch_internals import empty_on_cpu

# The counters of a job. From CLAIMS on, there is one per chunk.
TAKEN, FINISHED, THREADS, CLAIMS = range(4)


class Layout(NamedTuple):
    """The fields of a job record: its counters, then the named integers, then the floats."""

    integers: tuple[str, ...]
    floats: int = 0
    chunks: int = 0  # Each has a counter, and a float64 result at the end of the record.


def matrix_fields(*names: str) -> tuple[str, ...]:
    """Return the names of the integers that `matrix` gives for each input."""
    return tuple(f"{name}{part}" for name in names for part in ("", "_row_stride", "_column_stride"))


class Job:
    """A job record as the generated code sees it. Indexing it by name gives an integer field."""

    def __init__(self, code: Code, layout: Layout) -> None:
        self.code, self.counters = code, Array(code, code.function.args[0], INT64)
        first = CLAIMS + layout.chunks
        self._integers = {name: self.counters[first + i] for i, name in enumerate(layout.integers)}
        floats = Array(code, self.counters.offset(first + len(layout.integers)).pointer, TYPES["float64"])
        self.floats = [floats[i] for i in range(layout.floats)]
        self.results = floats.offset(layout.floats)

    def __getitem__(self, name: str) -> Scalar:
        return self._integers[name]

    def array(self, name: str, dtype: str) -> Array:
        return self.code.array(self[name], dtype)

    def matrix(self, name: str, dtype: str, width: int) -> Matrix:
        """Return an input. One of width 0 is absent, and needs no fields."""
        fields = [self[field] if width else Scalar(self.code, INT64(0)) for field in matrix_fields(name)]
        address, row_stride, column_stride = fields
        return Matrix(self.code.array(address, dtype), row_stride, column_stride, width)

    def parameters(self, dtype: str, lanes: int) -> Bundle:
        """Return the floats, each in every lane of a vector."""
        return [splat(number.astype(dtype), lanes) for number in self.floats]


@cache
def _source_digest(generator_file: str) -> int:
    paths = [Path(generator_file), *sorted(Path(__file__).parent.glob("*.py"))]
    return digest([path.read_bytes() for path in paths])


class Worker:
    """A compiled function of one job record.

    Args:
        generate: A function of `(code, job, *constants)` that generates the worker's body. It is called only
            if the worker is not in the disk cache.
        layout: The fields of the job record.
        constants: Programs and other plain values. Together with the source of `generate`'s file and of this
            package, they identify the worker in the cache.
    """

    def __init__(self, generate: Callable[..., None], layout: Layout, *constants: Any) -> None:
        def module(name: str) -> ir.Module:
            code = Code(name)
            generate(code, Job(code, layout), *constants)
            code.ret_void()
            return code.module

        identity = (_source_digest(inspect.getfile(generate)), layout, constants)
        address = machine.load(generate.__name__.strip("_"), identity, module)
        # ctypes passes the record by address. Declaring the argument's type would only add a conversion.
        self.function = ctypes.CFUNCTYPE(None)(address)
        counters = CLAIMS + layout.chunks
        self._record = ctypes.c_int64 * (counters + len(layout.integers) + layout.floats + layout.chunks)
        self._pack = struct.Struct(f"{8 * counters}x{len(layout.integers)}q{layout.floats}d").pack_into

    def job(self, *fields: SupportsFloat) -> Any:
        """Return a job record with the given integers and floats. Indexing it gives its counters."""
        record = self._record()
        self._pack(record, 0, *fields)
        return record


def matrix(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the address and the strides of an input that has at least one row."""
    if not (address := tensor.data_ptr()):  # A worker would crash the process.
        raise TypeError(f"rotloss needs tensors that hold numbers, not this {type(tensor).__name__}")
    return address, *tensor.stride()


def address(array: np.ndarray) -> int:
    """Return the address of a contiguous, non-empty array. `array.ctypes` takes longer."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]


def empty_vector(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocate a vector, as `empty` allocates a matrix."""
    if count < 1 << 19:
        return empty_on_cpu((count,), (1,), dtype)
    return torch.from_numpy(np.empty(count, str(dtype).removeprefix("torch.")))


def empty(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocate an output matrix. NumPy asks for huge pages, which spares a large one most page faults."""
    if rows * columns < 1 << 21:
        return empty_on_cpu((rows, columns), (columns, 1), dtype)
    return torch.from_numpy(np.empty((rows, columns), precision(dtype)))
