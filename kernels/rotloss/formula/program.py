"""Recorded arithmetic as a list of steps, without repeated or unused steps."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rotloss.formula.op import DType, Value


class Step(NamedTuple):
    name: str
    dtype: DType
    operands: tuple[int, ...]  # These are the positions of earlier steps.
    literal: float | None  # This is a constant's value, an input's position, or 1 for `op.rounded`.


class Program(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]


def digest(thing: object) -> int:
    """Return a hash that is the same in every process, unlike that of `hash`."""
    return int(hashlib.sha256(repr(thing).encode()).hexdigest()[:15], 16)


def ancestry(
    outputs: Iterable[Value],
    stop: Iterable[Value] = (),
    parents: Callable[[Value], Sequence[Value]] = lambda value: value.operands,
) -> list[Value]:
    """Return the values that the outputs are computed from, operands first. The search ends at `stop`."""
    seen, order = set(stop), []
    stack = [(value, False) for value in reversed(list(outputs))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack += [(value, True), *((operand, False) for operand in reversed(parents(value)))]
    return order


def _same_as(value: Value) -> Value | None:
    """Return the operand that a value is equal to, if any.

    This removes the multiplications by 1 with which every backward pass starts.
    """
    if value.name == "mul":
        for factor, other in (value.operands, value.operands[::-1]):
            if factor.name == "constant" and factor.literal == 1:
                return other
    return value.operands[0] if value.name == "custom" else None


def _needs(value: Value) -> Sequence[Value]:
    same = _same_as(value)
    return value.operands if same is None else [same]


def record(inputs: Sequence[Value], outputs: Sequence[Value]) -> Program:
    """Return the program that computes the outputs from the inputs, which may be intermediate values."""
    steps = {Step("input", value.dtype, (), i): i for i, value in enumerate(inputs)}
    position = {value: i for i, value in enumerate(inputs)}
    for value in ancestry(outputs, stop=inputs, parents=_needs):
        if (same := _same_as(value)) is not None:
            position[value] = position[same]
            continue
        step = Step(
            value.name, value.dtype, tuple(position[operand] for operand in value.operands), value.literal
        )
        position[value] = steps.setdefault(step, len(steps))
    return Program(tuple(steps), tuple(position[value] for value in outputs))


def substitute(outputs: Sequence[Value], inputs: dict[Value, Value]) -> list[Value]:
    """Repeat the arithmetic of the outputs on other inputs, without its custom gradients."""
    copies = dict(inputs)
    for value in ancestry(outputs, stop=inputs):
        operands = [copies[operand] for operand in value.operands]
        if value.name == "custom" or not operands:
            copies[value] = operands[0] if operands else value
        else:
            copies[value] = Value(value.name, value.dtype, *operands, literal=value.literal)
    return [copies[value] for value in outputs]


def invariants(outputs: Sequence[Value], varying: Iterable[Value]) -> list[Value]:
    """Return the values that a loop over `varying` reads and that can be computed before the loop."""
    inside = set(varying)
    needed: dict[Value, None] = {}
    for value in ancestry(outputs):
        if any(operand in inside for operand in value.operands):
            inside.add(value)
            needed |= {x: None for x in value.operands if x not in inside and x.name != "constant"}
    return list(needed)
