"""Save a command's figures to files, and add them to the page that --html writes."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli.output import OutputPath
from rotbench.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rotbench.output.tables import Picture

_NARROWEST, _WIDEST = 2, 20  # inches

Command = Callable[..., None]


class PicturePath(OutputPath):
    """A PNG, SVG or PDF file. Any other suffix is refused before the work starts."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = super().convert(value, param, ctx)
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            self.fail(f"{path} must end in .png, .svg or .pdf", param, ctx)
        return path


def _check_width(ctx: click.Context, param: click.Parameter, inches: float | None) -> float | None:
    if inches is not None and not _NARROWEST <= inches <= _WIDEST:
        raise click.BadParameter(f"give a width from {_NARROWEST} to {_WIDEST} inches, such as 3.3")
    return inches


def figure_width_option(*figure_options: str) -> Callable[[Command], Command]:
    """Add --figure-width to a command, given the names of its options that save figures."""

    def decorate(run: Command) -> Command:
        @wraps(run)
        def command(figure_width: float | None, **options: Any) -> None:
            if figure_width and all(options[name] is None for name in figure_options):
                needed = " or ".join(f"--{name}" for name in figure_options)
                raise InputError(f"--figure-width applies to saved figures; add {needed}")
            run(**options)

        return click.option(
            "--figure-width",
            type=float,
            metavar="INCHES",
            callback=_check_width,
            help="Lay the saved figures out for printing at this width, such as 3.3 for one column of a "
            "paper.  [default: a size for the screen]",
        )(command)

    return decorate


def save_figure(figure: "Figure", path: Path) -> None:
    """Save a figure at the running command's --figure-width."""
    from rotbench.output import canvas  # this imports Matplotlib, which is slow
    from rotbench.output.narrow import for_print

    if width := click.get_current_context().params.get("figure_width"):
        canvas.save(for_print(figure, width), path, dpi=300)
    else:
        canvas.save(figure, path)


def drawn(path: Path | None, name: str, title: str, draw: Callable[[], "Figure"]) -> list["Picture"]:
    """Save the figure if it has a path, and return its block if there is a page to show it."""
    from rotbench.output.tables import Picture

    if path:
        save_figure(draw(), path)
    return [Picture(name, title, draw())] if click.get_current_context().params["html_path"] else []
