"""Follows a function through PyTorch's dispatcher, and records what each operator does to each element.

The function runs on real tensors, so shapes, types and what autograd records are PyTorch's own.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from rotloss.formula import op
from rotloss.formula.elementary import total
from rotloss.formula.op import Row, Value
from rotloss.formula.program import ancestry
from rotloss.formula.tracing import axes, moves, pointwise
from rotloss.formula.tracing.axes import Array
from rotloss.formula.tracing.errors import FuseError, Place, here
from rotloss.formula.tracing.memory import MOST_ELEMENTS, Memory, convert, each, to_whole

# These take only a shape from a tensor. Those of the second kind fill it with the argument named.
_SHAPED = {f"{name}_like" for name in ("empty", "zeros", "ones")} | {"new_empty", "new_zeros", "new_ones"}
_FILLED = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "scalar_tensor": "s"}
# Elementwise, though PyTorch does not tag them so.
_UNTAGGED = ("binary_cross_entropy", "hardswish", "soft_margin_loss")
_EXITS = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "register_hook")
_UNKNOWN = "rotloss has no rule for it"
_BRANCH = "Python reads a value that depends on the boxes, as for `if` or `assert`; use torch.where"


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = [argument for argument in function._schema.arguments if not argument.is_out]
    return {
        a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default_value)
        for i, a in enumerate(schema)
    }


class _Calls(TorchFunctionMode):
    """Sees the functions that the user calls: their names, and those that pass the dispatcher by."""

    def __init__(self, follower: "Follower") -> None:
        super().__init__()
        self.follower = follower

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "an operation")
        self.follower.calling = "indexing" if name in ("__getitem__", "__setitem__") else name.strip("_")
        return self.follower.invoke(function, args, kwargs or {})


class Follower(TorchDispatchMode, ABC):
    """Runs a function, and sees what it calls."""

    def __init__(self) -> None:
        super().__init__()
        self.calling = ""
        self._refusal: FuseError | None = None
        # The function may call a compiled one, and Dynamo would then go on to compile this class.
        self._handle = torch.compiler.disable(self._apply) if "torch._dynamo" in sys.modules else self._apply

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing it would take longer than the trace

    def run(self, function: Callable[[], Any]) -> Any:
        with _Calls(self), self:
            out = function()
        if self._refusal:  # the function caught it, and so took a path that it would not take in PyTorch
            raise self._refusal
        return out

    def refuse(self, reason: str, operation: str = "") -> NoReturn:
        self._refusal = here(operation or self.calling).refusal(reason)
        raise self._refusal from None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._handle(function, args, kwargs or {})
        except NotImplementedError as error:
            self.refuse(str(error))

    @abstractmethod
    def invoke(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One of PyTorch's functions, as the user calls it."""

    @abstractmethod
    def _apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One of the operators that it comes down to."""

    @abstractmethod
    def call(
        self, name: str, formula: Callable[..., Value], numbers: Sequence[Any], *boxes: Tensor | None
    ) -> Tensor:
        """One of our own losses, inside the function. `formula` takes a row of each, then the numbers."""

    @staticmethod
    def stand_in(boxes: Sequence[Tensor | None]) -> Tensor:
        """It has the shape, type and grad_fn of a loss of these boxes."""
        return torch.cat([x[..., :1] for x in _tensors(boxes)], -1).sum(-1) * 0 + 0.5


class Tracer(Follower):
    def __init__(self, memory: Memory, pairs: int) -> None:
        super().__init__()
        self.memory, self.pairs = memory, pairs
        self.log: list[tuple[Place, Row]] = []  # what each operator computed
        self._decomposing = False
        pointwise.tie_shares(), pointwise.closed_shares()  # now, since they need autograd

    def invoke(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.memory.usage.autograd |= function is torch.autograd.grad
        if getattr(function, "__name__", "") in _EXITS:
            self.leave(args[0], "it takes a tensor that depends on the boxes out of the kernel")
        return function(*args, **kwargs)

    def leave(self, tensor: Tensor, reason: str) -> None:
        """Python is about to read a tensor. That is allowed if it depends on no box."""
        with torch._C._DisableTorchDispatch():
            if not self.memory.owns(tensor):
                self.memory.capture(tensor)
            if self.memory.varies(tensor):
                inputs = {x for x in ancestry(self.memory.read(tensor).flat) if x.name == "input"}
                if not inputs <= self.memory.sources.keys():
                    self.refuse(reason)
                self.memory.usage.pinned += [self.memory.sources[x] for x in inputs]

    def differentiable(self, tensor: Tensor) -> bool:
        return self._decomposing or (torch.is_grad_enabled() and tensor.grad_fn is not None)

    def read(self, tensor: Tensor) -> Array:
        values = self.memory.read(tensor)
        if self.differentiable(tensor):
            return values
        return each(lambda x: x if x.name == "constant" else op.detach(x), values)

    def store(self, tensor: Tensor, values: Any, differentiable: bool) -> None:
        alias = tensor.grad_fn is None and self.memory.carries_gradient(tensor)
        if alias and differentiable and not self._decomposing:
            raise NotImplementedError("it writes into a detached alias of another tensor; clone that first")
        self.memory.write(tensor, values, differentiable)
        if values is not None:
            self.log.append((here(self.calling), list(self.memory.read(tensor).flat)))

    def check_gradient(self, tensor: Tensor) -> None:
        node, memory = tensor.grad_fn, self.memory
        unseen = node and memory.varies(tensor) and not memory.carries_gradient(tensor)
        if isinstance(node, BackwardCFunction) or (node and unseen):
            name = node.name().removesuffix("Backward")
            self.refuse("its own backward would be lost; write it in plain PyTorch, with detach()", name)
        if tensor.requires_grad and not memory.owns(tensor):
            self.refuse(
                "it uses a learnable tensor, but only pred gets a gradient; detach it, or apply it later"
            )

    def _apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        memory, schema = self.memory, function._schema
        name = re.sub("^__|_+$", "", function.overloadpacket.__name__)  # in place or not
        if name == "lift_fresh":  # from torch.tensor(...)
            memory.adopt(args[0])
        if torch.Tag.nondeterministic_seeded in function.tags:
            raise NotImplementedError("it draws random numbers")
        arguments = _by_name(function, args, kwargs)
        inputs = [] if name in _SHAPED or name in _FILLED else _tensors(arguments)
        for tensor in inputs:
            if torch.is_grad_enabled() and name != "detach":
                self.check_gradient(tensor)
            if not memory.owns(tensor):
                memory.capture(tensor)
        if name in ("_local_scalar_dense", "equal", "allclose", "is_nonzero"):
            for tensor in inputs:
                self.leave(tensor, _BRANCH)
            return function(*args, **kwargs)
        if (
            function.is_view
            or torch.Tag.inplace_view in function.tags
            or name in ("_unsafe_view", "_linalg_check_errors")
        ):
            if name == "view" and "dtype" in arguments:
                raise NotImplementedError("it reads the bits of one type as another")
            return function(*args, **kwargs)

        written = (_tensors(kwargs.get("out")) or _tensors(args)[:1]) if schema.is_mutable else []
        if not all(map(memory.owns, written)):
            raise NotImplementedError("it changes a tensor outside the function, which a kernel cannot do")
        tokens = any(type(x) is float and x in memory.usage.tokens for x in arguments.values())
        follows = any(map(memory.varies, inputs + written)) or (tokens and name in (*_FILLED, "fill"))
        if follows and any(x.numel() > MOST_ELEMENTS * self.pairs for x in inputs):
            raise NotImplementedError(f"its tensor has over {MOST_ELEMENTS} numbers a pair")
        # An operator that writes in place runs on a copy first, so that its old input can still be read.
        copies = {id(x): x.clone() for x in written} if follows else {}
        copied_args, copied_kwargs = tree_map_only(Tensor, lambda x: copies.get(id(x), x), (args, kwargs))
        out = function(*copied_args, **copied_kwargs)
        results = self._results(function, name, arguments, _tensors(out)) if follows else []
        if copies:
            out = function(*args, **kwargs)
        for tensor in _tensors(out):
            memory.adopt(tensor)
        if follows:
            differentiable = any(map(self.differentiable, inputs))
            for tensor, values in zip(_tensors(out), [*results, *[None] * 3], strict=False):
                self.store(tensor, values, differentiable)
        return out

    def _results(
        self, function: Any, name: str, arguments: dict[str, Any], outs: list[Tensor]
    ) -> Sequence[Any]:
        """The values of the operator's first outputs."""
        if not outs or function.namespace != "aten":
            raise NotImplementedError(_UNKNOWN)
        memory, out = self.memory, outs[0]
        if name in _FILLED:
            return [memory.number(arguments[_FILLED[name]], memory.dtype_of(out))]
        if name in ("_to_copy", "copy"):
            values = self.read(arguments["src" if name == "copy" else "self"])
            return [values if out.is_floating_point() or out.dtype is torch.bool else each(to_whole, values)]
        if name in moves.NAMES:
            return [moves.move(function, name, arguments, out, memory, self.read)]
        if name in pointwise.LOGIC and out.dtype is torch.bool:
            return [self._pointwise(pointwise.LOGIC[name], function, arguments, "bool")]
        floats = [x for x in (out, *_tensors(arguments)) if x.is_floating_point()]
        floats = floats[:1] if out.is_floating_point() else [x for x in floats if x.ndim] or floats
        dtype = max(map(memory.dtype_of, floats), default=memory.dtype)
        if rule := pointwise.RULES.get(f"{name}.{function._overloadname}", pointwise.RULES.get(name)):
            return [self._pointwise(rule, function, arguments, dtype)]
        if name in pointwise.LOSSES:
            reduction = (None, axes.mean, total)[arguments.pop("reduction")]
            values = self._pointwise(pointwise.LOSSES[name], function, arguments, dtype)
            return [axes.reduced(reduction, values) if reduction else values]
        if name in axes.RULES:
            arrays = tree_map_only(
                Tensor, lambda x: each(lambda y: convert(y, dtype), self.read(x)), arguments
            )
            results = axes.RULES[name](arrays.pop(next(iter(arrays))), **arrays)
            return [results] if isinstance(results, np.ndarray) else results
        return self._decomposed(function, name, arguments, out)

    def _pointwise(self, rule: Any, function: Any, arguments: dict[str, Any], dtype: op.DType) -> Array:
        types = {argument.name: str(argument.type) for argument in function._schema.arguments}

        def operand(key: str, x: Any) -> Any:
            if isinstance(x, Tensor):
                return each(
                    lambda y: convert(y, "bool" if key in ("condition", "mask") else dtype), self.read(x)
                )
            return self.memory.number(x, dtype) if isinstance(x, (int, float)) and types[key] != "int" else x

        return each(rule, *(np.asarray(operand(key, x), object) for key, x in arguments.items()))

    def _decomposed(self, function: Any, name: str, arguments: dict[str, Any], like: Tensor) -> list[Array]:
        """PyTorch knows how to write many operators with simpler ones."""
        function = getattr(
            getattr(torch.ops.aten, name, None), function._overloadname, function
        )  # not in place

        memory, moving = self.memory, []
        for number in tree_leaves(arguments):  # a decomposition may compute with it in Python
            if (symbol := memory.usage.claim(number)) is not None:
                memory.usage.escaped |= symbol.positions
        elementwise = torch.Tag.pointwise in function.tags or name in _UNTAGGED
        elementwise &= like.is_floating_point() and not arguments.get("reduction") and not self._decomposing

        def stand_in(tensor: Tensor) -> Tensor:  # autograd is off in here, so detaching is settled first
            moves = elementwise and self.differentiable(tensor)
            memory.adopt(copy := (tensor.expand(like.shape).to(like.dtype) if moves else tensor).clone())
            if memory.varies(tensor):
                memory.write(copy, self.read(tensor), True)
            moving.extend([copy] * moves)
            return copy

        copies = tree_map_only(Tensor, stand_in, arguments)
        schema = function._schema.arguments
        args = [copies.pop(argument.name) for argument in schema if not argument.kwarg_only]
        outer, self._decomposing = self._decomposing, True
        try:
            with self:
                out = decomposition_table.get(function, function.decompose)(*args, **copies)
            if out is NotImplemented:
                raise NotImplementedError(_UNKNOWN)
            results = [memory.read(tensor) for tensor in _tensors(out)]
            if moving:
                results[0] = self._with_own_backward(results[0], lambda: function(*args, **copies), moving)
        finally:
            self._decomposing = outer
        return results

    def _with_own_backward(
        self, values: Array, operator: Callable[[], Tensor], inputs: list[Tensor]
    ) -> Array:
        """A decomposition is written for its value. Its gradient may be NaN where the operator's is not."""
        with enable_reentrant_dispatch(), torch._C.DisableTorchFunction(), self:
            inputs = [x.requires_grad_() for x in inputs]
            out = operator()
            grads = torch.autograd.grad(out, inputs, torch.ones_like(out), materialize_grads=True)
        count = len(inputs)
        return each(
            lambda y, *rest: op.with_grads(y, rest[:count], rest[count:]),
            values,
            *map(self.memory.read, (*inputs, *grads)),
        )

    def call(
        self, name: str, formula: Callable[..., Value], numbers: Sequence[Any], *boxes: Tensor | None
    ) -> Tensor:
        out = self.stand_in(boxes)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.calling, dtype = name, self.memory.dtype_of(out)
            parameters = [self.memory.number(self.memory.usage.passed(x), dtype) for x in numbers]
            arrays = [x if x is None else each(lambda y: convert(y, dtype), self.read(x)) for x in boxes]
            rows = ([x if x is None else list(x[at]) for x in arrays] for at in np.ndindex(out.shape))
            self.store(out, [formula(*row, parameters) for row in rows], self.differentiable(out))
        return out


def active() -> Follower | None:
    """What is following this thread, if any."""
    if torch.compiler.is_dynamo_compiling() or not torch._C._len_torch_dispatch_stack():
        return None
    mode = _get_current_dispatch_mode()
    return mode if isinstance(mode, Follower) else None
