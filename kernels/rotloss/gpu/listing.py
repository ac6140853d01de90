"""The source of an elementwise launch as one module that a person can read, and Triton can compile."""

import inspect
import re
from typing import Any

import triton.language as tl
from triton.runtime.jit import KernelInterface

from rotloss.gpu.calls import Call

_STAGES = {
    "WEIGH": "the weight of a pair; 0 makes the kernel skip it",
    "SETUP": "once a pair: where the boxes lie on the grid, and how many rows of pixels to visit",
    "START_ROW": "once a row of pixels: where it starts, and how many columns to visit",
    "SAMPLE": "once a pixel: the masks",
    "ADD": "once a pixel: its terms, added to the row's sums",
    "END_ROW": "once a row of pixels: its sums, added to the pair's",
    "FINISH": "once a pair: the value and the gradient, times the weight",
}


def _columns(position: int, width: int) -> list[str]:
    box = ("pred", "target")[position] if position < 2 else f"input {position + 1}"
    if width not in (5, 8):
        return [f"{box}, column {i}" for i in range(width)]
    names = (
        ["cx", "cy", "w", "h", "angle"] if width == 5 else [f"{'xy'[i % 2]}{i // 2}" for i in range(width)]
    )
    return [f"{box} {name}" for name in names]


def _stage(stage: str, name: str, function: Any, inputs: list[str]) -> str:
    _, *lines = inspect.getsource(function.fn).splitlines()
    if stage in ("SETUP", "FINISH"):
        for i, line in enumerate(lines):
            if "inputs[" in line:
                lines[i] += f"  # {inputs[i] if i < len(inputs) else 'a sum over the pixels'}"
    if stage == "FINISH":  # The steps are in the order of the outputs that first need them.
        value, *gradient = re.findall(r"v(\d+)", lines[-1])
        lines.insert(int(value) + 1, "    # The gradient" if gradient else "")
        lines.insert(sum("inputs[" in line for line in lines), "    # The value")
    return "\n".join([f"# Stage {stage}: {_STAGES[stage]}.", "@triton.jit", f"def {name}(inputs):", *lines])


def _used(function: Any, sources: dict[str, str]) -> dict[str, str]:
    """Return the source of the functions and constants that `function` uses, directly or indirectly."""
    for name in function.fn.__code__.co_names:
        thing = function.fn.__globals__.get(name)
        if isinstance(thing, tl.constexpr):
            sources[name] = f"{name} = tl.constexpr({thing.value!r})"
        elif isinstance(thing, KernelInterface) and name not in sources:
            sources[name] = inspect.getsource(thing.fn).rstrip()
            _used(thing, sources)
    return sources


def listing(call: Call) -> str:
    """Return the source of a launch, with each compile-time argument written as a default value."""
    function = call.kernel.function
    given = dict(zip(function.arg_names, (*call.arguments, *call.kernel.constants), strict=True))
    name = given["NAME"]
    inputs = [part for position, width in enumerate(given["WIDTHS"]) for part in _columns(position, width)]
    inputs += ["weight", "1 / divisor", *(f"parameter {i + 1}" for i in range(len(given["numbers"])))]
    functions = {stage: f"{name}_{stage.lower()}" for stage in _STAGES if given[stage] is not None}
    stages = [_stage(stage, label, given[stage], inputs) for stage, label in functions.items()]

    kernel = inspect.getsource(function.fn).replace("(repr=named)", "")
    kernel = kernel.replace(f"def {function.fn.__name__}(", f"def {name}(")
    kernel = re.sub(
        r"(\w+): tl\.constexpr(?=,)", lambda m: f"{m[0]} = {functions.get(m[1], repr(given[m[1]]))}", kernel
    )
    helpers = "\n\n\n".join(_used(function, {}).values())
    parts = [
        f"# The Triton kernel of {name}: its stages, the kernel that runs them, and its helpers.\n"
        "import triton\nimport triton.language as tl",
        *stages,
        f"# The kernel: it loads the pairs, runs the stages, stores the gradient and adds up the mean.\n"
        f"{kernel.rstrip()}",
        f"# The helpers, which all losses share.\n{helpers}",
    ]
    return "\n\n\n".join(parts) + "\n"
