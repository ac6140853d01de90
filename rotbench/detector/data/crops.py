"""Training on small squares cut from the tiles, so that little time goes to empty pixels."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from rotbench.annotations.records import Floats
from rotbench.detector.data.dataset import Dataset
from rotbench.detector.data.samples import IGNORE, Sample
from rotbench.detector.data.tiled import Tile, Tiled
from rotbench.detector.recipe import WIDE_FACTOR, Recipe

_ANYWHERE = 0.25  # the share of crops that are not aimed at an object
_DRAWS = 3  # such a crop comes from the busiest of this many tiles, because plain ground is soon learned
_LOG_ZOOM = 0.25


def _random_turn(rng: np.random.Generator) -> Floats:
    """Return the 2×2 matrix of a rotation, half the time by a multiple of 90°, and perhaps a flip."""
    angle = rng.uniform(0, 2 * math.pi) if rng.random() < 0.5 else rng.integers(4) * math.pi / 2
    cos, sin = math.cos(angle), math.sin(angle)
    return np.array([[cos, -sin], [sin, cos]]) * (rng.choice([-1, 1]), 1)


def _turned(picture: Image.Image, turn: Floats, side: int) -> Image.Image:
    """Turn a square picture about its centre, and return the `side` pixels in the middle."""
    origin = picture.width / 2 - turn @ (side / 2, side / 2)
    affine = np.column_stack([turn, origin]).ravel().tolist()
    return picture.transform((side, side), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)


class Cropped(Tiled):
    """A source whose samples are random crops. Most of them are aimed at an object."""

    def __init__(self, dataset: Dataset, recipe: Recipe, folder: Path) -> None:
        super().__init__(dataset, recipe, folder)
        self._contrasts: dict[int, float] = {}
        # For each class, the tile of each of its objects.
        self._tiles_of_class: list[list[int]] = [[] for _ in self.classes]
        for number, tile in enumerate(self.tiles):
            for class_number in tile.objects.without_regions().classes:
                self._tiles_of_class[class_number].append(number)

    def _extent(self, tile: Tile) -> tuple[int, int]:
        """Return the width and height of the part of a tile that lies inside its image."""
        image = self.dataset.train[tile.image].image
        return min(image.width - tile.x, self.recipe.tile), min(image.height - tile.y, self.recipe.tile)

    def _contrast(self, number: int) -> float:
        if number not in self._contrasts:
            tile = self.tiles[number]
            width, height = self._extent(tile)
            picture = self.store.read(tile.image, (tile.x, tile.y, tile.x + width, tile.y + height))
            cell = max(round(8 * self.recipe.tile / self.recipe.size), 1)
            self._contrasts[number] = float(np.asarray(picture.convert("L").reduce(cell)).std())
        return self._contrasts[number]

    def _target(self, index: int, rng: np.random.Generator) -> tuple[Tile, Floats]:
        """Choose the object that a crop is aimed at, and return its tile and its corners."""
        if shares := self.recipe.class_shares:
            wanted = rng.choice(len(shares), p=np.divide(shares, sum(shares)))
            holders = self._tiles_of_class[wanted]
            tile = self.tiles[holders[rng.integers(len(holders))]]
            candidates = tile.objects.quads[tile.objects.classes == wanted]
        else:
            tile = self.tiles[self.epoch[index]]
            candidates = tile.objects.quads[tile.objects.classes != IGNORE]
        return tile, candidates[rng.integers(len(candidates))]

    def _square(self, tile: Tile, centre: Floats, length: float, side: int) -> Image.Image:
        """Scale a square of a tile, `length` pixels long, to `side` pixels. It is black beyond the tile."""
        margin = math.ceil(length / side) + 1  # the reach of the resampling filter
        x, y = (centre - length / 2).tolist()
        left, top, span = math.floor(x) - margin, math.floor(y) - margin, math.ceil(length) + 2 * margin + 1
        x0, y0, x1, y1 = (
            min(max(edge, 0), self.recipe.tile) for edge in (left, top, left + span, top + span)
        )
        inside = self.store.read(tile.image, (tile.x + x0, tile.y + y0, tile.x + x1, tile.y + y1))
        window = inside.crop((left - x0, top - y0, left - x0 + span, top - y0 + span))
        box = (x - left, y - top, x - left + length, y - top + length)
        return window.resize((side, side), Image.Resampling.BILINEAR, box)

    def training_sample(self, index: int, rng: np.random.Generator, wide: bool = False) -> Sample:
        side = (self.recipe.crop or 0) * (WIDE_FACTOR if wide else 1)
        unit = self.recipe.tile / self.recipe.size  # a pixel of the network, in pixels of the image
        if rng.random() < _ANYWHERE:
            tile = self.tiles[max(rng.integers(len(self.tiles), size=_DRAWS).tolist(), key=self._contrast)]
            centre = np.array(self._extent(tile)) / 2
            reach = np.maximum(centre - side * unit / 3, 0)
        else:
            tile, corners = self._target(index, rng)
            centre, reach = (
                corners.mean(0),
                max(0.4 * side * unit - np.ptp(corners, axis=0).max() / 3, 8 * unit),
            )
        step = unit * math.exp(rng.uniform(-_LOG_ZOOM, _LOG_ZOOM))  # a pixel of the crop, likewise
        centre = centre + reach * rng.uniform(-1, 1, 2)
        quads = (tile.objects.quads - centre) / step
        if self.recipe.augment:
            turn = _random_turn(rng)
            around = 2 * math.ceil(side / 2 * np.abs(turn[0]).sum() + 1)  # holds the turned crop
            crop = _turned(self._square(tile, centre, around * step, around), turn, side)
            quads = quads @ turn
        else:
            crop = self._square(tile, centre, side * step, side)
        return Sample(np.asarray(crop.convert("RGB")), tile.objects.moved(quads + side / 2).within(side))
