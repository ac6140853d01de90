"""Evaluate each loss along each series of pairs, and compute the masks of the Elliptic Energy Loss."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import rotref
from rotbench.boxes.families import Boxes
from rotbench.checks.agreement import rank_correlation
from rotbench.checks.findings import Finding
from rotbench.checks.safe import safe_evaluator
from rotbench.curves.pairs import Series
from rotbench.losses.loss import Loss
from rotbench.output.progress import Progress, silent
from rotref.pixels import ellipse_mask, place


@dataclass(frozen=True)
class Curves:
    loss: str
    values: dict[str, NDArray]  # by series; NaN where the loss raised
    fault: Finding | None
    gradients: dict[str, NDArray] = field(default_factory=dict)  # by series, along its `direction`

    def agreement(self, series: Series) -> float:
        """Return the rank correlation with 1 − IoU, over the pairs that overlap and have a finite loss."""
        values = self.values[series.name]
        fine = np.isfinite(values) & (series.iou > 0)
        return rank_correlation(values[fine], 1 - series.iou[fine]) if fine.sum() > 1 else np.nan


def measure(
    losses: list[Loss],
    series: list[Series],
    device: str = "cpu",
    progress: Progress = silent,
    gradients: bool = False,
) -> list[Curves]:
    """Evaluate each loss on each series. Gradients are the loss's own, and not the slopes of its values."""
    evaluators = [safe_evaluator(loss, device, gradient=False) for loss in losses]
    differentiators = [safe_evaluator(loss, device, gradient=True) if gradients else None for loss in losses]
    curves = []
    for done, (evaluate, differentiate) in enumerate(zip(evaluators, differentiators, strict=True)):
        progress(evaluate.loss.label, done, len(losses))
        values = {one.name: evaluate(one.pred, one.target)[:, 0] for one in series}
        for row in values.values():  # an axis that long would overflow
            row[abs(row) > 1e300] *= np.inf
        fault, slopes = evaluate.fault, {}
        if differentiate:
            with np.errstate(invalid="ignore"):  # an infinite gradient times 0
                slopes = {
                    one.name: (differentiate(one.pred, one.target)[:, 1:] * one.direction).sum(1)
                    for one in series
                    if one.direction is not None
                }
            fault = fault or differentiate.fault
        curves.append(Curves(evaluate.loss.label, values, fault, slopes))
    return curves


@dataclass(frozen=True)
class Masks:
    eel: Loss
    value: float
    iou: float
    boxes: dict[str, Boxes]  # "target" and "prediction", in the grid's pixels
    images: dict[str, NDArray]  # likewise, each (y, x)


def masks(eel: Loss, pred: Boxes, target: Boxes) -> Masks:
    tsize, k = eel.parameters["tsize"], eel.parameters["k"]
    _, *pair = place(pred[None], target[None], None, tsize, np)
    placed = dict(zip(("prediction", "target"), pair, strict=True))
    return Masks(
        eel,
        float(eel.reference(pred[None], target[None])[0]),
        float(rotref.skew_iou(pred, target)),
        {name: np.concatenate(box) * [1, 1, 2, 2, 1] for name, box in placed.items()},
        {name: ellipse_mask(box, tsize, k, np)[0] for name, box in placed.items()},
    )
