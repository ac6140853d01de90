"""The path of a picture to be drawn."""

from pathlib import Path
from typing import Any

import click

from rotbench.cli.output import OutputPath


class PicturePath(OutputPath):
    """A PNG, SVG or PDF file. Any other suffix is refused before the work starts."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = super().convert(value, param, ctx)
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            self.fail(f"{path} must end in .png, .svg or .pdf", param, ctx)
        return path
