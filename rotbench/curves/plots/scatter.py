"""Loss against IoU: the thinner the cloud, the better a loss stands in for it."""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from rotbench.curves.measure import Curves
from rotbench.curves.pairs import Series
from rotbench.losses.plot import labelled_styles
from rotbench.output.canvas import new_grid


def _scaled(values: NDArray, iou: NDArray) -> NDArray:
    """Scale values to the mean of 1 − IoU.

    The peak is unsuitable, because one barely touching pair can set it.
    """
    fine = np.isfinite(values)
    size = abs(values[fine]).sum()
    return values * ((1 - iou[fine]).sum() / size if size > 1e-12 * fine.sum() else 1)


def _limits(clouds: list[NDArray]) -> tuple[float, float]:
    """Return axis limits that leave out each loss's most extreme 1%, which would flatten the other losses."""
    finite = [cloud[np.isfinite(cloud)] for cloud in clouds]
    ends = np.concatenate([[0, 1], *(np.quantile(cloud, [0.01, 0.99]) for cloud in finite if len(cloud))])
    return ends.min() - 0.05 * np.ptp(ends), ends.max() + 0.2 * np.ptp(ends)


def draw_scatter(series: Series, curves: list[Curves], raw: bool = False) -> Figure:
    """Plot each loss against IoU. All panels have the same axes, unless the values are not scaled."""
    figure, panels = new_grid(len(curves), 5, (2.3, 2.1) if len(curves) > 3 else (3.4, 3), sharey=not raw)
    style = labelled_styles(found.loss for found in curves)
    clouds = [found.values[series.name] for found in curves]
    low, high = -np.inf, np.inf
    if not raw:
        clouds = [_scaled(cloud, series.iou) for cloud in clouds]
        low, high = panels[0].set_ylim(_limits(clouds))
    for axes, found, values in zip(panels, curves, clouds, strict=True):
        fine, rank, line = np.isfinite(values), found.agreement(series), style[found.loss]
        if not raw:
            axes.plot([0, 1], [1, 0], color="0.82", linewidth=6, zorder=0.9)
        # Rasterised, or an SVG would hold an element for each of thousands of points.
        dots = {"color": line["color"], "alpha": 0.4, "linewidths": 0, "rasterized": True}
        axes.scatter(series.iou[fine], values[fine], s=5, **dots)
        axes.set_title(line["label"], fontsize=10 if len(line["label"]) < 26 else 7)
        axes.set_xlim(-0.02, 1.02)
        axes.set_xlabel("IoU", fontsize=9)
        hidden = {"off the scale": fine & ((values < low) | (values > high)), "not finite": ~fine}
        remarks = [f"rank {rank:.3f}"] if np.isfinite(rank) else []
        remarks += [f"{points.sum():,} {why}" for why, points in hidden.items() if points.any()]
        axes.text(0.97, 0.97, "\n".join(remarks), transform=axes.transAxes, ha="right", va="top", fontsize=9)
    scaling = "" if raw else "\nEach loss is scaled to the mean of 1 − IoU, in grey."
    figure.suptitle(f"{len(series.iou):,} pairs. Rank: correlation with 1 − IoU.{scaling}", fontsize=10)
    figure.supylabel("loss" if raw else "loss, scaled", fontsize=10)
    return figure
