"""Confidence intervals of the difference between two losses."""

import numpy as np
import pytest

from rotbench.detector.differences import Gain, Measured, differences, measure
from rotbench.scoring import Detections, Labels, score
from rotbench.scoring.precision import match


def test_a_verdict_needs_a_gain_beyond_the_margin():
    found = [Gain(*each).verdict for each in ((2, 1), (-2, 1), (1, 2), (0, 0), (9, None))]
    assert found == ["holds", "reversed", "unclear", "unclear", "one seed"]


def test_seeds_and_images_both_widen_the_interval():
    def measured(seeds, resampled):
        return Measured(np.tile(np.array(seeds)[:, None], 3), np.tile(resampled[:, None], 3))

    noise = np.tile([-1.0, 1.0], 250)
    by_seeds = differences(measured([4, 5, 6], noise), measured([1, 2, 3], noise))["map50"]
    assert by_seeds == pytest.approx((3, 2.776 * (2 / 3) ** 0.5), abs=1e-3)  # shared noise cancels
    by_images = differences(measured([5, 5, 5], noise), measured([2, 2, 2], -noise))["map50"]
    assert by_images == pytest.approx((3, 1.965 * 2), abs=0.01)


def scene(rng, images, skill):
    labels = Labels(
        np.arange(images).repeat(2),
        np.tile([0, 1], images),
        np.tile([[20.0, 20, 30, 10, 0], [80, 80, 30, 10, 0]], (images, 1)),
        np.arange(2 * images) % 7 == 3,
        np.arange(2 * images) % 11 == 5,
    )
    boxes = labels.boxes + rng.normal(0, 1 / skill, labels.boxes.shape) * [1, 1, 0, 0, 0]
    return Detections(labels.images, labels.classes, boxes, rng.random(2 * images)), labels


@pytest.mark.parametrize("form", ["11-point", "area"])
def test_a_sample_of_images_scores_as_copies_of_them_do(form):
    rng = np.random.default_rng(0)
    found, labels = scene(rng, 12, 0.4)
    counts = np.bincount(rng.integers(12, size=12), minlength=12)

    def copies(table):
        rows = [(row, copy) for row, image in enumerate(table.images) for copy in range(counts[image])]
        rows, copy = np.array(rows).T
        return type(table)(table.images[rows] + 100 * copy, *(column[rows] for column in table[1:]))

    assert match(found, labels).repeated(counts).scores(form) == score(copies(found), copies(labels), form)


def test_the_bootstrap_gives_the_spread_between_sets_of_images():
    rng = np.random.default_rng(0)
    truth = np.std([100 * score(*scene(rng, 40, 0.4), "area").map50 for _ in range(100)])
    matches = match(*scene(rng, 40, 0.4))
    assert measure([matches, matches], 40, "area").resampled[:, 0].std() == pytest.approx(truth, rel=0.25)
