"""Load a user's function from a name such as `FILE.py:NAME:alpha=2`, and find such a name for a function."""

import ast
import copy
import difflib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import partial, reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

import rotloss
from rotbench.errors import InputError, describe_exception, needs_gpu_driver, shorten_path, unknown
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.parameters import parse, spelled_all

_ADDRESS = re.compile(r"(?P<place>.+?\.py|[^:]+):(?P<name>[^:=]*)(:(?P<settings>.*))?")
_DISPLAY_NAME = re.compile(r"(?P<name>[^:=]+)=(?P<rest>.+)")
_importing: list[tuple[str, str]] = []  # the modules being imported, and the name wanted from each


class Address(NamedTuple):
    place: str  # a file or a module
    name: str
    settings: str = ""

    def __str__(self) -> str:
        return ":".join(filter(None, self))


class CannotImport(InputError):
    """The file or module exists, but importing it fails."""


class _Defined(BaseException):
    """The wanted loss exists, so the rest of its script need not run."""


def split_address(text: str) -> Address | None:
    found = _ADDRESS.fullmatch(text)
    return found and Address(found["place"], found["name"].strip(), found["settings"] or "")


def split_display_name(text: str) -> tuple[str, str]:
    """Split `NAME=LOSS` into its two parts. The name is empty if the text has none."""
    named, address = _DISPLAY_NAME.fullmatch(text.strip()), split_address(text.strip())
    if not named or (address and os.path.isfile(address.place)):  # noqa: PTH113 (a path may hold a =)
        return "", text.strip()
    return named["name"].strip(), named["rest"].strip()


def _attribute(module: ModuleType, name: str) -> Any:
    return reduce(getattr, name.split("."), module)


def stop_if_being_loaded() -> None:
    """Stop importing a script that defines a loss and then calls `verify`, when it reaches that call."""
    if _importing and hasattr(sys.modules.get(_importing[-1][0]), _importing[-1][1].partition(".")[0]):
        raise _Defined


def _module(place: str, wanted: str) -> ModuleType:
    """Import as `python FILE` or `python -m` would, so that the user's own imports work."""
    if not place.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return import_module(place)
    path = Path(place).expanduser().resolve()
    spec = spec_from_file_location(f"rotbench_user_{path.stem}_{abs(hash(path))}", path)
    assert spec
    assert spec.loader
    if spec.name in sys.modules:
        return sys.modules[spec.name]
    sys.path.insert(0, str(path.parent))
    sys.modules[spec.name] = module = module_from_spec(spec)
    _importing.append((spec.name, wanted))
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        del sys.modules[spec.name]
        if not isinstance(error, _Defined):
            raise
    finally:
        _importing.pop()
    return module


def _find(place: str, name: str) -> Callable[..., Any]:
    if place.endswith(".py") and not os.path.isfile(Path(place).expanduser()):  # noqa: PTH113 (Path's raises)
        raise InputError(f"there is no file {shorten_path(place)}")
    try:
        module = _module(place, name)
    except (Exception, SystemExit) as error:
        near = difflib.get_close_matches(place, RECORDS, 1)
        hint = f" (did you mean {near[0]}?)" if near else ""
        hint = " (with no GPU, use verify --backend triton)" if needs_gpu_driver(str(error)) else hint
        absent = isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}.")
        kind = InputError if absent else CannotImport
        raise kind(f"cannot import {place}{hint}: {describe_exception(error)}") from error
    try:
        found = _attribute(module, name)
    except AttributeError:
        own = [key for key, item in vars(module).items() if callable(item) and not key.startswith("_")]
        raise unknown(f"function in {place}:", name, own[:20]) from None
    if not callable(found):
        raise InputError(f"{place}:{name} is a {type(found).__name__}, not a function")
    return found


def signature_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return a function's parameters. A module has those of `forward`, and compiled code takes anything."""
    if hasattr(function, "forward") and not isinstance(function, type | rotloss.FusedLoss):
        function = getattr(function, "_orig_mod", function).forward  # through torch.compile
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return dict(inspect.signature(lambda *args, **kwargs: None).parameters)


