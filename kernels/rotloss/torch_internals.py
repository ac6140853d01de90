"""Every private PyTorch name that the project uses, so that a new release needs changes in one place only."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.jit._builtins import _register_builtin
from torch.utils import _python_dispatch, _pytree

F = TypeVar("F", bound=Callable[..., Any])

# The symbols of PyTorch's OpenMP runtime can be found through this file.
LIBRARY_PATH = torch._C.__file__

# What is recording or transforming the current call
functorch_is_active = torch._C._are_functorch_transforms_active
dispatch_mode_count = torch._C._len_torch_dispatch_stack
jit_is_tracing = torch._C._is_tracing
profiler_is_enabled = torch.autograd._profiler_enabled

autocast_is_enabled = torch._C._is_any_autocast_enabled
DisableAutocast = torch._C._DisableAutocast

# It checks a condition on the tensor's device, so the host does not wait.
assert_async = torch._assert_async

# The state of a backward pass
current_autograd_node = torch._C._current_autograd_node  # It gives None in a forward pass.
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor

# Inductor's allocator takes (shape, strides, dtype), and costs half as much as `torch.empty`.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

# The prefixes of the modules that make up torch.compile
COMPILER_MODULES = ("torch._dynamo.", "torch._inductor.")

register_script_builtin = _register_builtin

# Following the calls of a function
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
DisableTorchDispatch = torch._C._DisableTorchDispatch
DisableTorchFunction = torch._C.DisableTorchFunction
has_function_mode = torch._C._is_torch_function_mode_enabled
function_modes = torch.overrides._get_current_function_mode_stack
operators = torch._C._VariableFunctions  # type: ignore[attr-defined]
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled  # It is off inside an `autograd.Function`.
disable_dynamo = (
    torch._disable_dynamo
)  # Unlike `torch.compiler.disable`, it imports TorchDynamo only if called.

# Nested tuples, lists and dictionaries
tree_flatten, tree_unflatten, tree_leaves = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_leaves
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Return whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


def forward_mode_is_active() -> bool:
    return forward_ad._current_level >= 0


def assume_constant_result(function: F) -> F:
    """Do what `torch.compiler.assume_constant_result` does, without importing TorchDynamo, which is slow."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def skip_dynamo(function: F) -> F:
    """Keep TorchDynamo from compiling a function and its callees. Unlike a wrapper, this costs no time."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its support for `torch.func`, which costs microseconds per call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def dynamo_is_watching() -> bool:
    """Return whether TorchDynamo is tracing this code, or would trace the functions that it calls."""
    return torch.compiler.is_dynamo_compiling() or bool(_frame_callback())


_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


@assume_constant_result
def is_exporting() -> bool:
    """Call `torch.compiler.is_exporting`. If PyTorch 2.9's TorchDynamo traces that, it is always true."""
    return torch.compiler.is_exporting()


@assume_constant_result
def requires_one_graph() -> bool:
    """Return whether TorchDynamo is tracing, and may not break its graph."""
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    return tracer is not None and (tracer.one_graph or tracer.export or tracer.error_on_graph_break)


def set_torchscript_optimization(enabled: bool) -> bool:
    """Switch TorchScript's optimizer for this thread, and return the previous setting."""
    return torch._C._get_graph_executor_optimize(enabled)


def has_storage(value: object) -> bool:
    """Return False for anything but a tensor, and for the wrappers that `torch.func` makes."""
    return isinstance(value, torch.Tensor) and torch._C._has_storage(value)


def storage_address(tensor: torch.Tensor) -> int:
    """Return a number that tensors share if they share their memory, even if that is empty."""
    return tensor.untyped_storage()._cdata


def version(tensor: torch.Tensor) -> int:
    """Return a count of the changes that were made to a tensor in place."""
    return tensor._version


def schema(operator: Any) -> Any:
    return operator._schema


def decomposition(operator: Any) -> Callable[..., Any]:
    """Return PyTorch's version of an operator in simpler ones. It gives `NotImplemented` if there is none."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator, operator.decompose)


def make_wrapper(kind: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Make an instance of a tensor subclass that has no memory, and is asked for its sizes."""
    return torch.Tensor._make_wrapper_subclass(
        kind, (), dtype=dtype, device=device, dispatch_sizes_strides_policy="sizes"
    )


def become(instance: torch.Tensor, tensor: torch.Tensor) -> None:
    """Turn an instance of a subclass into a plain tensor, wherever it is referred to. `tensor` is used up."""
    object.__setattr__(instance, "__class__", torch.Tensor)
    vars(instance).clear()
    torch._C._swap_tensor_impl(instance, tensor)


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Undo no_grad, inference mode, autocast, vmap, activation checkpointing and being inside an operator."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(DisableAutocast())
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False))
        stack.enter_context(temporarily_clear_interpreter_stack())
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x))
        yield
