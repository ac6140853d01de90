"""A fused function's keywords, as the numbers that a kernel takes and the options that it is compiled for."""

from collections.abc import Callable
from itertools import count
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from rotloss.formula.tracing.errors import FuseError

# (name, description) for each keyword. It holds literals only, since an operator takes it as text.
Options = tuple[tuple[str, Any], ...]
MOST_NUMBERS = 64  # in one tensor


def _describe(name: str, value: Any, numbers: list[Any]) -> Any:
    if type(value) is float:  # the usual case, quickly
        numbers.append(value)
        return ("float",)
    if value is None or isinstance(value, (bool, str)):
        return "fixed", value
    if isinstance(value, (int, float, Real)):
        numbers.append(value)
        return ("int",) if isinstance(value, (int, Integral)) else ("float",)
    if isinstance(value, (tuple, list)):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return kind, *[_describe(name, item, numbers) for item in value]
    if not isinstance(value, Tensor):
        raise FuseError(
            f"{name} must be a number, a small tensor, text or a boolean, not a {type(value).__name__}: "
            "bind it with functools.partial before fusing"
        )
    if value.requires_grad and torch.is_grad_enabled():
        raise FuseError(
            f"{name} requires a gradient, but only pred gets one: detach it, or apply it to the result"
        )
    if value.numel() > MOST_NUMBERS:
        raise FuseError(f"{name} has over {MOST_NUMBERS} numbers: a factor for each pair belongs in weight")
    flat = value.detach().flatten()
    numbers += flat.cpu().unbind() if torch.compiler.is_compiling() or flat.is_meta else flat.tolist()
    return "tensor", tuple([int(size) for size in value.shape]), str(value.dtype).removeprefix("torch.")


def split(keywords: dict[str, Any]) -> tuple[Options, tuple[float, ...]]:
    numbers: list[Any] = []
    options = tuple([(name, _describe(name, value, numbers)) for name, value in keywords.items()])
    return options, tuple(numbers)


def rebuild(
    options: Options,
    number: Callable[[int, type], Any],
    tensor: Callable[[list[int], tuple[int, ...], torch.dtype], Tensor],
) -> dict[str, Any]:
    """The keywords again. `number` and `tensor` make each from its positions among the numbers."""
    positions = count()

    def build(kind: str, *parts: Any) -> Any:
        if kind == "fixed":
            return parts[0]
        if kind == "tensor":
            shape, dtype = parts
            return tensor(
                [next(positions) for _ in range(torch.Size(shape).numel())], shape, getattr(torch, dtype)
            )
        if kind in ("int", "float"):
            return number(next(positions), int if kind == "int" else float)
        return (tuple if kind == "tuple" else list)(build(*part) for part in parts)

    return {name: build(*description) for name, description in options}
