"""Synthetic scenes, with one class for each kind of object that a rotated-box loss finds hard."""

import math

import numpy as np

from rotbench.annotations.records import Floats
from rotbench.detector.data.samples import Objects, Pixels, Sample, flipped
from rotbench.detector.recipe import SYNTHETIC
from rotref.corners import box_corners

SCENES = 4096
SIDE = SYNTHETIC.size
_COLOURS = {
    "long": (215, 90, 70),
    "square": (225, 205, 90),
    "dense": (110, 200, 225),
    "boundary": (200, 120, 220),
}
_GAP = 2.0
_TRIES = 10
_Y, _X = np.mgrid[:SIDE, :SIDE].astype(np.float32) + np.float32(0.5)


def _shape(kind: str, rng: np.random.Generator) -> tuple[float, float, float, int]:
    """Draw an object's length, width and angle, and the number of such objects that lie side by side."""
    angle = rng.uniform(0, math.pi)
    if kind == "long":
        length = rng.uniform(36, 60)
        return length, length / rng.uniform(4, 7), angle, 1
    if kind == "square":
        side = rng.uniform(13, 26)
        return side * rng.uniform(1, 1.05), side, angle, 1
    if kind == "dense":
        return rng.uniform(16, 22), rng.uniform(8, 10), angle, int(rng.integers(3, 6))
    length = rng.uniform(22, 40)
    near_an_axis = int(rng.integers(2)) * math.pi / 2 + math.radians(rng.uniform(-3, 3))
    return length, length / rng.uniform(2, 3.5), near_an_axis, 1


def _distance(x: float, y: float, w: float, h: float, angle: float) -> np.ndarray:
    """Return each pixel's distance from the box, which is negative inside it."""
    cos, sin, dx, dy = math.cos(angle), math.sin(angle), _X - x, _Y - y
    return np.maximum(np.abs(dx * cos + dy * sin) - w / 2, np.abs(dy * cos - dx * sin) - h / 2)


def _place(kind: str, taken: np.ndarray, rng: np.random.Generator) -> list[list[float]]:
    """Place one object or one row of objects at random, and mark it in `taken`.

    Return its boxes, or no boxes if the place is not free.
    """
    w, h, angle, count = _shape(kind, rng)
    cos, sin, row = math.cos(angle), math.sin(angle), count * (h + _GAP) - _GAP
    reach = (w * abs(cos) + row * abs(sin)) / 2, (w * abs(sin) + row * abs(cos)) / 2
    x, y = (rng.uniform(half, SIDE - half) for half in reach)
    distance = _distance(x, y, w, row, angle)
    if taken[distance < _GAP].any():
        return []
    taken |= distance < 0
    offsets = [(i - (count - 1) / 2) * (h + _GAP) for i in range(count)]
    return [[x - offset * sin, y + offset * cos, w, h, angle] for offset in offsets]


def draw_scene(rng: np.random.Generator) -> Sample:
    slope = (_X - SIDE / 2) * rng.uniform(-0.3, 0.3) + (_Y - SIDE / 2) * rng.uniform(-0.3, 0.3)
    canvas = rng.uniform(50, 110, (3, 1, 1)).astype(np.float32) + slope
    taken = np.zeros((SIDE, SIDE), bool)
    boxes, classes = [], []
    for index in rng.integers(len(_COLOURS), size=_TRIES):
        kind, colour = list(_COLOURS.items())[index]
        for box in _place(kind, taken, rng):
            cover = (0.5 - _distance(*box)).clip(0, 1)
            canvas += cover * (rng.normal(colour, 18).astype(np.float32)[:, None, None] - canvas)
            boxes.append(box)
            classes.append(index)
    canvas += 30 * (rng.random(canvas.shape, np.float32) - 0.5)
    pixels = np.ascontiguousarray(canvas.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))
    quads: Floats = box_corners(np.array(boxes)).reshape(-1, 4, 2)
    return Sample(pixels, Objects(quads, np.array(classes), np.zeros(len(boxes), bool)))


class Scenes:
    """The same scenes for every loss and seed, each drawn when first needed."""

    classes = tuple(_COLOURS)

    def __init__(self, count: int, augment: bool = True) -> None:
        self.count, self.augment = count, augment
        self.held_out = [f"scene{index:05}" for index in range(math.ceil(count / 8))]
        self._drawn: dict[tuple[bool, int], Sample] = {}

    def __len__(self) -> int:
        return self.count

    def _scene(self, held_out: bool, index: int) -> Sample:
        if (held_out, index) not in self._drawn:
            self._drawn[held_out, index] = draw_scene(np.random.default_rng([held_out, index]))
        return self._drawn[held_out, index]

    def training_sample(self, index: int, rng: np.random.Generator) -> Sample:
        scene = self._scene(False, index)
        return flipped(scene, rng) if self.augment else scene

    def held_out_pixels(self, index: int) -> Pixels:
        return self._scene(True, index).pixels

    def held_out_objects(self, index: int) -> Objects:
        return self._scene(True, index).objects
