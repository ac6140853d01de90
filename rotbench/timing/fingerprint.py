"""Record a user's loss's results, which the gate compares with because the loss has no reference.

The allowed errors are recorded too, so that a later version cannot widen them by being noisy.
"""

import base64
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes import families
from rotbench.boxes.families import Boxes, Pairs
from rotbench.checks import rule
from rotbench.checks.consistency import scenario_pairs
from rotbench.checks.evaluate import Batch, Outcome
from rotbench.checks.findings import Kind, Quantity
from rotbench.checks.observing import Observed, observe, observe_afresh
from rotbench.checks.scenarios import SCENARIOS, Scenario
from rotbench.losses import process
from rotbench.losses.loss import Loss
from rotbench.timing.calls import TIMED, why_it_failed
from rotbench.timing.cases import MOST_ROWS
from rotbench.timing.precheck import TOLERANCE

_FAMILY = 64  # pairs of each family
_SCENARIO = 17  # pairs in each other scenario; a prime, for the same reason as `calls.DISTINCT`
_NUMBERS = 18  # in a saved row: two boxes, the value, its gradient, and the two errors allowed


class Recording(NamedTuple):
    scenario: Scenario
    pairs: Pairs
    outcome: Outcome  # for each of the pairs
    allowed: NDArray[np.float64]  # (N, 2): errors of value and gradient
    mean: float
    dead_rows_move: bool
    global_changes: list[str]


Fingerprint = list[Recording]


class Change(NamedTuple):
    reason: str
    only_values: bool = False  # which the user may have meant
    detail: str = ""


def _families(seed: int, targets: Boxes | None) -> dict[str, Pairs]:
    names = (*families.FAMILIES, *families.STRICT_FAMILIES)
    sets = {name: families.family(name, _FAMILY, seed, "float32") for name in names}
    sets["huge"] = Pairs(*(box * [100, 100, 100, 100, 1] for box in sets["ordinary"]))
    if targets is not None:
        for name in families.PLACEMENTS:
            sets[f"{name} --boxes"] = families.family(name, _FAMILY, seed, "float32", targets=targets)
    return {name: Pairs(*(box.astype("float32") for box in pairs)) for name, pairs in sets.items()}


def _other_calls(loss: Loss, seed: int, targets: Boxes | None) -> Iterator[tuple[Scenario, Pairs]]:
    """Yield the calls besides the timed one.

    Each family has its own call, because a loss may branch on the contents of a whole batch.
    """
    for name, pairs in _families(seed, targets).items():
        yield replace(SCENARIOS["gradient"], name=f'the "{name}" pairs', rows=_FAMILY), pairs
    pred, target = scenario_pairs(seed)
    for scenario in SCENARIOS.values():
        if scenario.applies(loss):
            count = min(scenario.live_count, _SCENARIO)
            yield scenario, Pairs(pred[:count], target[:count])


def _movement(loss: Loss, backend: str | None, scenario: Scenario, pairs: Pairs) -> NDArray[np.float64]:
    """Nudge the loss in float32 where the pairs lie, so that the result includes its own rounding errors."""
    count = len(pairs.pred)
    small = replace(scenario, rows=count) if scenario.live_count == scenario.rows else scenario

    def evaluate(batch: Batch) -> Outcome:
        rows = np.full((len(batch.pred), 6), np.nan)
        for start in range(0, len(rows), count):
            part = slice(start, start + count)
            with suppress(Exception):  # a nudge may leave the range that it accepts
                inputs = small.inputs(Pairs(*batch.take(part)[:2]), loss.device)
                value, gradient = observe(loss, small, inputs, backend).outcome(slice(count))
                rows[part, 0], rows[part, 1:] = value, 0 if gradient is None else gradient
        return Outcome(rows[:, 0], rows[:, 1:])

    return np.nan_to_num(rule.movement(evaluate, Batch.of(*pairs), TOLERANCE.nudge, centre=False))


def _record(
    loss: Loss, backend: str | None, scenario: Scenario, pairs: Pairs, typical: rule.Typical | None
) -> Recording:
    _, seen, changes = observe_afresh(loss, scenario, pairs, backend=backend)
    if seen.overwritten:
        raise ValueError(f"it overwrites its {' and '.join(seen.overwritten)}")
    batch, outcome = Batch.of(*pairs), seen.outcome(slice(len(pairs.pred)))
    floors = rule.Typical.of(outcome, batch)
    # A loss that is measured in pixels is as small as the boxes are.
    if typical and not (len(pairs.pred) and abs(pairs.target[:, 2:4]).max() < 1):
        floors = typical
    allowed = rule.allowances(outcome, batch, TOLERANCE, floors)
    if len(pairs.pred):
        with np.errstate(over="ignore"):
            allowed += 4 * _movement(loss, backend, scenario, pairs)
    return Recording(scenario, pairs, outcome, allowed, seen.reduced, seen.dead_rows_move, changes)


def record(
    loss: Loss,
    backend: str | None,
    timed: Scenario,
    pairs: Pairs,
    seed: int,
    targets: Boxes | None,
    all_scenarios: bool,
) -> Fingerprint:
    """Record the timed call, and perhaps every scenario. One in which the loss already raises is left out."""
    recordings = [_record(loss, backend, timed, pairs, None)]
    typical = rule.Typical.of(recordings[0].outcome, Batch.of(*pairs))
    for scenario, others in _other_calls(loss, seed, targets) if all_scenarios else ():
        with suppress(Exception):
            scenario = scenario if timed.gradient else scenario.without_gradient()
            recordings.append(_record(loss, backend, scenario, others, typical))
    loss.reset()
    return recordings


