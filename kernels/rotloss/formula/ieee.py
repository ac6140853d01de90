"""Functions as PyTorch computes them: over the whole range of their type, with its NaNs and gradients.

The built-in formulas keep their numbers in range, and use the cheaper forms of `elementary`.
"""

import math
import struct
from fractions import Fraction
from functools import reduce

from rotloss.formula import elementary, op
from rotloss.formula.elementary import LOG2_E, Angle, log_ratio, polynomial, signed, total, unit_for
from rotloss.formula.op import Number, Row, Value

# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
# π/2 in four parts, for the same reason.
_QUARTER_PARTS = (1.57080078125, -4.453584551811218e-06, -8.706138032721356e-10, 6.223372171896613e-14)
_TURNS_PER_RADIAN = Fraction(0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041, 2**194)


def like(number: float, x: Value) -> Value:
    return op.constant(number, x.dtype)


def is_nan(x: Value) -> Value:
    return ~op.equal(x, x)


def multiply(a: Value, b: Value) -> Value:
    return op.rounded(a * b)


def divide(a: Number, b: Value) -> Value:
    return op.rounded(a / b)


def sqrt(x: Value) -> Value:
    return op.rounded(op.sqrt(x))


def dot(a: Row, b: Row) -> Value:
    return total([multiply(x, y) for x, y in zip(a, b, strict=True)])


def sign_bit(x: Value) -> Value:
    return op.bits(x) < 0


def copysign(x: Value, sign: Value) -> Value:
    return op.where(sign_bit(sign), -abs(x), abs(x))


def sign(x: Value) -> Value:
    return op.where(x > 0, 1, op.where(x < 0, -1, like(0, x)))


def trunc(x: Value) -> Value:
    return signed(op.floor(abs(x)), x)


def round_half_even(x: Value) -> Value:
    whole = op.by_dtype(x, 2.0**23, 2.0**52)  # Every float from this size on is a whole number.
    return op.detach(op.where(abs(x) < whole, signed((abs(x) + whole) - whole, x), x))


def clamp(x: Value, low: Number | None = None, high: Number | None = None) -> Value:
    """Clamp x. The result is NaN if any argument is, and x gets the gradient when it equals a bound."""

    def beyond(test: Value, bound: Number) -> Value:
        varies = isinstance(bound, Value) and bound.name != "constant"
        return op.where(test | is_nan(bound) if varies else test, bound, x)  # type: ignore[arg-type]

    x = x if low is None else beyond(x < low, low)
    return x if high is None else beyond(x > high, high)


def extreme(values: Row, largest: bool) -> Value:
    """Return the maximum or the minimum. NaN propagates, and tied values share the gradient."""
    y = reduce(lambda a, b: clamp(a, b) if largest else clamp(a, None, b), values)

    def backward(g: Value) -> Row:
        if len(values) == 2:
            a, b = values if largest else values[::-1]
            g = op.where(op.equal(a, b), 0.5 * g, g)
            return [op.where(a < b, 0, g), op.where(b < a, 0, g)]
        ties = [op.equal(x, y) for x in values]
        g = g / total([op.where(tie, like(1, y), 0) for tie in ties])
        return [op.where(tie, g, 0) for tie in ties]

    return op.with_backward(y, values, backward)


def fmod(a: Value, b: Value) -> Value:
    """Return the exact remainder of a/b.

    Each round removes 50 bits of the quotient with fused multiply-adds.
    """
    rest, size = op.wide(abs(a)), op.wide(abs(b))
    # Short factors keep an ordinary quotient exact where products are not fused, as in Triton's interpreter.
    high = op.bits(op.bits(size) & -(1 << 27))
    for _ in range(3):
        quotient = op.floor(rest * (1 / size))
        for part in op.by_dtype(a, [size], [high, size - high]):
            rest = rest - quotient * part
    rest = op.where(rest < 0, rest + size, op.where(rest < size, rest, rest - size))
    rest = op.cast(op.where(abs(rest) <= size, rest, math.nan), a.dtype)
    return op.with_grads(op.where(abs(a) < abs(b), a, signed(rest, a)), [a, b], [1, -trunc(divide(a, b))])


