"""The boxes of a call to a fused function, which sees them with one axis for the pairs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rotloss import tensors
from rotloss.formula.tracing.errors import FuseError
from rotloss.fusing.calling import Rest
from rotloss.shapes import broadcasts_to


class Batch(NamedTuple):
    boxes: list[Tensor]  # Pred and target, or the items of those if they are tuples.
    box_shapes: list[tuple[int, ...]]  # The shape of one pair's part of each.
    shape: tuple[int, ...]  # The axes that number the pairs.
    rows: int
    device: torch.device
    dtype: torch.dtype  # The type in which the function computes.

    def has_rows(self, name: str, value: Any) -> bool:
        """Return whether an argument may have one row per pair."""
        if not isinstance(value, Tensor) or value.shape[: len(self.shape)] != self.shape:
            return False
        return len(self.shape) > 0 or name in ("anchor", "weight")

    def flat_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return self.rows, *tensor.shape[len(self.shape) :]

    def dtype_of(self, boxes: Tensor) -> torch.dtype:
        """Return the type in which the function sees pred or target. Labels and masks keep their own."""
        if boxes.is_floating_point():
            return self.dtype
        holds_boxes = boxes.dtype is not torch.bool and self.flat_shape(boxes)[1:] in ((5,), (8,), (4, 2))
        return self.dtype if holds_boxes else boxes.dtype

    def widened_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Batch":
        """Return the batch in float64 if a further argument with one row per pair has that type."""
        for name, value in (*(("", x) for x in args), *kwargs.items()):
            if self.has_rows(name, value) and value.dtype is torch.float64 and name != "anchor":
                return Batch(self.boxes, self.box_shapes, self.shape, self.rows, self.device, torch.float64)
        return self

    def is_anchor(self, name: str, value: Any) -> bool:
        return name == "anchor" and isinstance(value, Tensor) and value.shape == (*self.shape, 5)


def broadcast(boxes: Tensor, shape: tuple[int, ...], box_shape: tuple[int, ...]) -> Tensor:
    """Expand boxes to one per pair, if they broadcast to that. `box_shape` is the shape of one prediction."""
    has_points = boxes.ndim > 1 and boxes.shape[-1] == 2 and (boxes.ndim > 2 or boxes.shape == box_shape)
    pair_axes = boxes.ndim - (2 if has_points else 1)
    if pair_axes < 0 or not broadcasts_to(boxes.shape[:pair_axes], shape):
        return boxes
    is_whole = pair_axes == len(shape) and boxes.shape[:pair_axes] == shape
    return boxes if is_whole else boxes.expand(*shape, *boxes.shape[pair_axes:])


def _broadcast_target(target: Tensor, shape: tuple[int, ...], box_shape: tuple[int, ...]) -> Tensor:
    """Broadcast a target, unless it holds one number per pair, such as a label or an angle."""
    # With five pairs, a single box has the shape of one number per pair. It is a box all the same.
    is_box = target.is_floating_point() and box_shape in ((5,), (8,)) and target.shape[-1:] == box_shape
    has_numbers = target.ndim == len(shape) and target.shape == shape and not is_box
    return target if has_numbers else broadcast(target, shape, box_shape)


def batch_of(pred: Any, target: Any) -> Batch:
    """Check pred and target, find the axes that number the pairs, and broadcast the target to those."""
    if type(pred) is Tensor and type(target) is Tensor:  # The usual call is accepted in the fewest steps.
        shape, dtype = pred.shape, pred.dtype
        alike = len(shape) == 2 and shape == target.shape and dtype is target.dtype is torch.float32
        if alike and (device := pred.device) == target.device:
            rows, width = shape
            return Batch([pred, target], [(width,), (width,)], (rows,), rows, device, dtype)
    return _any_batch(pred, target)


def _named_boxes(pred: Any, target: Any) -> list[tuple[str, Tensor]]:
    """Return the tensors in pred and target, which may be tuples, with the name of the argument."""
    named = [
        (name, item)
        for name, value in (("pred", pred), ("target", target))
        for item in (value if isinstance(value, (tuple, list)) and value else [value])
    ]
    for name, item in named:
        tensors.check_boxes(name, item, getattr(item, "shape", ())[-1:] or (5,))
    if isinstance(pred, Tensor) and pred.ndim == 1 and len(pred) not in (5, 8):
        raise FuseError(
            f"pred has shape {tuple(pred.shape)}, but it needs a row for each pair: pass pred[:, None]"
        )
    return named


def _any_batch(pred: Any, target: Any) -> Batch:
    named = _named_boxes(pred, target)
    first = named[0][1]
    has_points = first.ndim > 2 and first.shape[-1] == 2  # The last axis holds the x and y of several points.
    box_axes = 2 if has_points else 1
    pair_axes = first.ndim - box_axes if first is pred else 1
    shape = first.shape[:pair_axes]
    if first is pred and isinstance(target, Tensor):
        named[1] = "target", _broadcast_target(target, shape, first.shape[pair_axes:])
    for name, item in named[1:]:
        if item.shape[:pair_axes] != shape or (not shape and item.ndim != 1):
            raise ValueError(f"{name} has shape {tuple(item.shape)}, but pred has {tuple(first.shape)}")
        tensors.check_device(name, item, "pred", first)
    dtype = torch.float64 if any(item.dtype is torch.float64 for _, item in named) else torch.float32
    rows = 1
    for size in shape:  # Unlike Size.numel, this keeps a size symbolic under torch.compile.
        rows *= size
    boxes = [item for _, item in named]
    return Batch(boxes, [tuple(x.shape[pair_axes:]) for x in boxes], tuple(shape), rows, first.device, dtype)


def check_rest(rest: Rest, batch: Batch) -> None:
    """Check the arguments that rotloss applies."""
    weight, pred = rest.weight, batch.boxes[0]
    if weight is not None:
        if not isinstance(weight, Tensor):
            raise TypeError(f"weight must be a tensor, not {type(weight).__name__}")
        if weight.shape[: len(batch.shape)] != batch.shape or weight.ndim > len(batch.shape) + 1:
            shapes = f"{batch.shape} or {tuple(pred.shape)}"
            raise ValueError(f"weight must have shape {shapes}, not {tuple(weight.shape)}")
        tensors.check_device("weight", weight, "pred", pred)
    if rest.avg_factor is not None:
        tensors.check_avg_factor(rest.avg_factor, rest.reduction or "none", pred)
