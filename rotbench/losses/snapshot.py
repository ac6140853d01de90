"""Saving and restoring what a loss keeps in variables, as Wise-IoU keeps a running mean in a class attribute.

Every object is put back in place, so that views of it and other names for it stay true.
"""

import inspect
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rotbench.losses.objects import module_of, users_file

SCALARS = (type(None), bool, int, float, str)
Content = Tensor | np.ndarray | dict[Any, Any]  # a copy of an object's numbers, or its parts by name
_HIDDEN = {CellType: ["cell_contents"], FunctionType: ["__defaults__", "__kwdefaults__"]}


def _owners(thing: object) -> list[object]:
    """Return the user's own objects whose attributes it may change."""
    module = module_of(thing)
    if isinstance(thing, FunctionType):
        return [module, thing, *(thing.__closure__ or ())] if users_file(module) else []
    own = users_file(module) or (isinstance(thing, partial) and _owners(thing.func))
    return [thing] if own or isinstance(thing, SimpleNamespace) else []


def owners_of(things: Iterable[object]) -> list[object]:
    return [owner for thing in things for owner in _owners(thing)]


def _attributes(owner: object) -> Iterator[tuple[str, object]]:
    slots = [name for name, _ in inspect.getmembers_static(type(owner), inspect.ismemberdescriptor)]
    names = [name for name in [*getattr(owner, "__dict__", ()), *slots] if name[:2] != "__"]
    names += _HIDDEN.get(type(owner), [])
    for name in names:
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            value = vars(owner)[name] if isinstance(owner, type) else object.__getattribute__(owner, name)
            if not isinstance(value, ModuleType):  # an import cannot be undone
                yield name, value


def same_part(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) in (*SCALARS, torch.device) and a == b)


def _layout(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, getattr(array, "device", None)


def _same(first: Content, second: Content) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        pairs = zip([*first, *first.values()], [*second, *second.values()], strict=True)
        return len(first) == len(second) and all(same_part(a, b) for a, b in pairs)
    return _layout(first) == _layout(second) and bool((first == second).all())  # type: ignore[union-attr]


def _fill(thing: Any, now: Content, wanted: Any) -> None:
    if isinstance(thing, torch.nn.Parameter) and _layout(now) != _layout(wanted):  # as after Module.to
        thing.data = wanted.clone()
    elif not isinstance(now, dict):
        with suppress(RuntimeError, ValueError):  # a view that cannot be written follows its base
            (thing.detach() if isinstance(thing, Tensor) else thing)[...] = wanted
    elif isinstance(thing, dict | set):
        thing.clear()
        thing.update(wanted)
    elif isinstance(thing, list | deque):
        thing.clear()
        thing.extend(wanted.values())
    else:
        base: Any = type if isinstance(thing, type) else object  # so that a frozen dataclass takes it
        for name in now.keys() - wanted.keys():
            base.__delattr__(thing, name)
        for name, value in wanted.items():
            if name not in now or now[name] is not value:
                base.__setattr__(thing, name, value)


class Snapshot:
    """The attributes of some objects, and the contents of the containers and arrays in them.

    Tensors are copied if their exact type is among `tensor_types`. If `global_names` is given, a module's
    other globals are left out.
    """

    def __init__(
        self,
        owners: Iterable[object],
        tensor_types: tuple[type, ...] = (Tensor,),
        global_names: Container[str] | None = None,
    ) -> None:
        self._owners = {id(owner): owner for owner in owners}
        self._tensor_types, self._global_names = tensor_types, global_names
        self._paths: dict[int, str] = {}  # an object has the same path in every process
        self._objects: dict[str, object] = {}
        self._first: dict[str, Content] = {}
        waiting = deque((str(place), owner) for place, owner in enumerate(self._owners.values()))
        while waiting:
            path, thing = waiting.popleft()
            self._objects[path] = thing
            if id(thing) not in self._paths:
                self._paths[id(thing)] = path
                self._first[path] = content = self._content(thing)
                for place, (key, part) in enumerate(content.items() if isinstance(content, dict) else ()):
                    # Text gets a path too, so that a constant such as an API key is never written out.
                    if type(part) not in SCALARS or type(part) is str:
                        waiting.append((f"{path}.{key!r}" if type(key) is str else f"{path}.{place}", part))

    def _content(self, thing: object) -> Content:
        if isinstance(thing, Tensor) and type(thing) in self._tensor_types and thing.layout == torch.strided:
            with suppress(RuntimeError):  # one from inside `vmap` cannot be read
                return thing.detach().clone()
        if type(thing) is np.ndarray and thing.dtype.kind in "biufc":
            return thing.copy()
        if isinstance(thing, dict | set):
            return dict(thing) if isinstance(thing, dict) else dict.fromkeys(thing)
        if isinstance(thing, list | tuple | deque):
            return dict(enumerate(thing))
        if id(thing) not in self._owners:
            return {}
        if isinstance(thing, ModuleType) and self._global_names is not None:
            return {name: value for name, value in _attributes(thing) if name in self._global_names}
        return dict(_attributes(thing))

    def _changed(self) -> dict[str, Content]:
        contents = {path: self._content(self._objects[path]) for path in self._first}
        return {path: now for path, now in contents.items() if not _same(now, self._first[path])}

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Give the objects their first contents for the duration of the block."""
        changed = self._changed()
        for path, now in changed.items():
            _fill(self._objects[path], now, self._first[path])
        try:
            yield
        finally:
            for path, now in changed.items():
                _fill(self._objects[path], self._first[path], now)

    def restore(self, instead: Mapping[str, Content] | None = None) -> None:
        """Give every object its first content back, or the content that `instead` has for its path."""
        for path, first in self._first.items():
            wanted = instead.get(path, first) if instead else first
            if not _same(now := self._content(self._objects[path]), wanted):
                _fill(self._objects[path], now, wanted)
