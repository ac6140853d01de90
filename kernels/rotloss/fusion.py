"""`fuse`, which compiles a loss in plain PyTorch into one kernel for its value and gradient."""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, overload

import torch
from torch.nn import Module

from rotloss import tensors, torch_internals
from rotloss.formula.tracing.errors import FuseError
from rotloss.fusing import recorder
from rotloss.fusing.batches import Batch, batch_of, broadcast, check_rest
from rotloss.fusing.calling import Caller, Rest, name_of
from rotloss.fusing.fused import Fused
from rotloss.fusing.purity import prove
from rotloss.fusing.samples import TYPICAL_BOXES
from rotloss.fusing.unfused import call_unfused, call_without_pairs

_WIDTHS = ((5, 5), (8, 8), (8, 5), (5, 8))  # Of pred and target, as boxes or as corners.
_FIRST_ARGUMENTS = "Its first two arguments must be tensors, or tuples of tensors, with one row per pair"
# The fused functions whose address stands for one function only, as a checkpoint needs.
BY_ADDRESS: dict[str, "FusedLoss"] = {}


class _Engine:
    """Sends each call to the kernels, or to PyTorch if it is being traced or has no pairs."""

    def __init__(self, function: Callable[..., Any], name: str, is_module: bool) -> None:
        self.caller = Caller(function, name, is_module)
        self._fused = Fused(function, self.caller.place)

    def __call__(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], reduction: Any
    ) -> Any:
        if torch_internals.dynamo_is_watching() and not torch_internals.requires_one_graph():
            return _outside_graph(self, function, args, kwargs, reduction)
        return self.call(function, args, kwargs, reduction)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], reduction: Any) -> Any:
        caller = self.caller
        if len(args) != 2:
            args = caller.bind(args, kwargs)
        try:
            batch = batch_of(args[0], args[1])
        except (TypeError, ValueError) as error:
            raise caller.place.refusal(f"{error}. {_FIRST_ARGUMENTS}") from None
        rest, backend = caller.split(kwargs, reduction, len(batch.shape) == 1 and batch.rows > 0)
        if batch.boxes[-1] is not args[1] and isinstance(args[1], torch.Tensor):  # It was broadcast.
            args = (args[0], batch.boxes[-1], *args[2:])
        if kwargs and isinstance(anchor := kwargs.get("anchor"), torch.Tensor) and anchor.shape[-1:] == (5,):
            kwargs["anchor"] = broadcast(anchor, batch.shape, (5,))
        if kwargs or len(args) > 2:
            batch = batch.widened_for(args[2:], kwargs)
        if rest.weight is not None or rest.avg_factor is not None:
            check_rest(rest, batch)
        if torch_internals.forward_mode_is_active():
            tensors.refuse_tangents(*batch.boxes, *args[2:], *kwargs.values(), rest.weight, rest.avg_factor)
        if not caller.needs_weight:
            try:
                return self._run(function, args, kwargs, rest, batch, backend)
            except (TypeError, AttributeError) as error:
                if not caller.could_need_weight(kwargs, error):
                    raise
        if kwargs.get("weight") is None:
            kwargs["weight"] = batch.boxes[0].new_ones(batch.shape, dtype=batch.dtype)
        result = self._run(function, args, kwargs, rest, batch, backend)
        caller.needs_weight = True
        return result

    def _run(self, function: Any, args: Any, kwargs: Any, rest: Rest, batch: Batch, backend: Any) -> Any:
        if tensors.is_traced() or recorder.active():
            return call_unfused(function, args, kwargs, rest, batch, self.caller.place)
        if not batch.rows:
            return call_without_pairs(function, args, kwargs, rest, batch, self.caller.place)
        if torch_internals.autocast_is_enabled():
            with torch_internals.DisableAutocast():
                return self._fused(function, args, kwargs, rest, batch, backend)
        return self._fused(function, args, kwargs, rest, batch, backend)

    def refuse_early(self, function: Callable[..., Any]) -> None:
        """Raise now what a first call would, if the function is a pure per-pair loss of boxes or corners.

        Running any other function could change its state, or show only that it needs other arguments.
        """
        if torch_internals.dynamo_is_watching() or tensors.is_traced() or recorder.active():
            return
        if not prove(function):
            return
        refusals = []
        for widths in _WIDTHS:
            try:
                if self._traces(function, *map(_typical_boxes, widths)):
                    return
            except FuseError as error:
                refusals.append(error)
            except Exception:
                continue
        if refusals:
            raise refusals[0]

    def _traces(self, function: Callable[..., Any], pred: torch.Tensor, target: torch.Tensor) -> bool:
        """Trace the function and return True, unless PyTorch shows that it gives no value per pair."""
        kwargs: dict[str, Any] = {}
        self.caller.split(kwargs, None, may_reduce=False)
        pred = pred.requires_grad_() + 1
        with torch.random.fork_rng(devices=[]), torch_internals.DisableAutocast():
            if function(pred.clone(), target.clone(), **kwargs).shape not in ((len(pred),), (len(pred), 1)):
                return False
            self._fused.trace(function, pred, target, kwargs)
        return True


