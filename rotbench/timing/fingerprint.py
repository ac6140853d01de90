"""What a user's loss gave when a baseline was made. It has no reference, so the gate holds it to this.

The errors that are allowed are measured then too, so a later version cannot excuse itself by being noisy.
"""

import base64
import math
import random
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rotbench.boxes import families
from rotbench.boxes.families import Boxes, Pairs
from rotbench.checks import rule
from rotbench.checks.evaluate import Batch, Outcome
from rotbench.checks.findings import Kind, Quantity
from rotbench.timing import memory
from rotbench.timing.calls import Caller, Observed, why_it_failed
from rotbench.timing.cases import CALLS, MOST_ROWS, Case
from rotbench.timing.inputs import live_count, make_inputs
from rotbench.timing.precheck import TOLERANCE

TIMED = "the timed call"
_FAMILY = 64  # pairs of each
_LARGE = 8200  # rows: past the usual sizes of a block or a chunk
_OTHER_CALLS = ("float64", "padded", "twice", "own reduction")
_NUMBERS = 18  # in a saved row: two boxes, the value, its gradient, and the two errors allowed


def _generators(device: str) -> list[Any]:
    """The states of the global random generators."""
    states = [torch.get_rng_state(), *([] if device == "cpu" else [torch.cuda.get_rng_state(device)])]
    _, key, *place = np.random.get_state()
    return [random.getstate(), np.asarray(key).tobytes(), place, *(x.numpy().tobytes() for x in states)]


class Probe(NamedTuple):
    """One call to the loss."""

    name: str
    call: str
    batch: int
    pairs: Pairs

    def run(self, caller: Caller, device: str) -> Observed:
        caller = caller._replace(own_reduction=self.call == "own reduction")
        inputs = partial(
            make_inputs, "forward" if caller.own_reduction else self.call, self.batch, device=device
        )
        swapped = Pairs(self.pairs.target, self.pairs.pred)
        return caller.observe(inputs(self.pairs), inputs(swapped) if self.call == "twice" else None)

    def moves_generator(self, caller: Caller, device: str) -> bool:
        """Ask after `run`, since compiling may draw numbers."""
        # A generator that is still where the last call's seed left it would not show the next.
        random.random(), np.random.random(), torch.rand(1), torch.rand(1, device=device)
        before = _generators(device)
        self.run(caller, device)
        return _generators(device) != before


class Recording(NamedTuple):
    probe: Probe
    outcome: Outcome  # for each of the probe's pairs
    allowed: NDArray[np.float64]  # (N, 2): errors of value and gradient
    mean: float = math.nan
    dead_rows_move: bool = False
    moves_generator: bool = True  # a baseline that does not say cannot show that it is new


Fingerprint = list[Recording]


class Change(NamedTuple):
    reason: str
    only_values: bool  # which the user may have meant


def _probes(case: Case, timed: Pairs, seed: int, targets: Boxes | None, large: bool) -> Iterator[Probe]:
    """Each family is a call of its own, since a loss may branch on what a whole batch holds."""
    yield Probe(TIMED, case.call, case.batch, timed)
    call = "forward" if case.call == "forward" else "gradient"
    sets = {name: families.family(name, _FAMILY, seed, "float32") for name in families.FAMILIES}
    rng, ordinary = families.generator(seed, "gate"), sets["ordinary"]
    sets["huge"] = Pairs(*(box * [100, 100, 100, 100, 1] for box in ordinary))
    sets["badly predicted"] = Pairs(families.jittered(rng, ordinary.target, 3), ordinary.target)
    sets["badly predicted"].pred[:, 4] = rng.uniform(-math.pi, math.pi, _FAMILY)
    sets["nearly right"] = Pairs(families.jittered(rng, ordinary.target, 0.01), ordinary.target)
    if targets is not None:
        for name in families.PLACEMENTS:
            sets[f"{name} --boxes"] = families.family(name, _FAMILY, seed, "float32", targets=targets)
    for name, pairs in sets.items():
        yield Probe(f'the "{name}" pairs', call, _FAMILY, Pairs(*(box.astype("float32") for box in pairs)))

    def first(count: int) -> Pairs:
        return Pairs(ordinary.pred[:count], ordinary.target[:count])

    for batch in range(6):  # where the rows are as many as some columns, a wrong axis goes unnoticed
        yield Probe(f"a batch of {batch}", call, batch, first(batch))
    yield Probe("a call that leaves the reduction to the loss", "own reduction", 4, first(4))
    if large:
        yield Probe(f"a batch of {_LARGE:,}", call, _LARGE, first(61))
    if call == "gradient":
        yield Probe("the first of two calls before one backward", "twice", 16, first(16))
        yield Probe("a call with no gradient", "forward", 16, first(16))
        yield Probe("float64 boxes", "float64", 16, first(16))
        yield Probe("columns of wider tensors", "strided", 16, first(16))
        yield Probe("a weighted call", "weighted", 16, first(16))
        yield Probe("a call with empty boxes in rows of weight 0", "sparse", 2000, first(2))
        yield Probe("a call with NaN in rows of weight 0", "padded", 2000, first(2))


