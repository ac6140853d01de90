"""Standing in for parts of Ultralytics, and checking that the result stays the same."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import ModuleType
from typing import Any

import ultralytics

Function = Callable[..., Any]


@contextmanager
def replacing(module: ModuleType, name: str, replacement: Function) -> Iterator[None]:
    """Redirect this thread's calls to `replacement(stock, ...)` while the block runs."""
    stock = getattr(module, name)
    if not hasattr(stock, "rotloss_replacement"):
        current: ContextVar[Function | None] = ContextVar(name, default=None)

        @wraps(stock)
        def switch(*arguments: Any, **keywords: Any) -> Any:
            if other := current.get():
                return other(stock, *arguments, **keywords)
            return stock(*arguments, **keywords)

        vars(switch)["rotloss_replacement"] = current
        setattr(module, name, switch)
    variable = getattr(module, name).rotloss_replacement
    token = variable.set(replacement)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value, in every thread, while the block runs."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def agrees(part: str, check: Callable[[], None]) -> bool:
    """Return whether a comparison with the stock code passes.

    Another version of that code may raise any error.
    """
    try:
        check()
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        warnings.warn(
            f"rotloss leaves the {part} of Ultralytics {ultralytics.__version__} in place, "
            f"since its own does not give the same result here ({reason})",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True
