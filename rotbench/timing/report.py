"""The measurements of `speed` as tables."""

from itertools import groupby
from typing import Any

from rotbench.output import environment
from rotbench.output.tables import Cell, Document, Mark, Table
from rotbench.timing import saved
from rotbench.timing.cases import CALLS, GEOMETRY
from rotbench.timing.graphs import COPY, KERNEL
from rotbench.timing.measure import SERIAL, Measurement
from rotbench.timing.workloads import OURS

_TITLES = CALLS | {call: work.title for call, work in GEOMETRY.items()}
_NOTES = {
    "eager": "Eager: the reference in PyTorch.",
    "numpy": "NumPy: the reference in float64, value only.",
    "compile": "Compile: eager under torch.compile.",
    "floor": "Floor: an autograd.Function that moves the same bytes and computes nothing.",
    KERNEL: "Kernel: alone, in a CUDA graph. Of copy: its share of a device copy's bandwidth.",
}


def _scaled(number: float, units: tuple[str, ...], step: float = 1000) -> str:
    index = 0
    while number >= 999.5 and index + 1 < len(units):
        number, index = number / step, index + 1
    return f"{number:.3g}{units[index]}"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, (" µs", " ms", " s"))


def _size(count: int | None) -> str:
    return "" if count is None else _scaled(count / 1024, (" KiB", " MiB", " GiB"), 1024)


def _ratio(found: Measurement, name: str) -> Cell:
    if name in found.skipped:
        return Mark("skipped", "quiet")
    if name not in found.timings:
        return ""
    ratio = found.speedup(name)
    digits = 2 if ratio < 1 else 1 if ratio < 100 else 0
    figure = "<0.01" if ratio < 0.01 else f"{ratio:.{digits}f}"
    return f"{figure}×{'' if found.timings[name].agrees else '*'}"


def _table(call: str, group: list[Measurement]) -> Table:
    names = dict.fromkeys(name for found in group for name in (*found.timings, *found.skipped))
    baselines = sorted(
        names.keys() - {OURS, SERIAL, KERNEL, COPY}, key=lambda name: (name == "floor", name != "eager", name)
    )
    columns = [
        "loss" if call in CALLS else "boxes",
        "batch",
        "time",
        "±",
        f"{GEOMETRY[call].unit}/s" if call in GEOMETRY else "pairs/s",
        "memory",
    ]
    columns += [
        *baselines,
        *["eager memory"] * ("eager" in names),
        *["kernel", "of copy"] * (KERNEL in names),
    ]
    rows = []
    for found in group:
        case, timings = found.case, found.timings
        row: list[Cell] = [case.loss + (f" {case.tsize}²" if case.tsize else ""), f"{case.batch:,}"]
        if OURS in timings:
            samples = timings[OURS].samples
            row += [
                duration(samples.median),
                f"{samples.spread:.0%}",
                _scaled(case.items / samples.median, ("", "k", "M", "G")),
            ]
            row += [_size(timings[OURS].peak_bytes), *(_ratio(found, name) for name in baselines)]
            row += [_size(timings["eager"].peak_bytes) if "eager" in timings else ""] * ("eager" in names)
            if KERNEL in timings:
                kernel = timings[KERNEL].samples.median
                row += [duration(kernel), f"{timings[COPY].samples.median / kernel:.0%}"]
        else:
            row.append(Mark("WRONG", "bad") if found.problem else Mark("skipped", "quiet"))
        rows.append(row + [""] * (len(columns) - len(row)))
    notes = [
        "Time: the median of a whole call; ±: its interquartile range. "
        "A ratio is that baseline's time over this one."
    ]
    notes += [note for name, note in _NOTES.items() if name in names]
    notes += ["*: its result is not the same."] * any(
        not t.agrees for found in group for t in found.timings.values()
    )
    return Table(_TITLES[call][0].upper() + _TITLES[call][1:], columns, rows, " ".join(notes))


def document(measurements: list[Measurement], where: dict[str, Any]) -> Document:
    blocks: list[Table | Cell] = [f"{environment.headline(where)}; seed {where['seed']}"]
    blocks += [
        _table(call, list(group)) for call, group in groupby(measurements, lambda found: found.case.call)
    ]
    for found in measurements:
        blocks += [
            Mark(f"Skipped {name} for {found.case.name}: {why}.", "quiet")
            for name, why in found.skipped.items()
        ]
    blocks += [
        Mark(f"Not timed, {found.case.name}: {found.problem}.", "bad")
        for found in measurements
        if found.problem
    ]
    if disturbed := sum(found.disturbed for found in measurements):
        warning = f"Other work held some of the cores during {disturbed} of {len(measurements)} cases,"
        blocks.append(Mark(f"{warning} which inflates times and ratios.", "bad"))
    records = [row for found in measurements for row in saved.rows(found)]
    return Document("speed", blocks, records, saved.layout(measurements, where))
