"""Logarithms, sines and safe quotients, from plain arithmetic.

A call into a maths library would stop vectorisation on the CPU, and these forms keep their
relative accuracy where losses need it: at a ratio near 1, and at a small angle between large ones.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.op import Number, Row, Value

LOG2_E = 1 / math.log(2)
# π/2 in two parts. The first has 33 bits, so that its product with a count of turns is exact.
_QUARTER_HIGH, _QUARTER_LOW = 1.5707963267341256, 6.077100506506192e-11
_ROUNDER = 1.5 * 2.0**52  # Adding this rounds a float64 to a whole number, which is left in the low bits.


def tiny(like: Value) -> float:
    """Return a small divisor whose reciprocal can still be multiplied a few times without overflow."""
    return op.by_dtype(like, 1e-30, 1e-290)


def saturate(x: Value) -> Value:
    """Replace an overflow with the largest finite number, and pass the gradient through unchanged."""
    largest = op.by_dtype(x, 3.4e38, 1.79e308)
    return op.with_grads(op.clamp(x, -largest, largest), [x], [1])


def square(x: Value) -> Value:
    return x * x


def total(terms: Sequence[Value]) -> Value:
    return reduce(lambda a, b: a + b, terms)


def signed(x: Value, like: Value) -> Value:
    """Return x times the sign of `like`. The sign of 0 is +1."""
    return op.with_backward(op.where(like < 0, -x, x), [x], lambda g: [signed(g, like)])


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial whose coefficients start with the constant term."""
    result = op.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def reciprocal(x: Value, least: float) -> Value:
    """Return 1/x, or 0 where x is at most `least`."""
    y = op.where(x > least, 1 / x, 0)
    return op.with_backward(y, [x], lambda g: [-(g * y * y)])


def root(x: Value) -> Value:
    """Return √x. The result and its derivative are 0 where x ≤ 0."""
    y = op.sqrt(op.maximum(x, 0))
    return op.with_grads(y, [x], [0.5 * reciprocal(y, 0)])


def unit_for(size: Value) -> Value:
    """Return a power of two near 1/size. Multiplying by it causes no rounding error."""
    exponent, two_biases = op.by_dtype(size, (0xFF << 23, 254 << 23), (0x7FF << 52, 2046 << 52))
    size = op.minimum(size, op.by_dtype(size, 1e38, 8e307))
    return op.bits(two_biases - (op.bits(size) & exponent))


def log_ratio(a: Value, b: Number) -> Value:
    """Return ln(a/b) for positive numbers.

    Powers of two are factored out, and the rest is computed as 2 atanh((a − b)/(a + b)).
    """
    b = b if isinstance(b, Value) else op.constant(b, a.dtype)
    octave = 1 << op.by_dtype(a, 23, 52)
    octaves = (op.bits(a) - op.bits(b) + octave // 2) & -octave
    near = op.bits(op.bits(a) - octaves)
    z = (near - b) / (near + b)  # |z| is at most 1/5.
    series = polynomial(z * z, [2 / (2 * i + 1) for i in range(op.by_dtype(a, 5, 11))])
    y = op.cast(octaves, a.dtype) * (math.log(2) / octave) + z * series
    return op.with_backward(y, [a, b], lambda g: [g * (1 / a), -(g * (1 / b))])


def log1p(x: Value) -> Value:
    y = 1 + x
    grad = 1 / y
    return op.with_grads(log_ratio(y, 1) + (x - (y - 1)) * grad, [x], [grad])


def exp(x: Value) -> Value:
    """Return eˣ for |x| ≤ 80."""
    return op.exp2(x * LOG2_E)


def one_minus_exp(x: Value) -> Value:
    """Return 1 − e⁻ˣ for x ≥ 0, using its series near 0."""
    rest = op.where(x < 60, exp(-x), 0)
    series = x * polynomial(-x, [1 / math.factorial(i + 1) for i in range(6)])
    return op.with_grads(op.where(x < op.by_dtype(x, 0.2, 0.01), series, 1 - rest), [x], [rest])


class Angle(NamedTuple):
    """An angle as a whole number of quarter turns plus `rest` in [−π/4, π/4]."""

    rest: Value
    quarters: Value  # Only the last two bits of this integer are correct.

    @property
    def odd(self) -> Value:
        return op.equal(self.quarters & 1, 1)

    def cos_sin(self) -> tuple[Value, Value]:
        cos, sin = small_cos_sin(self.rest)
        cos, sin = op.where(self.odd, -sin, cos), op.where(self.odd, cos, sin)
        opposite = op.equal(self.quarters & 2, 2)
        return op.where(opposite, -cos, cos), op.where(opposite, -sin, sin)


def split_angle(angle: Value, dtype: op.DType) -> Angle:
    """Split an angle into quarter turns and a remainder.

    This is always done in float64, because in float32 the remainder of a large angle has no correct digits.
    """
    angle = op.wide(angle)
    rounded = angle * (2 / math.pi) + _ROUNDER
    turns = rounded - _ROUNDER
    rest = op.cast(angle - turns * _QUARTER_HIGH - turns * _QUARTER_LOW, dtype)
    rest = op.with_backward(op.clamp(rest, -0.8, 0.8), [angle], lambda g: [op.wide(g)])
    return Angle(rest, op.cast(op.bits(rounded), "int32"))


def _with_turn(cos: Value, sin: Value, angle: Value) -> tuple[Value, Value]:
    return (
        op.with_backward(cos, [angle], lambda g: [op.cast(-(g * sin), angle.dtype)]),
        op.with_backward(sin, [angle], lambda g: [op.cast(g * cos, angle.dtype)]),
    )


def small_cos_sin(x: Value) -> tuple[Value, Value]:
    """Return the cosine and the sine of x, for |x| ≤ π/4."""
    terms = range(op.by_dtype(x, 5, 9))
    cos = polynomial(x * x, [(-1) ** i / math.factorial(2 * i) for i in terms])
    sin = polynomial(x * x, [(-1) ** i / math.factorial(2 * i + 1) for i in terms])
    return _with_turn(cos, x * sin, x)


def cos_sin(angle: Value, dtype: op.DType | None = None) -> tuple[Value, Value]:
    return _with_turn(*split_angle(angle, dtype or angle.dtype).cos_sin(), angle)


def into_axes(x: Value, y: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    return x * cos + y * sin, y * cos - x * sin


def out_of_axes(u: Value, v: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    return u * cos - v * sin, u * sin + v * cos


def pick(test: Value, first: Row, second: Sequence[Number]) -> list[Value]:
    return [op.where(test, a, b) for a, b in zip(first, second, strict=True)]


def nan_if_nonfinite(numbers: Row) -> Value:
    """Return 0 if all the numbers are finite, and NaN otherwise."""
    return total([number * 0 for number in numbers])
