"""Where a command's pictures go: to a file, and into the page of --html."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli.output import OutputPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rotbench.output.tables import Picture


class PicturePath(OutputPath):
    """A PNG, SVG or PDF file. Any other suffix is refused before the work starts."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = super().convert(value, param, ctx)
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            self.fail(f"{path} must end in .png, .svg or .pdf", param, ctx)
        return path


def drawn(path: Path | None, name: str, title: str, draw: Callable[[], "Figure"]) -> list["Picture"]:
    """Save the picture if it has a path, and return its block if there is a page to show it."""
    from rotbench.output.tables import Picture

    if path:
        from rotbench.output.canvas import save  # it loads Matplotlib

        save(draw(), path)
    return [Picture(name, title, draw())] if click.get_current_context().params["html_path"] else []
