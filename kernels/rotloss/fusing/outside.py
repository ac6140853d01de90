"""The real tensors that a function uses besides its arguments, such as buffers and parameters.

The kernel reads them only after the function has returned, so they must still hold what the function saw.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rotloss import torch_internals
from rotloss.formula.tracing.errors import Place
from rotloss.fusing.tape import Action, Node


def _contents(tensor: Tensor) -> object:
    """Return a value that changes with the tensor. NumPy can change a CPU tensor without PyTorch knowing."""
    with torch_internals.DisableTorchFunction():
        if tensor.is_cpu:
            return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True).tobytes()
        return None if tensor.is_inference() else torch_internals.version(tensor)


class _Use(NamedTuple):
    tensor: Tensor
    contents: object
    tape_index: int


class Outside:
    """The real tensors on the tape of one run."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self._inputs = inputs  # The run's own list.
        self._uses: dict[int, _Use] = {}  # By the id of the tensor.
        self._copies: list[tuple[int, int]] = []  # The length of the tape then, and the input's position.
        self._changed: _Use | None = None

    def add(self, tensor: Tensor, index: int) -> None:
        self._uses[id(tensor)] = _Use(tensor, _contents(tensor), index)

    def index_of(self, tensor: Tensor) -> int | None:
        """Return the tensor's index on the tape, if it has one."""
        if (use := self._uses.get(id(tensor))) is None:
            return None
        self._compare(use)
        return use.tape_index

    def _compare(self, use: _Use) -> None:
        if _contents(use.tensor) != use.contents:
            self._changed = use

    def copy_before_change(self, changing: Iterable[Any], node: Node) -> None:
        """Replace the inputs that an in-place operation is about to change by copies."""
        addresses = {torch_internals.storage_address(x) for x in changing if torch_internals.has_storage(x)}
        for position, tensor in enumerate(self._inputs):
            if torch_internals.storage_address(tensor) in addresses:
                if use := self._uses.pop(id(tensor), None):
                    self._compare(use)
                with torch.enable_grad():
                    self._inputs[position] = tensor.clone()
                self._copies.append((len(node.steps()), position))

    def check(self, node: Node) -> None:
        """Refuse a finished run if its kernel would read other values than the function did."""
        for use in self._uses.values():
            self._compare(use)
        if self._changed:
            place = next(step.place for step in node.steps() if self._changed.tape_index in step.operands)
            raise place.refusal("it reads a tensor that then changes. Change it first, or after the call")
        if self._copies and (stale := _first_stale_read(node, self._copies)):
            raise stale.refusal("it reads a view of a tensor that the function has since changed")


def _first_stale_read(node: Node, copies: Sequence[tuple[int, int]]) -> Place | None:
    steps, metas = node.steps(), node.metas
    storages = [metas[step.outputs[0]].storage for step in steps if step.action is Action.INPUT]
    for length, position in copies:
        for step in steps[length:]:
            if any(metas[i].storage == storages[position] for i in step.read):
                return step.place
    return None
