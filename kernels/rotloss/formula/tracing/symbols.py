"""A function's numbers while it is traced. They reach the kernel as arguments, so none is compiled in."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

# From the numbers of a call to one that the kernel needs, or to whether a trace still holds.
Source = Callable[[Sequence[float]], Any]


def read_tensors(tensors: Sequence[Tensor]) -> tuple[float, ...]:
    return tuple([number for tensor in tensors for number in tensor.flatten().tolist()])


class Usage:
    """What one trace has done with the numbers."""

    def __init__(self, numbers: Sequence[float], salt: int) -> None:
        self.numbers = numbers
        self.guards: list[Source] = []
        self.escaped: set[int] = set()  # read where no symbol can follow, as by `math.log`
        self.tokens: dict[float, Symbol] = {}
        self.claimed: set[float] = set()
        self.pinned: list[Source] = []  # elements of tensors that Python has read
        self.tensors: list[Tensor] = []
        self.autograd = False  # the function takes a gradient itself
        self._count, self._salt = len(numbers), salt

    def extend(self, tensor: Tensor) -> range:
        """Add a tensor's elements to the numbers of every call. Returns their positions."""
        self.tensors.append(tensor)
        self._count += tensor.numel()
        return range(self._count - tensor.numel(), self._count)

    def passed(self, number: Any) -> Any:
        return self.token(number) if type(number) is Symbol else number

    def token(self, symbol: "Symbol") -> float:
        """A float near the symbol's value, by which it is known again once PyTorch has passed it down."""
        mark = 1 + (len(self.tokens) + 1) * self._salt * 1.2345678e-7
        token = (symbol.value if 1e-30 < abs(symbol.value) < 1e30 else 1e-30) * mark
        self.tokens[token] = symbol
        return token

    def claim(self, number: Any) -> "Symbol | None":
        if type(number) is not float or number not in self.tokens:
            return None
        self.claimed.add(number)
        return self.tokens[number]

    def lost(self) -> set[int]:
        """The positions of the numbers whose values are part of the trace."""
        unclaimed = (symbol.positions for token, symbol in self.tokens.items() if token not in self.claimed)
        return self.escaped.union(*unclaimed)


def _arithmetic(function: Callable[..., Any], flipped: bool = False) -> Callable[..., Any]:
    def apply(symbol: "Symbol", *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented
        parts = [symbol, *(x if type(x) is Symbol else symbol.fixed(x) for x in others)][
            :: -1 if flipped else 1
        ]
        sources = [part.source for part in parts]
        return Symbol(
            function(*(part.value for part in parts)),
            lambda numbers: function(*[source(numbers) for source in sources]),
            frozenset().union(*(part.positions for part in parts)),
            symbol.usage,
        )

    return apply


def _test(function: Any) -> Callable[..., Any]:
    """Python gets its answer, and the trace holds for as long as that stays the same."""

    def apply(symbol: "Symbol", *others: Any) -> Any:
        result = _arithmetic(function)(symbol, *others)
        if result is NotImplemented:
            return result
        source, answer = result.source, result.value
        symbol.usage.guards.append(lambda numbers: source(numbers) == answer)
        return answer

    return apply


def _escape(function: Any) -> Callable[..., Any]:
    def apply(symbol: "Symbol", *others: Any) -> Any:
        symbol.usage.escaped |= symbol.positions
        return function(symbol.value, *others)

    return apply


class Symbol:
    """A Python number that remembers how it follows from the numbers of the call."""

    def __init__(self, value: float, source: Source, positions: frozenset[int], usage: Usage) -> None:
        self.value, self.source, self.positions, self.usage = value, source, positions, usage

    def fixed(self, number: float) -> "Symbol":
        return Symbol(number, lambda _: number, frozenset(), self.usage)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A real subclass of float would be read by `math` without a word."""
        return type(self.value)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        args, kwargs = tree_map(lambda x: x.usage.token(x) if type(x) is Symbol else x, (args, kwargs or {}))
        return function(*args, **kwargs)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __neg__, __pos__, __abs__ = _arithmetic(operator.neg), _arithmetic(operator.pos), _arithmetic(abs)
    __lt__, __le__, __gt__, __ge__ = map(_test, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__, __bool__ = map(_test, (operator.eq, operator.ne, bool))  # type: ignore[assignment]
    __float__, __int__, __round__ = _escape(float), _escape(int), _escape(round)
    __index__ = _escape(operator.index)
    __hash__, __format__, __repr__ = map(_escape, (hash, format, repr))  # type: ignore[assignment]