def _typical_boxes(width: int) -> torch.Tensor:
    return torch.tensor([TYPICAL_BOXES[width]] * 7, dtype=torch.float32, device="cpu")


_outside_graph = torch_internals.disable_dynamo(_Engine.call)


def accepted_widths(loss: "FusedLoss") -> tuple[int, int] | None:
    """Return the first widths of pred and target, among boxes and corners, on which the loss runs.

    This calls the loss, so it may change the loss's state.
    """
    refusals = []
    for widths in _WIDTHS:
        pred, target, anchor = map(_typical_boxes, (*widths, 5))
        for keywords in ({}, {"anchor": anchor}):
            try:
                loss(pred + 1, target, backend="cpu", **keywords)
                return widths
            except FuseError as error:
                refusals.append(error)
            except Exception:
                continue
    if refusals:
        raise refusals[0]
    return None


class FusedLoss:
    """The base class of the functions and modules that `fuse` returns.

    Attributes:
        __wrapped__: The original function or module.

    Examples:
        >>> isinstance(rotloss.fuse(torch.nn.L1Loss()), rotloss.FusedLoss)
        True
    """

    __wrapped__: Any
    if TYPE_CHECKING:
        __name__: str
        address: str  # "module:name"

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class FusedFunction(FusedLoss):
    """A fused function, method or other callable that is not a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self.__name__, self.__doc__ = function, name_of(function), function.__doc__
        self.__qualname__ = getattr(function, "__qualname__", self.__name__)
        self.__module__ = getattr(function, "__module__", None) or "__main__"
        self.address = f"{self.__module__}:{self.__qualname__}"
        self._function, self._engine = function, _Engine(function, self.__name__, is_module=False)
        self.__signature__ = self._engine.caller.signature()
        self._engine.refuse_early(function)
        if inspect.isfunction(function) and "<" not in self.__qualname__:
            BY_ADDRESS[self.address] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._engine(self._function, args, kwargs, None)

    def __reduce__(self) -> Any:
        module = sys.modules.get(self.__module__)
        if (
            reduce(lambda owner, name: getattr(owner, name, None), self.__qualname__.split("."), module)
            is self
        ):
            return self.__qualname__  # As a decorator, it has taken the function's name.
        return fuse, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"fuse({self.__qualname__})"


class FusedModule(FusedLoss, Module):
    """A module whose `forward` is fused.

    Its class also derives from the original's, and the two objects share one `__dict__`. So they have the
    same attributes, parameters, buffers, hooks and methods, and neither can fall behind the other.
    """

    __slots__ = ("__wrapped__", "_fused_engine")
    _fused_engine: _Engine

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        original = self.__wrapped__
        return self._fused_engine(original.forward, args, kwargs, getattr(original, "reduction", None))

    def __getattr__(self, name: str) -> Any:
        """Supply what a fused function has, unless the module has something of that name."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "__name__":
                return type(self.__wrapped__).__name__
            if name == "address":
                return f"{type(self).__module__}:{self.__name__}"
            raise

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        # Up to version 0.2.0 a fused module was no module, so a checkpoint has no trace of it.
        if prefix and not metadata and not any(key.startswith(prefix) for key in state):
            state.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _replicate_for_data_parallel(self) -> Module:
        return _fuse_module(self.__wrapped__._replicate_for_data_parallel(), self._fused_engine)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return fuse, (self.__wrapped__,)

    def __copy__(self) -> "FusedModule":
        return _fuse_module(copy.copy(self.__wrapped__), self._fused_engine)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedModule":
        original = copy.deepcopy(self.__wrapped__, memo)
        return memo[id(self)] if id(self) in memo else _fuse_module(original, self._fused_engine)


