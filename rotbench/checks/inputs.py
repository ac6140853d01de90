"""The tensors of one call to a loss, and the steps from which scenarios build them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rotbench.boxes.families import Boxes, Pairs, generator
from rotbench.checks.evaluate import Batch


class Inputs(NamedTuple):
    """The `live` rows hold some `distinct` pairs, in order and repeatedly. Other rows have a weight of 0."""

    pred: Tensor
    target: Tensor
    live: Tensor
    distinct: int
    anchor: Tensor | None = None
    weight: Tensor | None = None
    avg_factor: float | Tensor | None = None
    upstream: Tensor | None = None  # the gradient that backward is given, if that is not 1

    @staticmethod
    def of(pairs: Pairs, rows: int, live: NDArray[np.intp], dtype: str, device: str) -> "Inputs":
        def laid_out(boxes: Boxes) -> Tensor:
            numbers = np.resize(boxes, (rows, boxes.shape[1]))
            numbers[live] = np.resize(boxes, (len(live), boxes.shape[1]))
            return torch.tensor(numbers, dtype=getattr(torch, dtype), device=device)

        pred, target = map(laid_out, pairs)
        return Inputs(pred, target, torch.tensor(live, device=device), len(pairs.pred))

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The arguments that have a row for each pair."""
        named = {"pred": self.pred, "target": self.target, "anchor": self.anchor, "weight": self.weight}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    @property
    def row_weights(self) -> Tensor:
        if self.weight is None:
            return self.target.new_ones(len(self.target))
        return self.weight if self.weight.ndim == 1 else self.weight.mean(1)

    def per_row(self, per_pair: NDArray) -> Tensor:
        """Spread one number per pair over the rows that hold those pairs. The other rows get 0."""
        spread = self.target.new_zeros((len(self.target), *per_pair.shape[1:]))
        spread[self.live] = self.target.new_tensor(np.resize(per_pair, (len(self.live), *per_pair.shape[1:])))
        return spread

    def batch(self, rows: NDArray | slice = slice(None)) -> Batch:
        """Return the boxes of these rows, which are among those with non-zero weight."""

        def numbers(boxes: Tensor) -> Boxes:
            return boxes.detach()[self.live[rows]].to("cpu", self.target.dtype).numpy()

        anchor = None if self.anchor is None else numbers(self.anchor)
        return Batch.of(numbers(self.pred), numbers(self.target))._replace(anchor=anchor)


# Saved baselines hold a scenario's pairs but not what these steps add, so a step must never change.
Step = Callable[[Inputs], Inputs]


def all_rows(count: int) -> NDArray[np.intp]:
    return np.arange(count)


def no_rows(count: int) -> NDArray[np.intp]:
    return np.arange(0)


def three_in_four(count: int) -> NDArray[np.intp]:
    return np.flatnonzero(np.arange(count) % 4 != 1)


def one_in_a_thousand(count: int) -> NDArray[np.intp]:
    return np.sort(generator(0, "live rows").choice(count, -(-count // 1000), replace=False))


def _spread(inputs: Inputs) -> NDArray[np.floating]:
    """Return a number from 0 to 1 for each pair. A generator's numbers might change between releases."""
    return np.arange(inputs.distinct) * 0.618 % 1


def uneven_weights(inputs: Inputs) -> Inputs:
    return inputs._replace(weight=inputs.per_row(0.1 + 0.9 * _spread(inputs)))


def weights_around_one(inputs: Inputs) -> Inputs:
    return inputs._replace(weight=inputs.per_row(np.resize([0.5, 1.0, 2.0], inputs.distinct)))


def unit_weights(inputs: Inputs) -> Inputs:
    return inputs._replace(weight=inputs.per_row(np.ones(inputs.distinct)))


def weight_per_column(inputs: Inputs) -> Inputs:
    return inputs._replace(weight=inputs.row_weights[:, None].repeat(1, 5))


def anchors(inputs: Inputs) -> Inputs:
    spread = _spread(inputs)
    anchor = inputs.per_row(
        np.column_stack([0 * spread, 0 * spread, 8 + 72 * spread, 80 - 72 * spread, 0 * spread])
    )
    anchor[inputs.live, :2] = inputs.target[inputs.live, :2]
    return inputs._replace(anchor=anchor)


def divided_by(number: float) -> Step:
    return lambda inputs: inputs._replace(avg_factor=number)


def divided_by_the_weights(inputs: Inputs) -> Inputs:
    return inputs._replace(avg_factor=float(inputs.row_weights.double().sum()))


def avg_factor_as_tensor(inputs: Inputs) -> Inputs:
    return inputs._replace(avg_factor=inputs.target.new_tensor(inputs.avg_factor))


def _filled(boxes: Tensor, live: Tensor, number: float) -> Tensor:
    filled = torch.full_like(boxes, number)
    filled[live] = boxes[live]
    return filled


def zeros_in_dead_targets(inputs: Inputs) -> Inputs:
    """Fill the targets of rows with zero weight with zeros, as RetinaNet does for negative anchors."""
    return inputs._replace(target=_filled(inputs.target, inputs.live, 0))


def nan_in_dead_rows(inputs: Inputs) -> Inputs:
    pred, target = (_filled(boxes, inputs.live, torch.nan) for boxes in (inputs.pred, inputs.target))
    return inputs._replace(pred=pred, target=target)


def more_rows_behind(inputs: Inputs) -> Inputs:
    """Put healthy rows after the end of each tensor, which a kernel that reads too far then counts."""
    rows = len(inputs.pred)
    longer = {name: torch.cat([tensor, tensor])[:rows] for name, tensor in inputs.tensors.items()}
    return inputs._replace(**longer)  # type: ignore[arg-type]


def columns_of_wider_tensors(inputs: Inputs) -> Inputs:
    pred, target = (torch.nn.functional.pad(boxes, (1, 1))[:, 1:6] for boxes in (inputs.pred, inputs.target))
    return inputs._replace(pred=pred, target=target)


def float16_pred(inputs: Inputs) -> Inputs:
    return inputs._replace(pred=inputs.pred.half())


def upstream(*factors: float) -> Step:
    """Give the pairs these upstream gradients in turn. Powers of two can be divided out exactly."""
    return lambda inputs: inputs._replace(upstream=inputs.per_row(np.array(factors)))


def scalar_upstream(factor: float) -> Step:
    return lambda inputs: inputs._replace(upstream=inputs.target.new_tensor(factor))


def strided_upstream(inputs: Inputs) -> Inputs:
    assert inputs.upstream is not None
    return inputs._replace(upstream=torch.stack([inputs.upstream, inputs.upstream + 1], 1)[:, 0])


def expanded_upstream(inputs: Inputs) -> Inputs:
    """Give every row the same number with a stride of 0, as `sum` does. Other numbers lie behind it."""
    rows = len(inputs.pred)
    return inputs._replace(upstream=inputs.target.new_tensor(np.arange(rows) + 2.0)[:1].expand(rows))
