"""Run and compile a user's Triton kernels on a machine that has no GPU."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
import torch
import triton
from triton.compiler import ASTSource

from rotbench.checks import bounds
from rotloss.gpu import interpreter, offline

_LAUNCH_OPTIONS = ("num_warps", "num_ctas", "num_stages", "enable_fp_fusion")
_AS_IN_NUMPY = (
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10 log1p "
    "pow sqrt cbrt hypot abs floor ceil trunc rint fmod copysign"
)


class _Driver:
    """A stand-in for Triton's GPU driver. The name of a target serves as its device."""

    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        return offline.TARGETS[self.target]

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., list[float]]:
        def once(launch: Callable[[], object], **_: Any) -> list[float]:
            launch()  # so that every configuration is compiled
            return [1.0, 1.0, 1.0]

        return once


@contextmanager
def stand_in_driver(target: str = "sm_90") -> Iterator[None]:
    driver = triton.runtime.driver
    before = getattr(driver, "_active", None)  # `active` itself would look for a GPU
    driver.set_active(_Driver(target))
    try:
        yield
    finally:
        driver.set_active(before)


@contextmanager
def compiling_launches(target: str) -> Iterator[list[Any]]:
    """Compile and list each kernel that the block launches, without running it."""
    compiled: list[Any] = []

    def compile_only(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        source = ASTSource(fn.jit_function, compile["signature"], compile["constants"], compile["configs"][0])
        options = {name: compile[name] for name in _LAUNCH_OPTIONS}
        if limit := json.loads(compile["specialization_data"])["options"].get("maxnreg"):
            options["maxnreg"] = limit
        compiled.append(triton.compile(source, target=offline.TARGETS[target], options=options))
        return True

    with stand_in_driver(target), triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = compile_only
        yield compiled


def _interpreted(function: Callable[..., Any]) -> Callable[..., Any]:
    from triton.runtime.interpreter import TensorHandle

    def call(*operands: Any) -> Any:
        tensors = [x for x in operands if isinstance(x, triton.language.tensor)]
        like = max(tensors, key=lambda x: x.handle.data.size)
        data = [x.handle.data if hasattr(x, "handle") else getattr(x, "value", x) for x in operands]
        result = function(*data).astype(like.handle.data.dtype)
        return triton.language.tensor(TensorHandle(result, like.dtype.scalar), like.type)

    return call


def prepare_process(interpret: bool) -> None:
    """Set up a child process. The interpreter has no libdevice, so NumPy's functions replace it."""
    triton.runtime.driver.set_active(_Driver("sm_90"))
    triton.knobs.runtime.interpret = interpret  # whatever a user's file puts in the environment
    if interpret:
        bounds.check_accesses()
        interpreter.accelerate()
        np.seterr(all="ignore")  # masked lanes hold zeros, and both sides of every `where` are computed
        functions = {name: getattr(np, name) for name in _AS_IN_NUMPY.split()}
        functions |= {"rsqrt": lambda x: 1 / np.sqrt(x), "sqrt_rn": np.sqrt, "div_rn": np.divide}
        for module in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
            vars(import_module(module)).update({name: _interpreted(f) for name, f in functions.items()})
