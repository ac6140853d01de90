"""Every setting that decides what a run computes, apart from its data, its loss and its seed."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rotbench.errors import InputError

# In a crop every coarse cell sees the convolutions' padding, and the network comes to rely on it: on whole
# tiles it then finds objects in plain ground. So a run on crops ends with some steps on wider ones.
WIDE_SHARE, WIDE_FACTOR, WIDE_LR = 1 / 8, 2, 0.2
RESNETS = ("resnet18", "resnet50", "resnet101", "resnet152")
CROP_BACKBONES = ("small", "resnet18")  # on real data, these train on crops
_FROM_LABELS = ("crop", "anchor_sizes", "anchor_ratios", "class_shares")


@dataclass(frozen=True)
class Recipe:
    backbone: str
    weights: str  # "imagenet", "none", or the digest of a file
    optimiser: str  # "sgd" on the paper's schedule, or "adamw" or "muon" on a cosine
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
    # Only the small recipe for real data has these. They are in the network's pixels.
    crop: int | None = None  # it trains on squares of this side, cut from the tiles
    anchor_sizes: Sequence[Sequence[float]] | None = None  # for each level
    anchor_ratios: Sequence[float] | None = None
    class_shares: Sequence[float] | None = None  # how often a crop is aimed at each class

    @property
    def has_light_resnet(self) -> bool:
        """Whether a ResNet trains on crops, which is the recipe that is meant for a CPU."""
        return bool(self.crop) and self.backbone != "small"

    def __post_init__(self) -> None:
        if self.backbone == "small" and self.weights != "none":
            raise InputError("the small backbone has no pretrained weights; leave out --weights")
        if self.overlap > self.tile * 3 // 4:
            raise InputError(f"--overlap {self.overlap} is more than three quarters of a tile of {self.tile}")
        if not math.isfinite(self.lr * self.box_weight):
            raise InputError("--lr and --box-weight must be finite")

    @property
    def settings(self) -> dict[str, Any]:
        """As files hold it, and as a folder is named after it."""
        return {name: value for name, value in asdict(self).items() if value or name not in _FROM_LABELS}

    def lr_at(self, fraction: float) -> float:
        """Return the learning rate after `fraction` of the epochs.

        The steps on wide crops have a fraction above 1.
        """
        if fraction >= 1:
            return self.lr * WIDE_LR * (1 + math.cos(math.pi * (fraction - 1) / WIDE_SHARE)) / 2
        if self.optimiser != "sgd":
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
    """Return the recipe for whole tiles or scenes.

    The data sets the default sizes, and the backbone sets the optimiser.
    """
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
    return replace(usual, **derived | given)
