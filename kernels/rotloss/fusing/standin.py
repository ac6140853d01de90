"""The tensors that a fused function gets. They hold no numbers, and only note what is done to them."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled

from rotloss import torch_internals
from rotloss.formula.tracing.errors import here
from rotloss.fusing.tape import Meta, Ref

if TYPE_CHECKING:
    from rotloss.fusing.recorder import Recorder

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor"
_BINARY = [f"__{prefix}{name}__" for name in _OPERATORS.split() for prefix in ("", "r", "i")]
_BINARY += [f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne")]
_METHODS = """__neg__ __abs__ __invert__ __getitem__ __setitem__ __matmul__ abs square sqrt rsqrt exp log
log1p sin cos atan pow clamp clamp_min clamp_max sum mean prod norm amin amax min max detach clone float view
reshape unbind split chunk squeeze unsqueeze permute transpose diagonal bmm det"""


class _EqualToTensor(type(Tensor)):  # type: ignore[misc]
    """Makes `type(x) == torch.Tensor` true for a stand-in, as it is for the real tensor."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor

    __hash__ = type.__hash__


class StandIn(Tensor, metaclass=_EqualToTensor):
    """A subclass of `Tensor`, so that `isinstance` answers as it would for the real tensor."""

    _recorder: "Recorder"
    _ref: Ref | None  # None once its run has ended.

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _recorder_of(args, kwargs).record(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Record an operator that TorchScript or `torch.vmap` calls."""
        name = function.overloadpacket.__name__.removeprefix("sym_")
        if name in ("size", "dim", "numel"):
            return getattr(args[0], name)(*args[1:])
        if name == "storage_offset":
            return 0
        if name == "stride":
            return [math.prod(args[0].shape[axis + 1 :]) for axis in range(args[0].ndim)]
        return _recorder_of(args, kwargs).record_operator(function, args, kwargs)

    @property
    def _meta(self) -> Meta:
        if self._ref is None:
            raise here("a tensor").refusal(
                "it comes from an earlier call of the fused function, which failed"
            )
        return self._recorder.node.metas[self._ref.index]

    def _meta_for_shape(self) -> Meta:
        if self._ref and self._recorder.has_one_pair:
            self._recorder.check_one_pair([self._ref.index], len)
        return self._meta

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._meta_for_shape().shape_for(self._recorder.read_size))

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        meta = self._meta_for_shape()
        if dim is None or meta.axis is None or dim in (meta.axis, meta.axis - len(meta.shape)):
            return self.shape if dim is None else self.shape[dim]
        return meta.shape[dim]

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self.size(0)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d tensor")
        return iter(self.unbind(0))

    def dim(self) -> int:
        return len(self._meta_for_shape().shape)

    def numel(self) -> int:
        return self.shape.numel()

    ndim, ndimension, nelement = property(dim), dim, numel  # type: ignore[assignment]
    dtype = property(lambda self: self._meta.dtype)  # type: ignore[assignment]
    device = property(lambda self: self._meta.device)  # type: ignore[assignment]
    requires_grad = property(lambda self: self._meta.requires_grad)  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif "_capsule" in name:  # PyTorch keeps the sizes that TorchScript has asked for here.
            vars(self)[name] = value
        else:
            raise self._recorder.refuse(
                here(name), "it sets an attribute of a tensor. Use an operation instead"
            )

    def __copy__(self) -> Tensor:
        return self.view_as(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if self._ref is None:
            return "<a tensor inside a fused function>"
        return self._recorder.record(Tensor.__repr__, (self,), None)

    __hash__ = Tensor.__hash__


def _recorder_of(args: Any, kwargs: Any) -> "Recorder":
    return next(x for x in torch_internals.tree_leaves((args, kwargs)) if type(x) is StandIn)._recorder


# PyTorch's own methods would reach the recorder too, but these take a fifth of the time.
def _operator(function: Any, takes_numbers: bool) -> Callable[[StandIn, Any], Any]:
    def operator(self: StandIn, other: Any) -> Any:
        recorder, kind = self._recorder, type(other)
        grad_enabled = is_grad_enabled() or recorder.check_no_grad()
        if kind is StandIn:
            node = recorder.node.children.get((function, grad_enabled, self._ref, other._ref))
        elif takes_numbers and (kind is float or kind is int):
            node = recorder.node.children.get((function, grad_enabled, self._ref, kind))
        else:
            return (
                recorder.record(function, (self, other), None) if recorder.accepts(other) else NotImplemented
            )
        if node is None or node.slot is None:
            return recorder.record(function, (self, other), None)
        if kind is not StandIn:
            recorder.numbers.append(other)
        recorder.node = node
        return recorder.pool[node.slot]

    return torch_internals.skip_dynamo(operator)


def _method(function: Any) -> Callable[..., Any]:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return self._recorder.record(function, (self, *args), kwargs)
        return self._recorder.record_unary(function, self)

    return torch_internals.skip_dynamo(method)


for _name in _BINARY:
    _is_logical = _name.endswith(("and__", "or__"))
    setattr(StandIn, _name, _operator(getattr(Tensor, _name), takes_numbers=not _is_logical))
for _name in _METHODS.split():
    setattr(StandIn, _name, _method(getattr(Tensor, _name)))
