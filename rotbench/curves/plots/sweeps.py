"""Loss against one error at a time, beside 1 − IoU."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from rotbench.boxes.families import Boxes
from rotbench.curves.measure import Curves
from rotbench.curves.pairs import Series
from rotbench.losses.plot import Style, compare


def _panel(axes: Axes, series: Series, curves: dict[str, Curves], lines: dict[str, Style], raw: bool) -> None:
    ideal, rows = 1 - series.iou, 0
    axes.plot(series.x, ideal, color="0.82", linewidth=6, label="1 − IoU")
    for loss, line in lines.items():
        values = curves[loss].values[series.name]
        fine = np.isfinite(values)
        peak = abs(values[fine]).max(initial=0)
        # A loss that is 0 but for rounding must not be blown up into a curve.
        scale = 1 if raw or peak < 1e-12 else ideal.max() / peak
        axes.plot(series.x, np.where(fine, values, np.nan) * scale, **line)
        if not fine.all():  # a sparse row of crosses above the curves, which cannot pass for a plateau
            firsts = np.unique(np.flatnonzero(~fine) // 12, return_index=True)[1]
            gaps, rows = series.x[~fine][firsts], rows + 1
            place = {"color": line["color"], "transform": axes.get_xaxis_transform()}
            axes.plot(gaps, np.full(len(gaps), 1.02 - 0.05 * rows), "x", markersize=4, **place)
    if series.logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(2))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    elif series.name == "angle":
        axes.set_xticks(range(-180, 181, 90))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel(series.axis)
    axes.update_datalim([(series.x[0], 0)])
    axes.autoscale()
    axes.margins(x=0)
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + 0.07 * rows * (high - low))


def draw_sweeps(sweeps: list[Series], curves: list[Curves], target: Boxes, raw: bool = False) -> Figure:
    by_loss = {found.loss: found for found in curves}

    def draw(axes: Axes, column: int, lines: dict[str, Style]) -> None:
        _panel(axes, sweeps[column], by_loss, lines, raw)

    figure = compare(list(by_loss), [series.name for series in sweeps], draw)
    title = f"Target {target[2]:.3g} × {target[3]:.3g} at {np.degrees(target[4]):.0f}°."
    title += "" if raw else " Each curve is scaled to the peak of 1 − IoU in its panel."
    gaps = any(not np.isfinite(found.values[series.name]).all() for found in curves for series in sweeps)
    figure.suptitle(title + (" ×: no finite value." if gaps else ""), fontsize=10)
    figure.supylabel("loss" if raw else "loss, scaled", fontsize=10)
    return figure
