"""A data set as the paper trains on it: cut into tiles, balanced by class, and augmented."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.detector.data.dataset import Dataset
from rotbench.detector.data.image_store import ImageStore
from rotbench.detector.data.images import read_pixels
from rotbench.detector.data.samples import Objects, Pixels, Sample, flipped, greyed, rotated
from rotbench.detector.data.tiles import origins, scaled
from rotbench.detector.recipe import Recipe
from rotbench.errors import InputError
from rotloss.conventions import convert

BALANCED_COUNT = 10_000
_MIN_SIDE = 1.0  # pixels; real labels hold boxes of no area
_NO_LABEL = (
    "no training label is an object that is a pixel wide and inside its image; corners must be in pixels"
)
_ANGLES = [degrees for degrees in range(-90, 91, 15) if degrees]


class Tile(NamedTuple):
    image: int
    x: int
    y: int
    objects: Objects


def trainable(dataset: Dataset) -> list[Objects]:
    """Return each training image's objects and ignored regions, except those under one pixel wide."""
    wide = [
        objects.where(convert(objects.quads.reshape(-1, 8), "corners", "le90")[:, 3] >= _MIN_SIDE)
        for _, objects in dataset.train
    ]
    if not any(len(objects.without_regions().classes) for objects in wide):
        raise InputError(_NO_LABEL)
    return wide


def plan_tiles(dataset: Dataset, recipe: Recipe) -> list[Tile]:
    """List the tiles.

    An object belongs, whole, to every tile that contains its centre. Tiles without an object are kept only
    for the recipe on crops.
    """
    tiles = [
        Tile(number, x, y, objects.moved(objects.quads - (x, y)).within(recipe.tile))
        for number, ((image, _), objects) in enumerate(zip(dataset.train, trainable(dataset), strict=True))
        for x, y in origins(image.width, image.height, recipe)
    ]
    if not (occupied := [tile for tile in tiles if len(tile.objects.without_regions().classes)]):
        raise InputError(_NO_LABEL)
    return tiles if recipe.crop else occupied


def balanced(counts: np.ndarray) -> list[int]:
    """Return the tiles of one epoch, with those of rare classes repeated.

    `counts` has the number of objects per tile and class. Each class is filled up to the paper's count, or to
    that of the commonest class if that is lower, so that a small data set is not inflated.
    """
    epoch, totals = list(range(len(counts))), counts.sum(axis=0)
    goal = min(BALANCED_COUNT, totals.max())
    for rare in np.argsort(totals, kind="stable"):
        holders, copies = np.flatnonzero(counts[:, rare]), 0
        while len(holders) and totals[rare] < goal:
            epoch.append(int(holders[copies % len(holders)]))
            totals += counts[epoch[-1]]
            copies += 1
    return epoch


def class_counts(tiles: list[Tile], classes: int) -> np.ndarray:
    """Return the number of objects in each tile and class, as a (tiles, classes) array."""
    return np.array(
        [np.bincount(tile.objects.without_regions().classes, minlength=classes) for tile in tiles]
    )


def epoch_of(counts: np.ndarray, recipe: Recipe) -> list[int]:
    """Return the indices of the tiles of one epoch. Tiles without an object are left out."""
    repeats = recipe.balance and not recipe.class_shares
    return [index for index in (balanced(counts) if repeats else range(len(counts))) if counts[index].any()]


class Tiled:
    """A source whose samples are whole tiles."""

    def __init__(self, dataset: Dataset, recipe: Recipe, folder: Path) -> None:
        self.dataset, self.recipe = dataset, recipe
        self.store = ImageStore([image for image, _ in dataset.train], folder)
        self.tiles = plan_tiles(dataset, recipe)
        self.classes = dataset.classes
        self.held_out = dataset.held_out_names
        self.epoch = epoch_of(class_counts(self.tiles, len(self.classes)), recipe)

    def __len__(self) -> int:
        return len(self.epoch)

    def training_sample(self, index: int, rng: np.random.Generator) -> Sample:
        tile, recipe = self.tiles[self.epoch[index]], self.recipe
        picture = self.store.read(tile.image, (tile.x, tile.y, tile.x + recipe.tile, tile.y + recipe.tile))
        sample = Sample(
            scaled(np.asarray(picture.convert("RGB")), recipe.size),
            tile.objects.moved(tile.objects.quads * (recipe.size / recipe.tile)),
        )
        if not recipe.augment:
            return sample
        if rng.random() < 0.1:
            sample = greyed(sample)
        if rng.random() < 0.5:
            sample = rotated(sample, float(rng.choice(_ANGLES)))
        return flipped(sample, rng)

    def held_out_pixels(self, index: int) -> Pixels:
        return read_pixels(self.dataset.held_out[index].image.path, check_depth=False)

    def held_out_objects(self, index: int) -> Objects:
        return self.dataset.held_out[index].objects
