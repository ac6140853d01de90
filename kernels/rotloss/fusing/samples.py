"""Running the steps of a tape on a few sample pairs.

Here `x[mask]` keeps every item, so that no shape depends on a value. The mask is applied where the items are
put back or reduced.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rotloss import shapes
from rotloss import tensors as checks
from rotloss.fusing.functions import BuiltIn, traits
from rotloss.fusing.tape import Action, Size, Step

TYPICAL_BOXES = {5: (50.0, 40.0, 30.0, 12.0, 0.3), 8: (10.0, 20.0, 14.0, 45.0, 52.0, 41.0, 48.0, 16.0)}


def leaves(result: Any) -> list[Tensor]:
    return [x for x in (result if isinstance(result, (tuple, list)) else [result]) if isinstance(x, Tensor)]


def _split_index(x: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """Split `mask, 2:4` into the mask and the index that takes `2:4` from every row."""
    mask, *rest = index if isinstance(index, tuple) else (index,)
    if mask.shape != x.shape[: mask.ndim]:
        raise IndexError(f"a mask of shape {tuple(mask.shape)} does not fit shape {tuple(x.shape)}")
    return mask, (*[slice(None)] * mask.ndim, *rest)


def _along_rows(mask: Tensor, ndim: int) -> Tensor:
    return mask.reshape(*mask.shape, *[1] * (ndim - mask.ndim))


def _guarded(x: Tensor, mask: Tensor) -> Tensor:
    """Block the gradient of the unselected items, which may be NaN."""
    return torch.where(mask, x, x.detach())


class Samples:
    def __init__(self, pairs: int) -> None:
        self.pairs = pairs
        self.tensors: dict[int, Tensor] = {}
        self.masks: dict[int, Tensor] = {}  # Flattened, by the position of the step that applied each.

    def count(self, size: Size) -> int:
        if size.selection is None:
            return size.factor * self.pairs
        return size.factor * len(self.masks[size.selection])

    def sample_of(self, step: Step, real: Tensor) -> Tensor:
        """Make up a tensor for an input. Real boxes are avoided, as a row of zero weight may be invalid."""
        (role, shape, dtype, device, moving), _ = step.arguments({}, (), self.count)
        if role == "box" and len(shape) == 2 and shape[1] in TYPICAL_BOXES:
            noise = torch.arange(shape[0] * shape[1], device="cpu").view(shape) + 7.0 * step.position
            sample = (noise.new_tensor(TYPICAL_BOXES[shape[1]]) + noise.sin() / 4).to(device, dtype)
        elif step.has_size:
            rows = real.detach().reshape(-1, *shape[1:])
            sample = rows[torch.arange(self.pairs, device=device) % len(rows)].to(dtype)
        else:
            sample = real.detach().reshape(shape).to(dtype)
        return sample.clone().requires_grad_(moving).clone()

    def run(self, step: Step, numbers: Sequence[Any]) -> Any:
        with torch.set_grad_enabled(step.call[1]):
            operands = {i: self.tensors[i] for i in step.operands}
            if step.guarded:
                rows = _along_rows(self.masks[step.selections[0]], max(x.ndim for x in operands.values()))
                operands |= {i: _guarded(operands[i], rows) for i in step.guarded}
            try:
                return self._run_on(operands, step, numbers)
            except RuntimeError:
                # Unlike PyTorch, a kernel on a GPU can also use the constants and buffers of the CPU.
                devices = [x.device for x in operands.values()]
                if len(set(devices)) < 2:
                    raise
                if not traits(step.call[0]).in_place:
                    devices.sort(key=lambda device: device.type == "cpu")
                return self._run_on({i: x.to(devices[0]) for i, x in operands.items()}, step, numbers)

    def _run_on(self, operands: dict[int, Tensor], step: Step, numbers: Sequence[Any]) -> Any:
        function, (args, kwargs) = step.call[0], step.arguments(operands, numbers, self.count)
        if step.action is Action.SELECT:
            return self._select(step.position, *args)
        if step.action is Action.PUT:
            return self._put(*args)
        if isinstance(function, BuiltIn):
            return self.built_in(function, *args)
        return self.call(function, args, kwargs)

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def built_in(self, loss: BuiltIn, pred: Tensor, target: Tensor, anchor: Any, *numbers: float) -> Tensor:
        """Return a tensor with the shape, the type and the place in autograd's graph of the loss's values."""
        pred, target = shapes.as_pair(loss.names, pred, target, loss.widths)
        if anchor is not None:
            anchor = shapes.as_partner("anchor", anchor, (5,), "pred", pred)
        first_columns = torch.cat([x[..., :1] for x in leaves((pred, target, anchor))], -1)
        return first_columns.to(checks.working_dtype(pred, target)).sum(-1) * 0 + 0.5

    def _select(self, position: int, x: Tensor, index: Any) -> Tensor:
        mask, rest = _split_index(x, index)
        self.masks[position] = mask.flatten().clone()
        x = x[rest]
        return _guarded(x, _along_rows(mask, x.ndim)).flatten(0, mask.ndim - 1)

    def _put(self, x: Tensor, index: Any, values: Tensor | float) -> None:
        mask, rest = _split_index(x, index)
        old = x[rest]
        if isinstance(values, Tensor):
            values = values.expand(mask.numel(), *old.shape[mask.ndim :]).reshape(old.shape).to(x.dtype)
        else:
            values = torch.full_like(old, values)
        x[rest] = torch.where(_along_rows(mask, old.ndim), values, old)