def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    rest = op.where(signed(rest, b) < 0, rest + b, rest)
    return op.with_grads(rest, [a, b], [1, round_half_even((rest - a) / b)])


def _power_of_two(n: Value) -> Value:
    """Return 2ⁿ for a whole number n in the range of normal exponents."""
    digits, bias = op.by_dtype(n, (23, 127), (52, 1023))
    return op.bits(op.bits(n + (2.0**digits + bias)) << digits)


def _exponentials(x: Value) -> tuple[Value, Value]:
    """Return eˣ and eˣ − 1."""
    x = clamp(x, *op.by_dtype(x, (-105, 90), (-750, 711)))  # These limits lie beyond underflow and overflow.
    n = op.floor(x * LOG2_E + 0.5)
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    small = r + r * r * polynomial(r, [1 / math.factorial(i + 2) for i in range(op.by_dtype(x, 6, 12))])
    half = op.floor(0.5 * n)  # 2ⁿ itself may be out of range.
    y = multiply((1 + small) * _power_of_two(half), _power_of_two(n - half))
    return y, op.where(op.equal(n, 0), small, y - 1)


def exp(x: Value) -> Value:
    y = _exponentials(x)[0]
    return op.with_grads(y, [x], [y])


def expm1(x: Value) -> Value:
    grad, y = _exponentials(x)
    return op.with_grads(y, [x], [grad])


def log(x: Value) -> Value:
    subnormal = x < op.by_dtype(x, 2.0**-126, 2.0**-1022)
    y = log_ratio(op.where(subnormal, x * 2.0**64, x), 1) - op.where(subnormal, like(64 / LOG2_E, x), 0)
    y = op.where(x > 0, y, op.where(op.equal(x, 0), like(-math.inf, x), math.nan))
    return op.with_backward(op.where(x < math.inf, y, x), [x], lambda g: [g / x])


def log1p(x: Value) -> Value:
    y = 1 + x
    lost = op.where(abs(x) < 1, (x - (y - 1)) / y, 0)  # This corrects for the rounding of y.
    return op.with_backward(log(y) + lost, [x], lambda g: [g / y])


