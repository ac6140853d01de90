"""Report what the GPU kernels show without a GPU: their launches, registers, spills and instructions."""

import re

import torch

import rotloss
from rotbench.losses.catalogue import RECORDS
from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table
from rotloss.gpu import offline
from rotloss.gpu.calls import recording


def _arithmetic_loop(sass: str) -> list[str]:
    """Return the shortest loop with a multiply-add, which is a thread's work on one pair or one pixel."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4})\*/\s+(.*?);", sass)]
    jumps = [(int(back[1], 16), at) for at, text in code if (back := re.search(r"BRA.* 0x([0-9a-f]+)", text))]
    loops = [[text for at, text in code if start <= at <= end] for start, end in jumps]
    return min((loop for loop in loops if any("FFMA" in text for text in loop)), key=len)


def _row(name: str) -> list[str]:
    target = torch.ones(512, 5)
    with recording() as calls:
        getattr(rotloss, f"{name}_loss")(target.clone().requires_grad_(), target, backend="triton")
    compiled = {gpu: offline.compile_call(calls[0], gpu) for gpu in offline.TARGETS}
    used = [offline.resources(kernel) for kernel in compiled.values()]
    loop = _arithmetic_loop(offline.inspect_cubin(compiled["sm_90"], "-sass"))
    memory = [sum(kind in text for text in loop) for kind in ("LDG", "STG")]
    return [
        name,
        *map(
            str,
            (
                len(calls),
                *(x.registers for x in used),
                sum(x.spilled_bytes for x in used),
                len(loop),
                *memory,
            ),
        ),
    ]


if __name__ == "__main__":
    columns = [
        "loss",
        "launches",
        *(f"registers, {gpu}" for gpu in offline.TARGETS),
        "bytes spilled",
        "instructions",
        "loads",
        "stores",
    ]
    note = (
        "Compiled, not run. Launches are those of the forward call, which also makes the gradient. "
        "The last three columns count the innermost loop on sm_90: a pair, or for eel and piou a pixel. "
        "A warp's loads cover whole rows between them, and its stores go out as one contiguous tile."
    )
    table = Table("Mean and gradient in float32", columns, list(map(_row, RECORDS)), note)
    print(as_markdown(Document("GPU code", [environment.headline(environment.describe()), table])), end="")
