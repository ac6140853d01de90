"""The state that a user's loss keeps between steps: parameters, buffers, variables and random generators."""

import random
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rotbench.detector.training.loss_variables import Variables
from rotbench.detector.training.loss_watch import Watch
from rotbench.losses.loss import Loss
from rotbench.losses.objects import GENERATORS, reachable
from rotbench.losses.under_test import resolve


def seed_everything(*keys: int, own: Sequence[object] = ()) -> None:
    """Seed the global random generators, and the loss's `own` generators."""
    seed, *more = np.random.SeedSequence(keys).generate_state(1 + len(own)).tolist()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    for generator, seed in zip(own, more, strict=True):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(seed)


def resolve_seeded(text: str) -> Loss:
    """Load a loss with a fixed seed, so that its random parameters do not depend on the other losses."""
    for _ in range(2):
        seed_everything(0)
        loss = resolve(text)
    return loss


def parameters_behind(value: Tensor) -> Iterator[nn.Parameter]:
    """Yield the parameters in a value's autograd graph, including those of installed packages."""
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
        self._function, self._device = function, device
        self._modules: list[nn.Module] = []
        self._first: dict[Hashable, Tensor] = {}
        self.parameters: list[nn.Parameter] = []
        self.generators: list[object] = []
        self._variables = Variables((), device)
        self._collect(reachable(function))
        self._watch = Watch(None, dict)

    def learn(self, parameters: Iterable[nn.Parameter]) -> None:
        """Add these parameters, and any state that the loss's first call has created."""
        things = reachable(self._function)
        self._collect([*things, *parameters])
        # Not those from before that call: it would set itself up again, with new parameters or hooks.
        self._variables = Variables(things, self._device)
        self._watch = Watch(self._function, self._managed)

    def _collect(self, things: Iterable[object]) -> None:
        for thing in things:
            if isinstance(thing, nn.Module):
                _add(self._modules, thing.to(self._device))
            elif isinstance(thing, nn.Parameter) and thing.requires_grad:
                _add(self.parameters, thing)
            elif isinstance(thing, GENERATORS):
                _add(self.generators, thing)
        for key, tensor in self._tensors().items():
            self._first.setdefault(key, tensor.detach().clone())

    def _tensors(self) -> dict[Hashable, Tensor]:
        tensors: dict[Hashable, Tensor] = dict(enumerate(self.parameters))
        for place, module in enumerate(self._modules):
            tensors.update({(place, name): buffer for name, buffer in module.named_buffers(recurse=False)})
        return {key: tensor for key, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}

    def _managed(self) -> dict[int, Hashable]:
        tensors: dict[int, Hashable] = {
            id(tensor): f"tensor {key}" for key, tensor in self._tensors().items()
        }
        return tensors | {id(generator): "generator" for generator in self.generators}

    def leftovers(self) -> dict[str, object]:
        """Return the objects that have changed and that `load` cannot put back, by name."""
        with self._variables.rewound():
            return self._watch.changed()

    def save(self) -> dict[str, Any]:
        """Return the entries for a checkpoint. If `loss_unsaved` names anything, the run cannot resume."""
        tensors = [tensor.detach().clone() for tensor in self._tensors().values()]
        variables, unsaved = self._variables.save()
        return {
            "loss_state": tensors,
            "loss_variables": variables,
            "loss_unsaved": [*unsaved, *self.leftovers()],
        }

    def reaches(self, thing: object) -> bool:
        return self._watch.reaches(thing)

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        """Restore the state from a checkpoint. Anything that the checkpoint lacks gets its initial value."""
        self._variables.load(checkpoint.get("loss_variables", {}))
        saved = checkpoint.get("loss_state", ())
        for place, (key, tensor) in enumerate(self._tensors().items()):
            value = saved[place] if place < len(saved) else self._first.get(key, tensor)
            tensor.data = value.to(tensor.device, copy=True)


def _add(known: list, thing: object) -> None:
    if all(thing is not other for other in known):
        known.append(thing)