@cache
def _fused_class(kind: type[Module]) -> type[FusedModule]:
    # The original class may have a `__signature__` too, which describes its constructor.
    signature = property(lambda module: module._fused_engine.caller.signature())
    members = {"__module__": kind.__module__, "__doc__": kind.__doc__, "__signature__": signature}
    return type(kind)(f"Fused{kind.__name__}", (FusedModule, kind), members)  # type: ignore[misc]


def _check_calls_forward(module: Module) -> None:
    """Refuse a module whose calls would not reach the fused `forward`."""
    name = type(module).__name__
    is_compiled = "forward" in vars(module) or torch_internals.is_compiled_in_place(module)
    if isinstance(module, torch.jit.ScriptModule) or is_compiled:
        raise FuseError(
            f"cannot fuse {name}: it is scripted or compiled. Fuse the module that it was made from"
        )
    if type(module).forward is Module.forward:
        raise FuseError(f"cannot fuse {name}: it has no forward method. If it defines __call__, rename that")


def _fuse_module(module: Module, engine: _Engine | None = None) -> FusedModule:
    if engine is None:
        _check_calls_forward(module)
        engine = _Engine(module.forward, type(module).__name__, is_module=True)
    fused = object.__new__(_fused_class(type(module)))  # type: ignore[arg-type]
    for name, value in (("__dict__", vars(module)), ("__wrapped__", module), ("_fused_engine", engine)):
        object.__setattr__(fused, name, value)
    return fused


@overload
def fuse(function: Module) -> FusedModule: ...
@overload
def fuse(function: Callable[..., Any]) -> FusedLoss: ...
def fuse(function: Callable[..., Any]) -> FusedLoss:
    """Turn a loss in plain PyTorch into one kernel for its value and gradient.

    The Python code still runs at every call, on stand-ins for the tensors, so the result always follows the
    current values of attributes, globals and arguments. The kernel is compiled at the first call.

    Args:
        function: A function or an `nn.Module` that takes `pred` and `target`, with one pair per row, and
            any further arguments. It returns the value of each pair, a reduction of those, or a tuple or a
            dictionary of such results.

    Returns:
        For a function, a loss that also takes `weight`, `reduction`, `avg_factor` and `backend`. For a
        module, a module that can take its place.

    Raises:
        FuseError: If the function cannot be fused. Unless the function is provably free of side effects,
            it is not run here, so the error comes from the call.

    Examples:
        >>> @rotloss.fuse
        ... def distance(pred, target):
        ...     return (pred[:, :2] - target[:, :2]).norm(dim=1)
        >>> distance(torch.tensor([[3.0, 4, 8, 2, 0]]), torch.tensor([[0.0, 0, 8, 2, 0]]))
        tensor(5.)
    """
    if not callable(function) or isinstance(function, type):
        raise FuseError(f"fuse takes a function or an instance of a module, not {function!r}")
    if isinstance(function, FusedLoss):
        return function
    return _fuse_module(function) if isinstance(function, Module) else FusedFunction(function)
