"""The measurements of `speed` as tables."""

from itertools import groupby
from typing import Any

from rotbench.losses.names import loss_names
from rotbench.output import environment
from rotbench.output.tables import Block, Cell, Document, Mark, Name, Table
from rotbench.timing import saved
from rotbench.timing.cases import CALLS, Case
from rotbench.timing.graphs import COPY, KERNEL
from rotbench.timing.measure import RIVAL, SERIAL, Measurement
from rotbench.timing.ratios import CONFIDENCE, Ratio
from rotbench.timing.scenes import GEOMETRY
from rotbench.timing.workload import OURS

_NAMES = {
    "eager": "eager PyTorch",
    "compile": "torch.compile",
    "numpy": "NumPy, value only",
    "floor": "a loss that does nothing",
    "mmrotate": "MMRotate",
    "ultralytics": "Ultralytics",
    "jax": "JAX",
    "opencv": "OpenCV",
}


def provider_name(provider: str) -> str:
    return _NAMES.get(provider, provider.removeprefix(RIVAL))


def _scaled(number: float, units: tuple[str, ...], step: float = 1000) -> str:
    index = 0
    while number >= 999.5 and index + 1 < len(units):
        number, index = number / step, index + 1
    return f"{number:.3g}{units[index]}"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, (" µs", " ms", " s"))


def _size(count: int | None) -> str:
    return "" if count is None else _scaled(count / 1024, (" KiB", " MiB", " GiB"), 1024)


def factor(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 2 else 1 if ratio < 100 else 0}f}"


def comparison(speedup: Ratio) -> str:
    """Describe a ratio in words, as in "4.2× faster (4.0–4.4)"."""
    if speedup.includes(1):
        return "no clear difference"
    shown, word = (speedup, "faster") if speedup.estimate > 1 else (speedup.inverted(), "slower")
    return f"{factor(shown.estimate)}× {word} ({factor(shown.low)}–{factor(shown.high)})"


def _names(cases: list[Case]) -> dict[str, Name]:
    """Return the display name of each case, by its label."""
    losses = loss_names(case.shown for case in cases)
    return {
        case.label: Name(case.label, losses[case.shown].display + case.label.removeprefix(case.shown))
        for case in cases
    }


def _rows(found: Measurement, names: dict[str, Name]) -> list[list[Cell]]:
    case, timings = found.case, found.timings

    def figures(provider: str) -> list[Cell]:
        samples = timings[provider].samples
        rate = _scaled(case.items / samples.median, ("", "k", "M", "G"))
        return [
            duration(samples.median),
            f"{samples.spread / 2:.0%}",
            rate,
            _size(timings[provider].peak_bytes),
        ]

    head: list[Cell] = [names[case.label], f"{case.batch:,}"]
    if OURS not in timings:
        wrong = found.problem and not found.excused
        return [[*head, Mark("WRONG", "bad") if wrong else Mark("skipped", "quiet")]]
    rows = [[*head, *figures(OURS)]]
    if KERNEL in timings:
        share = timings[COPY].samples.median / timings[KERNEL].samples.median
        rows.append(["  its kernel alone", "", *figures(KERNEL), f"{share:.0%} of a copy's speed"])
    for provider in (*timings, *found.skipped):
        if provider in (OURS, SERIAL, KERNEL, COPY):
            continue
        text, differs = provider_name(provider), provider in timings and not timings[provider].agrees
        spellings = names.get(text, (text, text))
        name = Name(*(f"  vs {spelling} *" if differs else f"  vs {spelling}" for spelling in spellings))
        if provider in found.skipped:
            rows.append([name, "", Mark("skipped", "quiet")])
        else:
            ratio = comparison(found.speedup(provider))
            rows.append([name, "", *figures(provider), ratio])
    return rows


def _table(call: str, group: list[Measurement]) -> Table:
    work = GEOMETRY.get(call)
    columns = ["scene", "boxes"] if work else ["loss", "pairs"]
    columns += ["time", "±", f"{work.unit if work else 'pairs'}/s", "memory"]
    names = _names([found.case for found in group])
    rows = [row for found in group for row in _rows(found, names)]
    notes = {"Times are medians of one call, ± half the interquartile range.": None}
    if any(len(row) > len(columns) for row in rows):
        columns.append("rotloss is" if work else "the loss is")
        notes[
            f"A ratio is from paired rounds, with its {CONFIDENCE:.0%} confidence interval in brackets."
        ] = None
    notes |= dict.fromkeys(
        f"The baselines of {found.case.label} run {found.like}." for found in group if found.like
    )
    if any(not timing.agrees for found in group for timing in found.timings.values()):
        notes["* It gives a different result."] = None
    rows = [row + [""] * (len(columns) - len(row)) for row in rows]
    return Table(work.title if work else CALLS[call], columns, rows, " ".join(notes))


def _remarks(measurements: list[Measurement]) -> list[Cell]:
    """List the remarks. Each is given once, however many batch sizes it applies to."""
    remarks: list[Cell] = []
    for found in measurements:
        case = found.case
        for provider, why in found.skipped.items():
            what = case.name if provider == OURS else f"{provider_name(provider)} for {case.name}"
            remarks.append(Mark(f"Skipped {what}: {why}.", "quiet"))
        if found.problem:
            tone: Any = "quiet" if found.excused else "bad"
            remarks.append(Mark(f"Did not time {case.label}: {found.problem}.", tone))
        if found.unsteady:
            remarks.append(Mark(f"The gate will fail {case.label}: {found.unsteady}.", "bad"))
    if disturbed := sum(found.disturbed for found in measurements):
        warning = f"Other work held some of the cores during {disturbed} of {len(measurements)} cases,"
        remarks.append(Mark(f"{warning} which inflates times and ratios.", "bad"))
    return list(dict.fromkeys(remarks))


def document(measurements: list[Measurement], where: dict[str, Any]) -> Document:
    blocks: list[Block] = [f"{environment.headline(where)}; seed {where['seed']}"]
    blocks += [
        _table(call, list(group)) for call, group in groupby(measurements, lambda found: found.case.call)
    ]
    records = [row for found in measurements for row in saved.rows(found)]
    return Document("speed", blocks + _remarks(measurements), records, saved.layout(measurements, where))
