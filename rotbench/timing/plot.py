"""The measurements of `speed`, as throughput against batch size and against tsize."""

from collections import defaultdict
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rotbench.losses.plot import Style, labelled_styles
from rotbench.output import canvas
from rotbench.timing.cases import Case
from rotbench.timing.measure import Measurement
from rotbench.timing.workload import OURS

_PROVIDERS = (OURS, "eager")
_MARKERS = "os^Dv<>PX*"
Line = tuple[str, str]  # a loss and a call
Lines = dict[Line, list[tuple[int, float]]]


def _styles(cases: list[Case]) -> dict[Line, Style]:
    """Give each loss its usual line, and each call its own marker."""
    looks = labelled_styles(case.shown for case in cases)
    markers = dict(zip(dict.fromkeys(case.call for case in cases), cycle(_MARKERS), strict=False))
    return {
        (loss, call): look
        | {
            "label": look["label"] + (f", {call}" if call != "gradient" else ""),
            "marker": marker,
            "markersize": 4,
        }
        for loss, look in looks.items()
        for call, marker in markers.items()
    }


def _lines(measurements: list[Measurement], provider: str, along: str) -> Lines:
    lines: Lines = defaultdict(list)
    for found in measurements:
        if provider in found.timings:
            rate = found.case.items / found.timings[provider].samples.median
            lines[found.case.shown, found.case.call].append((getattr(found.case, along), rate))
    return lines


def _plot(axes: Axes, lines: Lines, style_of: dict[Line, Style]) -> None:
    for line, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), **style_of[line])
    axes.set(xscale="log", yscale="log")
    ticks = sorted({x for points in lines.values() for x, _ in points})
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)


def _views(timed: list[Measurement]) -> list[tuple[str, str, list[Measurement]]]:
    """Return the rows of panels: what varies along each, what is fixed, and its measurements."""
    grids = [found for found in timed if found.case.tsize]
    tsizes = {found.case.tsize or 0 for found in grids}
    usual = min(tsizes, key=lambda tsize: abs(tsize - 50), default=None)
    views = [
        ("batch", f"tsize {usual}" if usual else "", [f for f in timed if f.case.tsize in (None, usual)])
    ]
    if len(tsizes) > 1:
        batch = min((found.case.batch for found in grids), key=lambda batch: abs(batch - 2048))
        views.append(("tsize", f"{batch:,} pairs", [found for found in grids if found.case.batch == batch]))
    return views


def draw(measurements: list[Measurement], heading: str) -> Figure:
    """Plot the losses beside eager PyTorch, on one scale.

    A second row appears if several tsizes were timed.
    """
    timed = [found for found in measurements if found.timings]
    views = _views(timed)
    providers = [name for name in _PROVIDERS if name == OURS or any(name in found.timings for found in timed)]
    figure, panels = canvas.new_figure(len(views), len(providers), (9 / len(providers), 3.6), sharey="row")
    style_of = _styles([found.case for found in timed])
    for row, (along, condition, shown) in enumerate(views):
        for column, provider in enumerate(providers):
            axes = panels[row * len(providers) + column]
            if lines := _lines(shown, provider, along):
                _plot(axes, lines, style_of)
            title = ", ".join(filter(None, ["eager PyTorch" if column else "as called", condition]))
            axes.set(title=title, xlabel="pairs in a call" if along == "batch" else "tsize")
            axes.set_ylabel("" if column else "pairs per second")
    figure.suptitle(heading, fontsize=8)
    canvas.add_legend(figure)
    return figure