def _whole_power(x: Value, n: int) -> Value:
    if n < 0:
        return divide(1, _whole_power(x, -n))
    if n < 2:
        return x if n else like(1, x)
    half = _whole_power(x, n // 2)
    return multiply(multiply(half, half), x) if n % 2 else multiply(half, half)


def power(x: Value, y: Value) -> Value:
    n = y.literal if y.name == "constant" else None
    if n in (0.5, -0.5):
        return sqrt(x) if n > 0 else divide(1, sqrt(x))
    if n is not None and abs(n) <= 16 and n == int(n):
        return op.with_grads(_whole_power(x, int(n)), [x], [n * _whole_power(x, int(n) - 1) if n else 0])
    size = op.where(op.equal(y, 0) | op.equal(abs(x), 1), 1, exp(y * log(abs(x))))
    whole, even = op.equal(op.floor(y), y), op.equal(op.floor(0.5 * y), 0.5 * y)
    z = op.where(whole, op.where(even, size, -size), op.where(x > -math.inf, math.nan, size))
    z = op.where(x < 0, z, size)
    if n is None:  # A scheduled exponent is often a small whole number, whose power needs no logarithm.
        for small in range(1, 7):
            z = op.where(op.equal(y, small), _whole_power(x, small), z)
    zero = op.equal(x, 0)
    at_zero = op.where(y > 1, 0, op.where(op.equal(y, 1), 1, y * math.inf))
    along_x = op.where(op.equal(y, 0), 0, op.where(zero, at_zero, y * (z / x)))
    return op.with_grads(z, [x, y], [along_x, op.where(zero & (y >= 0), 0, z * log(x))])


def sigmoid(x: Value) -> Value:
    y = divide(1, 1 + exp(-x))
    return op.with_grads(y, [x], [(1 - y) * y])


def tanh(x: Value) -> Value:
    e = expm1(2 * clamp(abs(x), None, 20))
    y = signed(divide(e, e + 2), x)
    return op.with_grads(y, [x], [1 - y * y])


def cosh_sinh(x: Value) -> tuple[Value, Value]:
    root, e = exp(0.5 * abs(x)), expm1(abs(x))
    large = 0.5 * root * root  # This overflows a little later than eˣ does.
    cosh, sinh = large + 0.25 / large, signed(op.where(abs(x) < 20, 0.5 * (e + e / (e + 1)), large), x)
    return op.with_grads(cosh, [x], [sinh]), op.with_grads(sinh, [x], [cosh])


def hypot(a: Value, b: Value) -> Value:
    unit = unit_for(op.maximum(abs(a), abs(b)))
    y = divide(sqrt(dot([a * unit, b * unit], [a * unit, b * unit])), unit)
    y = op.where(op.equal(abs(a), math.inf) | op.equal(abs(b), math.inf), math.inf, y)
    return op.with_grads(y, [a, b], [a / y, b / y])


def _folded(x: Value) -> Value:
    """Reduce any float32 angle to [−π, π].

    The larger the angle, the later the digits of 1/2π that affect the result.
    """

    def digits(exponent: int) -> Row:
        kept = _TURNS_PER_RADIAN % Fraction(2) ** (23 - exponent)
        # The high part has 29 bits, so that its product with a float32 is exact.
        (high,) = struct.unpack("<d", bytes(3) + struct.pack("<d", kept)[3:])
        return op.constant(high, "float64"), op.constant(float(kept - Fraction(high)), "float64")

    wide, parts = op.wide(x), digits(0)
    for exponent in (50, 76, 102):
        parts = elementary.pick(abs(wide) >= 2.0**exponent, digits(exponent), parts)
    turns = wide * parts[0] - op.floor(wide * parts[0]) + wide * parts[1]
    return op.cast((turns - op.floor(turns + 0.5)) * math.tau, x.dtype)


def _split_float32(x: Value) -> Angle:
    """Split an angle into quarter turns and a remainder, using float64 only for very large angles."""
    rest = op.rarely(abs(x) > 4096, _folded(x), x)
    rounded = rest * (2 / math.pi) + 1.5 * 2.0**23
    for part in _QUARTER_PARTS:
        rest = rest - (rounded - 1.5 * 2.0**23) * part
    return Angle(rest, op.bits(rounded))


def cos_sin(x: Value) -> tuple[Value, Value]:
    """Return the cosine and the sine.

    They are NaN for a float64 above 2⁵¹, where neighbouring numbers are half a radian apart.
    """
    if x.dtype == "float32":
        cos, sin = _split_float32(x).cos_sin()
    else:
        cos, sin = (op.where(abs(x) < 2.0**51, y, math.nan) for y in elementary.cos_sin(x))
    return op.with_grads(cos, [x], [-sin]), op.with_grads(sin, [x], [cos])


def atan2(y: Value, x: Value) -> Value:
    steep = abs(x) < abs(y)
    low, high = elementary.pick(steep, (abs(x), abs(y)), (abs(y), abs(x)))
    t = op.where(op.equal(low, high), sign(high), low / high)
    far = t > math.tan(math.pi / 8)
    t = op.where(far, (t - 1) / (t + 1), t)
    angle = t * polynomial(t * t, [(-1) ** i / (2 * i + 1) for i in range(op.by_dtype(x, 9, 20))])
    angle = op.where(far, angle + math.pi / 4, angle)
    angle = op.where(steep, math.pi / 2 - angle, angle)
    angle = copysign(op.where(sign_bit(x), math.pi - angle, angle), y)
    squared = x * x + y * y
    per_squared = op.where(op.equal(squared, 0), 0, 1 / squared)
    return op.with_grads(angle, [y, x], [x * per_squared, -(y * per_squared)])


def asin_acos(x: Value) -> tuple[Value, Value]:
    other = sqrt((1 - x) * (1 + x))
    return op.with_grads(atan2(x, other), [x], [1 / other]), op.with_grads(atan2(other, x), [x], [-1 / other])
