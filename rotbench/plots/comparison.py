"""The layout of a picture that compares losses over several panels."""

from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rotbench.plots.canvas import Style, add_legend, literal, new_figure, new_grid, styles

_MOST_TOGETHER = 5  # more lines than this in a panel cannot be followed

# Called with a panel, its position among the titles, and the line of each loss that belongs in it.
DrawPanel = Callable[[Axes, int, dict[str, Style]], None]


def compare(
    losses: Sequence[str], titles: Sequence[str], draw: DrawPanel, same_scale: bool = False
) -> Figure:
    """A few losses share large panels; many are split into rows, each with its legend."""
    style, rows, columns = styles(losses), -(-len(losses) // _MOST_TOGETHER), len(titles)
    if rows == 1:
        figure, panels = new_grid(columns, 3, (3.6, 2.6), sharey=same_scale)
    else:
        figure, panels = new_figure(rows, columns, (2.2 + 1.8 / columns, 2.3), sharey=same_scale)
    for row in range(rows):
        group = losses[row * len(losses) // rows : (row + 1) * len(losses) // rows]
        # Each line is thinner than those under it, so that equal losses all stay in sight.
        lines = {
            loss: style[loss] | {"label": literal(loss), "linewidth": 1.4 + 0.4 * (len(group) - 1 - i)}
            for i, loss in enumerate(group)
        }
        for column, axes in enumerate(panels[row * columns : (row + 1) * columns]):
            draw(axes, column, lines)
            axes.set_title(titles[column] if row == 0 else "", fontsize=11)
            axes.set_xlabel(axes.get_xlabel() if row == rows - 1 else "", fontsize=9)
        if rows > 1:
            axes.legend(
                loc="center left", bbox_to_anchor=(1.02, 0.5), frameon=False, fontsize=9, handlelength=3
            )
    if rows == 1:
        add_legend(figure)
    return figure
