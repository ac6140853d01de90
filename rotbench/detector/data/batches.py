"""Make each step's batch from the seed and the step alone, so that a resumed run gets the same batches."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rotbench.detector.data.crops import Cropped
from rotbench.detector.data.samples import IGNORE, Source
from rotbench.detector.recipe import WIDE_SHARE, Recipe
from rotloss.conventions import convert


class TrainingBatch(NamedTuple):
    """The objects of all its images are in one list."""

    pixels: Tensor  # (B, size, size, 3)
    quads: Tensor  # (N, 8)
    boxes: Tensor  # (N, 5)
    classes: Tensor  # (N,)
    counts: list[int]  # objects in each image
    regions: Sequence[Tensor] = ()  # the (R, 8) corners of each image's ignored regions

    def to(self, device: torch.device) -> "TrainingBatch":
        pixels, quads, boxes, classes = (tensor.to(device, non_blocking=True) for tensor in self[:4])
        regions = [tensor.to(device, non_blocking=True) for tensor in self.regions]
        return TrainingBatch(pixels, quads, boxes, classes, self.counts, regions)


class Batches(torch.utils.data.Dataset[TrainingBatch]):
    """One process's share. An epoch's last batch is filled up from its first samples."""

    def __init__(self, source: Source, recipe: Recipe, seed: int, rank: int = 0, processes: int = 1) -> None:
        self.source, self.recipe, self.seed = source, recipe, seed
        self.share = range(rank, recipe.batch_size, processes)
        self.per_epoch = math.ceil(len(source) / recipe.batch_size)
        self.in_epochs = recipe.epochs * self.per_epoch
        self.steps = self.in_epochs + (int(WIDE_SHARE * self.in_epochs) if recipe.crop else 0)
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __getitem__(self, step: int) -> TrainingBatch:
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([0, epoch, self.seed]).permutation(len(self.source))
        draw = self.source.training_sample
        if step >= self.in_epochs and isinstance(self.source, Cropped):
            draw = partial(self.source.training_sample, wide=True)
        samples = [
            draw(
                int(self._order[(index * self.recipe.batch_size + place) % len(self._order)]),
                np.random.default_rng([1, step, place, self.seed]),
            )
            for place in self.share
        ]
        objects = [sample.objects.without_regions() for sample in samples]
        regions = [sample.objects.quads[sample.objects.classes == IGNORE] for sample in samples]
        quads = torch.from_numpy(np.concatenate([each.quads for each in objects])).flatten(1)
        return TrainingBatch(
            torch.from_numpy(np.stack([sample.pixels for sample in samples])),
            quads.float(),
            convert(quads, "corners", self.recipe.convention).float(),
            torch.from_numpy(np.concatenate([each.classes for each in objects])),
            [len(each.classes) for each in objects],
            [torch.from_numpy(each).flatten(1).float() for each in regions],
        )