def _parameters(address: Address, arguments: Iterable[inspect.Parameter]) -> dict[str, Any]:
    owner, arguments = f"{address.place}:{address.name}", list(arguments)
    named = {x.name: x.default for x in arguments if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    parameters = parse(owner, address.settings, named)
    for key, value in parameters.items():
        if key not in named and not any(x.kind is x.VAR_KEYWORD for x in arguments):
            raise unknown(f"parameter of {owner}:", key, named or ["none: it takes no parameters"])
        if isinstance(named.get(key), int | float) and isinstance(value, str):
            kind = "true or false" if isinstance(named[key], bool) else "a number"
            raise InputError(f"{owner}: {key} must be {kind}, not {value!r}")
    return parameters


def _with_attributes(
    function: Callable[..., Any], address: Address, arguments: list[inspect.Parameter]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Set the parameters that are attributes of a module, and not arguments of its call, on a copy of it."""
    if not isinstance(function, torch.nn.Module):
        return function, _parameters(address, arguments)
    values = {name: getattr(type(function), name) for name in dir(type(function))} | vars(function)
    taken = {*(x.name for x in arguments), *vars(torch.nn.Module()), *dir(torch.nn.Module)}
    attributes = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value)
        for name, value in values.items()
        if isinstance(value, int | float | str) and name not in taken and not name.startswith("_")
    ]
    parameters = _parameters(address, [*arguments, *attributes])
    if changed := [x.name for x in attributes if x.name in parameters]:
        function = copy.deepcopy(function)
    for name in changed:
        setattr(function, name, parameters.pop(name))
    return function, parameters


def load(address: Address) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the function and the keywords to call it with. A class gets the keywords in its constructor."""
    found = _find(address.place, address.name)
    arguments = list(signature_of(found).values())
    if not isinstance(found, type):
        boxes = [x for x in arguments[:2] if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        return _with_attributes(found, address, arguments[len(boxes) :])
    return construct(found, address, _parameters(address, arguments)), {}


def construct(found: type, address: Address, parameters: dict[str, Any]) -> Callable[..., Any]:
    try:
        instance = found(**parameters)
    except (Exception, SystemExit) as error:
        hint = "" if parameters else f"; give its arguments as {address}:NAME=VALUE"
        raise InputError(f"cannot construct {address} ({describe_exception(error)}){hint}") from error
    if not callable(instance):
        raise InputError(f"{address} is a class whose instances cannot be called")
    return instance


def _place(namespace: dict[str, Any]) -> str:
    """Return the module's name if a new process could import it from a package, and otherwise its file."""
    file, name = namespace.get("__file__") or "", namespace.get("__name__", "")
    if not file.endswith(".py") or not Path(file).is_file():
        return ""
    path = Path(file).resolve()
    here = path.is_relative_to(Path.cwd()) and "site-packages" not in path.parts
    if namespace.get("__package__") and name != "__main__":
        return name
    return str(path.relative_to(Path.cwd()) if here else path)


def _set_on_import(file: str, name: str) -> bool:
    """Return whether importing the file sets this global for certain.

    A script's global may be a loop variable, or may be set only under `if __name__ == "__main__"`.
    """

    def binds(node: ast.AST) -> bool:
        stored = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name
        return stored or (isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name)

    body = ast.parse(Path(file).read_bytes()).body
    places = [
        x for x in body if binds(x) or (not isinstance(x, ast.FunctionDef) and any(map(binds, ast.walk(x))))
    ]
    return len(places) == 1 and isinstance(
        places[0], ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign
    )


def address_of(function: Callable[..., Any]) -> Address | None:
    """Return where another process finds the function: a global of its own module or of a caller's."""
    namespaces = [vars(module)] if (module := inspect.getmodule(function)) else []
    namespaces.append(getattr(inspect.unwrap(function), "__globals__", {}))
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        namespaces.append(frame.f_globals)
    own = getattr(function, "__name__", "")
    for namespace in namespaces:
        names = [name for name, item in namespace.items() if item is function and name.isidentifier()]
        if names and (place := _place(namespace)):
            name = own if own in names else names[0]
            if namespace["__name__"] != "__main__" or _set_on_import(namespace["__file__"], name):
                return Address(place, name)
    if isinstance(function, partial) and not function.args and (inner := address_of(function.func)):
        plain = all(isinstance(value, int | float | str | None) for value in function.keywords.values())
        return inner._replace(settings=spelled_all(function.keywords)) if plain else None
    return None
