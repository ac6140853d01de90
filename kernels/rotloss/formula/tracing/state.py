"""What a function reads from outside its arguments: globals, closures and attributes.

A trace holds only while those stay as they were.
"""

import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import getitem, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from rotloss.formula.tracing.errors import FuseError

_LIBRARIES = {"torch", "numpy", "rotloss", "rotref", "_pytest", *sys.stdlib_module_names}
_SMALL = 32  # a container of up to this many items is watched item by item, a larger one in one pass
_MOST_ITEMS = 2**20  # in one container, since every call reads them all
_DEEPEST = 12


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _size(container: Any, _: str) -> int:
    return len(container)


def _numbers(numbers: Any, _: str) -> bytes:
    return np.asarray(numbers).tobytes()


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _check_size(thing: Any, size: int) -> None:
    if size > _MOST_ITEMS:
        raise FuseError(
            f"cannot fuse a function that reads an outside {type(thing).__name__} of over {_MOST_ITEMS:,} "
            "items: pass the numbers that it needs as keywords"
        )


class State:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._watched: dict[tuple[int, Any], tuple[Callable[[], Any], Any]] = {}
        self._names = {"__call__", "__wrapped__", "forward"}
        known = 0
        while known < len(self._names):  # a method that is found late may name more attributes
            known, self._seen = len(self._names), set[int]()
            self._visit(function, 0)

    def changed(self) -> bool:
        try:
            for read, old in self._watched.values():
                if (new := read()) is not old and not (
                    type(new) is type(old) in (int, float, str, bytes) and new == old
                ):
                    return True
        except (LookupError, ValueError):  # it has been deleted
            return True
        return False

    def _watch(self, owner: Any, key: Any, depth: int, get: Callable[[Any, Any], Any] = getitem) -> None:
        try:
            value = get(owner, key)
        except ValueError:  # an empty cell
            return
        if not (isinstance(value, ModuleType) and _in_library(value.__name__)):
            self._watched[id(owner), key] = partial(get, owner, key), value
            self._visit(value, depth + 1)

    def _named(self, space: Mapping[str, Any], depth: int) -> None:
        for name in self._names & space.keys():
            self._watch(space, name, depth)

    def _visit(self, thing: Any, depth: int) -> None:
        if depth > _DEEPEST or id(thing) in self._seen or isinstance(thing, torch.Tensor):
            return
        self._seen.add(id(thing))
        if isinstance(thing, FunctionType):
            if not _in_library(thing.__globals__.get("__name__")):
                self._names.update(names := set(_names(thing.__code__)))
                for name in names & thing.__globals__.keys():
                    self._watch(thing.__globals__, name, depth)
                for cell in thing.__closure__ or ():
                    self._watch(cell, "cell_contents", depth, getattr)
                self._visit(thing.__defaults__, depth + 1)
                self._visit(thing.__kwdefaults__, depth + 1)
            self._named(vars(thing), depth)
        elif isinstance(thing, (MethodType, partial, property, staticmethod, classmethod)):
            for part in ("__func__", "__self__", "func", "args", "keywords", "fget"):
                self._visit(getattr(thing, part, None), depth + 1)
        elif isinstance(thing, (dict, list, tuple, deque, set)):
            self._items(thing, depth)
        elif isinstance(thing, (np.ndarray, array, bytearray)):
            _check_size(thing, np.size(thing))
            self._watch(thing, "<numbers>", depth, _numbers)
        elif isinstance(thing, type):
            for base in thing.__mro__:
                if not _in_library(base.__module__):
                    self._named(vars(base), depth)
        elif hasattr(thing, "__dict__") or hasattr(thing, "__slots__"):
            self._attributes(thing, depth)

    def _items(self, thing: Any, depth: int) -> None:
        if not isinstance(thing, tuple):
            self._watch(thing, "<size>", depth, _size)
        if len(thing) <= _SMALL and not isinstance(thing, set):
            for key in list(thing) if isinstance(thing, dict) else range(len(thing)):
                self._watch(thing, key, depth)
        else:
            _check_size(thing, len(thing))
            members = _members(thing)
            if not isinstance(thing, tuple):
                self._watch(thing, "<items>", depth, lambda *_: all(map(is_, _members(thing), members)))
            for member in members:
                if not (isinstance(member, (int, float, str, ModuleType)) or callable(member)):
                    self._visit(member, depth + 1)
        if isinstance(thing, dict):
            self._named(thing, depth)

    def _attributes(self, thing: Any, depth: int) -> None:
        if isinstance(thing, torch.nn.Module):
            if _in_library(type(thing).__module__):  # its code is not read, so any setting may count
                self._names.update(name for name in vars(thing) if not name.startswith("_"))
                self._names.update(thing._modules, thing._parameters, thing._buffers)
            for members in (thing._parameters, thing._buffers, thing._modules):
                self._named(members, depth)
        for name in self._names.intersection(getattr(thing, "__slots__", None) or ()):
            self._watch(thing, name, depth, lambda owner, name: getattr(owner, name, None))
        if (space := getattr(thing, "__dict__", None)) is not None:
            self._watch(space, "<size>", depth, _size)  # a new attribute may hide its class's
            self._named(space, depth)
        self._visit(type(thing), depth + 1)
