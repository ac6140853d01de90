"""The interface of a source of training images, and the augmentations that the sources share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotbench.annotations.records import Floats

Pixels = NDArray[np.uint8]  # (height, width, 3)
IGNORE = -1  # the class number of a region that is neither an object nor background


class Objects(NamedTuple):
    quads: Floats  # (N, 4, 2). The first pixel covers 0 to 1.
    classes: NDArray[np.int64]
    difficult: NDArray[np.bool_]

    def moved(self, quads: Floats) -> "Objects":
        return self._replace(quads=quads)

    def where(self, keep: NDArray[np.bool_]) -> "Objects":
        return Objects(self.quads[keep], self.classes[keep], self.difficult[keep])

    def without_regions(self) -> "Objects":
        return self.where(self.classes != IGNORE)

    def within(self, side: float) -> "Objects":
        """Keep the objects whose centre lies in a square at the origin, and the regions that touch it."""
        centres = self.quads.mean(axis=1)
        centred = ((centres >= 0) & (centres < side)).all(axis=1)
        reaching = ((self.quads.max(axis=1) > 0) & (self.quads.min(axis=1) < side)).all(axis=1)
        return self.where(np.where(self.classes == IGNORE, reaching, centred))


class Sample(NamedTuple):
    pixels: Pixels
    objects: Objects


class Source(Protocol):
    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def held_out(self) -> Sequence[str]:
        """The names of the images to score on."""

    def __len__(self) -> int:
        """Return the number of samples in an epoch."""

    def training_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Return an augmented sample, at the size of the network's input."""

    def held_out_pixels(self, index: int) -> Pixels: ...

    def held_out_objects(self, index: int) -> Objects: ...


def flipped(sample: Sample, rng: np.random.Generator) -> Sample:
    """Flip a sample horizontally and vertically, each with a probability of one half."""
    pixels, quads = sample.pixels, sample.objects.quads.copy()
    for axis in (0, 1):
        if rng.random() < 0.5:
            pixels = np.flip(pixels, 1 - axis)
            quads[..., axis] = pixels.shape[1 - axis] - quads[..., axis]
    return Sample(pixels, sample.objects.moved(quads))


def rotated(sample: Sample, degrees: float) -> Sample:
    """Rotate a square sample anticlockwise about its centre. Objects whose centre leaves it are dropped."""
    side = len(sample.pixels)
    pixels = Image.fromarray(sample.pixels).rotate(degrees, Image.Resampling.BILINEAR)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    quads = (sample.objects.quads - side / 2) @ np.array([[cos, -sin], [sin, cos]]) + side / 2
    return Sample(np.asarray(pixels), sample.objects.moved(quads).within(side))


def greyed(sample: Sample) -> Sample:
    return sample._replace(pixels=np.asarray(Image.fromarray(sample.pixels).convert("L").convert("RGB")))