def _movement(probe: Probe, caller: Caller, device: str) -> NDArray[np.float64]:
    """Of the loss in float32 where the pairs lie, so that it includes the loss's own rounding errors."""
    count = len(probe.pairs.pred)
    small = probe._replace(batch=count) if live_count(probe.call, count) == count else probe

    def evaluate(batch: Batch) -> Outcome:
        rows = np.full((len(batch.pred), 6), np.nan)
        for start in range(0, len(rows), count):
            part = slice(start, start + count)
            with suppress(Exception):  # a nudge may leave the range that it accepts
                seen = small._replace(pairs=Pairs(*batch.take(part)[:2])).run(caller, device)
                value, gradient = seen.outcome(slice(count))
                rows[part, 0], rows[part, 1:] = value, 0 if gradient is None else gradient
        return Outcome(rows[:, 0], rows[:, 1:])

    return np.nan_to_num(rule.movement(evaluate, Batch.of(*probe.pairs), TOLERANCE.nudge, centre=False))


def record(
    caller: Caller, case: Case, timed: Pairs, device: str, seed: int, targets: Boxes | None
) -> Fingerprint:
    """A probe on which the loss already fails is left out."""
    recordings, typical = [], None
    work = caller.work(make_inputs(case.call, case.batch, timed, device))
    needs = memory.peak_bytes(work, device) * _LARGE / live_count(case.call, case.batch)
    large = live_count(case.call, case.batch) < _LARGE and needs < memory.budget(device) / 2
    for probe in _probes(case, timed, seed, targets, large):
        try:
            seen, draws = probe.run(caller, device), probe.moves_generator(caller, device)
        except Exception:
            if probe.name == TIMED:
                raise
            continue
        batch, outcome = Batch.of(*probe.pairs), seen.outcome(slice(len(probe.pairs.pred)))
        typical = typical or rule.Typical.of(outcome, batch)
        # A loss that is measured in pixels is as small as the boxes are.
        floors = rule.Typical.of(outcome, batch) if "tiny" in probe.name else typical
        allowed = rule.allowances(outcome, batch, TOLERANCE, floors)
        if probe.batch:
            with np.errstate(over="ignore"):
                allowed += 4 * _movement(probe, caller, device)
        recordings.append(Recording(probe, outcome, allowed, seen.mean, seen.dead_rows_move, draws))
    return recordings


def _changes(then: Recording, seen: Observed) -> Iterator[Change]:
    probe, count = then.probe, len(then.allowed)
    batch, compared = Batch.of(*probe.pairs), rule.finite(then.outcome)

    def change(row: int, column: int, got: Outcome, what: str, start: int) -> str:
        pair = batch.failure(row, Kind.WRONG)
        was, now = (rule.written(np.asarray(x[column])[[row]]) for x in (then.outcome, got))
        return (
            f"its {Quantity(column)!s} {what} in {probe.name}, at row {start + row:,}"
            f"\n  pred    {pair.pred}\n  target  {pair.target}\n  was     {was}\n  now     {now}"
        )

    for start in range(0, len(seen.values), max(count, 1)):
        rows = np.arange(start, start + count)
        # The last repeat of the pairs may be cut short. The first one stands in for the rest of it.
        got = seen.outcome(np.where(rows < len(seen.values), rows, rows - start))
        broken = compared & ~rule.finite(got)
        moved = compared & (rule.errors(got, then.outcome, batch) > then.allowed)
        for failed, what in ((broken, "is no longer finite"), (moved, "has changed")):
            for column, row in np.argwhere(failed.T)[:1]:
                # Where some pairs already gave NaN, any rewrite changes which ones do.
                yield Change(change(row, column, got, what, start), failed is moved or not compared.all())
    if seen.dead_rows_move and not then.dead_rows_move:
        yield Change(f"rows of weight 0 now get a gradient, in {probe.name}", False)
    if math.isfinite(then.mean) and not math.isfinite(seen.mean):
        yield Change(f"its mean is no longer finite in {probe.name}", not compared.all())
    elif count and abs(seen.mean - then.mean) > then.allowed[:, 0].mean() + TOLERANCE.value * abs(then.mean):
        yield Change(f"its mean has changed in {probe.name}, from {then.mean:.7g} to {seen.mean:.7g}", True)


