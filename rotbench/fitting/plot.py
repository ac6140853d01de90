"""The picture of `fit`: mean IoU against steps, for each case."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from rotbench.fitting.run import Fit
from rotbench.losses.plot import Style, compare

_LEVELS = (0, 0.5, 0.75, 0.9, 0.97, 0.99, 0.999)


def _missing(iou: NDArray) -> NDArray:
    """Return 1 − IoU, for a logarithmic axis. On a linear axis, all good losses would lie on one line."""
    return np.maximum(1 - iou, 1 - _LEVELS[-1])


def draw_convergence(fits: list[Fit]) -> Figure:
    """Draw each loss at the learning rate with the highest mean IoU over all steps, and name that rate."""
    by_loss, first = {fit.loss: fit.trials[0] for fit in fits}, fits[0].trials[0]
    cases, seeds = list(first.convergence), len(first.by_seed)

    def draw(axes: Axes, column: int, lines: dict[str, Style]) -> None:
        for loss, line in lines.items():
            curves = by_loss[loss].convergence[cases[column]]
            steps = np.arange(curves.shape[1])
            style: Style = line | {"label": f"{line['label']}, lr {by_loss[loss].lr:g}"}
            axes.plot(steps, _missing(curves.mean(0)), **style)
            if seeds > 1:  # a standard deviation could reach past an IoU of 1, which is off this axis
                edges = _missing(curves.min(0)), _missing(curves.max(0))
                axes.fill_between(steps, *edges, color=line["color"], alpha=0.2, linewidth=0)
        axes.set(xlabel="step", xlim=(0, steps[-1]), yscale="log", ylim=(1.2, 0.8 * (1 - _LEVELS[-1])))
        axes.locator_params("x", integer=True, nbins=4)
        axes.set_yticks([1 - level for level in _LEVELS], [f"{level:g}" for level in _LEVELS])
        axes.minorticks_off()

    titles = [f"{case} ({first.figures[case].pairs // seeds:,})" for case in cases]
    figure = compare(list(by_loss), titles, draw, same_scale=True)
    figure.supylabel(f"mean IoU, up to {_LEVELS[-1]}", fontsize=10)
    if seeds > 1:
        figure.suptitle(f"Mean of {seeds} seeds, in a band from the worst to the best.", fontsize=10)
    return figure
