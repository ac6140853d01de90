"""A loss with a weight of its own, written `gwd@5`."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rotbench.errors import InputError
from rotbench.losses.loss import Loss
from rotbench.losses.parameters import read_number
from rotbench.losses.sweeps import expand_sweeps

MAX_WEIGHT = 1e6
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_WEIGHTED = re.compile(rf"(.+?)\s*@\s*([-+]?{_NUMBER}(?:\s*/\s*{_NUMBER})?)\s*", re.I)


def split_weight(text: str) -> tuple[str, float]:
    """Split `gwd@5` or `gwd@1/5` into the loss and its weight, which is 1 if none is given."""
    if not (match := _WEIGHTED.fullmatch(text)):
        return text, 1.0
    try:
        return match[1], read_number(match[2])
    except ValueError as error:
        raise InputError(f"the weight of {match[1]} is not a number: {error}") from None


def with_weight(name: str, weight: float) -> str:
    return name if weight == 1 else f"{name}@{weight:.15g}"


class Weighted(NamedTuple):
    loss: Loss
    weight: float = 1.0  # on top of the recipe's

    @property
    def label(self) -> str:
        return with_weight(self.loss.label, self.weight)


def resolve_weighted(losses: Iterable[Any], load: Callable[[Any], Loss]) -> list[Weighted]:
    """Expand the sweeps, and load each combination of a loss and a weight once.

    Args:
        losses: Values of `--loss`, which may end in a weight, or anything else that `load` takes.
        load: Loads a single loss that has no weight.
    """
    by_label: dict[str, Weighted] = {}
    for item in expand_sweeps(losses):
        loss, weight = split_weight(item) if isinstance(item, str) else (item, 1.0)
        if not 0 < weight <= MAX_WEIGHT:
            raise InputError(
                f"the weight of {loss} must be above 0 and at most {MAX_WEIGHT:,.0f}, not {weight:g}"
            )
        new = Weighted(load(loss), weight)
        earlier = by_label.setdefault(new.label, new).loss
        if (earlier.spec or id(earlier.function)) != (new.loss.spec or id(new.loss.function)):
            raise InputError(f"two losses are named {new.label}; give one another name with NAME=LOSS")
    return list(by_label.values())
