"""Follows PyTorch's dispatcher, and records what each operator does to each element.

The operators run on real tensors, so shapes, types and what autograd records are PyTorch's own.
"""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from rotloss import torch_internals
from rotloss.formula import op
from rotloss.formula.elementary import total
from rotloss.formula.op import Row
from rotloss.formula.tracing import axes, integers, moves, pointwise
from rotloss.formula.tracing.axes import Array
from rotloss.formula.tracing.errors import Place
from rotloss.formula.tracing.integers import NeedsConstant
from rotloss.formula.tracing.memory import MOST_ELEMENTS, Memory, convert, each, is_integer, to_whole
from rotloss.torch_internals import TorchDispatchMode, tree_leaves, tree_map_only

# These take only a shape from a tensor. Those of the second kind fill it with the argument named.
_SHAPED = {f"{name}_like" for name in ("empty", "zeros", "ones")} | {"new_empty", "new_zeros", "new_ones"}
_FILLED = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "scalar_tensor": "s"}
# These are elementwise, though PyTorch does not tag them so.
_UNTAGGED = ("binary_cross_entropy", "hardswish", "soft_margin_loss")
_UNKNOWN = "rotloss has no rule for it. Write it with other operations"
_RANDOM = "it draws random numbers inside the kernel. Draw them first, as in torch.rand(pred.shape)"


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = [argument for argument in torch_internals.schema(function).arguments if not argument.is_out]
    return {
        a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default_value)
        for i, a in enumerate(schema)
    }


def _hidden_sizes(name: str, arguments: dict[str, Any]) -> list[int]:
    """Return the sizes of the axes on which an operator would act differently if they were longer."""
    if name in ("tril", "triu"):
        return list(arguments["self"].shape[-2:])
    if name == "split":
        size = arguments["self"].shape[arguments["dim"]]
        return [size] if arguments["split_size"] > size else []
    if name == "roll":
        x = arguments["self"]
        sizes = [x.shape[dim] for dim in arguments["dims"]] or [x.numel()]
        return [size for size, shift in zip(sizes, arguments["shifts"], strict=True) if abs(shift) >= size]
    return []


