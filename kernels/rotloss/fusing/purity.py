"""Proving from its bytecode that a function can neither read nor change any state.

Such a function makes the same tape whenever it gets the same kind of arguments, so it need not run again. The
proof accepts only what it knows to be harmless. Any other function simply runs at every call.
"""

import builtins
import dis
import math
from collections.abc import Iterator
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import torch

_MODULES = (math, torch, torch.linalg, torch.nn, torch.nn.functional)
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


def is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_immutable, value))
    return type(value) in (NoneType, bool, int, float, str, torch.dtype)


def _is_seen_by_recorder(module: ModuleType, name: str, value: object) -> bool:
    """Return whether a call to one of PyTorch's functions would reach the recorder, which notes real work."""
    if module is torch:
        is_operator = value is getattr(torch._C._VariableFunctions, name, None)  # type: ignore[attr-defined]
        return is_operator or getattr(value, "__module__", None) == "torch.functional"
    return module is not torch.nn and isinstance(value, (BuiltinFunctionType, FunctionType))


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
        for namespace, name, value in self._names.values():
            if namespace.get(name, _MISSING) is not value:
                return False
        for function, parts in self._functions.items():
            if vars(function) or not all(map(is_, self._parts(function), parts)):
                return False
        return all(cell.cell_contents is value for cell, value in self._cells)

    @staticmethod
    def _parts(function: FunctionType) -> tuple[Any, ...]:
        return function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values()

    def _look_up(self, namespace: dict[str, Any], name: str) -> object:
        value = namespace.get(name, _MISSING)
        self._names[id(namespace), name] = namespace, name, value
        return value

    def _add_function(self, function: object) -> None:
        if type(function) is not FunctionType or vars(function):
            raise _Unproven
        if function in self._functions:
            return
        self._functions[function] = self._parts(function)
        if not is_immutable(self._parts(function)[1:]):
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
            if is_immutable(value) or _is_seen_by_recorder(module, name, value):
                return None
        elif operation == "LOAD_GLOBAL":
            if (value := self._look_up(function.__globals__, name)) is _MISSING:
                value = self._look_up(vars(builtins), name)
        elif operation == "LOAD_DEREF" and name in cells:
            value = cells[name].cell_contents
            self._cells.append((cells[name], value))
        else:
            uses_name = instruction.opcode in dis.hasname and not (loads_attribute and name in _ATTRIBUTES)
            changes_cell = operation in ("STORE_DEREF", "DELETE_DEREF") and name in cells
            if uses_name or changes_cell or operation == "LOAD_BUILD_CLASS":
                raise _Unproven
            return None
        if any(value is known for known in _MODULES):
            return value  # type: ignore[return-value]
        if not any(value is known for known in _HARMLESS):
            self._add_function(value)
        return None


def prove(function: object) -> Proof | None:
    try:
        return Proof(function)
    except (_Unproven, ValueError):  # A cell may be empty.
        return None
