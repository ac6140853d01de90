"""What a loss keeps in ordinary variables, as Wise-IoU keeps its running mean in a class attribute.

Every object is put back in place, so that views of it and other names for it stay true.
"""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rotbench.detector.loss_files import module_of, users_file
from rotbench.detector.packing import SCALARS, UNPACKABLE, Packed, pack, unpack

Content = Tensor | np.ndarray | dict[Any, Any]  # a copy of an object's numbers, or its parts by name
_HIDDEN = {CellType: ["cell_contents"], FunctionType: ["__defaults__", "__kwdefaults__"]}


def _owners(thing: object) -> list[object]:
    """The objects of the user's own whose attributes it may change."""
    module = module_of(thing)
    if isinstance(thing, FunctionType):
        return [module, thing, *(thing.__closure__ or ())] if users_file(module) else []
    own = users_file(module) or (isinstance(thing, partial) and _owners(thing.func))
    return [thing] if own or isinstance(thing, SimpleNamespace) else []


def _attributes(owner: object) -> Iterator[tuple[str, object]]:
    slots = [name for name, _ in inspect.getmembers_static(type(owner), inspect.ismemberdescriptor)]
    names = [name for name in [*getattr(owner, "__dict__", ()), *slots] if name[:2] != "__"]
    names += _HIDDEN.get(type(owner), [])
    for name in names:
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            value = vars(owner)[name] if isinstance(owner, type) else object.__getattribute__(owner, name)
            if not isinstance(value, ModuleType):  # an import cannot be undone
                yield name, value


def _same_part(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) in (*SCALARS, torch.device) and a == b)


def _same(first: Content, second: Content) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        pairs = zip([*first, *first.values()], [*second, *second.values()], strict=True)
        return len(first) == len(second) and all(_same_part(a, b) for a, b in pairs)
    return first.shape == second.shape and bool((first == second).all())  # type: ignore[union-attr]


def _fill(thing: Any, now: Content, wanted: Any) -> None:
    if not isinstance(now, dict):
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


def _packable(now: Content, first: Content, known: dict[int, Packed], unsaved: list[str]) -> Content:
    """Return the parts that a checkpoint can hold, and describe the others in `unsaved`."""
    if not (isinstance(now, dict) and isinstance(first, dict)):
        return now
    parts = {}
    for key, part in now.items():
        if key in first and _same_part(part, first[key]):
            part = first[key]
        if pack(key, known) is UNPACKABLE or pack(part, known) is UNPACKABLE:
            unsaved.append(key if isinstance(key, str) else f"a {type(part).__name__}")
        else:
            parts[key] = part
    return parts


class Variables:
    """A snapshot of the user's objects among these things, and of the containers and arrays in them."""

    def __init__(self, things: Iterable[object], device: torch.device) -> None:
        self._owners = {id(owner): owner for thing in things for owner in _owners(thing)}
        self._device = device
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
        if type(thing) is Tensor and thing.layout == torch.strided:
            with suppress(RuntimeError):  # one from inside `vmap` cannot be read
                return thing.detach().clone()
        if type(thing) is np.ndarray and thing.dtype.kind in "biufc":
            return thing.copy()
        if isinstance(thing, dict | set):
            return dict(thing) if isinstance(thing, dict) else dict.fromkeys(thing)
        if isinstance(thing, list | tuple | deque):
            return dict(enumerate(thing))
        return dict(_attributes(thing)) if id(thing) in self._owners else {}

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

    def save(self) -> tuple[dict[str, Packed], list[str]]:
        """Return the contents that have changed, and a description of each part that cannot be saved."""
        known: dict[int, Packed] = {number: ("path", path, None) for number, path in self._paths.items()}
        unsaved: list[str] = []
        # `known` goes by `id`, so all contents must stay alive until the last one is packed.
        changed = self._changed()
        contents = {path: _packable(now, self._first[path], known, unsaved) for path, now in changed.items()}
        packed = {path: pack(content, known) for path, content in contents.items()}
        unsaved += [type(self._objects[path]).__name__ for path in packed if packed[path] is UNPACKABLE]
        return {path: each for path, each in packed.items() if each is not UNPACKABLE}, unsaved

    def load(self, saved: Mapping[str, Packed]) -> None:
        """Every other object gets its first content back."""
        known: dict[int, object] = {}
        for path, first in self._first.items():
            wanted = unpack(saved[path], self._objects, self._device, known) if path in saved else first
            if not _same(now := self._content(self._objects[path]), wanted):
                _fill(self._objects[path], now, wanted)
