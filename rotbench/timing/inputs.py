"""The tensors for each way of calling a loss."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rotbench.boxes.families import Boxes, Pairs, around, family, generator
from rotbench.checks.evaluate import Batch

# Larger batches repeat these pairs, so a baseline can hold the right result for every row. The number is
# prime, so a kernel that takes one block's rows for another's does not meet the same pairs there.
DISTINCT = 4093


class Inputs(NamedTuple):
    pred: Tensor
    target: Tensor
    anchor: Tensor | None = None
    weight: Tensor | None = None
    avg_factor: float | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self._asdict().items() if isinstance(x, Tensor)}

    def shares(self) -> Tensor:
        """What each row's loss is multiplied by in the mean."""
        if self.weight is None:
            return torch.ones(len(self.pred), device=self.pred.device) / len(self.pred)
        return (self.weight if self.weight.ndim == 1 else self.weight.mean(1)) / (self.avg_factor or 1)

    def live_rows(self) -> Tensor:
        return self.shares().nonzero()[:, 0]

    def batch(self, rows: Tensor) -> Batch:
        def numbers(boxes: Tensor) -> Boxes:
            return boxes.detach()[rows].float().cpu().numpy()

        anchor = None if self.anchor is None else numbers(self.anchor)
        return Batch.of(numbers(self.pred), numbers(self.target))._replace(anchor=anchor)


def live_count(call: str, batch: int) -> int:
    return -(-batch // 1000) if call in ("sparse", "padded") else batch


def timed_pairs(call: str, batch: int, seed: int, targets: Boxes | None) -> Pairs:
    count = min(live_count(call, batch), DISTINCT)
    if targets is None:
        return family("ordinary", count, seed, "float32")
    return around(targets, count, seed, "float32")


def make_inputs(call: str, batch: int, pairs: Pairs, device: str) -> Inputs:
    """The live rows hold the pairs, in order and over again.

    Besides the values of --call, the gate uses "float64", "twice" (two calls before one backward) and
    "padded" (sparse, with NaN in the dead rows).
    """

    def repeated(rows: np.ndarray, count: int = batch) -> Tensor:
        return torch.tensor(np.resize(rows, (count, *rows.shape[1:])), dtype=torch.float32, device=device)

    pred, target = map(repeated, pairs)
    anchor = weight = None
    if call == "weighted":
        spread = np.arange(len(pairs.pred)) * 0.618 % 1  # no generator, whose numbers might change one day
        weight = repeated(0.1 + 0.9 * spread)
        anchor = repeated(
            np.column_stack([pairs.target[:, :2], 8 + 72 * spread, 80 - 72 * spread, 0 * spread])
        )
    elif call in ("sparse", "padded"):
        live = np.sort(generator(0, "live rows").choice(batch, live_count(call, batch), replace=False))
        weight, target = torch.zeros_like(pred), torch.zeros_like(pred)  # as RetinaNet leaves its negatives
        if call == "padded":
            pred[:] = target[:] = torch.nan
        weight[live] = 1
        pred[live], target[live] = (repeated(boxes, len(live)) for boxes in pairs)
    elif call == "float16":
        pred = pred.half()
    elif call == "float64":
        pred, target = pred.double(), target.double()
    elif call == "strided":
        pred, target = (torch.nn.functional.pad(box, (1, 1))[:, 1:6] for box in (pred, target))
    avg_factor = None if weight is None else float(weight.double().sum()) / weight[0].numel()
    return Inputs(pred.detach().requires_grad_(call != "forward"), target, anchor, weight, avg_factor)
