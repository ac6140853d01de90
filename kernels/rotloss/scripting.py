"""Let TorchScript call the public functions, which it cannot compile, by registering each as an operator."""

import inspect
from collections.abc import Callable, Iterable
from itertools import product
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from rotloss.torch_internals import register_script_builtin

_TYPES = {Tensor: "Tensor", float: "Scalar", int: "int", bool: "bool", str: "str", tuple[int, int]: "int[]"}
_LIBRARY = torch.library.Library("rotloss_script", "DEF")


def _types(hint: Any) -> list[str]:
    """Return the name of a type in an operator schema, or the names of the members of a union."""
    if get_origin(hint) is Literal:
        return ["str"]
    if hint in _TYPES:
        return [_TYPES[hint]]
    members = [name for member in get_args(hint) if member is not NoneType for name in _types(member)]
    optional = "?" if NoneType in get_args(hint) else ""
    return [name + optional for name in sorted(members, key="Tensor".__ne__)]


def _schemas(function: Callable[..., Tensor]) -> list[str]:
    """Return the schema of one overload for each combination of argument types."""
    hints = get_type_hints(function)
    choices: list[list[str]] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and ["*"] not in choices:
            choices.append(["*"])
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        choices.append([f"{kind} {name}{default}" for kind in _types(hints[name])])
    return [
        f"{function.__name__}.form{i}({', '.join(parts)}) -> Tensor"
        for i, parts in enumerate(product(*choices))
    ]


def make_scriptable(functions: Iterable[Any]) -> None:
    """Register each function as an operator that calls it, so that it checks and differentiates as usual."""
    for function in functions:
        if inspect.isfunction(function) and function.__annotations__.get("return") is Tensor:
            for schema in _schemas(function):
                _LIBRARY.define(schema)
                _LIBRARY.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")
            register_script_builtin(function, f"rotloss_script::{function.__name__}")