class Tracer(TorchDispatchMode):
    """An operator that cannot be traced raises `NotImplementedError` with the reason."""

    def __init__(self, memory: Memory, pairs: int) -> None:
        super().__init__()
        self.memory, self.pairs = memory, pairs
        self.place = Place("", "", 0)  # Where the current operator comes from.
        self.log: list[tuple[Place, Row]] = []  # What each operator computed.
        self.hidden_sizes: list[tuple[Place, tuple[int, ...]]] = []  # These must not depend on the batch.
        self.failure: NotImplementedError | None = None  # PyTorch's own code may catch or wrap it.
        self._decomposing = False
        self._detached_views: dict[int, Tensor] = {}  # By id.
        # If Dynamo is loaded, it must not compile this class.
        self._handle = torch.compiler.disable(self._apply) if "torch._dynamo" in sys.modules else self._apply
        pointwise.tie_shares(), pointwise.closed_shares()  # These need autograd, which is off in an operator.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing it would take longer than the trace.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch_internals.DisableTorchFunction():
                return self._handle(function, args, kwargs or {})
        except NotImplementedError as error:
            self.failure = error
            raise

    def differentiable(self, tensor: Tensor) -> bool:
        if self._decomposing:
            return True
        return (
            torch.is_grad_enabled() and tensor.grad_fn is not None and id(tensor) not in self._detached_views
        )

    def read(self, tensor: Tensor) -> Array:
        values = self.memory.read(tensor)
        if self.differentiable(tensor):
            return values
        return each(lambda x: x if x.name == "constant" or x.dtype == "bool" else op.detach(x), values)

    def store(self, tensor: Tensor, values: Any, differentiable: bool) -> None:
        alias = tensor.grad_fn is None and self.memory.carries_gradient(tensor)
        if alias and differentiable and not self._decomposing:
            raise NotImplementedError("it writes into a detached alias of another tensor. Clone that first")
        if values is not None and is_integer(tensor) and tensor.itemsize < 8:
            values = each(lambda x: integers.wrap(x, tensor.dtype), np.asarray(values, object))
        self.memory.write(tensor, values, differentiable)
        if values is not None:
            self.log.append((self.place, list(self.memory.read(tensor).flat)))

    def _apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = re.sub("^__i?|_+$", "", function.overloadpacket.__name__)  # In place or not.
        if torch.Tag.nondeterministic_seeded in function.tags:
            raise NotImplementedError(_RANDOM)
        arguments = _by_name(function, args, kwargs)
        inputs = [] if name in _SHAPED or name in _FILLED else _tensors(arguments)
        if sizes := _hidden_sizes(name, arguments):
            self.hidden_sizes.append((self.place, tuple(sizes)))
        if name in ("_local_scalar_dense", "equal", "allclose", "is_nonzero"):
            self._check_is_constant(inputs)
            return function(*args, **kwargs)
        if function.is_view or torch.Tag.inplace_view in function.tags or name == "_unsafe_view":
            return self._view(function, name, args, kwargs)
        if name == "_linalg_check_errors":
            return None
        return self._compute(function, name, args, kwargs, arguments, inputs)

    def _check_is_constant(self, tensors: list[Tensor]) -> None:
        values = [x for tensor in filter(self.memory.varies, tensors) for x in self.memory.read(tensor).flat]
        if any(x.name != "constant" for x in values):
            reason = "PyTorch reads a number from a tensor that differs between pairs. Pass a plain number"
            raise NeedsConstant(reason, *values)

    def _compute(
        self,
        function: Any,
        name: str,
        args: Any,
        kwargs: Any,
        arguments: dict[str, Any],
        inputs: list[Tensor],
    ) -> Any:
        """Run an operator that writes numbers, and store the values behind its results."""
        memory = self.memory
        is_mutable = torch_internals.schema(function).is_mutable
        written = (_tensors(kwargs.get("out")) or _tensors(args)[:1]) if is_mutable else []
        follows = any(map(memory.varies, inputs + written)) or any(map(memory.is_token, arguments.values()))
        if follows and any(x.numel() > MOST_ELEMENTS * self.pairs for x in inputs):
            raise NotImplementedError(f"its tensor has over {MOST_ELEMENTS} numbers per pair")
        # An operator that writes in place runs on a copy first, so that its old input can still be read.
        copies = {id(x): x.clone() for x in written} if follows else {}
        copied_args, copied_kwargs = tree_map_only(Tensor, lambda x: copies.get(id(x), x), (args, kwargs))
        out = function(*copied_args, **copied_kwargs)
        results = self._results(function, name, arguments, _tensors(out)) if follows else []
        if copies:
            out = function(*args, **kwargs)
        if follows:
            differentiable = any(map(self.differentiable, inputs))
            for tensor, result in zip(_tensors(out), [*results, *[None] * 3], strict=False):
                self.store(tensor, result, differentiable)
        return out

    def _view(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        out = function(*args, **kwargs)
        if name == "view" and out.dtype is not args[0].dtype:
            raise NotImplementedError("it reads the bits of one type as another")
        # A view of a view that was taken under no_grad has a grad_fn, which leads nowhere.
        if not self.differentiable(args[0]):
            self._detached_views |= {id(x): x for x in _tensors(out) if x is not args[0]}
        return out

    def _results(
        self, function: Any, name: str, arguments: dict[str, Any], outs: list[Tensor]
    ) -> Sequence[Any]:
        """Return the values of the operator's first outputs."""
        if not outs or function.namespace != "aten":
            raise NotImplementedError(_UNKNOWN)
        memory, out = self.memory, outs[0]
        if name in _FILLED:
            return [memory.number_for(out, arguments[_FILLED[name]])]
        if name in ("_to_copy", "copy"):
            values = self.read(arguments["src" if name == "copy" else "self"])
            return [each(to_whole, values) if is_integer(out) else values]
        if name in moves.NAMES:
            return [moves.move(function, name, arguments, out, memory, self.read)]
        if name in pointwise.LOGIC and out.dtype is torch.bool:
            return [self._pointwise(pointwise.LOGIC[name], function, arguments, "bool")]
        if name in integers.RULES and is_integer(out):
            if memory.is_token(exponent := arguments.get("exponent", 0)):
                raise NeedsConstant("PyTorch refuses a negative exponent", memory.tokens[exponent])
            return [self._pointwise(integers.RULES[name], function, arguments, "int64")]
        dtype = self._working_dtype(name, arguments, out)
        overload = torch_internals.schema(function).overload_name
        if rule := pointwise.RULES.get(f"{name}.{overload}", pointwise.RULES.get(name)):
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

    def _working_dtype(self, name: str, arguments: dict[str, Any], out: Tensor) -> op.DType:
        tensors = _tensors(arguments)
        if floats := [x for x in (out, *tensors) if x.is_floating_point()]:
            floats = floats[:1] if out.is_floating_point() else [x for x in floats if x.ndim] or floats
            return max(map(self.memory.dtype_of, floats))
        if name in integers.ACCUMULATIONS and is_integer(tensors[0]):
            return "int64"
        if any(type(x) is float for x in arguments.values()):
            return self.memory.dtype
        values = [value for x in tensors if is_integer(x) for value in self.memory.read(x).flat]
        values += [self.memory.number_for(out.long(), x) for x in arguments.values() if type(x) is int]
        if all(value.dtype == self.memory.dtype for value in values):
            return self.memory.dtype
        return "int64" if name in integers.CHOICES else "float64"

    def _pointwise(self, rule: Any, function: Any, arguments: dict[str, Any], dtype: op.DType) -> Array:
        types = {argument.name: str(argument.type) for argument in torch_internals.schema(function).arguments}

        def operand(key: str, x: Any) -> Any:
            if isinstance(x, Tensor):
                return each(
                    lambda y: convert(y, "bool" if key in ("condition", "mask") else dtype), self.read(x)
                )
            return self.memory.number(x, dtype) if isinstance(x, (int, float)) and types[key] != "int" else x

        return each(rule, *(np.asarray(operand(key, x), object) for key, x in arguments.items()))

    def _decomposed(self, function: Any, name: str, arguments: dict[str, Any], like: Tensor) -> list[Array]:
        """Trace an operator through PyTorch's own version of it in simpler operators."""
        overload = torch_internals.schema(function).overload_name or "default"
        function = getattr(getattr(torch.ops.aten, name, None), overload, function)  # Not in place.

        memory, moving = self.memory, []
        if tokens := [memory.tokens[x] for x in tree_leaves(arguments) if memory.is_token(x)]:
            raise NeedsConstant("a decomposition may compute with a number in Python", *tokens)
        elementwise = torch.Tag.pointwise in function.tags or name in _UNTAGGED
        elementwise &= like.is_floating_point() and not arguments.get("reduction") and not self._decomposing

        def copy_of(tensor: Tensor) -> Tensor:  # Autograd is off in here, so detaching is settled first.
            moves = elementwise and self.differentiable(tensor)
            copy = (tensor.expand(like.shape).to(like.dtype) if moves else tensor).clone()
            if memory.varies(tensor):
                memory.write(copy, self.read(tensor), True)
            if moves:
                moving.append(copy)
            return copy

        copies = tree_map_only(Tensor, copy_of, arguments)
        schema = torch_internals.schema(function).arguments
        args = [copies.pop(argument.name) for argument in schema if not argument.kwarg_only]
        outer, self._decomposing = self._decomposing, True
        try:
            with self:
                out = torch_internals.decomposition(function)(*args, **copies)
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
        """Use the operator's gradient, because its decomposition's may be NaN where that is not."""
        with enable_reentrant_dispatch(), torch_internals.DisableTorchFunction(), self:
            inputs = [x.requires_grad_() for x in inputs]
            out = operator()
            grads = torch.autograd.grad(out, inputs, torch.ones_like(out), materialize_grads=True)
        count = len(inputs)
        return each(
            lambda y, *rest: op.with_grads(y, rest[:count], rest[count:]),
            values,
            *map(self.memory.read, (*inputs, *grads)),
        )
