"""Compiling a call for a GPU that is not here, and reading what came out."""

import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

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
    """Specialise the arguments as a launch would, so that this is the very kernel that would run."""
    kernel, backend = call.kernel, make_backend(TARGETS[target])
    settings = {"num_warps": call.warps}
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(
        backend, settings, *bind(*call.arguments[:-1], TARGETS[target].warp_size, **settings)
    )
    source = ASTSource(kernel, signature, constants, attributes)
    build = partial(triton.compile, source, target=TARGETS[target], options=options.__dict__)
    return despite_a_damaged_cache(build, kernel)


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
