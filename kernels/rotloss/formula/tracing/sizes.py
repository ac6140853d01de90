"""A trace is made on two pairs and on three. This checks that it holds for the batch of a call too.

`len` gives Python a plain number, which nothing can follow. So the function runs once at that size, and must
make the same calls, with numbers that are the same or, as in a shape, grow in step with the batch.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rotloss.formula.tracing.errors import Place
from rotloss.formula.tracing.symbols import Source, Symbol, Usage
from rotloss.formula.tracing.tracer import Follower

Step = list[Any]  # a call's name, its arguments and the sizes of its results, as whole numbers and text
# (pairs, usage) -> the boxes, with the same pair in every row, and the function with its keywords
Prepare = Callable[[int, Usage], tuple[list[Tensor], Callable[..., Tensor]]]
_DIFFERS = (
    "it depends on the number of pairs, and differs between 3 and {:,}; "
    "treat every batch alike, with no loop over its rows or chunks"
)


class _Run(Follower):
    """One run in PyTorch, which is refused at the first step that is not the one expected."""

    def __init__(
        self, prepare: Prepare, pairs: int, numbers: Sequence[float], expected: list[Step] | None = None
    ) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.sizes: list[Any] = []  # that the user's Python has read
        self.usage = Usage(numbers, salt=0)
        self._pairs, self._expected, self._origins = pairs, expected, WeakIdKeyDictionary()
        # Symbols are told apart by their values at these, since a keyword of 0 would hide its factor.
        self._arbitrary = [7.37 + 1.13 * at for at in range(len(numbers))]
        boxes, function = prepare(pairs, self.usage)
        self._note((), boxes)
        self.out = self.run(lambda: function(*boxes))
        self.steps.append(list(self._words([self.out])))

    def _words(self, things: Any) -> Iterator[int | str]:
        for x in things:
            if type(x) is Symbol:
                yield repr(x.source(self._arbitrary))
            elif isinstance(x, Tensor):
                yield self._origins.get(x, "outside")
            elif isinstance(x, (tuple, list, slice)):
                yield from self._words((x.start, x.stop, x.step) if isinstance(x, slice) else x)
            else:
                yield int(x) if isinstance(x, (int, Integral)) else repr(x)

    def _note(self, arguments: Any, results: Sequence[Tensor] = ()) -> None:
        at, step = len(self.steps), [self.calling, *self._words(arguments), *[x.numel() for x in results]]
        if self._expected and [step] != self._expected[at : at + 1]:
            self.refuse(_DIFFERS.format(self._pairs))
        self.steps.append(step)
        for i, tensor in enumerate(results):
            self._origins[tensor] = f"{at}.{i}"

    def invoke(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with torch._C._DisableTorchDispatch():  # its operators need not be seen
            out = function(*args, **kwargs)
        results = [x for x in (out if isinstance(out, (tuple, list)) else [out]) if isinstance(x, Tensor)]
        if results or (out is None and self.calling != "get"):  # None comes from an assignment
            self._note([args, *kwargs.items()], results)
        elif isinstance(out, (int, tuple)):
            caller = sys._getframe(2).f_globals.get("__name__", "")
            self.sizes += [] if caller.startswith("rotloss.") else [out]
        return out

    def _apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def call(self, name: str, formula: Any, numbers: Sequence[Any], *boxes: Tensor | None) -> Tensor:
        """Ours treat every batch alike, so they need not be compiled for this."""
        self.calling = name
        self._note([formula.args[1:], numbers])
        return self.stand_in(boxes)


class Sizes:
    """The sizes of batch for which a trace is known to hold."""

    def __init__(self, prepare: Prepare, numbers: Sequence[float], place: Place) -> None:
        two, three = (_Run(prepare, pairs, numbers) for pairs in (2, 3))
        if list(map(len, two.steps)) != list(map(len, three.steps)):
            raise place.refusal(_DIFFERS.format(2))
        self._prepare, self._place, self._steps = prepare, place, (two.steps, three.steps)
        self._value, self._reads_size = three.out.flatten()[0], two.sizes != three.sizes
        self._guards: dict[int, list[Source]] = {0: [], 2: [], 3: []}  # by size

    def _rounded(self, pairs: int) -> int:
        """If Python never reads the size, only a slice or a split can matter, and more rows show it too."""
        return pairs if self._reads_size or not pairs else max(2, 1 << (pairs - 1).bit_length())

    def hold(self, pairs: int, numbers: Sequence[float]) -> bool:
        guards = self._guards.get(self._rounded(pairs))
        return guards is not None and all(guard(numbers) for guard in guards)

    def add(self, pairs: int, numbers: Sequence[float]) -> None:
        """Refuses the function if the trace does not hold for this many pairs."""
        pairs = self._rounded(pairs)
        expected = [
            [
                a + (b - a) * (pairs - 2) if type(a) is type(b) is int else a
                for a, b in zip(*steps, strict=True)
            ]
            for steps in zip(*self._steps, strict=True)
        ]
        run = _Run(self._prepare, pairs, numbers, expected)
        # The values show a size that went into a tensor, as in `torch.arange(len(pred)) < 100`.
        same = partial(torch.allclose, run.out, rtol=1e-3, atol=1e-6, equal_nan=True)
        if not same(self._value):  # a keyword or a buffer may have changed
            self._value = _Run(self._prepare, 3, numbers).out.flatten()[0]
        if run.steps != expected or not same(self._value):
            raise self._place.refusal(_DIFFERS.format(pairs))
        self._guards[pairs] = run.usage.guards
