"""Translating a program into LLVM instructions on vectors.

Vectors are explicit because LLVM's own vectoriser gives up on rows of five. Only fused
multiply-adds are allowed: other fast-maths flags would drop NaNs and undo careful orderings.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from llvmlite import ir

from rotloss.cpu.code import TYPES, Code
from rotloss.cpu.vectors import Bundle, filled, suffix, vector_type
from rotloss.formula.program import Program, Step

_FLAGS = ("contract", "nsz")
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "min": "<", "max": ">"}
_INTEGER = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "and": "and_",
    "or": "or_",
    "xor": "xor",
    "not": "not_",
    "shl": "shl",
}
_BUILT_IN = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}


def _exp2(code: Code, x: ir.Value) -> ir.Value:
    """Compute 2ˣ with a polynomial for the fractional part, and add the whole part to the exponent."""
    single = x.type.element == TYPES["float32"]
    digits, degree = (23, 5) if single else (52, 11)
    integers = vector_type("int32" if single else "int64", x.type.count)
    rounder = filled(x.type, 1.5 * 2.0**digits)
    rounded = code.fadd(x, rounder)
    fraction = code.fsub(x, code.fsub(rounded, rounder))
    # Fitting (2^x − 1)/x leaves 2^0 exact.
    nodes = np.polynomial.chebyshev.chebpts1(2 * degree) / 2
    fit = np.polynomial.polynomial.polyfit(nodes, np.expm1(nodes * math.log(2)) / nodes, degree - 1)
    power, *coefficients = (filled(x.type, float(c)) for c in [*fit[::-1], 1])
    for coefficient in coefficients:
        power = code.fadd(code.fmul(power, fraction, flags=_FLAGS), coefficient, flags=_FLAGS)
    exponent = code.shl(code.bitcast(rounded, integers), filled(integers, digits))
    return code.bitcast(code.add(code.bitcast(power, integers), exponent), x.type)


def _soft_step(code: Code, x: ir.Value) -> ir.Value:
    """Compute `op.soft_step`. A tiny result becomes 0, because its products would be subnormal and slow."""
    digits = 24 if x.type.element == TYPES["float32"] else 53
    zero, one, least, most = (filled(x.type, n) for n in (0, 1, -64, digits))
    power = _exp2(code, code.select(code.fcmp_ordered(">", x, least), x, least))
    step = code.fdiv(one, code.fadd(one, power))
    return code.select(code.fcmp_ordered("<", x, most), step, zero)


def _cast(code: Code, x: ir.Value, vector: ir.VectorType) -> ir.Value:
    if isinstance(x.type.element, ir.IntType):
        return (code.trunc if isinstance(vector.element, ir.IntType) else code.sitofp)(x, vector)
    if isinstance(vector.element, ir.IntType):
        return code.fptosi(x, vector)
    return (code.fpext if vector.element == TYPES["float64"] else code.fptrunc)(x, vector)


def _instruction(code: Code, step: Step, vector: ir.VectorType, operands: list[ir.Value]) -> ir.Value:
    name = step.name
    if name == "constant":
        return filled(vector, step.literal)
    if name == "where":
        return code.select(*operands)
    if name == "cast":
        return _cast(code, operands[0], vector)
    if name == "bits":
        return code.bitcast(operands[0], vector)
    if name == "exp2":
        return _exp2(code, operands[0])
    if name == "soft_step":
        return _soft_step(code, operands[0])
    if name in _BUILT_IN:
        return code.intrinsic(f"{_BUILT_IN[name]}.{suffix(vector)}", vector, *operands)
    integer = isinstance(operands[0].type.element, ir.IntType)
    if name in _COMPARISONS:
        test = (code.icmp_signed if integer else code.fcmp_ordered)(_COMPARISONS[name], *operands)
        return test if step.dtype == "bool" else code.select(test, *operands)
    if integer:
        return getattr(code, _INTEGER[name])(*operands)
    return getattr(code, f"f{name}")(*operands, flags=() if step.literal else _FLAGS)


def _branches(program: Program) -> dict[int, int | None]:
    """Map each step to the position of the one `rarely` step whose slow branch needs it, or else to None."""
    branch: dict[int, int | None] = dict.fromkeys(program.outputs)
    for i, step in reversed(list(enumerate(program.steps))):
        branch.setdefault(i, None)
        for place, operand in enumerate(step.operands):
            needed_in = i if step.name == "rarely" and place == 1 else branch[i]
            branch[operand] = needed_in if branch.get(operand, needed_in) == needed_in else None
    return branch


def _rarely(code: Code, test: ir.Value, slow: Callable[[], ir.Value], usual: ir.Value) -> ir.Value:
    mask, before = code.bitcast(test, ir.IntType(test.type.count)), code.block
    with code.if_then(code.icmp_unsigned("!=", mask, mask.type(0)), likely=False):
        mixed, inside = code.select(test, slow(), usual), code.block
    result = code.phi(usual.type)
    result.add_incoming(usual, before)
    result.add_incoming(mixed, inside)
    return result


def emit_step(
    code: Code, program: Program, position: int, values: dict[int, ir.Value], lanes: int
) -> ir.Value:
    """Generate a step and whichever of its operands are not in `values` yet, and add them to `values`."""
    if position not in values:
        step = program.steps[position]
        operands = [partial(emit_step, code, program, j, values, lanes) for j in step.operands]
        if step.name == "rarely":
            test, slow, usual = operands
            values[position] = _rarely(code, test(), slow, usual())
        else:
            vector = vector_type(step.dtype, lanes)
            values[position] = _instruction(code, step, vector, [operand() for operand in operands])
    return values[position]


def unconditional_steps(program: Program) -> list[int]:
    """Return the positions of the steps that always run. `emit_step` generates the others in their branch."""
    return sorted(position for position, branch in _branches(program).items() if branch is None)


def emit(code: Code, program: Program, inputs: Bundle) -> Bundle:
    """Generate the instructions of a program, and return its outputs."""
    values = dict(enumerate(inputs))
    for position in unconditional_steps(program):
        emit_step(code, program, position, values, inputs[0].type.count)
    return [values[position] for position in program.outputs]


def _operands_first(instructions: list[ir.Instruction]) -> list[ir.Instruction]:
    """Keep the order, except that an instruction is moved ahead of any earlier one that uses its result."""
    waiting, ordered = {id(instruction) for instruction in instructions}, []

    def place(value: ir.Value) -> None:
        if id(value) in waiting:
            waiting.remove(id(value))
            for operand in value.operands:
                place(operand)
            ordered.append(value)

    for instruction in instructions:
        place(instruction)
    return ordered


def emit_interleaved(code: Code, program: Program, inputs: Sequence[Bundle], sums: Bundle) -> Bundle:
    """Generate one copy of a program per bundle of inputs, with their instructions alternating.

    The arithmetic of one pixel is a long chain, and several chains side by side keep the processor busy.
    If there are `sums`, they are the program's last inputs, and each copy passes its outputs to the next.
    Otherwise the outputs of all copies are concatenated.
    """
    instructions, start = code.block.instructions, len(code.block.instructions)
    outputs: Bundle = []
    for own in inputs:
        if sums:
            sums = outputs = emit(code, program, own + sums)
        else:
            outputs += emit(code, program, own)
    assert code.block.instructions is instructions, "a program with a branch cannot be interleaved"
    length = (len(instructions) - start) // len(inputs)
    # Strict alternation could make a copy read a sum before the previous copy has computed it.
    alternating = [x for i in range(length) for x in instructions[start + i :: length]]
    instructions[start:] = _operands_first(alternating)
    return outputs


def output_types(program: Program, lanes: int) -> list[ir.VectorType]:
    return [vector_type(program.steps[i].dtype, lanes) for i in program.outputs]
