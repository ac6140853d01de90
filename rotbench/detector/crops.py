"""Training on small squares cut from the tiles, so that little time goes to empty pixels."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image

from rotbench.detector.dataset import Dataset
from rotbench.detector.recipe import WIDE_FACTOR, Recipe
from rotbench.detector.samples import IGNORE, Pixels, Sample
from rotbench.detector.tiled import Tile, Tiled
from rotbench.detector.tiles import scaled
from rotbench.errors import InputError
from rotbench.output.files import write_atomically

_ANYWHERE = 0.25  # the share of crops that are not aimed at an object
_DRAWS = 3  # such a crop is of the busiest of so many tiles: plain ground is soon learned
_LOG_ZOOM = 0.25


class Cropped(Tiled):
    """Tiles are stored at the network's scale, as Pillow holds them, so a crop reads only its own pixels."""

    suffix = ".npy"

    def __init__(self, dataset: Dataset, recipe: Recipe, folder: Path) -> None:
        super().__init__(dataset, recipe, folder)
        self._contrasts: dict[int, float] = {}

    def write(self, tile: Tile, pixels: Pixels) -> None:
        """Without the black that fills a tile beyond its image."""
        recipe, image, content = self.recipe, self.dataset.train[tile.image].image, io.BytesIO()
        inside = np.minimum([image.width - tile.x, image.height - tile.y], recipe.tile)
        width, height = -(-inside * recipe.size // recipe.tile)
        picture = Image.fromarray(scaled(pixels, recipe.size)[:height, :width])
        np.save(content, np.asarray(picture.convert("RGBX")))
        write_atomically(self.file(tile), content.getvalue())

    def _picture(self, number: int) -> Image.Image:
        path = self.file(self.tiles[number])
        try:
            stored = np.load(path, mmap_mode="r")
            return Image.frombuffer("RGBX", stored.shape[1::-1], stored, "raw", "RGBX", 0, 1)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"cannot read the tile {path}; delete it, and run the command again") from error

    def _contrast(self, number: int) -> float:
        if number not in self._contrasts:
            coarse = np.asarray(self._picture(number).convert("L").reduce(8))
            self._contrasts[number] = float(coarse.std())
        return self._contrasts[number]

    def _view(self, rng: np.random.Generator) -> np.ndarray:
        """The matrix that takes a step in the crop to a step in the tile."""
        zoom = math.exp(rng.uniform(-_LOG_ZOOM, _LOG_ZOOM))
        if not self.recipe.augment:
            return zoom * np.eye(2)
        angle = rng.uniform(0, 2 * math.pi) if rng.random() < 0.5 else rng.integers(4) * math.pi / 2
        cos, sin = math.cos(angle), math.sin(angle)
        return zoom * np.array([[cos, -sin], [sin, cos]]) * (rng.choice([-1, 1]), 1)

    def training_sample(self, index: int, rng: np.random.Generator, wide: bool = False) -> Sample:
        side = (self.recipe.crop or 0) * (WIDE_FACTOR if wide else 1)
        anywhere = rng.random() < _ANYWHERE
        number = self.epoch[index]
        if anywhere:
            number = max(rng.integers(len(self.tiles), size=_DRAWS).tolist(), key=self._contrast)
        picture, objects = self._picture(number), self.tiles[number].objects
        quads = objects.quads * (self.recipe.size / self.recipe.tile)
        if anywhere:
            centre = np.array(picture.size) / 2
            reach = np.maximum(centre - side / 3, 0)
        else:
            aim = quads[rng.choice(np.flatnonzero(objects.classes != IGNORE))]
            centre, reach = aim.mean(0), max(0.4 * side - np.ptp(aim, axis=0).max() / 3, 8)
        view = self._view(rng)
        origin = centre + rng.uniform(-reach, reach, 2) - view @ (side / 2, side / 2)
        affine = np.column_stack([view, origin]).ravel().tolist()
        crop = picture.transform((side, side), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
        moved = objects.moved((quads - origin) @ np.linalg.inv(view).T)
        return Sample(np.asarray(crop.convert("RGB")), moved.within(side))
