"""Every setting that decides what a run computes, apart from its data, its loss and its seed."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rotbench.errors import InputError


@dataclass(frozen=True)
class Recipe:
    backbone: str
    weights: str  # "imagenet", "none", or the digest of a file
    optimiser: str  # "sgd" on the paper's schedule, or "adamw" on a cosine
    epochs: int
    batch_size: int  # of all processes together
    lr: float
    tile: int  # the side of a tile in the image
    overlap: int
    size: int  # the side of a tile as the network sees it
    augment: bool = True
    balance: bool = True
    refine: bool = False
    head: int | None = None  # 5 or 8 parameters; None leaves it to the loss
    convention: str = "oc"  # how five-parameter targets are written
    box_weight: float = 1.0

    def lr_at(self, fraction: float) -> float:
        """The learning rate once `fraction` of the run is done."""
        if self.optimiser == "adamw":
            return self.lr * min(0.1 + 0.9 * fraction / 0.03, (1 + math.cos(math.pi * fraction)) / 2)
        warm_up = min(0.1 + 0.9 * fraction / 0.25, 1)
        return self.lr * warm_up * 0.1 ** ((fraction >= 18 / 30) + (fraction >= 24 / 30))


SYNTHETIC = Recipe(
    "small", "none", "adamw", epochs=12, batch_size=16, lr=4e-3, tile=96, overlap=0, size=96, balance=False
)
PAPER = Recipe(
    "resnet50", "imagenet", "sgd", epochs=30, batch_size=1, lr=5e-4, tile=600, overlap=150, size=800
)


def choose_recipe(real_data: bool, processes: int, **given: Any) -> Recipe:
    """Sizes default by the data and the optimiser by the backbone. A setting of None is not given."""
    given = {name: value for name, value in given.items() if value is not None}
    usual = PAPER if real_data else SYNTHETIC
    small = given.get("backbone", usual.backbone) == "small"
    batch_size = given.get("batch_size", max(usual.batch_size, processes))
    like = SYNTHETIC if small else PAPER
    tile = given.get("tile", usual.tile)
    derived = {
        "optimiser": like.optimiser,
        "weights": like.weights,
        "batch_size": batch_size,
        "lr": like.lr if small else like.lr * batch_size,
        "overlap": tile * usual.overlap // usual.tile,
        "size": tile * usual.size // usual.tile,
    }
    recipe = replace(usual, **derived | given)
    if small and recipe.weights != "none":
        raise InputError("the small backbone has no pretrained weights; leave out --weights")
    if recipe.overlap > recipe.tile * 3 // 4:
        raise InputError(f"--overlap {recipe.overlap} is more than three quarters of a tile of {recipe.tile}")
    if recipe.batch_size < processes:
        raise InputError(f"--batch-size {recipe.batch_size} cannot be shared by {processes} processes")
    if not math.isfinite(recipe.lr * recipe.box_weight):
        raise InputError("--lr and --box-weight must be finite")
    return recipe
