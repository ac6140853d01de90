"""The path of a picture to be drawn."""

from pathlib import Path
from typing import Any

import click

from rotbench.cli.output import OutputPath


class PicturePath(OutputPath):
    """A PNG or SVG file. Any other suffix is refused before the work starts."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = super().convert(value, param, ctx)
        if path.suffix.lower() not in (".png", ".svg"):
            self.fail(f"{path} must end in .png or .svg", param, ctx)
        return path
