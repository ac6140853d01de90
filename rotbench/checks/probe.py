"""A loss as a plain function of NumPy boxes, for measuring how it behaves."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rotbench.boxes.families import Boxes, family, generator
from rotbench.checks.evaluate import Batch, implementation
from rotbench.checks.rule import Typical
from rotbench.losses.loss import Loss

T = TypeVar("T")


@dataclass(frozen=True)
class Probe:
    loss: Loss
    seed: int = 0

    @property
    def dtype(self) -> str:
        return self.loss.widest_dtype

    @property
    def has_gradient(self) -> bool:
        return not self.loss.no_gradient

    def rng(self, purpose: str) -> Generator:
        return generator(self.seed, purpose)

    def by_dtype(self, single: T, double: T) -> T:
        return single if self.dtype == "float32" else double

    @cached_property
    def typical(self) -> Typical:
        """The typical value and gradient, to which the thresholds of the traits are relative."""
        batch = Batch.of(*family("ordinary", 100, self.seed, self.dtype))
        return Typical.of(implementation(self.loss, gradient=self.has_gradient)(batch), batch)

    def values(self, pred: Boxes, target: Boxes) -> NDArray[np.float64]:
        evaluate = implementation(self.loss, gradient=False)
        return evaluate(Batch.of(pred, target).astype(self.dtype)).value

    def gradients(self, pred: Boxes, target: Boxes) -> NDArray[np.float64]:
        gradient = implementation(self.loss)(Batch.of(pred, target).astype(self.dtype)).gradient
        return np.zeros(pred.shape) if gradient is None else gradient


def largest(numbers: NDArray) -> int:
    """Return the position of the largest number. NaN is ignored, because another check reports it."""
    return int(np.nan_to_num(numbers, nan=-np.inf).argmax())
