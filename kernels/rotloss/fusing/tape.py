"""The tape: the PyTorch calls that one run of a function made, in a form that fits every batch size.

A call is stored as a flat tuple, `(function, grad mode, *tokens)`, which is quick to build and to look up.
The tokens spell out its arguments:

| Token | Argument |
| --- | --- |
| `Ref` | A tensor on the tape |
| `float` or `int` (the class) | The next of the run's numbers, which may differ from run to run |
| `Size` | A whole number that grows with the batch |
| `tuple`, `list` or `torch.Size`, items, `END` | A sequence |
| `slice`, three items | A slice |
| `dict`, a name, an item | A keyword argument |
| `(float, text)` or `(bool, value)` | A fixed number. The bare value would compare equal to an int |
| Anything else | Itself |
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rotloss.formula.tracing.errors import Place

Call = tuple[Any, ...]
END = object()

# Where a tensor comes from: pred, target or anchor, another argument with one row per pair, or anywhere else.
Role = Literal["box", "argument", "outside"]
# How a result depends on the pairs: it is linear in sums over them, affine in means over them, or neither.
Ending = Literal["sum", "mean", "other"]


def new_input(role: Role, shape: tuple[int, ...], dtype: torch.dtype, device: Any, moving: bool) -> None:
    """Mark, as a call on the tape, the first use of a real tensor. `moving` is its `requires_grad`."""


class Ref:
    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


@cache
def ref(index: int) -> Ref:
    """Return the one token for a tensor, so that tokens can be compared by identity."""
    return Ref(index)


@dataclass(frozen=True, eq=False)
class Size:
    """A multiple of the number of pairs, or of the number of items that a mask selected."""

    factor: int
    selection: int | None  # The position on the tape of the step that applied the mask.


@cache
def size_token(factor: int, selection: int | None, /) -> Size:
    return Size(factor, selection)


ROWS = size_token(1, None)


class Meta(NamedTuple):
    """The properties of a tensor on the tape that hold for any batch size."""

    shape: tuple[int, ...]  # Along `axis`, this holds `size.factor`.
    axis: int | None  # The axis that grows with the batch.
    size: Size | None
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    storage: int  # Equal for tensors that share their memory.
    from_boxes: bool
    ending: Ending | None  # Set if it has been reduced over the pairs.

    @property
    def selection(self) -> int | None:
        """The position of the step whose mask selected its items, if any."""
        return self.size.selection if self.size else None

    def shape_for(self, count: Callable[[Size], int]) -> tuple[int, ...]:
        if self.axis is None or self.size is None:
            return self.shape
        return (*self.shape[: self.axis], count(self.size), *self.shape[self.axis + 1 :])


class Action(Enum):
    INPUT = auto()  # A real tensor joins the tape.
    COMPUTE = auto()  # The kernel computes it.
    SELECT = auto()  # x[mask]
    PUT = auto()  # x[mask] = selected values
    REDUCE = auto()  # It reduces over the pairs.
    FINISH = auto()  # It works on the results of such reductions.
    QUERY = auto()  # It asks for a property, which is the same in every run.
    EAGER = auto()  # It does not involve the boxes, and PyTorch runs it at once. It stays off the tape.


@dataclass(eq=False)
class Step:
    """A call, and what a rehearsal has found out about it."""

    call: Call
    place: Place
    position: int
    first_number: int
    action: Action = Action.COMPUTE
    input: int = -1  # For an input step, its position among the inputs.
    outputs: tuple[int, ...] = ()  # The tensors that it returns.
    container: type | None = None  # The type of the result, if that is a sequence.
    answer: Any = None  # The result of a query.
    read: tuple[int, ...] = ()  # The operands whose values it needs, and not only their shape or type.
    writes: frozenset[int] = frozenset()  # The storages that it changes in place.
    selections: tuple[int, ...] = ()  # The selections that it combines, whose masks must be equal.
    guarded: tuple[int, ...] = ()  # Learnable operands, which must get no gradient from unselected rows.

    @property
    def operands(self) -> list[int]:
        return [token.index for token in self.call if type(token) is Ref]

    @property
    def has_size(self) -> bool:
        return any(type(token) is Size for token in self.call)

    @property
    def is_in_kernel(self) -> bool:
        return self.action in (Action.COMPUTE, Action.SELECT, Action.PUT)

    @property
    def numbers(self) -> range:
        """The positions of its numbers among those of the run."""
        count = sum(token is float or token is int for token in self.call)
        return range(self.first_number, self.first_number + count)

    def arguments(
        self, tensors: Mapping[int, Tensor], numbers: Sequence[Any], count: Callable[[Size], int]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Rebuild the positional and keyword arguments."""
        tokens, own_numbers = iter(self.call[2:]), iter(numbers[self.first_number :])

        def item(token: Any) -> Any:
            if type(token) is Ref:
                return tensors[token.index]
            if type(token) is Size:
                return count(token)
            if token is float or token is int:
                return next(own_numbers)
            if token is tuple or token is list or token is torch.Size:
                return token([item(x) for x in iter(tokens.__next__, END)])
            if token is slice:
                return slice(*(item(next(tokens)) for _ in range(3)))
            return token[0](token[1]) if type(token) is tuple else token

        args, kwargs = [], {}
        for token in tokens:
            if token is dict:
                name = next(tokens)
                kwargs[name] = item(next(tokens))
            else:
                args.append(item(token))
        return args, kwargs


def with_counts(call: Call, count: Callable[[Size], int]) -> Call:
    """Return the call as a run with these counts would make it."""
    return tuple([count(token) if type(token) is Size else token for token in call])


@dataclass(eq=False, slots=True)
class Node:
    """A tape so far. The tapes of a function form a tree, which each run walks down from the root."""

    parent: "Node | None" = None
    step: Step | None = None
    metas: Sequence[Meta] = ()  # Descendants may share this list, so it can be longer than `tensors`.
    tensors: int = 0
    slots: tuple[int, ...] = ()  # These name the stand-ins that the step returns.
    slot: int | None = None  # The only one, if the step returns a tensor and not a sequence.
    children: dict[Call, "Node"] = field(default_factory=dict)
    sized: list["Node"] = field(default_factory=list)  # The children whose calls hold a `Size`, newest first.
    programs: dict[Any, Any] = field(default_factory=dict)  # By the dtype and the tensors that are returned.

    def root(self) -> "Node":
        node = self
        while node.parent:
            node = node.parent
        return node

    def steps(self) -> list[Step]:
        node, steps = self, []
        while node.parent and node.step:
            steps.append(node.step)
            node = node.parent
        return steps[::-1]
