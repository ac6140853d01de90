"""A program as LLVM instructions on vectors.

Vectors are explicit because LLVM's own vectoriser gives up on rows of five. Only fused
multiply-adds are allowed: other fast-maths flags would drop NaNs and undo careful orderings.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from rotloss.formula.program import Program, Step

SCALARS = {
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "int32": ir.IntType(32),
    "int64": ir.IntType(64),
    "bool": ir.IntType(1),
}
_FLAGS = ("contract", "nsz")
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "min": "<", "max": ">"}
_INTEGER = {"add": "add", "sub": "sub", "and": "and_", "or": "or_", "xor": "xor", "not": "not_", "shl": "shl"}
_BUILT_IN = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}


def filled(vector: ir.VectorType, number: float | None) -> ir.Constant:
    return ir.Constant(vector, [number] * vector.count)


def suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call(
    builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value, flags: Sequence[str] = ()
) -> ir.Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, name), operands, fastmath=flags
    )


def _exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """A polynomial for the fraction; the whole part is added to the exponent's bits."""
    single = x.type.element == SCALARS["float32"]
    digits, degree = (23, 5) if single else (52, 11)
    integers = ir.VectorType(SCALARS["int32" if single else "int64"], x.type.count)
    rounder = filled(x.type, 1.5 * 2.0**digits)
    rounded = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(rounded, rounder))
    # Fitting (2^x − 1)/x leaves 2^0 exact.
    nodes = np.polynomial.chebyshev.chebpts1(2 * degree) / 2
    fit = np.polynomial.polynomial.polyfit(nodes, np.expm1(nodes * math.log(2)) / nodes, degree - 1)
    power, *coefficients = (filled(x.type, float(c)) for c in [*fit[::-1], 1])
    for coefficient in coefficients:
        power = builder.fadd(builder.fmul(power, fraction, flags=_FLAGS), coefficient, flags=_FLAGS)
    exponent = builder.shl(builder.bitcast(rounded, integers), filled(integers, digits))
    return builder.bitcast(builder.add(builder.bitcast(power, integers), exponent), x.type)


def _soft_step(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """A faint result is 0, since its products would be subnormal, which is slow."""
    digits = 24 if x.type.element == SCALARS["float32"] else 53
    zero, one, least, most = (filled(x.type, n) for n in (0, 1, -64, digits))
    power = _exp2(builder, builder.select(builder.fcmp_ordered(">", x, least), x, least))
    step = builder.fdiv(one, builder.fadd(one, power))
    return builder.select(builder.fcmp_ordered("<", x, most), step, zero)


def _cast(builder: ir.IRBuilder, x: ir.Value, vector: ir.VectorType) -> ir.Value:
    if isinstance(x.type.element, ir.IntType):
        return (builder.trunc if isinstance(vector.element, ir.IntType) else builder.sitofp)(x, vector)
    return (builder.fpext if vector.element == SCALARS["float64"] else builder.fptrunc)(x, vector)


def _instruction(
    builder: ir.IRBuilder, step: Step, vector: ir.VectorType, operands: list[ir.Value]
) -> ir.Value:
    name = step.name
    if name == "constant":
        return filled(vector, step.literal)
    if name == "where":
        return builder.select(*operands)
    if name == "cast":
        return _cast(builder, operands[0], vector)
    if name == "bits":
        return builder.bitcast(operands[0], vector)
    if name == "exp2":
        return _exp2(builder, operands[0])
    if name == "soft_step":
        return _soft_step(builder, operands[0])
    if name in _BUILT_IN:
        return call(builder, f"llvm.{_BUILT_IN[name]}.{suffix(vector)}", vector, *operands)
    integer = isinstance(operands[0].type.element, ir.IntType)
    if name in _COMPARISONS:
        test = (builder.icmp_signed if integer else builder.fcmp_ordered)(_COMPARISONS[name], *operands)
        return test if step.dtype == "bool" else builder.select(test, *operands)
    if integer:
        return getattr(builder, _INTEGER[name])(*operands)
    return getattr(builder, f"f{name}")(*operands, flags=() if step.literal else _FLAGS)


def _branches(program: Program) -> dict[int, int | None]:
    """For a step that only the slow side of one `rarely` needs, the position of that; otherwise None."""
    branch: dict[int, int | None] = dict.fromkeys(program.outputs)
    for i, step in reversed(list(enumerate(program.steps))):
        branch.setdefault(i, None)
        for place, operand in enumerate(step.operands):
            needed_in = i if step.name == "rarely" and place == 1 else branch[i]
            branch[operand] = needed_in if branch.get(operand, needed_in) == needed_in else None
    return branch


def _rarely(builder: ir.IRBuilder, test: ir.Value, slow: Callable[[], ir.Value], usual: ir.Value) -> ir.Value:
    mask, before = builder.bitcast(test, ir.IntType(test.type.count)), builder.block
    with builder.if_then(builder.icmp_unsigned("!=", mask, mask.type(0)), likely=False):
        mixed, inside = builder.select(test, slow(), usual), builder.block
    result = builder.phi(usual.type)
    result.add_incoming(usual, before)
    result.add_incoming(mixed, inside)
    return result


def _opaque(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Hide where a vector came from. LLVM would shuffle its rows again after a branch, element by element."""
    slot = cgutils.alloca_once_value(builder, vector)
    builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r,~{memory}", [slot], side_effect=True)
    return builder.load(slot)


def emit(builder: ir.IRBuilder, program: Program, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    if any(step.name == "rarely" for step in program.steps):
        inputs = [_opaque(builder, vector) for vector in inputs]
    values = dict(enumerate(inputs))

    def value(i: int) -> ir.Value:
        if i not in values:
            step = program.steps[i]
            if step.name == "rarely":
                test, slow, usual = step.operands
                values[i] = _rarely(builder, value(test), lambda: value(slow), value(usual))
            else:
                vector = ir.VectorType(SCALARS[step.dtype], inputs[0].type.count)
                values[i] = _instruction(builder, step, vector, [value(j) for j in step.operands])
        return values[i]

    for i, branch in sorted(_branches(program).items()):
        if branch is None:
            value(i)
    return [values[i] for i in program.outputs]
