"""`fuse`: a loss in plain PyTorch becomes one kernel for its value and gradient."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, reduce
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from rotloss.arguments import Backend, Reduction
from rotloss.dispatch import kernel_of, run_loss
from rotloss.formula.tracing import tracer
from rotloss.formula.tracing.errors import FuseError
from rotloss.formula.tracing.inline import weigh_in_trace
from rotloss.formula.tracing.parameters import split
from rotloss.formula.tracing.trace import name_of
from rotloss.formula.tracing.traced import Traced

_WIDTHS = ((5, 5), (8, 8), (8, 5), (5, 8))
# The fused functions whose address stands for one function only, as a checkpoint needs.
BY_ADDRESS: dict[str, "FusedLoss"] = {}


def _keywords(function: Callable[..., Tensor]) -> dict[str, Parameter]:
    """The parameters after pred and target."""
    own = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    try:
        boxes = own.bind_partial(None, None).arguments
    except TypeError:
        raise FuseError(f"cannot fuse {name_of(function)}: it must take pred and target") from None
    return {
        name: p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY)
        for name, p in own.parameters.items()
        if name not in boxes and p.kind not in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY)
    }


class FusedLoss:
    """What `fuse` returns. `__wrapped__` is the original function."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.__wrapped__, self.__name__, self.__doc__ = function, name_of(function), function.__doc__
        self.__qualname__ = getattr(function, "__qualname__", self.__name__)
        self.__module__ = getattr(function, "__module__", "__main__")
        self.address = f"{self.__module__}:{self.__qualname__}"
        own = _keywords(function)
        self.takes_anchor = "anchor" in own
        # The library weighs and reduces, so a function that could do so itself is told not to.
        fixed: dict[str, Any] = {"reduction": "none"} if own.pop("reduction", None) else {}
        fixed |= {"anchor": None} if own.pop("anchor", None) else {}
        for name in ("weight", "avg_factor", "backend"):
            if name in own and own.pop(name).default is not None:
                raise FuseError(
                    f"cannot fuse {self.__name__}: every loss has a {name} already, so rename its own"
                )
        self._function = partial(function, **fixed)
        self._traced = Traced(self._function, self)
        self._open = any(p.kind is p.VAR_KEYWORD for p in own.values())
        self._known = {name for name, p in own.items() if p.kind is p.KEYWORD_ONLY}
        self._required = {name for name in self._known if own[name].default is Parameter.empty}
        # Numbers are passed even at their defaults, so that another value finds the same kernel.
        self._defaults = {name: p.default for name, p in own.items() if type(p.default) in (int, float)}
        self._usual = split(self._defaults)
        common = list(inspect.signature(self.__call__).parameters.values())[:-1]
        self.__signature__ = inspect.Signature([*common, *own.values()], return_annotation=Tensor)
        self.widths = self._first_trace()
        if inspect.isfunction(function) and "<" not in self.__qualname__:
            BY_ADDRESS[self.address] = self

    def _first_trace(self) -> tuple[int, int] | None:
        """Raises what cannot be fused at once. A function that cannot run yet is left to its first call."""
        refusals = []
        for widths in () if self._required else _WIDTHS:
            for anchor in (None, torch.empty(0, 5, device="cpu"))[: 1 + self.takes_anchor]:
                try:
                    kernel_of(self, "float32", widths, anchor=anchor)
                    return widths
                except FuseError as error:
                    refusals.append(error)
                except Exception:
                    continue
        if refusals:
            raise refusals[0]
        return None

    def _checked(self, parameters: dict[str, Any]) -> dict[str, Any]:
        for name in parameters:
            if name not in self._known and not self._open:
                known = ", ".join(sorted(self._known)) or "none"
                raise TypeError(f"{self.__name__} has no parameter {name!r}; its own are: {known}")
        for name in self._required:
            if name not in parameters:
                raise TypeError(f"{self.__name__} needs its parameter {name!r}")
        return {**self._defaults, **parameters}

    def __call__(
        self,
        pred: Tensor,
        target: Tensor,
        *,
        anchor: Tensor | None = None,
        weight: Tensor | None = None,
        reduction: Reduction = "mean",
        avg_factor: float | Tensor | None = None,
        backend: Backend | None = None,
        **parameters: Any,
    ) -> Tensor:
        anchor = anchor if self.takes_anchor else None
        if tracer.active():  # inside another fused function, whose kernel it joins
            parameters = self._checked(parameters) | ({} if anchor is None else {"anchor": anchor})
            values = self._function(pred, target, **parameters).reshape(pred.shape[:-1])
            return weigh_in_trace(self.__name__, values, weight, reduction)
        options, numbers = split(self._checked(parameters)) if parameters or self._required else self._usual
        return run_loss(
            self._traced,
            numbers,
            options,
            pred,
            target,
            anchor,
            weight,
            reduction,
            avg_factor,
            backend,
            (5, 8),
        )

    def __reduce__(self) -> Any:
        module = sys.modules.get(self.__module__)
        if (
            reduce(lambda owner, name: getattr(owner, name, None), self.__qualname__.split("."), module)
            is self
        ):
            return self.__qualname__  # as a decorator, it has taken the function's name
        return fuse, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"fuse({self.__qualname__})"


def fuse(function: Callable[..., Tensor]) -> FusedLoss:
    """Turn `function(pred, target, **numbers)`, which returns one value a pair, into a loss like the others.

    It is traced at once, and compiled at its first call. What cannot be fused raises `FuseError`.
    """
    if not callable(function) or isinstance(function, type):
        raise FuseError(f"fuse takes a function or an instance of a module, not {function!r}")
    return function if isinstance(function, FusedLoss) else FusedLoss(function)
