"""Running some steps of a tape in PyTorch, on the real tensors.

This computes what a kernel cannot: the steps after a reduction, values that Python reads, and tensors that
the function keeps.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rotloss.fusing.functions import BuiltIn
from rotloss.fusing.samples import leaves
from rotloss.fusing.tape import Action, Meta, Size, Step


def steps_needed(
    steps: Sequence[Step], metas: Sequence[Meta], wanted: Iterable[int], after_kernel: bool = False
) -> list[Step]:
    """Return the steps that the wanted tensors depend on.

    With `after_kernel`, the search stops at the per-pair operands of reductions, which a kernel supplies.
    """
    indices, needed = set(wanted), []
    storages = {metas[i].storage for i in indices}
    for step in reversed(steps):
        if not indices.isdisjoint(step.outputs) or not storages.isdisjoint(step.writes):
            needed.append(step)
            operands = list(step.read)
            if after_kernel and step.action is Action.REDUCE:
                operands = [i for i in operands if metas[i].axis is None]
            indices.update(operands)
            storages.update(metas[i].storage for i in operands)
    return needed[::-1]


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not isinstance(function, BuiltIn):
        return function(*args, **kwargs)
    from rotloss.dispatch import run_loss  # That module imports this one.

    (pred, target, anchor, *numbers), (formula, options, widths, names) = args, function
    return run_loss(
        formula, tuple(numbers), options, pred, target, anchor, None, "none", None, None, widths, names
    )


@dataclass(slots=True)
class Run:
    """The real values behind one run's tape."""

    inputs: list[Tensor]  # In the order of the tape's input steps, with the caller's shapes.
    numbers: list[Any]
    counts: dict[int | None, int]  # The number of pairs, under None, and the size of each known selection.
    keeps_shapes: bool = False  # Whether a replay leaves the axes that number the pairs unmerged.

    def count(self, size: Size) -> int:
        return size.factor * self.counts.get(size.selection, -1)

    def evaluate(self, steps: Sequence[Step], metas: Sequence[Meta], wanted: Sequence[int]) -> list[Tensor]:
        tensors = self.replay(steps_needed(steps, metas, wanted), metas)
        return [tensors[i] for i in wanted]

    def replay(
        self,
        steps: Sequence[Step],
        metas: Sequence[Meta],
        from_kernel: Callable[[Step], dict[int, Tensor]] | None = None,
    ) -> dict[int, Tensor]:
        """Run the steps, and return their results by index. The inputs are left unchanged."""
        tensors: dict[int, Tensor] = {}
        written = {storage for step in steps for storage in step.writes}
        for step in steps:
            with torch.set_grad_enabled(step.call[1]):
                if step.action is Action.INPUT:
                    (_, shape, dtype, *_), _ = step.arguments({}, (), self.count)
                    is_written = metas[step.outputs[0]].storage in written
                    result = self.inputs[step.input].to(dtype, copy=is_written)
                    result = result if self.keeps_shapes or result.shape == shape else result.reshape(shape)
                else:
                    if from_kernel and step.action is Action.REDUCE:
                        tensors |= from_kernel(step)
                    unread = {i: self._placeholder(metas[i]) for i in step.operands if i not in tensors}
                    result = call(step.call[0], *step.arguments(tensors | unread, self.numbers, self.count))
            tensors.update(zip(step.outputs, leaves(result), strict=True))
        return tensors

    def _placeholder(self, meta: Meta) -> Tensor:
        return torch.empty(meta.shape_for(self.count), dtype=meta.dtype, device=meta.device)
