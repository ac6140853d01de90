"""A loss with a weight of its own, written `gwd@5`."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rotbench.errors import InputError
from rotbench.losses.loss import Loss

MAX_WEIGHT = 1e6
_WEIGHTED = re.compile(r"(.+?)\s*@\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.I)


def split_weight(text: str) -> tuple[str, float]:
    return (found[1], float(found[2])) if (found := _WEIGHTED.fullmatch(text)) else (text, 1.0)


def with_weight(name: str, weight: float) -> str:
    return name if weight == 1 else f"{name}@{weight:.15g}"


class Weighted(NamedTuple):
    loss: Loss
    weight: float = 1.0  # on top of the recipe's

    @property
    def label(self) -> str:
        return with_weight(self.loss.label, self.weight)


def resolve_weighted(texts: Sequence[str], load: Callable[[str], Loss]) -> list[Weighted]:
    """Load each loss and weight once. The same loss may come with several weights."""
    found: dict[str, Weighted] = {}
    for text, weight in map(split_weight, texts):
        if not 0 < weight <= MAX_WEIGHT:
            raise InputError(
                f"the weight of {text} must be above 0 and at most {MAX_WEIGHT:,.0f}, not {weight:g}"
            )
        new = Weighted(load(text), weight)
        if found.setdefault(new.label, new).loss.spec != new.loss.spec:
            raise InputError(f"two losses are named {new.label}")
    return list(found.values())
