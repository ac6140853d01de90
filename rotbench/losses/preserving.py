"""Leaving a user's loss as it was, although checking calls it thousands of times."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from rotbench.losses.objects import GENERATORS, names_in, reachable
from rotbench.losses.process import ProcessState
from rotbench.losses.snapshot import Snapshot, owners_of


def modules_of(code: object) -> list[nn.Module]:
    return [thing for thing in reachable(code) if isinstance(thing, nn.Module)]


def _rewinder(generator: Any) -> Callable[[], object]:
    """Return a function that puts a random generator back into its present state."""
    if isinstance(generator, random.SystemRandom):  # it has no state
        return lambda: None
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state())


class SavedState:
    """A copy of all that calling a loss can change: variables, modules, tensors and the process's state."""

    def __init__(self, code: object, device: str) -> None:
        things = reachable(code)
        # A lazy module cannot be made lazy again.
        modules = [x for x in things if isinstance(x, nn.Module) and not isinstance(x, LazyModuleMixin)]
        # The rest of a script's globals may be a whole data set, which is not worth copying.
        names = {name for x in things if isinstance(x, FunctionType) for name in names_in(x.__code__)}
        self._variables = Snapshot([*owners_of(things), *modules], (Tensor, nn.Parameter), names)
        self._gradients = [(x, x.grad) for x in things if isinstance(x, nn.Parameter)]
        self._rewinders = [_rewinder(x) for x in things if isinstance(x, GENERATORS)]
        self._process = ProcessState(device)

    def reset(self) -> None:
        """Restore everything except the random generators, so that a random loss is still seen to vary."""
        self._variables.restore()
        self._process.settings.restore()

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        for parameter, _ in self._gradients:
            parameter.grad = None  # a backward would add to it in place
        try:
            yield
        finally:
            self._variables.restore()
            self._process.restore()
            for rewind in self._rewinders:
                rewind()
            for parameter, gradient in self._gradients:
                parameter.grad = gradient


def preserved(code: Iterable[object], device: str) -> AbstractContextManager[None]:
    """Restore the present state of these functions and of the process after the block."""
    return SavedState(list(code), device).restored_afterwards()