def _row_changes(then: Recording, seen: Observed) -> Iterator[Change]:
    count, batch, compared = len(then.allowed), Batch.of(*then.pairs), rule.finite(then.outcome)
    for start in range(0, len(seen.values), max(count, 1)):
        rows = np.arange(start, start + count)
        # The last repeat of the pairs may be cut short. The first one stands in for the rest of it.
        got = seen.outcome(np.where(rows < len(seen.values), rows, rows - start))
        broken = compared & ~rule.finite(got)
        moved = compared & (rule.errors(got, then.outcome, batch) > then.allowed)
        for failed, what in ((broken, "is no longer finite"), (moved, "has changed")):
            for column, row in np.argwhere(failed.T)[:1]:
                pair = batch.failure(row, Kind.CHANGES)
                was, now = (rule.written(np.asarray(x[column])[[row]]) for x in (then.outcome, got))
                yield Change(
                    f"its {Quantity(column)!s} {what} in {then.scenario.name}",
                    # Where some pairs already gave NaN, any rewrite changes which ones do.
                    failed is moved or not compared.all(),
                    f", at row {start + row:,}\n  pred    {pair.pred}\n  target  {pair.target}"
                    f"\n  was     {was}\n  now     {now}",
                )


def _changes(loss: Loss, backend: str | None, then: Recording) -> Iterator[Change]:
    name = then.scenario.name
    try:
        _, seen, changes = observe_afresh(loss, then.scenario, then.pairs, backend=backend)
    except Exception as error:
        yield Change(f"{why_it_failed(error)}, in {name}")
        return
    if seen.overwritten:
        yield Change(f"it overwrites its {' and '.join(seen.overwritten)}, in {name}")
    if new := [change for change in changes if change not in then.global_changes]:
        advice = "\n  Give it a torch.Generator of its own, and put back any setting that it changes."
        yield Change(f"it now changes {' and '.join(new)}, in {name}", detail=advice)
    yield from _row_changes(then, seen)
    if seen.dead_rows_move and not then.dead_rows_move:
        yield Change(f"rows of weight 0 now get a gradient, in {name}")
    allowed = then.allowed[:, 0].mean() if len(then.allowed) else 0
    if math.isfinite(then.mean) and not math.isfinite(seen.reduced):
        yield Change(f"its mean is no longer finite in {name}", not rule.finite(then.outcome).all())
    elif abs(seen.reduced - then.mean) > allowed + TOLERANCE.value * abs(then.mean):
        yield Change(f"its mean has changed in {name}", True, f", from {then.mean:.7g} to {seen.reduced:.7g}")


def compare(loss: Loss, backend: str | None, fingerprint: Fingerprint) -> Change | None:
    """Return the first change that nobody can have meant, or else the first change of values."""
    first = None
    for then in fingerprint:
        for change in _changes(loss, backend, then):
            if not change.only_values:
                return change
            first = first or change
    return first


def timed_pairs(fingerprint: Fingerprint) -> Pairs | None:
    return next((then.pairs for then in fingerprint if then.scenario.name == TIMED), None)


def packed_rows(pairs: Pairs, outcome: Outcome, allowed: NDArray[np.float64]) -> str:
    gradient = np.zeros(pairs.pred.shape) if outcome.gradient is None else outcome.gradient
    with np.errstate(over="ignore"):
        table = np.column_stack([*pairs, outcome.value, gradient, allowed]).astype("<f4")
    return base64.b64encode(table.tobytes()).decode()


def as_json(then: Recording) -> dict[str, Any]:
    return {
        "name": then.scenario.name,
        "call": then.scenario.key,
        "batch": then.scenario.rows,
        "mean": then.mean,
        "has_gradient": then.outcome.gradient is not None,
        "dead_rows_move": then.dead_rows_move,
        "moves_generator": process.GENERATORS in then.global_changes,
        "global_changes": then.global_changes,
        "rows": packed_rows(then.pairs, then.outcome, then.allowed),
    }


def from_json(entry: dict[str, Any]) -> Recording:
    rows = np.frombuffer(base64.b64decode(entry["rows"], validate=True), "<f4").reshape(-1, _NUMBERS)
    name, call, batch = str(entry["name"]), entry["call"], entry["batch"]
    if call not in SCENARIOS or type(batch) is not int or not 0 <= batch <= MOST_ROWS:
        raise ValueError(f"a fingerprint has a call {call!r} of {batch!r} pairs")
    scenario = replace(SCENARIOS[call], name=name, rows=batch, gradient=bool(entry["has_gradient"]))
    if not min(scenario.live_count, 1) <= len(rows) <= scenario.live_count:
        raise ValueError(f"a fingerprint has {len(rows)} rows for {name}")
    numbers = rows.astype(float)
    return Recording(
        scenario,
        Pairs(rows[:, :5], rows[:, 5:10]),
        Outcome(numbers[:, 10], numbers[:, 11:16] if scenario.gradient else None),
        numbers[:, 16:],
        float(entry["mean"]),
        bool(entry["dead_rows_move"]),
        [str(change) for change in entry["global_changes"]],
    )
