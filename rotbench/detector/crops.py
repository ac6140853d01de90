"""Training on small squares cut from the tiles, so that little time goes to empty pixels."""

import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from PIL import Image

from rotbench.detector.samples import Sample
from rotbench.detector.tiled import Tiled

_ANYWHERE = 0.25  # the share of crops that are not aimed at an object
_DRAWS = 3  # such a crop is of the busiest of so many tiles: plain ground is soon learned
_LOG_ZOOM = 0.25
_CACHE_BYTES = 2**30


class Cropped(Tiled):
    def _decode(self, number: int) -> Image.Image:
        """At the network's scale, without the black that fills a tile beyond its image."""
        tile, recipe = self.tiles[number], self.recipe
        image = self.dataset.train[tile.image].image
        inside = np.minimum([image.width - tile.x, image.height - tile.y], recipe.tile)
        width, height = -(-inside * recipe.size // recipe.tile)
        return Image.fromarray(self.pixels(tile)[:height, :width])

    @cached_property  # at first use, since a cache cannot be sent to another process
    def _picture(self) -> Any:
        return lru_cache(_CACHE_BYTES // (4 * self.recipe.size**2))(self._decode)

    @cached_property
    def _contrast(self) -> Any:
        return lru_cache(None)(lambda number: np.std(self._picture(number).convert("L").reduce(8)))

    def _view(self, rng: np.random.Generator) -> np.ndarray:
        """The matrix that takes a step in the crop to a step in the tile."""
        zoom = math.exp(rng.uniform(-_LOG_ZOOM, _LOG_ZOOM))
        if not self.recipe.augment:
            return zoom * np.eye(2)
        angle = rng.uniform(0, 2 * math.pi) if rng.random() < 0.5 else rng.integers(4) * math.pi / 2
        cos, sin = math.cos(angle), math.sin(angle)
        return zoom * np.array([[cos, -sin], [sin, cos]]) * (rng.choice([-1, 1]), 1)

    def training_sample(self, index: int, rng: np.random.Generator) -> Sample:
        side, anywhere = self.recipe.crop or 0, rng.random() < _ANYWHERE
        number = self.epoch[index]
        if anywhere:
            number = max(rng.integers(len(self.tiles), size=_DRAWS).tolist(), key=self._contrast)
        picture, objects = self._picture(number), self.tiles[number].objects
        quads = objects.quads * (self.recipe.size / self.recipe.tile)
        if anywhere:
            centre = np.array(picture.size) / 2
            reach = np.maximum(centre - side / 3, 0)
        else:
            aim = quads[rng.integers(len(quads))]
            centre, reach = aim.mean(0), max(0.4 * side - np.ptp(aim, axis=0).max() / 3, 8)
        view = self._view(rng)
        origin = centre + rng.uniform(-reach, reach, 2) - view @ (side / 2, side / 2)
        affine = np.column_stack([view, origin]).ravel().tolist()
        crop = picture.transform((side, side), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
        moved = objects.moved((quads - origin) @ np.linalg.inv(view).T)
        return Sample(np.asarray(crop), moved.centred_in(side))
