"""Lay a figure out again for a phone's screen, or for one column of a paper."""

from copy import deepcopy

from matplotlib.figure import Figure
from matplotlib.text import Text

from rotbench.output.canvas import add_legend

_PHONE_WIDTH = 4.6  # inches
_NARROWEST_PANEL = 1.55  # inches
_PRINT_FONT_SIZE = 7  # points; publishers ask for at least 6 or 7


def _copy_with_columns(wide: Figure, columns: int) -> tuple[Figure, int]:
    """Return a copy that has this many panels per row and no legend, and its number of rows."""
    figure = deepcopy(wide)
    rows = -(-len(figure.axes) // columns)
    grid = figure.add_gridspec(rows, columns)
    for i, axes in enumerate(figure.axes):
        axes.set_subplotspec(grid[i])
        if axes.get_shared_y_axes().get_siblings(axes) != [axes]:
            axes.tick_params(labelleft=i % columns == 0)
        if legend := axes.get_legend():
            legend.remove()
    for text in figure.texts:
        text.set_wrap(not text.get_rotation())
    figure.legends.clear()
    return figure, rows


def _has_legend_per_row(figure: Figure) -> bool:
    return any(axes.get_legend() for axes in figure.axes)


def narrowed(wide: Figure) -> Figure | None:
    """Return a copy for a phone, or None if each row has its own legend and must stay as it is."""
    if _has_legend_per_row(wide):
        return None
    columns = min(len(wide.axes), 2)
    figure, rows = _copy_with_columns(wide, columns)
    figure.set_size_inches(_PHONE_WIDTH, 0.6 + rows * (1 + 2 / columns))
    add_legend(figure)
    return figure


def for_print(wide: Figure, width: float) -> Figure:
    """Return a copy that is `width` inches wide, with text that is readable when printed at that size."""
    layout = wide.axes[0].get_gridspec()
    assert layout
    fitting = max(1, min(layout.ncols, int(width / _NARROWEST_PANEL)))
    columns = -(-layout.ncols // -(-layout.ncols // fitting))  # the fewest that need no more rows
    figure, rows = _copy_with_columns(wide, columns)
    if _has_legend_per_row(wide):  # only its first row has titles, and only its last has axis labels
        for i, axes in enumerate(figure.axes):
            axes.set_title(wide.axes[i % layout.ncols].get_title())
            axes.set_xlabel(wide.axes[i % layout.ncols - layout.ncols].get_xlabel())
    for text in figure.findobj(Text):
        text.set_fontsize(_PRINT_FONT_SIZE)
    for axes in figure.axes:
        for part in (axes, *axes.child_axes):
            part.tick_params(labelsize=_PRINT_FONT_SIZE, length=2, pad=1.5)
        for line in axes.lines:
            line.set_linewidth(0.6 * line.get_linewidth())
    figure.set_size_inches(width, 0.3 + rows * (0.45 + 0.55 * width / columns))
    add_legend(figure, _PRINT_FONT_SIZE)
    return figure
