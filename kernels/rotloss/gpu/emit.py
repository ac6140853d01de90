"""Translating a program into a Triton function from one tuple of blocks to another."""

import linecache
import math
from functools import cache
from typing import Any

import triton
import triton.language as tl

from rotloss.formula.program import Program, Step, digest

_EXPRESSIONS = {
    "input": "inputs[{literal}]",
    # A bare literal would be rounded to float32, even in a float64 kernel.
    "constant": "tl.full([], {literal}, tl.{dtype})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "{0} * -1",  # Unlike -x, which is 0 - x, this is folded into the next instruction.
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "not": "{0} == 0",
    "abs": "tl.abs({0})",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "sqrt": "tl.sqrt({0})",
    "floor": "tl.floor({0})",
    "exp2": "tl.exp2({0})",
    "soft_step": "1 / (1 + tl.exp2({0}))",
    "where": "tl.where({0}, {1}, {2})",
    "rarely": "tl.where({0}, {1}, {2})",
    "cast": "{0}.to(tl.{dtype})",
    "bits": "{0}.to(tl.{dtype}, bitcast=True)",
}


# These implement `op.rounded`. Adding 0 keeps a product from being fused with the next sum.
_ROUNDED = {
    ("mul", "float32"): "tl.fma({0}, {1}, tl.full([], 0, tl.float32))",
    ("mul", "float64"): "tl.fma({0}, {1}, tl.full([], 0, tl.float64))",
    ("div", "float32"): "tl.div_rn({0}, {1})",
    ("sqrt", "float32"): "tl.sqrt_rn({0})",
}
# Triton's interpreter turns a test of parameters into a float when it meets a block, and then fails on `&`.
_LOGIC = {"and": "tl.where({0}, {1}, False)", "or": "tl.where({0}, True, {1})", "xor": "{0} != {1}"}


def _expression(step: Step) -> str:
    form = (step.literal and _ROUNDED.get((step.name, step.dtype))) or _EXPRESSIONS[step.name]
    form = _LOGIC.get(step.name, form) if step.dtype == "bool" else form
    literal = step.literal if math.isfinite(step.literal or 0) else f'float("{step.literal}")'
    dtype = "int1" if step.dtype == "bool" else step.dtype
    return form.format(*(f"v{operand}" for operand in step.operands), dtype=dtype, literal=literal)


def source(program: Program, name: str) -> str:
    lines = [f"def {name}(inputs):"]
    lines += [f"    v{i} = {_expression(step)}" for i, step in enumerate(program.steps)]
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
    )  # Triton reads the source from this cache.
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, path, "exec"), scope)
    return triton.jit(scope[name])
