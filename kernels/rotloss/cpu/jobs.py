"""Compiling a worker, and running it on several threads.

A worker is a serial function of one job record. It claims chunks of the job
until none is left, so any number of threads may run it, and its results do not depend on how many.
"""

import ctypes
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from rotloss.backends import compiling
from rotloss.formula.program import digest

Worker = Callable[[Any], None]
TAKEN, FINISHED, THREADS, CLAIMS = range(4)  # a job's counters; from CLAIMS on, one for each chunk


def _was_forked() -> bool:
    """This module is imported on first use, which may come after the fork. Linux remembers it."""
    if os.environ.get("ROTLOSS_FORKED_BEFORE_TORCH") == str(os.getpid()):  # so it has lost no threads
        return False
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & 0x40)  # PF_FORKNOEXEC


_forked = _was_forked()


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

# PyTorch's own OpenMP team. Its threads spin between operators, so they start within microseconds,
# and they would take the cores from a pool of ours.
_run_on_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _run_on_team:
    _run_on_team.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _run_on_team.restype = None


class Layout:
    """The fields of a job: counters, whole numbers, floats, parameters, and a result for each chunk."""

    def __init__(self, integers: str, floats: str = "", parameters: int = 0, chunks: int = 1) -> None:
        fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
        arrays = [("parameters", "f8", max(parameters, 1)), ("results", "f8", chunks)]
        dtype = np.dtype([("counters", "i8", CLAIMS + chunks), *fields, *arrays], align=True)
        self.record = numba.from_dtype(dtype)
        self._buffer = ctypes.c_int64 * (dtype.itemsize // 8)
        self._pack = struct.Struct(
            f"{8 * (CLAIMS + chunks)}x{len(integers.split())}q{len(floats.split()) + parameters}d"
        ).pack_into

    def job(self, *fields: float) -> Any:
        buffer = self._buffer()
        self._pack(buffer, 0, *fields)
        return buffer


@intrinsic
def count_up(_: Any, job: Any, counter: Any, amount: Any) -> Any:
    """Add to a job's counter, atomically, and return what it was."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        integer = ir.IntType(64)
        address = builder.gep(builder.bitcast(values[0], integer.as_pointer()), [values[1]])
        return builder.atomic_rmw("add", address, values[2], "acq_rel")

    return types.int64(job, types.int64, types.int64), generate


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@cache
def _launcher_source() -> int:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))])


def compile_worker(worker: Worker, layout: Layout) -> Any:
    """Compile a closure over constants, or load it from Numba's disk cache."""
    # That cache notices no change in another file, and processes that compile two closures of one
    # name at once can swap their entries. A name made from all that matters prevents both.
    constants = [cell.cell_contents for cell in worker.__closure__ or ()]
    worker.__qualname__ = f"worker_{digest((constants, layout.record.dtype, _launcher_source())):x}"
    signature = types.void(layout.record)
    build = partial(numba.cfunc, signature, error_model="numpy")
    with compiling:
        try:
            compiled = build(cache=True)(worker)
        except Exception:  # a damaged cache file raises almost anything; a fault of ours raises again below
            try:
                FunctionCache(worker).flush()
                compiled = build(cache=True)(worker)
            except (RuntimeError, OSError):  # nowhere to write a cache
                compiled = build()(worker)
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)
    function.owner, function.job = compiled, layout.job
    return function


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "rotloss")


def run(function: Any, job: Any, shared: bool) -> None:
    """`shared` says that the job is long enough, some ten microseconds, to be worth waking threads for."""
    # A forked child has lost the threads that its parent's team was made of, and would wait for ever.
    threads = torch.get_num_threads() if shared and not _forked else 1
    job[THREADS] = threads
    if threads == 1:
        function(job)
    elif _run_on_team:
        _run_on_team(function, job, threads, 0)  # all of them: a smaller team would end the rest
    else:
        helpers = [_pool().submit(function, job) for _ in range(threads - 1)]
        try:
            function(job)
        finally:
            for helper in helpers:
                helper.result()


def matrix(tensor: torch.Tensor) -> tuple[int, ...]:
    """The address and strides of an input with one row or more."""
    if not (address := tensor.data_ptr()):  # a worker would crash the process
        raise TypeError(f"rotloss needs tensors that hold numbers, not this {type(tensor).__name__}")
    return address, *tensor.stride()


def empty(like: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """An output matrix. NumPy asks for huge pages, which spares a large one most of its page faults."""
    if rows * columns < 1 << 21:
        return like.new_empty(rows, columns)
    return torch.from_numpy(
        np.empty((rows, columns), np.float32 if like.dtype is torch.float32 else np.float64)
    )
