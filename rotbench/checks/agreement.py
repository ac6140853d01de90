"""Measure how closely a loss and its gradient follow the exact IoU."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

import rotref
from rotbench.boxes.families import Boxes, boxes, generator, jittered
from rotbench.checks.evaluate import Batch
from rotbench.checks.probe import Probe
from rotbench.checks.rule import norm, scales
from rotloss.conventions import convert


@cache
def overlapping(seed: int, count: int = 2000) -> tuple[Boxes, Boxes, NDArray]:
    """Return pairs from a perfect match to barely touching, in the le90 convention, and their exact IoU."""
    rng = generator(seed, "agreement")
    target = boxes(rng, count)
    pred = jittered(rng, target, rng.uniform(0.01, 0.9, count))
    pred, target = (convert(box, "radians", "le90") for box in (pred, target))
    iou = rotref.skew_iou(pred, target)
    return pred[iou > 0], target[iou > 0], iou[iou > 0]


def _ranks(numbers: NDArray) -> NDArray:
    _, group, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[group]


def rank_correlation(a: NDArray, b: NDArray) -> float:
    """Return Spearman's rank correlation, or NaN if either argument is constant."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef(_ranks(a), _ranks(b))[0, 1])


def monotone_spread(x: NDArray, y: NDArray) -> float:
    """Return the RMS residual of the isotonic regression of y on x, by pooling adjacent violators."""
    _, group, counts = np.unique(x, return_inverse=True, return_counts=True)
    pools: list[tuple[float, int]] = []
    for total, count in zip(np.bincount(group, y), counts, strict=True):
        while pools and pools[-1][0] * count > total * pools[-1][1]:
            earlier = pools.pop()
            total, count = total + earlier[0], count + earlier[1]
        pools.append((total, count))
    fitted = np.repeat([total / count for total, count in pools], [count for _, count in pools])
    return float(np.sqrt(np.mean((y[np.argsort(x)] - fitted) ** 2)))


def agreement(values: NDArray, iou: NDArray) -> dict[str, float]:
    return {"rank_correlation": rank_correlation(values, 1 - iou), "spread": monotone_spread(values, 1 - iou)}


def measure_agreement(probe: Probe) -> dict[str, float]:
    pred, target, iou = overlapping(probe.seed)
    return agreement(probe.values(pred, target), iou)


def downhill_gains(probe: Probe) -> tuple[Batch, NDArray]:
    """Return some pairs, and the change of their exact IoU after a small step against the gradient."""
    pred, target, iou = (x[:1000] for x in overlapping(probe.seed))
    batch = Batch.of(pred, target)
    scale, gradient = scales(batch), np.nan_to_num(probe.gradients(pred, target), posinf=0, neginf=0)
    step = 1e-4 * scale**2 * gradient / np.maximum(norm(gradient, scale), 1e-300)[:, None]
    return batch, rotref.skew_iou(pred - step, target) - iou
