"""PyTorch's arithmetic on integer tensors. It is done in int64, which wraps around as PyTorch's does."""

import operator
from collections.abc import Callable

import torch

from rotloss.formula import ieee, op
from rotloss.formula.op import Value
from rotloss.formula.tracing.memory import convert


class NeedsConstant(NotImplementedError):
    """An operand must be known when the kernel is compiled."""

    def __init__(self, reason: str, *values: Value) -> None:
        super().__init__(reason)
        self.values = values


def wrap(x: Value, dtype: torch.dtype) -> Value:
    """Bring an int64 into the range of a narrower type."""
    if dtype is torch.int64:
        return x
    limits = torch.iinfo(dtype)
    return ((convert(x, "int64") - limits.min) & (limits.max - limits.min)) + limits.min


def _known(x: Value, low: int, high: int, reason: str) -> int:
    if x.name != "constant" or not low <= abs(x.literal or 0) <= high:
        raise NeedsConstant(reason, x)
    return int(x.literal or 0)


def _floor_divide(a: Value, b: Value) -> Value:
    """Estimate the quotient in float64, and correct it from the remainder, which is exact."""
    reason = "it divides whole numbers by one that could be 0, where PyTorch raises an error. Divide floats"
    divisor = op.constant(_known(b, 1, 2**52, reason), "float64")
    quotient = convert(ieee.trunc(ieee.divide(op.wide(a), divisor)), "int64")
    return quotient + convert(op.floor(ieee.divide(op.wide(a - quotient * b), divisor)), "int64")


def _remainder(a: Value, b: Value) -> Value:
    return a - _floor_divide(a, b) * b


def _divide(a: Value, b: Value, rounding: str) -> Value:
    quotient = _floor_divide(a, b)
    if rounding == "floor":
        return quotient
    return op.where((quotient < 0) & ~op.equal(quotient * b, a), quotient + 1, quotient)


def _power(base: Value, exponent: Value) -> Value:
    is_known = exponent.name == "constant" and (exponent.literal or 0) >= 0
    result, square = op.constant(1, "int64"), base
    for bit in range(int(exponent.literal or 0).bit_length() if is_known else 63):
        result = op.where(op.equal(exponent & (1 << bit), 0), result, result * square)
        square = square * square
    is_unit = op.equal(base, 1) | op.equal(base, -1)
    return op.where((exponent < 0) & ~is_unit, 0, result)


def _places(x: Value) -> int:
    return _known(x, 0, 52, "it shifts by a number that varies or is over 52. Multiply or divide instead")


RULES: dict[str, Callable[..., Value]] = {
    "add": lambda a, b, alpha: a + alpha * b,
    "sub": lambda a, b, alpha: a - alpha * b,
    "rsub": lambda a, b, alpha: b - alpha * a,
    "mul": operator.mul,
    "neg": lambda x: 0 - x,
    "abs": lambda x: op.where(x < 0, 0 - x, x),
    "addcmul": lambda x, a, b, scale: x + scale * a * b,
    "pow": _power,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": lambda a, b: a - _divide(a, b, "trunc") * b,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda x: x ^ -1,
    **dict.fromkeys(("lshift", "bitwise_left_shift"), lambda x, n: x * 2 ** _places(n)),
    **dict.fromkeys(
        ("rshift", "bitwise_right_shift"),
        lambda x, n: _floor_divide(x, op.constant(2 ** _places(n), "int64")),
    ),
}
# The rules for floats also serve for int64 in these, which only compare, choose or add up.
CHOICES = {"lt", "le", "gt", "ge", "eq", "ne", "where", "masked_fill", "fill", "maximum", "minimum"}
CHOICES |= {"clamp", "clamp_min", "clamp_max"}
ACCUMULATIONS = frozenset(("sum", "prod", "cumsum", "cumprod"))
