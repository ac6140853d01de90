"""Reverse-mode differentiation of recorded values, by a table of rules or by `op.with_backward`.

As in PyTorch, the branch that `where` does not take gets an upstream gradient of 0, and 0·∞ is NaN.
A formula that must stay finite makes a divisor safe before it divides.
"""

import math
from collections.abc import Callable, Sequence

from rotloss.formula import op
from rotloss.formula.op import Custom, Row, Value
from rotloss.formula.program import ancestry


def _either(test: Value, g: Value) -> tuple[Value, Value]:
    return op.where(test, g, 0), op.where(test, 0, g)


def _quotient(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """Differentiate a division.

    Division is slow, so this uses a reciprocal, which can be shared and computed early.
    """
    share = g * (y if a.name == "constant" and a.literal == 1 else 1 / b)
    return share, -(share * y)


# (upstream gradient, result, *operands) -> each operand's share. Other operations have no gradient.
RULES: dict[str, Callable[..., Sequence[Value | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "neg": lambda g, y, x: (-g,),
    "mul": lambda g, y, a, b: (2 * g * a, None) if a is b else (g * b, g * a),
    "div": _quotient,
    "abs": lambda g, y, x: (op.where(x > 0, g, op.where(x < 0, -g, 0)),),
    "min": lambda g, y, a, b: _either(a <= b, g),
    "max": lambda g, y, a, b: _either(a >= b, g),
    "where": lambda g, y, test, a, b: (None, *_either(test, g)),
    "sqrt": lambda g, y, x: (g * (0.5 / y),),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "cast": lambda g, y, x: (op.cast(g, x.dtype),),
}


def sources(value: Value) -> Row:
    """Return the values to which the gradient of `value` is propagated."""
    if isinstance(value, Custom):
        return value.inputs
    return value.operands if value.name in RULES and value.dtype.startswith("float") else ()


def _first_copies(order: Row) -> dict[Value, Value]:
    """Map each value to the first identical one, so that a repeated expression is differentiated once."""
    first: dict[Value, Value] = {}
    known: dict[object, Value] = {}
    for value in order:
        key: object = value
        if value.name in RULES or value.name == "constant":
            key = (value.name, value.dtype, value.literal, *(first.get(x, x) for x in value.operands))
        first[value] = known.setdefault(key, value)
    return first


def gradient(value: Value, inputs: Row) -> list[Value]:
    """Return the derivative of `value` with respect to each of `inputs`, which may be intermediate values."""
    moving, order = set(inputs), ancestry([value], stop=inputs, parents=sources)
    for step in order:
        if not moving.isdisjoint(sources(step)):
            moving.add(step)
    first = _first_copies(order)
    grads = {value: op.constant(1, value.dtype)}
    for step in reversed(order):
        if step not in grads or step not in moving:
            continue
        g = grads[step]
        shares = step.backward(g) if isinstance(step, Custom) else RULES[step.name](g, step, *step.operands)
        for source, share in zip(sources(step), shares, strict=True):
            if share is not None and source in moving:
                source = first.get(source, source)
                grads[source] = grads[source] + share if source in grads else share
    return [grads[x] if x in grads else op.constant(0, x.dtype) for x in inputs]
