"""The recipe that trains on crops of real images, whose settings are computed from the training labels."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from rotbench.detector.data.dataset import Dataset
from rotbench.detector.data.tiled import class_counts, epoch_of, plan_tiles, trainable
from rotbench.detector.recipe import Recipe
from rotloss.conventions import convert

PIXELS_PER_RUN, CROPS_PER_RUN = 360_000_000, 24_000  # whichever comes first; they set a run's time
# In the network's pixels.
_MEDIAN_SIZE, _MEDIAN_WIDTH = 28, 12  # the median object has at least this size, and this short side
_SMALL_SIZE = 10  # nine objects in ten have at least this
_TILE, _WHOLE_UP_TO = 768, 1200  # a somewhat larger image would give four tiles that are nearly the same
_CROPS = (96, 256)
_ANCHOR_SPAN = (16, 64)  # at least
_MAX_SCALE = 4
_FOURTH_LEVEL_FROM = 160
# Flips and turns slow a short run down, and blur any offset that the labels have from their objects.
# They pay once a run would show each object more often than this.
_MAX_REPEATS = 100


def _anchors(bounds: np.ndarray) -> dict[str, Any]:
    """Choose two anchor sizes per level and three shapes, from the (N, 2) sides of the objects' bounds."""
    least, most = np.percentile(np.sqrt(bounds.prod(1)), (2, 99))
    least, most = min(least, _ANCHOR_SPAN[0]), max(most, _ANCHOR_SPAN[1])
    sizes = np.geomspace(max(least, 4), most, 8 if most > _FOURTH_LEVEL_FROM else 6).round(1)
    ratio = round(float(np.percentile(bounds.max(1) / bounds.min(1), 67).clip(1.5, 8)), 1)
    return {"anchor_sizes": sizes.reshape(-1, 2).tolist(), "anchor_ratios": [round(1 / ratio, 3), 1, ratio]}


def _class_shares(objects: np.ndarray) -> list[float]:
    """Share the crops out by the square root of each class's number of objects.

    Equal shares would spend much of a short run on the few objects of a rare class.
    """
    return list(map(float, (np.sqrt(objects) / np.sqrt(objects).sum()).round(6)))


def crop_recipe(dataset: Dataset, processes: int, **given: Any) -> Recipe:
    """Compute a recipe from the labels. The given settings take precedence, and the others adapt to them."""
    quads = np.concatenate([objects.without_regions().quads for objects in trainable(dataset)])
    bounds, widths = np.ptp(quads, axis=1), convert(quads.reshape(-1, 8), "corners", "le90")[:, 3]
    small, median = np.percentile(np.sqrt(bounds.prod(1)), (10, 50))
    long, longest = np.percentile(bounds.max(1), (95, 99))
    scale = max(_MEDIAN_SIZE / median, _MEDIAN_WIDTH / np.median(widths), _SMALL_SIZE / small)
    scale = min(scale, _MAX_SCALE, _TILE / 2 / longest)
    images = np.percentile([max(image.width, image.height) for image, _ in dataset.train], 95)
    tile = given.get("tile", math.ceil(images if images * scale <= _WHOLE_UP_TO else _TILE / scale))
    size = given.get("size", max(round(tile * scale), 1))
    scale = size / tile
    derived: dict[str, Any] = {
        "backbone": "small",
        "weights": "none" if given.get("backbone", "small") == "small" else "imagenet",
        "optimiser": "muon",
        "lr": 6e-3,
        "epochs": 1,
        "tile": tile,
        "size": size,
        "overlap": min(math.ceil(longest), tile // 2),
        "crop": (crop := int(np.clip(32 * round(long * scale / 32), *_CROPS))),
        "batch_size": max(8, processes),
    }
    recipe = Recipe(**derived | _anchors(bounds * scale) | given)
    counts = class_counts(plan_tiles(dataset, recipe), len(dataset.classes))
    if recipe.balance and len(dataset.classes) > 1:
        recipe = replace(recipe, class_shares=_class_shares(counts.sum(0)))
    epoch = len(epoch_of(counts, recipe))
    epoch = recipe.batch_size * math.ceil(epoch / recipe.batch_size)
    epochs = given.get("epochs", max(round(min(PIXELS_PER_RUN / crop**2, CROPS_PER_RUN) / epoch), 1))
    augment = given.get("augment", epochs * epoch > _MAX_REPEATS * len(quads))
    return replace(recipe, epochs=epochs, augment=augment)
