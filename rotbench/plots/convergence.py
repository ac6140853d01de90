"""The picture of `fit`: mean IoU against steps, for each case."""

from matplotlib.figure import Figure

from rotbench.fitting.run import Fit
from rotbench.plots.canvas import add_legend, literal, new_grid, styles

_CLOSEST = 1e-3  # the axis ends at an IoU of 0.999


def draw_convergence(fits: list[Fit]) -> Figure:
    names, style = list(fits[0].convergence), styles(fit.loss for fit in fits)
    figure, panels = new_grid(len(names), 3, (4.0, 3.2), sharey=True)
    for axes, name in zip(panels, names, strict=True):
        for fit in fits:
            # On a linear axis every good loss would lie on the line at 1.
            missing = [max(1 - iou, _CLOSEST / 10) for iou in fit.convergence[name]]
            axes.plot(missing, label=literal(fit.loss), **style[fit.loss])
        axes.set(title=f"{name} ({fits[0].figures[name].pairs:,})", xlabel="step", yscale="log")
        axes.set(xlim=(0, len(missing) - 1), ylim=(1.15, _CLOSEST))
        axes.locator_params("x", integer=True)
        levels = (0, 0.5, 0.75, 0.9, 0.97, 0.99, 0.999)
        axes.set_yticks([1 - level for level in levels], [f"{level:g}" for level in levels])
        axes.minorticks_off()
    figure.supylabel("mean IoU (1 − IoU on a log scale)", fontsize=10)
    add_legend(figure)
    return figure
