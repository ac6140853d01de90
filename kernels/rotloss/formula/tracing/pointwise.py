"""PyTorch's elementwise operators on single values. Each rule takes the operator's own arguments."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from rotloss.formula import ieee, op
from rotloss.formula.ieee import clamp, divide, exp, like, log, log1p, multiply
from rotloss.formula.op import Value


@cache
def tie_shares() -> dict[str, float]:
    """Measure the share of the gradient that x keeps where it equals a bound.

    This differs between versions of PyTorch.
    """
    x = torch.ones((), device="cpu", requires_grad=True)
    ties = {"number": x.clamp(min=1), "tensor": x.clamp(min=x.detach()), "fmax": x.fmax(x.detach())}
    return {kind: torch.autograd.grad(y, x)[0].item() for kind, y in ties.items()}


@cache
def closed_shares() -> list[list[float]]:
    """Measure the gradient shares of x, low and high when both bounds are equal.

    The result has one row each for x below, at and above the bounds.
    """
    rows = torch.tensor([[0.0, 1, 1], [1, 1, 1], [2, 1, 1]], device="cpu", requires_grad=True)
    return torch.autograd.grad(torch.clamp(*rows.T).sum(), rows)[0].T.tolist()


def _clamp(kind: str, x: Value, low: Value | None, high: Value | None = None) -> Value:
    share = tie_shares()[kind]
    if share == 1:
        return clamp(x, low, high)
    for bound, largest in ((low, True), (high, False)):
        if bound is not None and share:
            x = ieee.extreme([x, bound], largest)
        elif bound is not None:
            x = op.where((x <= bound if largest else x >= bound) | ieee.is_nan(bound), bound, x)
    return x


def _clamp_by_tensors(x: Value, low: Value | None, high: Value | None) -> Value:
    y = _clamp("tensor", x, low, high)
    if low is None or high is None:
        return y
    shares = [op.where(x < low, a, op.where(x > low, c, like(b, x))) for a, b, c in closed_shares()]
    return op.where(op.equal(low, high), op.with_grads(y, [x, low, high], shares), y)


def _unless_nan(a: Value, b: Value, both: Value) -> Value:
    return op.where(ieee.is_nan(b), a, op.where(ieee.is_nan(a), b, both))


def _divide(a: Value, b: Value, rounding: str | None = None) -> Value:
    if rounding == "floor":  # from the remainder, so that the two agree
        return ieee.round_half_even(divide(a - ieee.remainder(a, b), b))
    return ieee.trunc(divide(a, b)) if rounding else divide(a, b)


def _round(x: Value, decimals: int = 0) -> Value:
    scale = like(10.0**decimals, x)
    return divide(ieee.round_half_even(multiply(x, scale)), scale)


def _tan(x: Value) -> Value:
    cos, sin = ieee.cos_sin(x)
    return op.with_grads(y := divide(sin, cos), [x], [1 + y * y])


def _asinh(x: Value) -> Value:
    root = ieee.hypot(x, like(1, x))
    y = op.where(abs(x) < 1e9, log1p(abs(x) + x * x / (1 + root)), log(abs(x)) + math.log(2))
    return op.with_grads(ieee.copysign(y, x), [x], [1 / root])


def _acosh(x: Value) -> Value:
    root = ieee.sqrt(x - 1) * ieee.sqrt(x + 1)
    return op.with_grads(op.where(x < 1e9, log1p(x - 1 + root), log(x) + math.log(2)), [x], [1 / root])


def _smooth_l1(a: Value, b: Value, beta: Value) -> Value:
    x = a - b
    inside = abs(x) < beta
    y = op.where(inside, divide(multiply(0.5 * x, x), beta), abs(x) - 0.5 * beta)
    return op.with_grads(y, [x], [op.where(inside, x / beta, ieee.sign(x))])


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    z = multiply(x, beta)
    y = op.where(z > threshold, x, divide(log1p(exp(z)), beta))
    return op.with_grads(y, [x], [op.where(z > threshold, 1, ieee.sigmoid(z))])


def _logaddexp(a: Value, b: Value) -> Value:
    gap = op.where(op.equal(a, b), 0, a - b)  # also for two infinities
    y = clamp(a, b) + log1p(exp(-abs(gap)))
    return op.with_grads(y, [a, b], [ieee.sigmoid(gap), ieee.sigmoid(-gap)])


def _nan_to_num(x: Value, nan: Value | None, high: Value | None, low: Value | None) -> Value:
    largest = op.by_dtype(x, (2 - 2.0**-23) * 2.0**127, (2 - 2.0**-52) * 2.0**1023)
    y = op.where(op.equal(x, math.inf), largest if high is None else high, x)
    y = op.where(op.equal(x, -math.inf), -largest if low is None else low, y)
    return op.where(ieee.is_nan(x), 0 if nan is None else nan, y)


def _erf(x: Value) -> Value:
    """Compute erf by a series with no negative terms. Beyond the limit, the result rounds to ±1."""
    limit, terms = op.by_dtype(x, (4, 50), (6, 110))
    near = clamp(x, -limit, limit)
    squared, series = multiply(near, near), like(1, x)
    for n in range(terms, 0, -1):
        series = 1 + series * (squared * (2 / (2 * n + 1)))
    y = clamp(2 / math.sqrt(math.pi) * exp(-squared) * near * series, -1, 1)
    y = op.where(abs(x) >= limit, ieee.sign(x), y)
    return op.with_grads(y, [x], [2 / math.sqrt(math.pi) * exp(-(x * x))])


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    step = end - start
    return op.where(abs(weight) < 0.5, start + multiply(weight, step), end - multiply(step, 1 - weight))


RULES: dict[str, Callable[..., Value]] = {
    # Rounded, so that a zero keeps its sign, which moves atan2 by a whole turn.
    "add": lambda a, b, alpha: op.rounded(a + multiply(alpha, b)),
    "sub": lambda a, b, alpha: op.rounded(a - multiply(alpha, b)),
    "rsub": lambda a, b, alpha: op.rounded(b - multiply(alpha, a)),
    "neg": lambda x: op.rounded(-x),
    "mul": multiply,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "addcmul": lambda x, a, b, scale: x + multiply(multiply(scale, a), b),
    "addcdiv": lambda x, a, b, scale: x + divide(multiply(scale, a), b),
    "lerp": _lerp,
    "abs": lambda x: op.with_grads(abs(x), [x], [ieee.sign(x)]),  # at 0, an infinite gradient becomes NaN
    "reciprocal": lambda x: divide(1, x),
    "pow": ieee.power,
    "sqrt": ieee.sqrt,
    "rsqrt": lambda x: divide(1, ieee.sqrt(x)),
    "hypot": ieee.hypot,
    "exp": exp,
    "exp2": lambda x: ieee.power(like(2, x), x),
    "expm1": ieee.expm1,
    "log": log,
    "log2": lambda x: divide(log(x), like(math.log(2), x)),
    "log10": lambda x: divide(log(x), like(math.log(10), x)),
    "log1p": log1p,
    "logaddexp": _logaddexp,
    "cos": lambda x: ieee.cos_sin(x)[0],
    "sin": lambda x: ieee.cos_sin(x)[1],
    "tan": _tan,
    "asin": lambda x: ieee.asin_acos(x)[0],
    "acos": lambda x: ieee.asin_acos(x)[1],
    "atan": lambda x: ieee.atan2(x, like(1, x)),
    "atan2": ieee.atan2,
    "cosh": lambda x: ieee.cosh_sinh(x)[0],
    "sinh": lambda x: ieee.cosh_sinh(x)[1],
    "tanh": ieee.tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "erf": _erf,
    "sigmoid": ieee.sigmoid,
    "softplus": _softplus,
    "relu": lambda x: op.where(x <= 0, 0, x),
    "leaky_relu": lambda x, slope: op.where(x > 0, x, multiply(x, slope)),
    "hardtanh": lambda x, low, high: op.where(x <= low, low, op.where(x >= high, high, x)),
    "softshrink_backward": lambda g, x, size: op.where(abs(x) <= size, 0, g),
    "hardshrink_backward": lambda g, x, size: op.where(abs(x) <= size, 0, g),
    "clamp": partial(_clamp, "number"),
    "clamp_min": partial(_clamp, "number"),
    "clamp_max": lambda x, high: _clamp("number", x, None, high),
    "clamp.Tensor": _clamp_by_tensors,
    "clamp_min.Tensor": partial(_clamp, "tensor"),
    "clamp_max.Tensor": lambda x, high: _clamp("tensor", x, None, high),
    "maximum": lambda a, b: ieee.extreme([a, b], largest=True),
    "minimum": lambda a, b: ieee.extreme([a, b], largest=False),
    "fmax": lambda a, b: _unless_nan(a, b, _clamp("fmax", a, b)),
    "fmin": lambda a, b: _unless_nan(a, b, _clamp("fmax", a, None, b)),
    "floor": op.floor,
    "ceil": lambda x: -op.floor(-x),
    "trunc": ieee.trunc,
    "round": _round,
    "frac": lambda x: x - ieee.trunc(x),
    "sign": ieee.sign,
    "sgn": ieee.sign,
    "heaviside": lambda x, at_zero: op.where(op.equal(x, 0), at_zero, op.where(x > 0, 1, like(0, x))),
    "copysign": ieee.copysign,
    "fmod": ieee.fmod,
    "remainder": ieee.remainder,
    "nan_to_num": _nan_to_num,
    "where": op.where,
    "masked_fill": lambda x, mask, value: op.where(mask, value, x),
    "fill": lambda x, value: value,
    "zero": lambda x: like(0, x),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": op.equal,
    "ne": lambda a, b: ~op.equal(a, b),
    "isnan": ieee.is_nan,
    "isinf": lambda x: op.equal(abs(x), math.inf),
    "signbit": ieee.sign_bit,
}

# These take a `reduction` too, which the rule does not see.
LOSSES: dict[str, Callable[..., Value]] = {
    "smooth_l1_loss": _smooth_l1,
    "huber_loss": lambda a, b, delta: multiply(delta, _smooth_l1(a, b, delta)),
    "mse_loss": lambda a, b: multiply(a - b, a - b),
}

LOGIC: dict[str, Any] = {
    f"{family}_{name}": rule
    for family in ("logical", "bitwise")
    for name, rule in {
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "not": operator.inv,
    }.items()
}
