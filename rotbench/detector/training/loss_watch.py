"""Detecting any change in the objects that a loss can reach, whatever their types.

`loss_variables` saves and restores the kinds of state that it knows. This module knows nothing about those
kinds, so it can tell whether that was all of the state. An object of an unknown type counts as state.
"""

import gc
import hashlib
import io
import pickle
import sys
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rotbench.losses.objects import module_of, names_in, users_file
from rotloss import FusedLoss
from rotloss.torch_internals import COMPILER_MODULES

Parts = list[tuple[str, object]]  # the objects that one refers to, with their names where they have any

_VALUES = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.device, torch.dtype)
# The globals of these packages do not belong to the loss, but an instance of one of their classes can.
FRAMEWORKS = {*sys.stdlib_module_names, "numba", "numpy", "scipy", "torch", "triton"}
FRAMEWORKS |= {"rotbench", "rotloss", "rotref"}
# The objects of these packages change as they compile kernels, which does not change a result.
_COMPILERS = ("triton.", "numba.", *COMPILER_MODULES)
# A loss only writes to these. One that is missing here costs a restart, and never gives a wrong result.
OUTPUTS = ("logging.", "matplotlib.", "rich.", "torch.utils.tensorboard.", "tqdm.", "wandb.")


def _installed_in(thing: object) -> str:
    """Return the name of the module that defines `thing` and a dot, or "" if that module is the user's."""
    module = module_of(thing)
    return "" if users_file(module) else f"{getattr(module, '__name__', '')}."


def _in_framework(thing: object) -> bool:
    return _installed_in(thing).partition(".")[0] in FRAMEWORKS


def _is_watched(thing: object) -> bool:
    if isinstance(thing, CodeType) or _installed_in(thing).startswith(OUTPUTS):
        return False
    if isinstance(thing, ModuleType | type):
        return not _in_framework(thing)
    return not (isinstance(thing, io.IOBase) and (thing.closed or thing.writable()))


def _attributes(thing: object) -> Parts:
    """Return its attributes, without those that Python and `torch.compile` add under double underscores."""
    members, is_class = getattr(thing, "__dict__", {}).items(), isinstance(thing, type)
    return [(name, part) for name, part in members if name[:2] != "__" or (is_class and callable(part))]


def _named_by(function: FunctionType) -> Parts:
    """Return the globals that a function names, and what it names in the modules that it imports."""
    names = dict.fromkeys(names_in(function.__code__))
    parts: Parts = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    parts += [(name, sys.modules[name]) for name in names if name in sys.modules]
    seen = set()
    for _, part in parts:  # the list grows as submodules are found
        if isinstance(part, ModuleType) and _is_watched(part) and id(part) not in seen:
            seen.add(id(part))
            parts += [(name, vars(part)[name]) for name in names if name in vars(part)]
    return parts


def _parts(thing: object) -> Parts:
    """Return the objects that make up the state of `thing`."""
    if isinstance(thing, ModuleType):
        return [(name, part) for name, part in _attributes(thing) if not isinstance(part, ModuleType)]
    if isinstance(thing, type):
        return [*_attributes(thing), *(("", base) for base in thing.__bases__)]
    if isinstance(thing, FunctionType):
        wrapped = [("", vars(thing).get("__wrapped__"))]
        if _in_framework(thing):
            return wrapped
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        defaults = ("", thing.__defaults__), ("", thing.__kwdefaults__)
        return [*wrapped, *cells, *defaults, *_attributes(thing)]
    if isinstance(thing, dict):
        items = [(key if isinstance(key, str) else "", part) for key, part in dict.items(thing)]
        return [*items, *(("", key) for key in dict.keys(thing)), *_attributes(thing), ("", type(thing))]
    if isinstance(thing, Tensor):
        return []
    attributes = getattr(thing, "__dict__", None)
    others = [("", part) for part in gc.get_referents(thing) if part is not attributes]
    return [*_attributes(thing), *others]