def compare(caller: Caller, fingerprint: Fingerprint, device: str) -> Change | None:
    """The first change that nobody can have meant, or else the first change of values."""
    first = None
    for then in fingerprint:
        try:
            seen = then.probe.run(caller, device)
            if not then.moves_generator and then.probe.moves_generator(caller, device):
                what = f"it now reseeds or draws from a global random generator, in {then.probe.name}"
                return Change(f"{what}\n  Give it a generator of its own, such as a torch.Generator.", False)
        except Exception as error:
            return Change(f"{why_it_failed(error)}, in {then.probe.name}", False)
        for change in _changes(then, seen):
            if not change.only_values:
                return change
            first = first or change
    return first


def as_json(fingerprint: Fingerprint) -> list[dict[str, Any]]:
    entries = []
    for probe, (value, gradient), allowed, mean, moves, draws in fingerprint:
        absent = np.zeros((len(value), 5))
        table = np.column_stack([*probe.pairs, value, absent if gradient is None else gradient, allowed])
        with np.errstate(over="ignore"):
            rows = base64.b64encode(table.astype("<f4").tobytes()).decode()
        entry = {"name": probe.name, "call": probe.call, "batch": probe.batch, "mean": mean}
        entry |= {"has_gradient": gradient is not None, "dead_rows_move": moves, "moves_generator": draws}
        entries.append(entry | {"rows": rows})
    return entries


def _recording(entry: dict[str, Any]) -> Recording:
    rows = np.frombuffer(base64.b64decode(entry["rows"], validate=True), "<f4").reshape(-1, _NUMBERS)
    name, call, batch = str(entry["name"]), entry["call"], entry["batch"]
    if call not in (*CALLS, *_OTHER_CALLS) or type(batch) is not int or batch > MOST_ROWS:
        raise ValueError(f"a fingerprint has a call {call!r} of {batch!r} pairs")
    if not min(batch, 1) <= len(rows) <= live_count(call, batch):
        raise ValueError(f"a fingerprint has {len(rows)} rows for {name}")
    numbers = rows.astype(float)
    outcome = Outcome(numbers[:, 10], numbers[:, 11:16] if entry["has_gradient"] else None)
    probe = Probe(name, call, batch, Pairs(rows[:, :5], rows[:, 5:10]))
    moves = bool(entry["dead_rows_move"]), bool(entry.get("moves_generator", True))
    return Recording(probe, outcome, numbers[:, 16:], float(entry["mean"]), *moves)


def _from_first_release(saved: dict[str, Any]) -> Recording:
    """Version 0.1.0 saved up to 16 ordinary pairs as lists, with no allowed errors."""
    count = len(saved["value"])
    arrays = {name: np.array(saved[name], float) for name in {"pred", "target", "value", *saved}}
    for name, numbers in arrays.items():
        if numbers.shape != ((count,) if name == "value" else (count, 5)):
            raise ValueError(f"a fingerprint's {name} has the wrong shape")
    pairs = Pairs(arrays["pred"].astype("float32"), arrays["target"].astype("float32"))
    batch, outcome = Batch.of(*pairs), Outcome(arrays["value"], arrays.get("gradient"))
    probe = Probe(
        f"the {count} recorded pairs", "gradient" if "gradient" in saved else "forward", count, pairs
    )
    return Recording(
        probe, outcome, rule.allowances(outcome, batch, TOLERANCE, rule.Typical.of(outcome, batch))
    )


def from_json(saved: Any) -> Fingerprint:
    return [_from_first_release(saved)] if isinstance(saved, dict) else list(map(_recording, saved or ()))
