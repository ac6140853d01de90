"""Differences in AP between losses, with their uncertainty from the seeds and from the held-out images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rotbench.annotations.records import Floats
from rotbench.scoring.precision import Matches
from rotbench.timing.ratios import student_quantile

FIGURES = {"map50": "AP50", "map75": "AP75", "map50_95": "mAP50:95"}
SAMPLES = 500


class Measured(NamedTuple):
    """One loss's FIGURES, in percent."""

    by_seed: Floats  # (seeds, figures)
    resampled: Floats  # (SAMPLES, figures): the mean of the seeds, on each bootstrap sample of the images


class Gain(NamedTuple):
    gain: float
    margin: float | None  # half the confidence interval; None with one seed

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "one seed"
        return "unclear" if abs(self.gain) <= self.margin else "holds" if self.gain > 0 else "reversed"


def measure(runs: Sequence[Matches], images: int, form: str) -> Measured:
    """Score each seed, and bootstrap samples of the images. Every loss gets the same samples."""

    def figures(matches: Matches) -> list[float]:
        scores = matches.scores(form)
        return [100 * getattr(scores, figure) for figure in FIGURES]

    resampled: list[Floats] = []
    labelled = [
        runs[0].images[i] for own in runs[0].classes.values() for i in np.unique(own.label_images).tolist()
    ]
    rng = np.random.default_rng(0)
    while len(runs) > 1 and len(resampled) < SAMPLES:
        counts = np.bincount(rng.integers(images, size=images), minlength=images)
        if counts[labelled].any():  # with nothing to find there is no AP
            resampled.append(np.mean([figures(run.repeated(counts[run.images])) for run in runs], axis=0))
    return Measured(np.array(list(map(figures, runs))), np.array(resampled))


def _margin(terms: list[tuple[float, int]]) -> float:
    """Return Welch's margin of error, from independent variances and their degrees of freedom."""
    if not (variance := sum(term for term, _ in terms)):
        return 0.0
    degrees = 1 / sum((term / variance) ** 2 / freedom for term, freedom in terms)
    return student_quantile(degrees) * math.sqrt(variance)


def differences(first: Measured, second: Measured) -> dict[str, Gain]:
    """Return the gain in each figure, with its margin.

    The samples of images are paired, so a hard image's effect on both losses cancels.
    """
    found = {}
    for i, figure in enumerate(FIGURES):
        seeds, margin = (first.by_seed[:, i], second.by_seed[:, i]), None
        if min(map(len, seeds)) > 1:
            terms = [(float(np.var(each, ddof=1)) / len(each), len(each) - 1) for each in seeds]
            gaps = first.resampled[:, i] - second.resampled[:, i]
            margin = _margin([*terms, (float(np.var(gaps, ddof=1)), len(gaps) - 1)])
        found[figure] = Gain(float(seeds[0].mean() - seeds[1].mean()), margin)
    return found
