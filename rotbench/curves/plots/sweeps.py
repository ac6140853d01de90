"""Plot each loss, or its gradient, against one kind of error at a time, beside 1 − IoU."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from numpy.typing import NDArray

from rotbench.boxes.families import Boxes
from rotbench.curves.measure import Curves
from rotbench.curves.pairs import Series
from rotbench.losses.plot import Style, compare

_FLOAT32_NOISE = 1e-5  # relative to the size of the same loss's other curves


def _peak(values: NDArray) -> float:
    return float(abs(values[np.isfinite(values)]).max(initial=0))


def _scaled(curves: dict[str, NDArray], name: str, ideal: NDArray) -> NDArray:
    """Scale one of a loss's curves to the peak of the ideal curve, unless it is only rounding noise."""
    noise = _FLOAT32_NOISE * np.median([_peak(values) for values in curves.values()])
    peak = _peak(curves[name])
    return curves[name] * (_peak(ideal) / peak if peak > max(noise, 1e-12) else 1)


def _panel(
    axes: Axes, series: Series, ideal: NDArray, curves: dict[str, NDArray], lines: dict[str, Style]
) -> None:
    rows = 0
    axes.plot(series.x, ideal, color="0.82", linewidth=6, label="1 − IoU")
    for loss, line in lines.items():
        values = curves[loss]
        fine = np.isfinite(values)
        axes.plot(series.x, np.where(fine, values, np.nan), **line)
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
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set_xlabel(series.axis)
    axes.update_datalim([(series.x[0], 0)])
    axes.autoscale()
    axes.margins(x=0)
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + 0.07 * rows * (high - low))


def draw_sweeps(
    sweeps: list[Series], curves: list[Curves], target: Boxes, raw: bool = False, gradients: bool = False
) -> Figure:
    by_loss = {found.loss: found.gradients if gradients else found.values for found in curves}

    def draw(axes: Axes, column: int, lines: dict[str, Style]) -> None:
        series = sweeps[column]
        ideal = series.iou_slope() if gradients else 1 - series.iou
        shown = {
            loss: by_loss[loss][series.name] if raw else _scaled(by_loss[loss], series.name, ideal)
            for loss in lines
        }
        _panel(axes, series, ideal, shown, lines)

    titles = [f"{series.name}: {series.derivative}" if gradients else series.name for series in sweeps]
    figure = compare(list(by_loss), titles, draw)
    title = f"Target {target[2]:.3g} × {target[3]:.3g} at {np.degrees(target[4]):.0f}°."
    if not raw:
        title += " Each curve is scaled to the peak of the grey band in its panel."
    if any(not np.isfinite(own[series.name]).all() for own in by_loss.values() for series in sweeps):
        title += " ×: no finite value."
    figure.suptitle(title, fontsize=10)
    quantity = "derivative of the loss" if gradients else "loss"
    figure.supylabel(quantity if raw else f"{quantity}, scaled", fontsize=10)
    return figure
