"""The check of the built-in losses that apply a weight to each column of the prediction."""

import inspect

import torch
from torch import Tensor

import rotref
from rotbench.checks.evaluate import Batch, evaluator
from rotbench.checks.records import Check
from rotbench.checks.rule import compare, exemption
from rotbench.losses.under_test import LossUnderTest

_WEIGHTS = (0.5, 2, 1, 3, 0, 1.5, 0, 4)


def weights_columns(loss: LossUnderTest) -> bool:
    """Return whether the loss is a built-in one whose reference takes a weight per column."""
    if not loss.record:
        return False
    return "column_weight" in inspect.signature(getattr(rotref, f"{loss.record.name}_loss")).parameters


def check_column_weights(check: Check, loss: LossUnderTest, batch: Batch, backend: str, device: str) -> None:
    """Compare the kernel with its reference, with a different weight for each column."""

    def weights(pred: Tensor) -> Tensor:
        return pred.new_tensor(_WEIGHTS[: pred.shape[1]]).expand_as(pred)

    def kernel(pred: Tensor, target: Tensor, anchor: Tensor | None) -> Tensor:
        keywords = {"anchor": anchor, "weight": weights(pred), "reduction": "none", "backend": backend}
        return loss.on_backend(pred, target, **keywords)

    def reference(pred: Tensor, target: Tensor, anchor: Tensor | None) -> Tensor:
        return loss.reference(pred, target, anchor=anchor, column_weight=weights(pred), xp=torch)

    truth = evaluator(reference)
    compare(
        check, evaluator(kernel, device), lambda pairs: truth(pairs.astype("float64")), batch, exemption(loss)
    )
