"""Compare a loss with the reference that --like names, and look for a convention that explains a mismatch."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations

import numpy as np

from rotbench.boxes.families import Boxes, family
from rotbench.checks.evaluate import Batch, Evaluate, LossRaised, implementation
from rotbench.checks.findings import Kind, Quantity
from rotbench.checks.fused import own_rounding
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.reference import reference_of
from rotbench.checks.rule import TOLERANCES, check_zero_gradient_at_match, compare, exemption
from rotbench.losses.adapting import adapt
from rotbench.losses.loss import Loss

Change = Callable[[Boxes, Boxes], tuple[Boxes, Boxes]]


def _both(change: Callable[[Boxes], Boxes]) -> Change:
    return lambda pred, target: (change(pred), change(target))


# How to convert rotloss's boxes for a function that has each convention.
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
    """Describe how the values are related. Return [] if they are equal, and None if it is not simple."""
    with np.errstate(all="ignore"):
        factor = float(np.median(np.nan_to_num(theirs / ours)))
    relations = [
        (ours, []),
        (factor * ours, [f"it is the reference times a constant factor of {factor:.5g}"]),
        (1 - ours, ["it returns 1 minus the reference: a similarity, not a loss"]),
    ]
    for expected, words in relations:
        if (
            expected.any()
            and np.isclose(theirs, expected, rtol=2e-4, atol=2e-5 * abs(expected).max()).mean() > 0.95
        ):
            return words
    return None


def explain(values: Evaluate, truth: Evaluate, dtype: str, seed: int) -> str:
    """Name the fewest conventions under which the values agree on ordinary pairs."""
    batch = Batch.of(*family("ordinary", 100, seed, "float32"))
    ours = truth(batch).value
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


def check_equivalence(loss: Loss, batches: list[Batch], settings: Settings) -> Check:
    """Compare at the float32 tolerance in every dtype, which allows for the epsilons of other libraries."""
    assert settings.like
    like, tolerance = adapt(settings.like, loss.device), TOLERANCES["float32"]
    check = Check(loss.label, Topic.LIKE, like=like.label)
    reference = reference_of(like)
    ordinary = Batch.of(*family("ordinary", 16))  # as in reference_of, which has seen it run on these
    if (unknown := ~np.isfinite(reference.truth(ordinary).value)).mean() >= 0.5:
        check.failures.append(ordinary.failure(int(unknown.argmax()), Kind.REFERENCE_NOT_FINITE))
        return check
    gradient = not loss.no_gradient and not settings.detached
    tested = implementation(loss, gradient=gradient)
    noise = own_rounding(reference, "float32") if reference.dtype == "float32" else None
    for batch in batches:
        batch = batch.take(batch.family != "negative side")  # libraries differ on what such a box means
        if like.tsize:  # its reference is slow
            batch = batch.take(slice(None, None, max(1, like.tsize**2 // 500)))
        compare(check, tested, reference.truth, batch, exemption(like), tolerance, noise=noise)
        if check.failures:
            values, first = implementation(loss, gradient=False), check.failures[0]
            if first.kind is Kind.WRONG:
                convention = explain(values, reference.truth, batch.pred.dtype.name, settings.seed)
                first.hint = f"{first.hint} {convention}".strip()
            break
        if gradient and like.declared.get("stationary"):
            check_zero_gradient_at_match(check, tested, batch, exemption(like), tolerance)
        if check.failures:
            break
    if Quantity.GRADIENT not in check.differences and not check.failures:
        check.detail = "values only"
    return check
