"""The rectangles that MMRotate scores in place of the labels' quadrilaterals."""

import math
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from rotbench.annotations.records import Floats
from rotbench.annotations.shapes import as_boxes


def has_opencv() -> bool:
    return find_spec("cv2") is not None


def mmrotate_rectangles(quads: Floats) -> Floats:
    """Convert (N, 8) corners to (N, 5) rectangles of least area.

    Some quadrilaterals have two such rectangles. MMRotate's choice follows from the float32 rounding in
    OpenCV, so only OpenCV reproduces it. It is installed wherever MMRotate is.
    """
    if not has_opencv():
        return as_boxes(quads)
    rectangles = map(import_module("cv2").minAreaRect, quads.astype(np.float32).reshape(-1, 4, 2))
    boxes = [(*centre, *sides, math.radians(degrees)) for centre, sides, degrees in rectangles]
    return np.reshape(boxes, (-1, 5))
