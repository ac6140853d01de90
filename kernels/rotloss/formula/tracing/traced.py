"""A function and its traces: each call finds one that still holds, or makes a new one."""

import os
import threading
from collections.abc import Callable
from importlib import import_module
from itertools import count
from typing import Any

from rotloss.formula.kernel import Kernel
from rotloss.formula.tracing.state import State
from rotloss.formula.tracing.trace import Signature, Trace, name_of, plain_pytorch, trace

_KEPT = 8  # traces for one signature
_BY_KEY: dict[tuple[str, str], "Traced"] = {}
_tracing = threading.RLock()


def _after_fork() -> None:
    global _tracing
    _tracing = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Traced:
    def __init__(self, function: Callable[..., Any], like: Any) -> None:
        """`like` gives the name by which a compiled or exported program finds this again."""
        self.function, self._lift = function, False
        self._state = State(function)
        self._last: tuple[Any, Any] = None, None
        self._traces: dict[Signature, list[tuple[Trace, Kernel]]] = {}
        module, name = getattr(like, "__module__", "__main__"), getattr(like, "__qualname__", name_of(like))
        keys = ((module, f"{name}#{i}") for i in count())
        self.key = next(key for key in keys if _BY_KEY.setdefault(key, self) is self)

    def kernel(
        self, call: Signature, numbers: tuple[float, ...], pairs: int
    ) -> tuple[Kernel, tuple[float, ...]]:
        """The kernel for a call, and its parameters."""
        if self._state.changed():
            self._traces, self._lift, self._last = {}, True, (None, None)
        last_call, last_result = self._last
        if last_call == (call, numbers, pairs):
            return last_result
        found, kernel, parameters = self._trace(call, numbers)
        if not found.sizes.hold(pairs, numbers):
            with _tracing, plain_pytorch():
                found.sizes.add(pairs, numbers)
                if self._state.changed():  # by the function itself
                    self._state = State(self.function)
        if not found.tensors:
            self._last = (call, numbers, pairs), (kernel, parameters)
        return kernel, parameters

    def _trace(self, call: Signature, numbers: tuple[float, ...]) -> tuple[Trace, Kernel, tuple[float, ...]]:
        for found, kernel in self._traces.get(call, ()):
            if (parameters := found.parameters(numbers)) is not None:
                return found, kernel, parameters
        with _tracing:
            found = trace(self.function, call, numbers, self._lift)
            kernel = Kernel(found.formula, call.dtype, (call.widths[0], call.widths[1]), len(found.sources))
            self._traces[call] = [(found, kernel), *self._traces.get(call, ())][:_KEPT]
            self._state = State(self.function)
        return found, kernel, found.parameters(numbers, guarded=False) or ()


def find(module: str, name: str) -> Traced:
    import_module(module)
    if (module, name) not in _BY_KEY:
        raise RuntimeError(
            f"this program calls the fused loss {name.partition('#')[0]} of {module}: fuse it first"
        )
    return _BY_KEY[module, name]
