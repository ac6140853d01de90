"""The answer in a few sentences. Every name and number in them comes from the measurements."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from rotbench.comparison.table import Json, Row
from rotbench.losses.names import loss_names
from rotbench.output.tables import Name, wrapped
from rotbench.output.wording import counted
from rotbench.timing.report import duration

FITS = 0.9  # a loss whose weighted IoU stays below this does not do its job, however smooth it is
TIE = 0.01  # IoUs reached that are this close count as equal
Namer = Callable[[str], str]


@dataclass(frozen=True)
class Evidence:
    rows: list[Row]
    failing: Collection[str]
    own: Collection[str]  # the user's losses
    call_seconds: dict[str, dict[int, float]]  # by loss and batch
    disturbed: bool  # other work ran during the timings
    leaders: Json | None  # the two best losses of a `train` folder, as its JSON compares them


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _jumps(row: Row) -> bool:
    return False in (row.continuous, row.smooth)


def _reached(row: Row) -> str:
    return f"{row.weighted_iou:.3f} at learning rate {row.weighted_lr:g}"


def _measured(rows: list[Row]) -> list[Row]:
    return [row for row in rows if None not in (row.weighted_iou, row.spread)]


def _shortlist(rows: list[Row]) -> tuple[list[Row], list[str]]:
    """Return the losses to choose among, and the conditions that excluded others.

    A condition that would exclude every loss is skipped.
    """
    wishes: dict[str, Callable[[Row], bool]] = {
        f"reach a weighted IoU of {FITS}": lambda row: (row.weighted_iou or 0) >= FITS,
        "have no jump": lambda row: not _jumps(row),
    }
    left, conditions = _measured(rows), []
    for words, holds in wishes.items():
        if 0 < len(kept := list(filter(holds, left))) < len(left):
            left = kept
            conditions.append(words)
    return left, conditions


def _finalists(shortlist: list[Row]) -> list[Row]:
    """Return the losses that reach the best IoU, starting with the one that follows IoU most closely."""
    best = max((row.weighted_iou or 0 for row in shortlist), default=0)
    tied = [row for row in shortlist if (row.weighted_iou or 0) >= best - TIE]
    return sorted(tied, key=lambda row: row.spread or 0)


def _training(leaders: Json | None, name: Namer) -> str:
    if not leaders:
        return ""
    lead = leaders["map50_95"]
    if lead["margin"] is None:
        doubt = "With one seed, that may be chance."
    else:
        meaning = "so that may be chance" if lead["verdict"] == "unclear" else "so the lead is clear"
        doubt = f"The 95% confidence interval is ± {lead['margin']:.1f}, {meaning}."
    return (
        f"In training, {name(leaders['better'])} scored best, {lead['gain']:.1f} points of mAP50:95 above "
        f"{name(leaders['worse'])}. {doubt}"
    )


def _choice(evidence: Evidence, name: Namer, opening: str) -> str:
    if len(evidence.rows) < 2:
        return f"{name(evidence.rows[0].loss)} is the only loss here. To compare it, add another --loss."
    shortlist, conditions = _shortlist([row for row in evidence.rows if row.loss not in evidence.failing])
    if not (tied := _finalists(shortlist)):
        return "No loss can be recommended: each has a failure, or could not be measured."
    first, conditions = tied[0], (["pass their checks"] if evidence.failing else []) + conditions
    among = f"Of the losses that {_listed(conditions)}," if conditions else "Of these losses,"
    if conditions and len(shortlist) == 1:
        why = (
            f"{among} it is the only one. By gradient descent it reaches a weighted IoU of {_reached(first)}."
        )
    elif len(tied) > 1:
        why = (
            f"{among} it ties with {_listed([name(row.loss) for row in tied[1:]])} for the highest "
            f"weighted IoU after gradient descent ({_reached(first)}; within {TIE} is a tie), "
            "and follows IoU more closely."
        )
    else:
        why = f"{among} it reaches the highest weighted IoU after gradient descent, {_reached(first)}."
    return f"{opening.format(name(first.loss))} {why}"


def _standings(evidence: Evidence, name: Namer) -> Iterator[str]:
    """Describe how each of the user's losses ranks. Figures that look equal in the table share a rank."""
    known = _measured(evidence.rows)
    ious = [round(row.weighted_iou or 0, 3) for row in known]
    spreads = [round(row.spread or 0, 3) for row in known]
    for row, iou, spread in zip(known, ious, spreads, strict=True):
        if row.loss in evidence.own and len(known) > 1:
            by_iou, by_spread = 1 + sum(x > iou for x in ious), 1 + sum(x < spread for x in spreads)
            yield (
                f"Your loss {name(row.loss)} ranks {by_iou} of {len(known)} by weighted IoU "
                f"({_reached(row)}), and {by_spread} of {len(known)} by closeness to IoU "
                f"(error {spread:.3f})."
            )


def _findings(evidence: Evidence, name: Namer) -> Iterator[str]:
    rows = evidence.rows
    if evidence.failing:
        failing = _listed([name(row.loss) for row in rows if row.loss in evidence.failing])
        best = _finalists(_shortlist(rows)[0])[:1] if len(rows) > 1 else []
        but = "".join(
            f" Otherwise {name(row.loss)} would be the choice."
            for row in best
            if row.loss in evidence.failing
        )
        yield f"Failing: {failing}. See the failures below.{but}"
    weaknesses: dict[str, Callable[[Row], bool]] = {
        "Jump at an angle boundary": _jumps,
        "Blind to a square's angle": lambda row: row.squares is False,
        "No pull on disjoint boxes": lambda row: row.pulls is False,
    }
    for words, holds in weaknesses.items():
        if weak := [name(row.loss) for row in rows if holds(row)]:
            yield f"{words}: {_listed(weak)}."
    if len(close := [row for row in rows if row.spread is not None]) > 1:
        first, second = (f"{name(row.loss)} (error {row.spread:.3f})" for row in close[:2])
        yield f"Closest to IoU: {first}, then {second}."
    times = evidence.call_seconds
    if len(times) > 1 and (shared := set.intersection(*map(set, times.values()))):
        batch = min(shared)
        fastest, *_, slowest = sorted(times, key=lambda loss: times[loss][batch])
        least, most = (f"{duration(times[loss][batch])} for {name(loss)}" for loss in (fastest, slowest))
        doubt = " The machine was busy, so the times are rough." if evidence.disturbed else ""
        yield f"Time on {counted(batch, 'pair')}: from {least} to {most}.{doubt}"


def _sentences(evidence: Evidence, name: Namer) -> Iterator[str]:
    if training := _training(evidence.leaders, name):
        yield training
    opening = "Apart from training, the measurements favour {}." if training else "Try {} first."
    yield _choice(evidence, name, opening)
    yield from _standings(evidence, name)
    yield from _findings(evidence, name)
    yield (
        "The table below measures the losses on boxes alone, and may rank them otherwise than a detector "
        + (
            "does. Where the two disagree, trust the training."
            if training
            else "would. To test that, train with several losses, and name the folder with --train."
        )
    )


def summary(evidence: Evidence) -> list[Name]:
    trained = [evidence.leaders[place] for place in ("better", "worse")] if evidence.leaders else []
    names = loss_names([*(row.loss for row in evidence.rows), *trained])
    as_typed, for_print = (_sentences(evidence, name) for name in (str, lambda loss: names[loss].display))
    return [Name(wrapped(text), display) for text, display in zip(as_typed, for_print, strict=True)]
