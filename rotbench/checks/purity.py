"""Is a pair's loss a function of that pair alone, with a backward that autograd can rely on?"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rotbench.boxes.families import family
from rotbench.checks.evaluate import Batch, LossRaised, Outcome, evaluator, implementation
from rotbench.checks.findings import Finding, Kind, Quantity
from rotbench.checks.probe import Probe
from rotbench.checks.records import Check
from rotbench.checks.rule import Tolerance, Typical, allowances, errors, finite, written

_COUNT = 40
_MANY = 53 * _COUNT  # past two blocks of 1,024 rows; a loss may need megabytes a pair
_FACTORS = np.resize([2.0, 0.25, 4.0, 0.5], _COUNT)  # powers of two, so that undoing them is exact


class _Trial(NamedTuple):
    got: Outcome
    what: str
    tolerance: float
    cure: str = ""
    kind: Kind = Kind.CHANGES


def _difference(batch: Batch, expected: Outcome, trial: _Trial) -> Finding | None:
    got, what, tolerance, cure, kind = trial
    limits = allowances(expected, batch, Tolerance(tolerance, 10 * tolerance, 0), Typical.of(expected, batch))
    wrong = finite(expected) & ~(errors(got, expected, batch) <= limits)  # a new NaN is a difference too
    for column, name in enumerate(Quantity):
        for row in np.flatnonzero(wrong[:, column])[:1]:
            shown = (written(np.asarray(outcome[column])[[row]]) for outcome in (expected, got))
            return batch.failure(row, kind, *shown, quantity=name, subject=f"its {name} {what}", cure=cure)
    return None


def _overwriting(probe: Probe, batch: Batch) -> Finding | None:
    """The first pair that a call changes, forwards or backwards."""
    seen: list[tuple[Tensor, Tensor]] = []

    def watched(pred: Tensor, target: Tensor, _: None) -> Tensor:
        seen.extend((x.detach(), x.detach().clone()) for x in (pred, target))
        return probe.loss(pred, target)

    evaluator(watched, probe.device, probe.has_gradient, 1024)(batch := batch.take(slice(1024)))
    changed = {}
    for side, name in enumerate(("pred", "target")):
        now, before = seen[side]
        if len(rows := (now != before).any(1).nonzero()):
            changed[name] = int(rows[0])
    if not changed:
        return None
    failure = batch.failure(min(changed.values()), Kind.OVERWRITES, subject=" and ".join(changed))
    failure.cure = "Use operations that return a new tensor, such as clamp for clamp_, or clone it first."
    return failure


def _strided(tensor: Tensor) -> Tensor:
    """The same numbers, with others between them in memory."""
    return torch.stack([tensor, tensor.detach() + 1], -1)[..., 0]


def _trials(probe: Probe, batch: Batch) -> Iterator[_Trial]:
    """Other ways to call it, each of which must give the same results."""
    loss, same, close = probe.loss, probe.by_dtype(1e-5, 1e-10), probe.by_dtype(1e-3, 1e-5)

    def run(function: Callable[[Tensor, Tensor], Tensor] = loss, rows: int = _COUNT) -> Outcome:
        return evaluator(lambda p, t, _: function(p, t), probe.device, probe.has_gradient, rows)(batch)

    def called_again(pred: Tensor, target: Tensor) -> Tensor:
        others = pred.flip(0), target.flip(0)
        value = loss(pred, target)
        loss(*others)
        return value

    def given_strided_gradient(pred: Tensor, target: Tensor) -> Tensor:
        value = loss(pred, target)
        if value.requires_grad:
            value.register_hook(_strided)
        return value

    yield _Trial(run(), "", same, kind=Kind.UNREPEATABLE)
    # Five rows by five columns is where a wrong broadcast goes unnoticed, and three a wrong cross product.
    for rows in (5, 3, 1):
        yield _Trial(run(rows=rows), "depends on the other pairs in its batch", close)
    if probe.has_gradient:
        value, gradient = run(lambda p, t: loss(p, t) * p.new_tensor(_FACTORS))
        undone = Outcome(value / _FACTORS, None if gradient is None else gradient / _FACTORS[:, None])
        yield _Trial(undone, "is not in proportion to the gradient that backward is given", 1e-4)
    cure = "Allocate new buffers in each call, and keep what backward needs in ctx."
    yield _Trial(run(called_again), "is changed by a later call, as for the next feature level", close, cure)
    for function, what in (
        (lambda p, t: loss(_strided(p), _strided(t)), "the boxes are not contiguous"),
        (given_strided_gradient, "backward is given a gradient that is not contiguous, as by sum()"),
    ):
        with suppress(LossRaised):  # to refuse them is no wrong result
            yield _Trial(run(function), f"changes if {what}", close, "Call .contiguous() before the kernel.")
    many = batch.take(np.arange(_MANY) % _COUNT)
    value, gradient = evaluator(lambda p, t, _: loss(p, t), probe.device, probe.has_gradient, _MANY)(many)
    for start in range(0, _MANY, _COUNT):
        part = slice(start, start + _COUNT)
        what = f"changes in a batch of {_MANY:,}, within rows {start:,} to {part.stop - 1:,}"
        yield _Trial(Outcome(value[part], None if gradient is None else gradient[part]), what, close)


def check_purity(check: Check, probe: Probe, families: Batch) -> None:
    """Only on some of the `families` does a clamp in place change anything."""
    batch = Batch.of(*family("ordinary", _COUNT, probe.seed, probe.dtype))
    whole, check.pairs = implementation(probe.loss, probe.device, gradient=probe.has_gradient)(batch), _COUNT
    overwrites = (
        _overwriting(probe, families.take(families.family == x)) for x in dict.fromkeys(families.family)
    )
    differences = (_difference(batch, whole, trial) for trial in _trials(probe, batch))
    for failures in (overwrites, differences):
        check.failures += islice(filter(None, failures), 1)  # the first explains the rest
