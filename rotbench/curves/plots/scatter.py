"""Loss against IoU: the thinner the cloud, the better a loss stands in for it."""

import numpy as np
from matplotlib.figure import Figure

from rotbench.curves.measure import Curves
from rotbench.curves.pairs import Series
from rotbench.losses.plot import styles
from rotbench.output.canvas import literal, new_grid


def draw_scatter(series: Series, curves: list[Curves]) -> Figure:
    figure, panels = new_grid(len(curves), 5, (2.5, 2.2) if len(curves) > 3 else (4.2, 3.4))
    style = styles(found.loss for found in curves)
    for axes, found in zip(panels, curves, strict=True):
        values, rank = found.values[series.name], found.agreement(series)
        fine = np.isfinite(values)
        # Rasterised, or an SVG would hold an element for each of thousands of points.
        dots = {"color": style[found.loss]["color"], "alpha": 0.4, "linewidths": 0, "rasterized": True}
        axes.scatter(series.iou[fine], values[fine], s=5, **dots)
        title = literal(found.loss)
        axes.set_title(title, fontsize=10 if len(title) < 26 else 7)
        axes.set_xlim(-0.02, 1.02)
        axes.set_xlabel("IoU", fontsize=9)
        remarks = [f"rank {rank:.3f}"] * bool(np.isfinite(rank))
        remarks += [f"{(~fine).sum():,} not finite"] * (not fine.all())
        axes.text(0.97, 0.97, "\n".join(remarks), transform=axes.transAxes, ha="right", va="top", fontsize=9)
    figure.suptitle(f"{len(series.iou):,} pairs. Rank: correlation with 1 − IoU.", fontsize=10)
    figure.supylabel("loss", fontsize=10)
    return figure
