"""What a user's loss keeps between steps: parameters that it learns, buffers, and random numbers."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn


def seed_everything(*keys: int) -> None:
    """Seeds the generators that a loss may draw from."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def parameters_behind(value: Tensor) -> Iterator[nn.Parameter]:
    """From the graph, so also those that a function keeps in a global or a closure."""
    nodes, seen = [value.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                yield leaf
            nodes += [before for before, _ in node.next_functions]


class LossState:
    """The runs of one command share the loss, so each starts by putting back its first values."""

    def __init__(self, function: object, device: torch.device) -> None:
        owner = getattr(function, "__self__", function)
        self._module = owner.to(device) if isinstance(owner, nn.Module) else nn.Module()
        self.parameters: list[nn.Parameter] = []
        self._first_values: list[Tensor] = []
        self._first_buffers = self.save()
        self.learn(list(self._module.parameters()))

    def learn(self, parameters: Sequence[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter.requires_grad and all(parameter is not known for known in self.parameters):
                self.parameters.append(parameter)
                self._first_values.append(parameter.detach().clone())

    def _tensors(self) -> list[Tensor]:
        return [*self.parameters, *self._module.buffers()]

    def save(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self._tensors()]

    def load(self, saved: Sequence[Tensor] = ()) -> None:
        """With nothing saved, the values that the loss was loaded with."""
        for tensor, value in zip(
            self._tensors(), saved or self._first_values + self._first_buffers, strict=False
        ):
            tensor.data = value.to(tensor.device, copy=True)
