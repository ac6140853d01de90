"""The table of "Choosing a loss", from the JSON of `verify`, `fit` and `speed`, fresh or saved."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from rotbench.losses.names import loss_names
from rotbench.migration import migrate_fit
from rotbench.output.tables import Cell, Mark, Score, Table
from rotbench.timing.workload import OURS

Json = dict[str, Any]

# Each column after the loss's name, in lines that fit a terminal, and what it means.
_COLUMNS = {
    "jump at\nan angle\nboundary": "whether the loss jumps, and by how much, when a box turns past the end "
    'of its angle range. "gradient" means that only the gradient jumps.',
    "angle\ngradient\nfor squares": "whether the loss turns a square towards its target.",
    "gradient\nwhen\ndisjoint": "whether it moves a box towards a target that the box does not touch.",
    "rank\ncorrelation\nwith\n1 − IoU": "1 if the loss puts pairs in the same order as 1 − IoU does.",
    "error of\nestimated\nIoU": "the typical error when 1 − IoU is estimated from the loss. 0 is best, and "
    "the table is sorted by it.",
    "IoU\nreached,\nordinary\nboxes": "the mean IoU after gradient descent from upright anchors, at the "
    "best learning rate (in parentheses).",
    "IoU\nreached,\nweighted": "the same over ordinary boxes, squares, thin boxes and boxes at an angle "
    "boundary, each weighted by how often it occurs in the labels.",
    "time\nper pair": "for value and gradient, in the largest batch in which every loss was timed.",
}
_MISSING = Mark("n/a", "quiet")


class Row(NamedTuple):
    """One loss's row of the table. A figure that could not be measured is None."""

    loss: str
    continuous: bool | None
    jump: float | None
    smooth: bool | None
    squares: bool | None
    pulls: bool | None
    rank_correlation: float | None
    spread: float | None
    ordinary_iou: float | None
    overall_iou: float | None
    seconds_per_pair: float | None
    weighted_iou: float | None = None
    ordinary_lr: float | None = None  # this and the next two are the learning rates of the three IoUs
    overall_lr: float | None = None
    weighted_lr: float | None = None
    batch: int | None = None  # the batch size of the timing, which is the same in every row


def _number(value: float | str | None) -> float | None:
    """Read a figure from JSON, in which NaN is written as text."""
    return None if value is None or math.isnan(float(value)) else float(value)


def call_seconds(speed: Json) -> dict[str, dict[int, float]]:
    """Return the time of one call, by loss and batch size."""
    times: dict[str, dict[int, float]] = {}
    for found in (entry["extra_info"] for entry in speed["benchmarks"]):
        if found["provider"] == OURS:
            label = found.get("display_name") or found["loss"]
            times.setdefault(label, {})[found["batch"]] = found["median_seconds"]
    return times


def rows(losses: Iterable[str], verify: Json, fit: Json, speed: Json) -> list[Row]:
    """Return a row for each loss, starting with the one that follows IoU most closely."""
    behaviour = {found["loss"]: found for found in verify["behaviour"]}
    migrate_fit(fit)
    fitted = {found["loss"]: found for found in fit["losses"]}
    times = call_seconds(speed)
    batch = max(set.intersection(*map(set, times.values())), default=None) if times else None

    def row(loss: str) -> Row:
        traits, figures = (behaviour.get(loss, {}).get(part, {}) for part in ("traits", "figures"))
        numbers: Json = {name: _number(figures.get(name)) for name in ("jump", "rank_correlation", "spread")}
        entry = fitted.get(loss, {})
        for case in ("ordinary", "overall", "weighted"):
            reached = entry.get(case) or entry.get("cases", {}).get(case, {})
            numbers |= {f"{case}_iou": reached.get("mean_iou"), f"{case}_lr": reached.get("mean_iou_lr")}
        return Row(
            loss,
            **{name: traits.get(name) for name in ("continuous", "smooth", "squares", "pulls")},
            **numbers,
            seconds_per_pair=times[loss][batch] / batch if batch and loss in times else None,
            batch=batch,
        )

    return sorted(map(row, losses), key=lambda row: math.inf if row.spread is None else row.spread)


def _jump(row: Row) -> Cell:
    if row.continuous is None:
        return _MISSING
    if not row.continuous:
        return f"yes ({row.jump:{'.1f' if row.jump and 0.1 <= row.jump < 1e4 else '.1g'}})"
    return "gradient" if row.smooth is False else "no"


def _score(number: float | None, sign: int = 1, lr: float | None = None) -> Cell:
    """Make a cell for a figure. `sign` is -1 if a smaller number is better."""
    if number is None:
        return _MISSING
    return Score(f"{number:.3f}", sign * round(number, 3), "" if lr is None else f"{lr:g}")


def _cells(row: Row) -> list[Cell]:
    traits = [_MISSING if holds is None else "yes" if holds else "no" for holds in (row.squares, row.pulls)]
    time = row.seconds_per_pair
    return [
        _jump(row),
        *traits,
        _score(row.rank_correlation),
        _score(row.spread, sign=-1),
        _score(row.ordinary_iou, lr=row.ordinary_lr),
        _score(row.weighted_iou, lr=row.weighted_lr),
        _MISSING if time is None else f"{1e9 * time:,.{0 if time > 1e-7 else 1}f} ns",
    ]


def table(found: list[Row], failing: Collection[str] = ()) -> Table:
    """Build the table. It has a column of verdicts if any loss is failing."""
    names = loss_names(row.loss for row in found)
    columns = {"checks": "FAIL if a check failed or a step could not finish."} if failing else {}
    columns |= _COLUMNS
    if batch := next((row.batch for row in found if row.batch), None):
        columns[list(columns)[-1]] = f"for value and gradient, in a batch of {batch:,}."
    body: list[list[Cell]] = []
    for row in found:
        verdict = Mark("FAIL", "bad") if row.loss in failing else Mark("pass", "good")
        body.append([names[row.loss], *([verdict] if failing else []), *_cells(row)])
    note = "\n".join(f"{' '.join(column.split())}: {meaning}" for column, meaning in columns.items())
    return Table("The losses side by side", ["loss", *columns], body, note, labels=4 + bool(failing))
