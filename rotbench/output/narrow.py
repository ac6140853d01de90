"""A picture laid out again for a phone's screen."""

from copy import deepcopy

from matplotlib.figure import Figure

from rotbench.output.canvas import add_legend

_WIDTH, _COLUMNS = 4.6, 2  # inches, and panels side by side


def narrowed(wide: Figure) -> Figure | None:
    """A copy with its panels in more rows; nothing if its rows have their own legends, and so must stay."""
    if any(axes.get_legend() for axes in wide.axes):
        return None
    figure = deepcopy(wide)
    columns = min(len(figure.axes), _COLUMNS)
    rows = -(-len(figure.axes) // columns)
    grid = figure.add_gridspec(rows, columns)
    for i, axes in enumerate(figure.axes):
        axes.set_subplotspec(grid[i])
        if axes.get_shared_y_axes().get_siblings(axes) != [axes]:
            axes.tick_params(labelleft=i % columns == 0)
    for text in figure.texts:
        text.set_wrap(not text.get_rotation())
    figure.set_size_inches(_WIDTH, 0.6 + rows * (1 + 2 / columns))
    figure.legends.clear()
    add_legend(figure)
    return figure
