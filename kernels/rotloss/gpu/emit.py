"""A program as a Triton function from one tuple of blocks to another."""

import linecache
from functools import cache
from typing import Any

import triton
import triton.language as tl

from rotloss.formula.program import Program, digest

_EXPRESSIONS = {
    "input": "inputs[{literal}]",
    # A bare literal would be rounded to float32, even in a float64 kernel.
    "constant": "tl.full([], {literal}, tl.{dtype})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "{0} * -1",  # unlike -x, which is 0 - x, this folds into the next instruction
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "{0} == 0",
    "abs": "tl.abs({0})",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "sqrt": "tl.sqrt({0})",
    "floor": "tl.floor({0})",
    "exp2": "tl.exp2({0})",
    "where": "tl.where({0}, {1}, {2})",
    "cast": "{0}.to(tl.{dtype})",
    "bits": "{0}.to(tl.{dtype}, bitcast=True)",
}


def source(program: Program, name: str) -> str:
    lines = [f"def {name}(inputs):"]
    for i, step in enumerate(program.steps):
        literal = 'float("nan")' if step.literal != step.literal else step.literal
        operands = (f"v{operand}" for operand in step.operands)
        lines.append(
            f"    v{i} = " + _EXPRESSIONS[step.name].format(*operands, dtype=step.dtype, literal=literal)
        )
    return "\n".join([*lines, "    return (" + "".join(f"v{i}, " for i in program.outputs) + ")", ""])


@cache
def emit(program: Program | None) -> Any:
    if program is None:
        return None
    name = f"program_{digest(program):x}"
    text, path = source(program, name), f"<rotloss>/{name}.py"
    linecache.cache[path] = (
        len(text),
        None,
        text.splitlines(keepends=True),
        path,
    )  # Triton reads it from here
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, path, "exec"), scope)
    return triton.jit(scope[name])
