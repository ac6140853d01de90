"""The ratio of two times that were measured in pairs, with its confidence interval."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
_TRIMMED = 0.2  # the share of the pairs that is left out at each end


class Ratio(NamedTuple):
    estimate: float
    low: float
    high: float

    def includes(self, number: float) -> bool:
        return self.low <= number <= self.high

    def inverted(self) -> "Ratio":
        return Ratio(1 / self.estimate, 1 / self.high, 1 / self.low)


@cache
def student_quantile(degrees: float) -> float:
    """Return the t that Student's distribution stays within, in absolute value, with `CONFIDENCE`.

    With t = √degrees · tan θ, the density of θ is proportional to cos θ to the power of degrees − 1.
    """
    edges = np.linspace(0, math.pi / 2, 4097)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """Estimate a ratio from two or more pairs of times.

    The estimate is the trimmed mean of the logarithms, so a few disturbed pairs do not move it. The interval
    is Tukey and McLaughlin's, which is Student's where there are too few pairs to trim any.
    """
    logs = np.sort(np.log(np.divide(numerators, denominators)))
    cut = int(_TRIMMED * len(logs))
    kept = logs[cut : len(logs) - cut]
    squares = np.clip(logs, kept[0], kept[-1]).var() * len(logs)
    margin = student_quantile(len(kept) - 1) * math.sqrt(squares / (len(kept) * (len(kept) - 1)))
    return Ratio(*np.exp(kept.mean() + np.array([0, -margin, margin])).tolist())
