"""Is someone's loss the same as one of ours? If not, does a convention explain it?"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations

import numpy as np

from rotbench.boxes.families import Boxes, family
from rotbench.checks.evaluate import Batch, Evaluate, LossRaised, reference
from rotbench.checks.records import Check
from rotbench.checks.rule import TOLERANCES, compare, exemption
from rotbench.losses.under_test import LossUnderTest

Change = Callable[[Boxes, Boxes], tuple[Boxes, Boxes]]


def _both(change: Callable[[Boxes], Boxes]) -> Change:
    return lambda pred, target: (change(pred), change(target))


# What must be done to our boxes before such a function means by them what we do.
_CONVENTIONS: dict[str, Change] = {
    "it takes angles in degrees": _both(lambda box: box * [1, 1, 1, 1, 180 / math.pi]),
    "its angles have the opposite sense": _both(lambda box: box * [1, 1, 1, 1, -1]),
    "it takes the sides swapped, as (h, w)": _both(lambda box: box[:, [0, 1, 3, 2, 4]]),
    "it takes the arguments swapped, as (target, pred)": lambda pred, target: (target, pred),
}


def _combinations() -> Iterator[tuple[str, ...]]:
    for count in range(len(_CONVENTIONS) + 1):
        yield from combinations(_CONVENTIONS, count)


def _relation(theirs: np.ndarray, ours: np.ndarray) -> list[str] | None:
    """How the values are related, if simply."""
    with np.errstate(all="ignore"):
        factor = float(np.median(np.nan_to_num(theirs / ours)))
    relations = [
        (ours, []),
        (factor * ours, [f"it is ours times a constant factor of {factor:.5g}"]),
        (1 - ours, ["it returns 1 minus ours: a similarity, not a loss"]),
    ]
    for expected, words in relations:
        if (
            expected.any()
            and np.isclose(theirs, expected, rtol=2e-4, atol=2e-5 * abs(expected).max()).mean() > 0.95
        ):
            return words
    return None


def explain(values: Evaluate, like: LossUnderTest, dtype: str, seed: int) -> str:
    """The fewest conventions under which the values agree on ordinary pairs."""
    batch = Batch.of(*family("ordinary", 100, seed, "float32"))
    ours = reference(like)(batch).value
    for names in _combinations():
        pred, target = batch.astype("float64")[:2]
        for name in names:
            pred, target = _CONVENTIONS[name](pred, target)
        with suppress(LossRaised):
            relation = _relation(values(Batch.of(pred, target).astype(dtype)).value, ours)
            if relation is not None and (names or relation):
                return f"A convention explains it: {'; '.join([*names, *relation])}."
            if relation is not None:
                return "Its values agree on ordinary pairs, so this is no matter of convention."
    return "No convention explains it."


def check_equivalence(
    loss: LossUnderTest, like: LossUnderTest, tested: Evaluate, values: Evaluate, batch: Batch, seed: int
) -> Check:
    """By the float32 rule in any dtype, which leaves room for the small epsilons of other libraries."""
    check = Check(loss.label, f"like {like.label}")
    compare(check, tested, reference(like), batch, exemption(like), TOLERANCES["float32"])
    if check.failures:
        first = check.failures[0]
        first.hint = f"{first.hint} {explain(values, like, batch.pred.dtype.name, seed)}".strip()
    return check
