"""Proving from its bytecode that a function can neither read nor change any state.

Such a function makes the same tape whenever it gets the same kind of arguments, so it need not run again. The
proof accepts only what it knows to be harmless. Any other function simply runs at every call.
"""

import builtins
import dis
import sys
from collections.abc import Iterator
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import torch

from rotloss import arrays, torch_internals

_MODULES = "math rotloss rotloss.conventions torch torch.linalg torch.nn torch.nn.functional"
_OWN_FUNCTIONS = ("rotloss.losses.", "rotloss.geometry.", "rotloss.conventions")
_BUILTINS = "abs all any bool enumerate float int isinstance len list max min range reversed sum tuple zip"
_HARMLESS = (
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    torch.Tensor,
    torch.no_grad,
    torch.finfo,
)
# The attributes of tensors, of the results of their methods, and of containers that the function has made.
_ATTRIBUTES = {name for kind in (torch.Tensor, list, dict) for name in dir(kind) if not name.startswith("_")}
_ATTRIBUTES |= {"eps", "tiny"}
_MISSING = object()


class _Unproven(Exception):
    pass


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return type(value) in (NoneType, bool, int, float, str, torch.dtype)


def _is_harmless(value: object) -> bool:
    """Return whether a callable has no state, or its calls reach the recorder, which notes any real work."""
    if not isinstance(value, (BuiltinFunctionType, FunctionType)):
        return any(value is known for known in _HARMLESS)
    if (
        isinstance(value, FunctionType)
        and value.__globals__ is vars(arrays)
        and hasattr(value, "__wrapped__")
    ):
        return _is_harmless(value.__wrapped__)
    # A wrapper may copy a function's `__module__`, but it has its own globals.
    home = value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__
    if home in ("math", "torch.functional", "torch.nn.functional", "torch._C._linalg", "torch._C._nn"):
        return True
    if str(home).startswith("rotloss."):
        return value.__module__.startswith(_OWN_FUNCTIONS)
    return value in _HARMLESS or value is getattr(torch_internals.operators, value.__name__, None)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


class Proof:
    """The names that a pure function uses, which must still mean what they meant."""

    def __init__(self, function: object) -> None:
        self._names: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        self._cells: list[tuple[Any, object]] = []
        self._functions: dict[FunctionType, tuple[Any, ...]] = {}
        self._add_function(function)

    def holds(self) -> bool:
        """Return whether the function would still do what it did when the proof was made."""
        for namespace, name, value in self._names.values():
            if namespace.get(name, _MISSING) is not value:
                return False
        for function, parts in self._functions.items():
            if vars(function) or not all(map(is_, self._parts(function), parts)):
                return False
        return all(cell.cell_contents is value for cell, value in self._cells)

    @staticmethod
    def _parts(function: FunctionType) -> tuple[Any, ...]:
        keywords = function.__kwdefaults__ or {}
        return function.__code__, function.__defaults__, len(keywords), *keywords, *keywords.values()

    def _look_up(self, namespace: dict[str, Any], name: str) -> object:
        value = namespace.get(name, _MISSING)
        self._names[id(namespace), name] = namespace, name, value
        return value

    def _add_function(self, function: object) -> None:
        if type(function) is not FunctionType or vars(function) or type(function.__globals__) is not dict:
            raise _Unproven
        if function in self._functions:
            return
        self._functions[function] = self._parts(function)
        if not _is_immutable(self._parts(function)[1:]):
            raise _Unproven
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for code in _codes(function.__code__):
            module: ModuleType | None = None  # Set if the last instruction loaded one.
            for instruction in dis.get_instructions(code):
                if instruction.opname != "EXTENDED_ARG":
                    module = self._add_instruction(instruction, function, cells, module)

    def _add_instruction(
        self, instruction: dis.Instruction, function: FunctionType, cells: dict[str, Any], module: Any
    ) -> ModuleType | None:
        """Check one instruction, and return the module that it loads, if any."""
        operation, name = instruction.opname, instruction.argval
        loads_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
        if module:  # A module must not get into a variable, where its attributes could not be followed.
            if not loads_attribute or instruction.is_jump_target:
                raise _Unproven
            value = self._look_up(vars(module), name)
            if _is_immutable(value):
                return None
        elif operation == "LOAD_GLOBAL":
            if (value := self._look_up(function.__globals__, name)) is _MISSING:
                value = self._look_up(function.__builtins__, name)  # type: ignore[attr-defined]
        elif operation == "LOAD_DEREF" and name in cells:
            value = cells[name].cell_contents
            self._cells.append((cells[name], value))
        else:
            uses_name = instruction.opcode in dis.hasname and not (loads_attribute and name in _ATTRIBUTES)
            changes_cell = operation in ("STORE_DEREF", "DELETE_DEREF") and name in cells
            if uses_name or changes_cell or operation == "LOAD_BUILD_CLASS":
                raise _Unproven
            return None
        if any(value is sys.modules[name] for name in _MODULES.split()):
            return value  # type: ignore[return-value]
        if not _is_harmless(value):
            self._add_function(value)
        return None


def prove(function: object) -> Proof | None:
    """Return a proof that the function is pure, or None if there is none."""
    try:
        return Proof(function)
    except (_Unproven, ValueError):  # A cell may be empty.
        return None
