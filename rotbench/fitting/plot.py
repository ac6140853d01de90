"""The picture of `fit`: mean IoU against steps, for each case."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rotbench.fitting.run import Fit
from rotbench.losses.plot import Style, compare

_LEVELS = (0, 0.5, 0.75, 0.9, 0.97, 0.99, 0.999)


def draw_convergence(fits: list[Fit]) -> Figure:
    by_loss, cases = {fit.loss: fit for fit in fits}, list(fits[0].convergence)

    def draw(axes: Axes, column: int, lines: dict[str, Style]) -> None:
        for loss, line in lines.items():
            # On a linear axis every good loss would lie on the line at 1.
            missing = [max(1 - iou, 1 - _LEVELS[-1]) for iou in by_loss[loss].convergence[cases[column]]]
            axes.plot(missing, **line)
        axes.set(xlabel="step", xlim=(0, len(missing) - 1), yscale="log", ylim=(1.2, 0.8 * (1 - _LEVELS[-1])))
        axes.locator_params("x", integer=True, nbins=4)
        axes.set_yticks([1 - level for level in _LEVELS], [f"{level:g}" for level in _LEVELS])
        axes.minorticks_off()

    titles = [f"{case} ({fits[0].figures[case].pairs:,})" for case in cases]
    figure = compare(list(by_loss), titles, draw, same_scale=True)
    figure.supylabel(f"mean IoU, up to {_LEVELS[-1]}", fontsize=10)
    return figure
