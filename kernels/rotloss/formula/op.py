"""The operations a formula may use.

A formula is an ordinary function. It is called once with `Value`s, which record what is done to
them, and each backend compiles that record. A Python number takes the type of the value it meets.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal, TypeVar

DType = Literal["float32", "float64", "int32", "int64", "bool"]
T = TypeVar("T")


def _operator(name: str, *, flipped: bool = False, test: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(left: "Value", right: "Value | float") -> "Value":
        operands = _alike(right, left) if flipped else _alike(left, right)
        return Value(name, "bool" if test else left.dtype, *operands)

    return apply


class Value:
    """One scalar of one pair."""

    __slots__ = ("dtype", "literal", "name", "operands")

    def __init__(self, name: str, dtype: DType, *operands: "Value", literal: float | None = None) -> None:
        self.name, self.dtype, self.operands, self.literal = name, dtype, operands, literal

    __add__, __radd__ = _operator("add"), _operator("add", flipped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", flipped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", flipped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", flipped=True)
    __lt__, __gt__ = _operator("lt", test=True), _operator("lt", flipped=True, test=True)
    __le__, __ge__ = _operator("le", test=True), _operator("le", flipped=True, test=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    __lshift__ = _operator("shl")

    def __neg__(self) -> "Value":
        return Value("neg", self.dtype, self)

    def __abs__(self) -> "Value":
        return Value("abs", self.dtype, self)

    def __invert__(self) -> "Value":
        return Value("not", self.dtype, self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a Value: use op.where")


Number = Value | float
Row = Sequence[Value]


class Custom(Value):
    """A value that equals its operand but has its own rule of differentiation. It generates no code."""

    __slots__ = ("backward", "inputs")

    def __init__(self, value: Value, inputs: Row, backward: Callable[[Value], Row]) -> None:
        super().__init__("custom", value.dtype, value)
        self.inputs, self.backward = inputs, backward


def with_backward(value: Value, inputs: Row, backward: Callable[[Value], Row]) -> Value:
    """Return `value` with a custom backward pass.

    `backward(upstream)` returns the gradient of each of `inputs`, and nothing else gets one.
    """
    return Custom(value, inputs, backward)


def with_grads(value: Value, inputs: Row, grads: Sequence[Number]) -> Value:
    """Return `value` with the given derivative with respect to each of `inputs`."""
    return Custom(value, inputs, lambda upstream: [upstream * grad for grad in grads])


def detach(value: Value) -> Value:
    return with_grads(value, (), ())


def constant(number: float, dtype: DType) -> Value:
    if number != number:  # Programs are compared as tuples, in which a NaN equals only the same object.
        number = math.nan
    return Value("constant", dtype, literal=float(number) if dtype.startswith("float") else int(number))


def inputs(count: int, dtype: DType) -> tuple[Value, ...]:
    return tuple(Value("input", dtype) for _ in range(count))


def _alike(*numbers: Number) -> list[Value]:
    dtypes = {number.dtype for number in numbers if isinstance(number, Value)}
    if len(dtypes) != 1:
        raise TypeError(f"operands must have the same dtype, not {sorted(dtypes)}")
    dtype = dtypes.pop()
    return [number if isinstance(number, Value) else constant(number, dtype) for number in numbers]


def by_dtype(like: Value, single: T, double: T) -> T:
    return single if like.dtype == "float32" else double


def equal(a: Value, b: Number) -> Value:
    return Value("eq", "bool", *_alike(a, b))


def where(test: Value, a: Number, b: Number) -> Value:
    operands = _alike(a, b)
    return Value("where", operands[0].dtype, test, *operands)


def rarely(test: Value, slow: Value, usual: Value) -> Value:
    """Select like `where`, for a test that is seldom true.

    A CPU computes `slow` only when it is needed. The result has no gradient.
    """
    return Value("rarely", usual.dtype, test, slow, usual)


def minimum(first: Value, *rest: Number) -> Value:
    """Return the minimum. This and `maximum` may drop a NaN, which `elementwise.Rows.plan` restores."""
    return reduce(_operator("min"), rest, first)


def maximum(first: Value, *rest: Number) -> Value:
    return reduce(_operator("max"), rest, first)


def clamp(x: Value, low: Number, high: Number) -> Value:
    return minimum(maximum(x, low), high)


def sqrt(x: Value) -> Value:
    return Value("sqrt", x.dtype, x)


def rounded(x: Value) -> Value:
    """Mark an operation to be computed as IEEE 754 defines it, without fusing or approximating it."""
    return Value(x.name, x.dtype, *x.operands, literal=1)


def floor(x: Value) -> Value:
    return Value("floor", x.dtype, x)


def exp2(x: Value) -> Value:
    """Return 2ˣ for |x| ≤ 120. The result is undefined outside that range."""
    return Value("exp2", x.dtype, x)


def soft_step(x: Value) -> Value:
    """Return 1 / (1 + 2ˣ) for any x except NaN. A result below the machine epsilon may become 0."""
    return Value("soft_step", x.dtype, x)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Value("cast", dtype, x)


def wide(x: Value) -> Value:
    return cast(x, "float64")


def bits(x: Value) -> Value:
    """Reinterpret the bits of a float as an integer, or those of an integer as a float."""
    twins: dict[DType, DType] = {
        "float32": "int32",
        "float64": "int64",
        "int32": "float32",
        "int64": "float64",
    }
    return Value("bits", twins[x.dtype], x)
