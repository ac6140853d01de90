"""Losses in pictures: a line style for each, and the layout of panels that compare them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, count
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rotbench.losses.catalogue import RECORDS
from rotbench.losses.names import loss_names, record_of
from rotbench.output.canvas import add_legend, literal, new_figure, new_grid

Style = dict[str, Any]  # keywords of Axes.plot

# Seven colours that colour-blind readers can tell apart (Okabe and Ito's, and Tol's wine), by five dashes.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255")
_DASHES = ("solid", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (9, 2)))

# More lines than these cannot be followed, in a large panel and in a small one.
_MOST_UNSPLIT, _MOST_IN_A_ROW = 8, 5

# Called with a panel, its position among the titles, and the line of each loss that belongs in it.
DrawPanel = Callable[[Axes, int, dict[str, Style]], None]


def styles(labels: Iterable[str]) -> dict[str, Style]:
    """Give each loss a line style. A built-in loss always has the same one, and the user's first is black."""
    names = list(dict.fromkeys(labels))
    slots: dict[str, int] = {}
    for slot, record in enumerate(RECORDS.values()):
        if variants := [label for label in names if record_of(label) is record]:
            slots[min(variants, key=len)] = slot
    first = next((label for label in names if not record_of(label)), None)
    others = [label for label in names if label not in slots and label != first]
    taken = {slot % len(_COLOURS) for slot in slots.values()}
    free = chain((slot for slot in range(len(_COLOURS)) if slot not in taken), count(len(RECORDS)))
    slots |= zip(others, free, strict=False)

    def style(label: str) -> Style:
        turn, colour = divmod(slots.get(label, 0), len(_COLOURS))
        return {
            "color": "black" if label == first else _COLOURS[colour],
            "linestyle": _DASHES[turn % len(_DASHES)],
            "linewidth": 1.6,
            "zorder": 2 if record_of(label) else 2.1,
        }

    return {label: style(label) for label in names}


def labelled_styles(labels: Iterable[str]) -> dict[str, Style]:
    """Return the styles with each loss's display name, for the legend."""
    names = loss_names(labels)
    return {label: line | {"label": literal(names[label].display)} for label, line in styles(names).items()}


def _rows(losses: Sequence[str]) -> list[list[str]]:
    """Split the losses into rows, so that each of the user's losses shares a row with each built-in one."""
    ours = [loss for loss in losses if record_of(loss)]
    users = [loss for loss in losses if not record_of(loss)]
    if len(losses) <= _MOST_UNSPLIT:
        return [ours + users]
    repeated, split = sorted([users, ours], key=len)
    rows = -(-len(split) // _MOST_IN_A_ROW)
    parts = [split[row * len(split) // rows : (row + 1) * len(split) // rows] for row in range(rows)]
    return [[loss for loss in ours + users if loss in part + repeated] for part in parts]


def compare(
    losses: Sequence[str], titles: Sequence[str], draw: DrawPanel, same_scale: bool = False
) -> Figure:
    """Draw panels that compare losses.

    A few losses share large panels, and many are split into rows with one legend each.
    """
    style, groups = labelled_styles(losses), _rows(losses)
    rows, columns = len(groups), len(titles)
    if rows == 1:
        figure, panels = new_grid(columns, 3, (3.0, 2.3), sharey=same_scale)
    else:
        figure, panels = new_figure(rows, columns, (2.2 + 1.8 / columns, 2.3), sharey=same_scale)
    for row, group in enumerate(groups):
        # Each line is thinner than those under it, so that equal losses all stay in sight.
        widths = np.linspace(min(1 + 0.4 * len(group), 3), 1.4, len(group))
        lines = {loss: style[loss] | {"linewidth": width} for loss, width in zip(group, widths, strict=True)}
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
