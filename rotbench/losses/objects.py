"""Finding the objects that a user's loss can reach, and telling the user's code from a library's."""

import gc
import random
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numpy as np
import torch
from torch import Tensor

from rotloss.fusing.fused import Fused

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_OWN_PACKAGES = ("rotbench", "rotloss", "rotref")
# These hold none of the user's state. `Fused` holds traces and kernels, which are many objects.
_OPAQUE = (Tensor, Fused, *GENERATORS)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def users_file(module: object) -> Path | None:
    """Return the module's file, or None for the standard library and installed packages."""
    names = vars(module) if isinstance(module, ModuleType) else {}
    file = names.get("__file__")
    if not isinstance(file, str) or names["__name__"].partition(".")[0] in _OWN_PACKAGES:
        return None
    if "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY):
        return None
    return Path(file).resolve() if Path(file).is_file() else None


def module_of(thing: object) -> object:
    """Return the module that defines a function, a class, or an object's class. A module is its own."""
    if isinstance(thing, ModuleType):
        return thing
    if isinstance(thing, FunctionType):  # not `__module__`, which a decorator copies from what it wraps
        return sys.modules.get(thing.__globals__.get("__name__", ""))
    return sys.modules.get((thing if isinstance(thing, type) else type(thing)).__module__)


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the names of the globals, attributes and imports that the code and its inner functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _parts(thing: object) -> Iterable[object]:
    """Return what the object refers to. A library's code is not followed, since that leads everywhere."""
    if isinstance(thing, FunctionType):
        named = map(thing.__globals__.get, names_in(thing.__code__)) if _is_users(thing) else ()
        return [*named, thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)]
    if isinstance(thing, ModuleType | type):
        members = [value for name, value in vars(thing).items() if name == "__call__" or name[:2] != "__"]
        return [*members, *getattr(thing, "__bases__", ())] if _is_users(thing) else ()
    return () if isinstance(thing, _OPAQUE) else gc.get_referents(thing)


def _is_users(thing: object) -> bool:
    return users_file(module_of(thing)) is not None


def reachable(function: object) -> list[object]:
    """Return what a function reaches through its attributes, its closure and the globals that it names."""
    found, waiting = {}, [function]
    while waiting:
        if id(thing := waiting.pop()) not in found:
            found[id(thing)] = thing
            waiting += reversed(list(_parts(thing)))
    return list(found.values())
