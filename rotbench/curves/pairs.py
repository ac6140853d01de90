"""The pairs of boxes at which the losses are drawn."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import rotref
from rotbench.annotations.shapes import is_degenerate
from rotbench.boxes.families import Boxes, around, generator, jittered, shifted
from rotbench.checks.agreement import overlapping
from rotbench.errors import InputError
from rotloss.conventions import convert

DEFAULT_TARGET = (0.0, 0.0, 80.0, 20.0, 0.3)
SCATTER = "scatter"
_POINTS, _SCATTERED = 361, 2000
_LAG = math.radians(10)


class Series(NamedTuple):
    """The pairs along one axis of a picture."""

    name: str
    axis: str  # what x means
    x: NDArray
    pred: Boxes
    target: Boxes
    iou: NDArray
    logarithmic: bool = False
    # A gradient is drawn as the loss's derivative when the prediction changes in this direction.
    direction: Boxes | None = None
    derivative: str = ""  # the name of that derivative

    def iou_slope(self) -> NDArray:
        """Return the derivative of 1 − IoU along `direction`, by central differences."""
        assert self.direction is not None
        step = 1e-6 * self.direction
        behind, ahead = (rotref.skew_iou(self.pred + sign * step, self.target) for sign in (-1, 1))
        return (behind - ahead) / 2e-6


def typical(boxes: Boxes) -> Boxes:
    """Return the box whose sides are closest to the medians, moved to the origin."""
    boxes = boxes[~is_degenerate(np.asarray(boxes, float))]
    if not len(boxes):
        raise InputError("every box is degenerate (a side of about 0, or less), so there is no curve to draw")
    sides = np.log(np.sort(boxes[:, 2:4], axis=1))
    return np.array([0, 0, *boxes[abs(sides - np.median(sides, axis=0)).sum(1).argmin(), 2:]])


def near_miss(target: Boxes) -> Boxes:
    """Return a prediction that is slightly wrong in every parameter."""
    moved = shifted(target[None], 0.1 * target[2], 0.2 * target[3])[0]
    return moved * [1, 1, 0.85, 1.25, 1] + [0, 0, 0, 0, 0.4]


def sweeps(box: Boxes) -> list[Series]:
    """Return one series for each kind of error. In each series, only that error changes."""
    target = np.tile(box, (_POINTS, 1))
    tall, ramp = int(box[3] > box[2]), np.linspace(-1, 1, _POINTS)
    long = box[2 + tall]

    def changed(boxes: Boxes, columns: Sequence[int], values: NDArray) -> Boxes:
        boxes = boxes.copy()
        boxes[:, columns] = values.reshape(_POINTS, -1)
        return boxes

    def series(
        name: str, axis: str, x: NDArray, pred: Boxes, true: Boxes = target, log: bool = False
    ) -> Series:
        rotation = (np.tile([0.0, 0, 0, 0, 1], (_POINTS, 1)), "∂/∂θ")
        derivatives = {
            "offset": (shifted(target, long * (1 - tall), long * tall) - target, "∂/∂ shift"),
            "size": (pred * [0, 0, 1, 1, 0], "∂/∂ log factor"),
            "length": (pred * [0, 0, 1 - tall, tall, 0], "∂/∂ log factor"),
        }
        iou = rotref.skew_iou(pred, true)
        return Series(name, axis, x, pred, true, iou, log, *derivatives.get(name, rotation))

    turned = changed(target, [4], box[4] + ramp * math.pi)
    reach = 1.5 * ramp * long
    moved = shifted(target, reach * (1 - tall), reach * tall)
    factor, aspect = 4**ramp, 32 ** ((ramp + 1) / 2)
    scaled = changed(target, [2, 3], np.outer(factor, box[2:4]))
    stretched = changed(target, [2 + tall], factor * long)
    shaped = changed(target, [2 + tall, 3 - tall], np.sqrt(box[2] * box[3] * aspect[:, None] ** [1, -1]))
    behind = np.array([0, 0, 0, 0, _LAG])
    degrees = 90 + 30 * ramp
    crossing = changed(target, [4], np.radians(degrees - 90 * tall))
    trailing, leading = (convert(boxes, "radians", "le90") for boxes in (crossing - behind, crossing))
    return [
        series("angle", "rotation (degrees)", 180 * ramp, turned),
        series("offset", "shift (long sides)", 1.5 * ramp, moved),
        series("size", "factor on both sides", factor, scaled, log=True),
        series("length", "factor on the long side", factor, stretched, log=True),
        series("aspect", "aspect ratio (10° apart)", aspect, shaped - behind, shaped, log=True),
        series("boundary", "target angle (10° ahead)", degrees, trailing, leading),
    ]


def scattered(seed: int, boxes: Boxes | None = None) -> Series:
    """Return pairs that range from a perfect match to barely touching.

    They are the pairs of `verify`'s rank correlation, unless the user gives target boxes.
    """
    if boxes is None:
        pred, target, iou = overlapping(seed, _SCATTERED)
    else:
        rng, target = generator(seed, SCATTER), around(boxes, _SCATTERED, seed).target
        pred = jittered(rng, target, rng.uniform(0.01, 0.9, _SCATTERED))
        pred, target = (convert(box, "radians", "le90") for box in (pred, target))
        iou = rotref.skew_iou(pred, target)
    return Series(SCATTER, "IoU", iou, pred, target, iou)
