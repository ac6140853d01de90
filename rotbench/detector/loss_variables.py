"""What a loss keeps in ordinary variables, as Wise-IoU keeps its running mean in a class attribute."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rotbench.detector.loss_files import users_file

Packed = Any  # a value in the few types that `torch.load` takes with `weights_only`
_OTHER = ("other",)  # stands for a value that is not plain data, which is left alone
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _pack(value: Any, known: dict[int, Packed]) -> Packed:
    """Through `known`, an object with two names stays one object."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if id(value) not in known:
        known[id(value)] = _OTHER
        if kind is Tensor and value.layout == torch.strided and not (value.is_leaf and value.requires_grad):
            known[id(value)] = "tensor", value.detach().to("cpu", copy=True), value.is_cpu
        elif kind is np.ndarray or issubclass(kind, np.generic):
            with suppress(TypeError, ValueError):  # text, objects, or the other byte order
                known[id(value)] = "numpy", torch.from_numpy(np.array(value)), kind is np.ndarray
        elif kind in (list, tuple, deque, dict):
            items = [_pack(item, known) for item in ([*value, *value.values()] if kind is dict else value)]
            if all(item is not _OTHER for item in items):
                known[id(value)] = kind.__name__, items, getattr(value, "maxlen", None)
    return known[id(value)]


def _unpack(packed: Packed, device: torch.device, known: dict[int, object]) -> object:
    if not isinstance(packed, tuple):
        return packed
    if id(packed) not in known:
        kind, content, detail = packed
        if kind == "tensor":
            value = content.to("cpu" if detail else device, copy=True)
        elif kind == "numpy":
            value = content.numpy().copy() if detail else content.numpy()[()]
        else:
            value = [_unpack(item, device, known) for item in content]
            if kind == "dict":
                value = dict(zip(value[: len(value) // 2], value[len(value) // 2 :], strict=True))
            elif kind != "list":
                value = deque(value, detail) if kind == "deque" else tuple(value)
        known[id(packed)] = value
    return known[id(packed)]


def _same(first: Packed, second: Packed) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return first == second


def _owners(thing: object) -> list[object]:
    """The objects of the user's own whose attributes it may change."""
    if isinstance(thing, FunctionType):
        module = sys.modules.get(thing.__globals__.get("__name__", ""))
        return [module, thing, *(thing.__closure__ or ())] if users_file(module) else []
    kind = thing if isinstance(thing, type) else type(thing)
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(kind.__module__)
    return [thing] if isinstance(thing, SimpleNamespace) or users_file(module) else []


def _attributes(owner: object) -> Iterator[tuple[str, object]]:
    if isinstance(owner, CellType):
        with suppress(ValueError):  # it is still empty
            yield "cell_contents", owner.cell_contents
    if isinstance(owner, FunctionType):
        yield from ((name, getattr(owner, name)) for name in ("__defaults__", "__kwdefaults__"))
    for name, value in getattr(owner, "__dict__", {}).items():
        if name[:2] != "__" and not (isinstance(owner, nn.Module) and name in _OF_EVERY_MODULE):
            yield name, value


class Variables:
    """The plain data among these things. What never changes is neither saved nor touched."""

    def __init__(self, things: Iterable[object], device: torch.device) -> None:
        self._owners = list({id(owner): owner for thing in things for owner in _owners(thing)}.values())
        self._device, self._first = device, self._now()

    def _now(self) -> dict[tuple[int, str], Packed]:
        known: dict[int, Packed] = {}
        return {
            (place, name): _pack(value, known)
            for place, owner in enumerate(self._owners)
            for name, value in _attributes(owner)
        }

    def save(self) -> dict[tuple[int, str], Packed]:
        return {
            key: value
            for key, value in self._now().items()
            if value is not _OTHER and not _same(value, self._first.get(key, _OTHER))
        }

    def load(self, saved: Mapping[tuple[int, str], Packed]) -> None:
        """Every other variable gets its first value back."""
        known: dict[int, object] = {}
        for place, name in self.save() | dict(saved):
            owner = self._owners[place]
            base: Any = type if isinstance(owner, type) else object  # so that a frozen dataclass takes it
            value = saved.get((place, name), self._first.get((place, name), _OTHER))
            if value is not _OTHER:
                base.__setattr__(owner, name, _unpack(value, self._device, known))
            elif (place, name) not in self._first:
                base.__delattr__(owner, name)
