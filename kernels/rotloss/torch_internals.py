"""Every private PyTorch name that the library uses, so that a new release needs changes in one place only."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.jit._builtins import _register_builtin

F = TypeVar("F", bound=Callable[..., Any])

# The symbols of PyTorch's OpenMP runtime can be found through this file.
LIBRARY_PATH = torch._C.__file__

# What is recording or transforming the current call
functorch_is_active = torch._C._are_functorch_transforms_active
dispatch_mode_count = torch._C._len_torch_dispatch_stack
jit_is_tracing = torch._C._is_tracing

# The state of a backward pass
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor

# Inductor's allocator takes (shape, strides, dtype), and costs half as much as `torch.empty`.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

register_script_builtin = _register_builtin


def forward_mode_is_active() -> bool:
    return forward_ad._current_level >= 0


def assume_constant_result(function: F) -> F:
    """Do what `torch.compiler.assume_constant_result` does, without importing TorchDynamo, which is slow."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its support for `torch.func`, which costs microseconds per call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
