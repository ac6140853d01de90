"""Counting what a case's Triton kernels compile to. This needs no GPU, and the counts have no noise."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import triton

from rotbench.checks import no_gpu
from rotbench.timing.gate.verdicts import TARGET, Counts
from rotloss.gpu import calls, offline

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?!NOP)\S.*;")  # NOPs only pad a kernel's end


def _spilled_bytes(kernel: Any) -> int:
    """Ask the assembler, because the stack also holds local arrays, such as that of libdevice's sine."""
    architecture = re.findall(r"\.target (\w+)", kernel.asm["ptx"])[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={architecture}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


@contextmanager
def ignoring_launches() -> Iterator[None]:
    """Neither compile nor run the Triton kernels that the block launches."""
    with triton.knobs.runtime.scope(), calls.recording():
        triton.knobs.runtime.jit_cache_hook = lambda **_: True
        yield


def count(work: Callable[[], object]) -> Counts | None:
    """Compile the kernels that `work` launches, through rotloss or by itself. None of them is run."""
    with no_gpu.compiling_launches(TARGET) as compiled, calls.recording() as recorded:
        work()
    compiled += [offline.compile_call(call, TARGET) for call in recorded]
    kernels = list({kernel.hash: kernel for kernel in compiled}.values())
    if not kernels:
        return None
    used = list(map(offline.resources, kernels))
    return Counts(
        instructions=sum(len(_INSTRUCTION.findall(offline.inspect_cubin(x, "-sass"))) for x in kernels),
        registers=max(each.registers for each in used),
        spilled_bytes=sum(
            _spilled_bytes(x) for x, each in zip(kernels, used, strict=True) if each.spilled_bytes
        ),
    )
