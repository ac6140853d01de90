"""Loss against one error at a time, beside 1 − IoU."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from rotbench.curves.measure import Curves
from rotbench.curves.pairs import Series
from rotbench.families import Boxes
from rotbench.plots.canvas import Style, add_legend, literal, new_figure, new_grid, styles

_MOST_TOGETHER = 5  # more lines than this in a panel cannot be followed


def _panel(axes: Axes, series: Series, curves: list[Curves], style: dict[str, Style], raw: bool) -> None:
    ideal = 1 - series.iou
    axes.plot(series.x, ideal, color="0.8", linewidth=5, label="1 − IoU")
    for i, found in enumerate(curves):
        values, line = found.values[series.name], style[found.loss]
        fine = np.isfinite(values)
        peak = abs(values[fine]).max(initial=0)
        # A loss that is 0 but for rounding must not be blown up into a curve.
        scale = 1 if raw or peak < 1e-12 else ideal.max() / peak
        axes.plot(series.x, np.where(fine, values, np.nan) * scale, label=literal(found.loss), **line)
        gaps = series.x[~fine]
        on_top = np.full(len(gaps), 0.98 - 0.03 * i)
        axes.plot(gaps, on_top, "x", markersize=4, color=line["color"], transform=axes.get_xaxis_transform())
    if series.logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(2))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    elif series.name == "angle":
        axes.set_xticks(range(-180, 181, 90))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.update_datalim([(series.x[0], 0)])
    axes.margins(x=0)


def draw_sweeps(sweeps: list[Series], curves: list[Curves], target: Boxes, raw: bool = False) -> Figure:
    """A few losses share large panels; many are split into rows, each with its legend."""
    style, rows = styles(found.loss for found in curves), -(-len(curves) // _MOST_TOGETHER)
    if rows == 1:
        figure, panels = new_grid(len(sweeps), 3, (3.6, 2.6))
    else:
        figure, panels = new_figure(rows, len(sweeps), (2.5, 2.3))
    for row in range(rows):
        group = curves[row * len(curves) // rows : (row + 1) * len(curves) // rows]
        for axes, series in zip(panels[row * len(sweeps) :], sweeps, strict=False):
            _panel(axes, series, group, style, raw)
            axes.set_title(series.name if row == 0 else "")
            axes.set_xlabel(series.axis if row == rows - 1 else "", fontsize=9)
        if rows > 1:
            axes.legend(
                loc="center left", bbox_to_anchor=(1.02, 0.5), frameon=False, fontsize=9, handlelength=3
            )
    if rows == 1:
        add_legend(figure)
    title = f"Target {target[2]:.3g} × {target[3]:.3g} at {np.degrees(target[4]):.0f}°."
    title += " Each curve is scaled to the peak of 1 − IoU in its panel." * (not raw)
    gaps = any(not np.isfinite(found.values[series.name]).all() for found in curves for series in sweeps)
    figure.suptitle(title + " ×: no finite value." * gaps, fontsize=10)
    figure.supylabel("loss" if raw else "loss, scaled", fontsize=10)
    return figure