def _is_wrapper(thing: object) -> bool:
    """Return whether the object only compiles or caches another function, which has all of the state."""
    is_compiled = isinstance(thing, FusedLoss) or _installed_in(thing).startswith(_COMPILERS)
    return is_compiled or hasattr(type(thing), "cache_info")


def _followed(thing: object) -> Parts:
    if _is_wrapper(thing):
        names = ("__wrapped__", "_orig_mod")
        return [("", getattr(thing, name)) for name in names if hasattr(thing, name)]
    if isinstance(thing, ModuleType):
        # Code is followed only where a function names it. Otherwise the search would lead everywhere.
        return (
            [(name, part) for name, part in _parts(thing) if not callable(part)] if users_file(thing) else []
        )
    if isinstance(thing, FunctionType) and not _in_framework(thing):
        return [*_parts(thing), *_named_by(thing), ("", module_of(thing))]
    return _parts(thing)


class _Pickler(pickle.Pickler):
    """Pickles the state of one object, with a short token in place of each other known object."""

    def __init__(self, file: io.BytesIO, thing: object, token: Callable[[object], Hashable]) -> None:
        super().__init__(file)
        self._thing, self._token = thing, token
        self.fast = True  # no memo, so that the bytes do not depend on which equal values are one object

    def persistent_id(self, part: object) -> Any:
        return None if part is self._thing else self._token(part)


class Watch:
    """A record of the present state of every object that a function can reach.

    `managed` returns the objects that the caller saves by other means, as a token for the `id` of each.
    """

    def __init__(self, function: object, managed: Callable[[], Mapping[int, Hashable]]) -> None:
        self._managed = managed
        self._objects: dict[int, object] = {}  # holding them keeps their ids unique
        self._names: dict[int, str] = {}  # of the objects that are watched
        tokens, waiting = managed(), deque([("", function)])
        while waiting:
            name, thing = waiting.popleft()
            if id(thing) in self._objects or isinstance(thing, _VALUES):
                continue
            self._objects[id(thing)] = thing
            if id(thing) not in tokens and _is_watched(thing):
                waiting += [(".".join(filter(None, [name, key])), part) for key, part in _followed(thing)]
                if not _is_wrapper(thing):
                    self._names[id(thing)] = name
        self._first = self._states()

    def _states(self) -> dict[int, object]:
        tokens = self._managed()

        def token(part: object) -> Hashable:
            return tokens.get(id(part), id(part) if id(part) in self._objects else None)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # pickling some types is deprecated
            return {number: _state(self._objects[number], token) for number in self._names}

    def reaches(self, thing: object) -> bool:
        return id(thing) in self._names

    def changed(self) -> dict[str, object]:
        """Return the objects whose state differs from the record, by the names that lead to them."""
        now, changed = self._states(), {}
        for number, name in self._names.items():
            if now[number] != self._first[number]:
                thing = self._objects[number]
                changed[name or getattr(thing, "__name__", type(thing).__name__)] = thing
        return changed


def _state(thing: object, token: Callable[[object], Hashable]) -> object:
    """Return a value that changes if the object itself changes, and not if one of its parts does."""
    parts = [(name, token(part) or _value(part)) for name, part in _parts(thing)]
    if isinstance(thing, ModuleType | type | FunctionType):
        return Counter(parts)
    return parts, _hidden_state(thing, token)


def _value(part: object) -> object:
    return repr(part) if isinstance(part, _VALUES) else id(part)


def _hidden_state(thing: object, token: Callable[[object], Hashable]) -> object:
    """Return the state that an object keeps outside Python's references, as an array or a counter does."""
    with suppress(Exception):  # any object may refuse in its own way
        if isinstance(thing, Tensor):
            data = thing.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return thing.shape, hashlib.sha256(data.data).digest()
        file = io.BytesIO()
        _Pickler(file, thing, token).dump(thing)
        return hashlib.sha256(file.getbuffer()).digest()
    if isinstance(thing, Iterator):
        return object()  # its position cannot be read, so it must count as changed
    return None
