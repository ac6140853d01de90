"""Crowded random scenes, on which the rules of the protocols give different results."""

import numpy as np

from rotbench.scoring import Detections, Labels


def crowded_scene(seed, upright=False, digits=12):
    """Return detections and labels as (cx, cy, w, h, theta), in 4 images of 3 classes.

    The labels overlap, some are identical, and the ignored ones are large enough to cover detections.
    """
    rng = np.random.default_rng(seed)
    boxes = rng.uniform([60, 60, 30, 15, 0], [100, 100, 50, 30, 0.8], (150, 5))
    images, classes = rng.integers(0, 4, 150), rng.integers(0, 3, 150)
    for column in (boxes, images, classes):
        column[:10] = column[10:20]
    source = rng.integers(0, 150, 400)
    found = boxes[source] + rng.normal(0, [2, 2, 2, 2, 0.05], (400, 5)) * rng.uniform(0, 2, (400, 1))
    ignored = rng.random(150) < 0.05
    boxes[ignored, 2:4] *= 1.5
    if upright:  # whole numbers, so that some IoUs equal a threshold or each other
        boxes, found = (np.round(each / 2) * [2, 2, 2, 2, 0] for each in (boxes, found))
    detections = Detections(images[source], classes[source], found, rng.random(400).round(digits))
    return detections, Labels(images, classes, boxes, rng.random(150) < 0.2, ignored)
