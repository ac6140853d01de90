"""Compiling a call for a GPU that need not be present, and inspecting the compiled code."""

import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from rotloss.gpu.binding import BoundKernel
from rotloss.gpu.cache import despite_a_damaged_cache
from rotloss.gpu.calls import Call

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int


def compile_call(call: Call, target: str) -> Any:
    """Compile the kernel that the call would run on a target, whose warps may have another size."""
    gpu, (*constants, _) = TARGETS[target], call.kernel.constants
    kernel = BoundKernel(call.kernel.function, call.kernel.dtype, *constants, gpu.warp_size)
    return despite_a_damaged_cache(partial(kernel.compile, call.arguments, call.warps, gpu))


def inspect_cubin(compiled: Any, flag: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compiled.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, path], text=True)


def resources(compiled: Any) -> Resources:
    if "cubin" in compiled.asm:
        text, patterns = inspect_cubin(compiled, "-res-usage"), (r"REG:(\d+)", r"STACK:(\d+)")
    else:
        text, patterns = (
            compiled.asm["amdgcn"],
            (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"),
        )
    return Resources(*(int(re.findall(pattern, text)[0]) for pattern in patterns))
