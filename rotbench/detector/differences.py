"""Differences in AP between losses, with their uncertainty from the seeds and from the held-out images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mpmath
import numpy as np

from rotbench.annotations.records import Floats
from rotbench.scoring.precision import Matches

FIGURES = {"map50": "AP50", "map75": "AP75", "map50_95": "mAP50:95"}
CONFIDENCE = 0.95
SAMPLES = 500


class Measured(NamedTuple):
    """One loss's FIGURES, in percent."""

    by_seed: Floats  # (seeds, figures)
    resampled: Floats  # (SAMPLES, figures): the mean of the seeds, on each bootstrap sample of the images


class Difference(NamedTuple):
    gain: float
    margin: float | None  # half the confidence interval; None with one seed

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "one seed"
        return "unclear" if abs(self.gain) <= self.margin else "holds" if self.gain > 0 else "reversed"


def measure(runs: Sequence[Matches], images: int, form: str) -> Measured:
    """Every loss gets the same samples of the images, which are numbered from 0."""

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


def t_quantile(freedom: float) -> float:
    """Student's t lies within ± this with a probability of CONFIDENCE."""

    def excess(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), True) - (1 - CONFIDENCE)

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-8))


def _margin(terms: list[tuple[float, int]]) -> float:
    """Welch's, from independent variances and their degrees of freedom."""
    if not (variance := sum(term for term, _ in terms)):
        return 0.0
    return t_quantile(1 / sum((term / variance) ** 2 / freedom for term, freedom in terms)) * math.sqrt(
        variance
    )


def differences(first: Measured, second: Measured) -> dict[str, Difference]:
    """The samples of images are paired, so what a hard image does to both losses cancels."""
    found = {}
    for i, figure in enumerate(FIGURES):
        seeds, margin = (first.by_seed[:, i], second.by_seed[:, i]), None
        if min(map(len, seeds)) > 1:
            terms = [(float(np.var(each, ddof=1)) / len(each), len(each) - 1) for each in seeds]
            gaps = first.resampled[:, i] - second.resampled[:, i]
            margin = _margin([*terms, (float(np.var(gaps, ddof=1)), len(gaps) - 1)])
        found[figure] = Difference(float(seeds[0].mean() - seeds[1].mean()), margin)
    return found
