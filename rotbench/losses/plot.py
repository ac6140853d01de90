"""Losses in pictures: a line style for each, and the layout of panels that compare them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rotbench.losses.catalogue import RECORDS
from rotbench.output.canvas import add_legend, literal, new_figure, new_grid

Style = dict[str, Any]  # keywords of Axes.plot

# Seven colours that colour-blind readers can tell apart (Okabe and Ito's, and Tol's wine), by five dashes.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255")
_DASHES = ("solid", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (9, 2)))
_MARKERS = "os^Dv"

_MOST_TOGETHER = 5  # more lines than this in a panel cannot be followed

# Called with a panel, its position among the titles, and the line of each loss that belongs in it.
DrawPanel = Callable[[Axes, int, dict[str, Style]], None]


def styles(labels: Iterable[str], markers: bool = False) -> dict[str, Style]:
    """One of our losses looks the same in every picture; other labels take the styles left free."""
    wanted = list(dict.fromkeys(labels))
    slots = {name: i for i, name in enumerate(RECORDS) if name in wanted}
    taken = {slot % len(_COLOURS) for slot in slots.values()}
    unused_colours = [slot for slot in range(len(_COLOURS)) if slot not in taken]
    others = [label for label in wanted if label not in slots]
    slots |= zip(others, unused_colours, strict=False)
    slots |= zip(others[len(unused_colours) :], count(len(RECORDS)), strict=False)

    def style(slot: int) -> Style:
        turn, colour = divmod(slot, len(_COLOURS))
        line = {"color": _COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)], "linewidth": 1.6}
        return line | ({"marker": _MARKERS[turn % len(_MARKERS)], "markersize": 4} if markers else {})

    return {label: style(slots[label]) for label in wanted}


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
