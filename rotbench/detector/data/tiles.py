"""Cutting a large image into overlapping squares."""

import numpy as np
from PIL import Image

from rotbench.detector.data.samples import Pixels
from rotbench.detector.recipe import Recipe


def origins(width: int, height: int, recipe: Recipe) -> list[tuple[int, int]]:
    """Return each tile's upper-left corner. The last tile of a row or column ends at the image's edge."""

    def along(length: int) -> list[int]:
        last = max(length - recipe.tile, 0)
        return [*range(0, last, recipe.tile - recipe.overlap), last]

    return [(x, y) for y in along(height) for x in along(width)]


def cut(pixels: Pixels, x: int, y: int, side: int) -> Pixels:
    """Cut a square from an image. The part beyond the image is black."""
    part = pixels[y : y + side, x : x + side]
    return np.pad(part, ((0, side - part.shape[0]), (0, side - part.shape[1]), (0, 0)))


def scaled(tile: Pixels, size: int) -> Pixels:
    return np.asarray(Image.fromarray(tile).resize((size, size), Image.Resampling.BILINEAR))
