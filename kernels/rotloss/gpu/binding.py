"""A Triton kernel together with its compile-time arguments.

Triton's own launch inspects every argument, and compiles another kernel whenever the alignment of a pointer
or the divisibility of an integer changes. A `BoundKernel` is compiled for the types of its arguments alone,
so new sizes, strides and addresses never cause a compilation, and a launch takes much less host time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton.language as tl
from triton import knobs
from triton.compiler import ASTSource
from triton.runtime import driver
from triton.runtime.jit import mangle_type

from rotloss.backends import compiling
from rotloss.formula.op import DType
from rotloss.gpu.cache import compile_checked, despite_a_damaged_cache


def _types(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([_types(x) if type(x) is tuple else getattr(x, "dtype", type(x)) for x in arguments])


def _has_launch_hooks() -> bool:
    """Return whether a profiler has added to one of Triton's chains of hooks, or has replaced a chain."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


class BoundKernel:
    """A kernel that is launched like any Triton kernel, but without the compile-time arguments.

    A run-time argument is a tensor, an integer, a float, or a tuple of those; or it is None. Floats have
    the precision of `dtype`. Integers have 32 bits, unless the parameter is annotated with `tl.int64`.
    """

    def __init__(self, function: Any, dtype: DType, *constants: Any) -> None:
        self.function, self.dtype, self.constants = function, dtype, constants
        self._loaded: dict[tuple[Any, ...], Any] = {}

    def _triton_type(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self._triton_type, argument))
        if isinstance(argument, torch.Tensor):
            return mangle_type(argument)
        return {int: "i32", float: self.dtype.replace("float", "fp")}[type(argument)]

    def compile(self, arguments: tuple[Any, ...], warps: int, target: Any = None) -> Any:
        """Compile the kernel for the types of `arguments`. The default target is the current GPU."""
        signature, constants = {}, {}
        parameters = self.function.signature.parameters.items()
        for (name, parameter), value in zip(parameters, (*arguments, *self.constants), strict=True):
            if value is None or parameter.annotation is tl.constexpr:
                signature[name], constants[name] = "constexpr", value
            else:
                signature[name] = "i64" if parameter.annotation is tl.int64 else self._triton_type(value)
        return compile_checked(ASTSource(self.function, signature, constants), target, warps)

    def _load(self, arguments: tuple[Any, ...], warps: int) -> Any:
        compiled = self.compile(arguments, warps)
        compiled[1, 1, 1]  # Indexing loads the code into the GPU, and launches nothing.
        return compiled

    def _launch(self, programs: int, *arguments: Any, num_warps: int) -> None:
        active = driver.active
        device = active.get_current_device()
        key = device, num_warps, _types(arguments)
        if (compiled := self._loaded.get(key)) is None:
            with compiling:
                compiled = despite_a_damaged_cache(partial(self._load, arguments, num_warps))
            self._loaded[key] = compiled
        stream = active.get_current_stream(device)
        if _has_launch_hooks():
            compiled[programs, 1, 1](*arguments, *self.constants, stream=stream)
        else:  # This is the same launch, without the metadata and the two hooks.
            header = stream, compiled.function, compiled.packed_metadata, None, None, None
            compiled.run(programs, 1, 1, *header, *arguments, *self.constants)

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, grid[0])
