"""The helpers that all figures share: creating them without a display, adding legends, and saving them."""

import io
import textwrap
import warnings
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rotbench.output.files import write_atomically

_LONGEST_LINE, _LONGEST_LABEL = 36, 100
_SAVING: dict[str, dict[str, Any]] = {
    "png": {"dpi": 100},
    "svg": {"dpi": 100, "metadata": {"Date": None}},
    "pdf": {"dpi": 300, "metadata": {"CreationDate": None}},  # dpi is for the parts that are rasterised
}


def new_figure(
    rows: int = 1, columns: int = 1, panel: tuple[float, float] = (4.2, 3.0), **shared: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels, row by row.

    `panel` is the size of each in inches, and `shared` may set `sharex` or `sharey`.
    """
    figure = Figure(figsize=(columns * panel[0], rows * panel[1] + 0.6), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axes in panels:
        axes.grid(color="0.92", linewidth=0.7)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    return figure, panels


def new_grid(
    panels: int, most_columns: int, panel: tuple[float, float], **shared: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure with exactly this many panels, in as few rows as possible."""
    rows = -(-panels // most_columns)
    figure, grid = new_figure(rows, -(-panels // rows), panel, **shared)
    for spare in grid[panels:]:
        spare.remove()
    return figure, grid[:panels]


def literal(text: str) -> str:
    """Escape a user's text, so that Matplotlib neither reads it as mathematics nor hides it from legends."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) > _LONGEST_LABEL:  # the end of a path says the most
        text = "…" + text[1 - _LONGEST_LABEL :]
    text = textwrap.fill(text, _LONGEST_LINE, break_on_hyphens=False)
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def add_legend(figure: Figure, font_size: float = 9) -> None:
    """Add one legend below all the panels, with each label once."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if not entries:
        return
    lines = [line for label in entries for line in label.split("\n")]
    scale = font_size / 9
    most = max(1, int(figure.get_figwidth() / scale / (0.7 + 0.075 * max(map(len, lines)))))
    rows = -(-len(entries) // most)
    figure.set_figheight(figure.get_figheight() + 0.2 * scale * -(-len(lines) // most))
    figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=-(-len(entries) // rows),
        frameon=False,
        fontsize=font_size,
        handlelength=3,
    )


def render(figure: Figure, kind: str, **options: Any) -> bytes:
    """Render a figure as "png", "svg" or "pdf". The same figure always gives the same bytes."""
    content = io.BytesIO()
    # Publishers refuse Matplotlib's usual Type 3 fonts; 42 is TrueType.
    settings: Any = {"svg.hashsalt": "rotbench", "svg.fonttype": "none", "pdf.fonttype": 42}
    with rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format=kind, **_SAVING[kind] | options)
    return content.getvalue()


def save(figure: Figure, path: Path, **options: Any) -> None:
    write_atomically(path, render(figure, path.suffix.lower().removeprefix("."), **options))
