"""Leaving a user's modules as they were, although checking calls them thousands of times."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook


def _snapshot(module: Module) -> Callable[[], None]:
    """Returns what puts back its attributes, the contents of its containers, and its tensors' values."""
    attributes = dict(vars(module))
    containers = [(x, copy.copy(x)) for x in attributes.values() if isinstance(x, list | dict | set)]
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes.values()]
    tensors = [
        (x, x.detach().clone(), x.grad)
        for x in own
        if isinstance(x, torch.Tensor) and x.is_leaf and not x.is_sparse and not torch.nn.parameter.is_lazy(x)
    ]
    for tensor, _, gradient in tensors:
        tensor.grad = None if gradient is None else gradient.clone()

    def restore() -> None:
        vars(module).clear()
        vars(module).update(attributes)
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for tensor, values, gradient in tensors:
            if tensor.device != values.device or not torch.equal(tensor, values):
                tensor.data = values
            tensor.grad = gradient

    return restore


@contextmanager
def preserved(functions: Iterable[Any]) -> Iterator[None]:
    """These modules, and any that is called meanwhile, get their state back; so does PyTorch's generator."""
    restores: dict[int, Callable[[], None]] = {}

    def remember(module: Module, *_: Any) -> None:
        for part in () if torch.compiler.is_compiling() else module.modules():
            if id(part) not in restores:
                restores[id(part)] = _snapshot(part)

    for function in functions:
        if isinstance(owner := getattr(function, "__self__", function), Module):
            remember(owner)
    with register_module_forward_pre_hook(remember), torch.random.fork_rng([]):
        try:
            yield
        finally:
            for restore in reversed(restores.values()):
                restore()
