"""Decide which arguments of a call go to the function, and which ones rotloss applies itself."""

import dis
import inspect
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any, NamedTuple

from torch import Tensor

from rotloss.arguments import choice
from rotloss.formula.tracing.errors import FuseError, Place

_COMMON = {"anchor": None, "weight": None, "reduction": "mean", "avg_factor": None, "backend": None}
_MMROTATE_ORDER = ("weight", "avg_factor", "reduction_override")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Usage(NamedTuple):
    """A description of how a function uses the arguments that all losses share."""

    ignored: frozenset[str] = frozenset()  # The parameters that it has, but never reads.
    averages_terms: bool = False  # Whether it reads `reduction`. Its mean is then over all the terms.
    reads_kwargs: bool = False  # Whether it reads its **kwargs, where it may be looking for a weight.


class Rest(NamedTuple):
    """The weighting and reduction that rotloss still has to apply to per-pair results."""

    weight: Tensor | None
    avg_factor: float | Tensor | None
    reduction: str | None  # None if the function has seen to everything.
    is_default: bool  # Whether `reduction` is the one that a plain call has.
    is_divided: bool  # Whether the function has divided by `avg_factor` itself.
    usage: Usage = Usage()

    def for_total(self, ending: str | None, place: Place) -> "Rest | None":
        """Return what to do with the terms of a result that the function has reduced, or None to keep it."""
        ignored = self.usage.ignored
        weight = None if "weight" in ignored else self.weight
        avg_factor = None if "avg_factor" in ignored or self.reduction == "none" else self.avg_factor
        if self.reduction is None or (weight is None and avg_factor is None and self.is_default):
            return None
        reduction = ending if self.is_default else self.reduction
        if ending and not self.usage.reads_kwargs and not (reduction == "sum" and avg_factor is not None):
            return Rest(weight, avg_factor, reduction, self.is_default, is_divided=False)
        name = "avg_factor" if avg_factor is not None else "weight" if weight is not None else "reduction"
        raise place.refusal(
            f"it reduces over the pairs in its own way, so rotloss cannot apply {name}. "
            f"Return one value per pair, or give it a parameter {name}"
        )


def _layers(function: Any) -> list[Any]:
    """Return the function and those that it passes unknown arguments on to."""
    layers = [function]
    while hasattr(layers[-1], "__wrapped__") and any(p.kind in _VARIADIC for p in _parameters(layers[-1])):
        inner = layers[-1].__wrapped__
        layers.append(inner.__get__(layers[-1].__self__) if inspect.ismethod(layers[-1]) else inner)
    return layers


def _parameters(function: Any) -> list[Parameter]:
    return list(inspect.signature(function, follow_wrapped=isinstance(function, partial)).parameters.values())


def _code(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _is_read(name: str, function: Any) -> bool:
    """Return False if the function has a parameter of this name that its code never mentions."""
    code = _code(function)
    if not code or name not in code.co_varnames or name in code.co_cellvars or "locals" in code.co_names:
        return True
    loads = [x.argval for x in dis.get_instructions(code) if "LOAD_FAST" in x.opname]
    return any(name in (names if isinstance(names, tuple) else [names]) for names in loads)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


class Caller:
    """The way to call a function, as read from its signature."""

    def __init__(self, function: Callable[..., Any], name: str, is_module: bool) -> None:
        try:
            layers = _layers(function)
        except ValueError:
            raise FuseError(
                f"cannot fuse {name}: it has no Python signature. Call it from a function"
            ) from None
        code = _code(layers[-1])
        self.place = Place(name, code.co_filename, code.co_firstlineno) if code else Place(name, "", 0)
        self._is_module = is_module
        parameters = self._merge(layers)
        self._find_own_parameters(parameters)
        self._find_positional_names(parameters)
        self._find_common_parameters(layers)
        self.needs_weight = "weight" in self._required  # It is also set when None turns out to fail.
        self._plain_call: Rest | None = None  # What is left of a call with only pred and target.
        if not self._keyword and not self._required:
            self._plain_call = self.split({}, None, may_reduce=False)[0]

    def _find_own_parameters(self, parameters: list[Parameter]) -> None:
        boxes = [p.name for p in parameters if p.kind in _POSITIONAL][:2]
        if len(boxes) < 2 and not any(p.kind is p.VAR_POSITIONAL for p in parameters):
            raise self.place.refusal("it must take pred and target")
        if boxes[:1] == ["self"]:
            raise self.place.refusal("it takes self. Fuse the module, or write self.loss = fuse(self.method)")
        self._boxes = [*boxes, *("pred", "target")[len(boxes) :]]
        self._own = {p.name: p for p in parameters if p.name not in boxes and p.kind not in _VARIADIC}
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._required = [name for name, p in self._own.items() if p.default is p.empty]

    def _find_positional_names(self, parameters: list[Parameter]) -> None:
        """Name the further positional arguments, if they can be passed as keywords."""
        further = [p for p in self._own.values() if p.kind in _POSITIONAL]
        names = [p.name for p in further]
        self._positional: list[str] | None = names
        is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        if is_variadic or any(p.kind is p.POSITIONAL_ONLY for p in further):
            self._positional = None
            self._required = [name for name in self._required if name not in names]
        elif self._is_module:
            names += [name for name in _MMROTATE_ORDER if name not in names]

    def _find_common_parameters(self, layers: list[Any]) -> None:
        """Find out which of the arguments that all losses share the function handles itself."""
        own = self._own
        if "weight" in own and isinstance(own["weight"].default, (int, float)):
            raise self.place.refusal("every loss has a weight for each pair already, so rename its own")
        self._keyword = next((x for x in ("reduction_override", "reduction") if x in own), None)
        named = own.keys() & {"weight", "avg_factor", "reduction"}
        unread = {name for name in named if not all(_is_read(name, layer) for layer in layers)}
        has_override = self._keyword == "reduction_override"
        ignored = frozenset() if has_override else frozenset(unread)
        self._takes = named - ignored
        reads_reduction = not has_override and "reduction" in self._takes
        catch_all = [p.name for p in _parameters(layers[-1]) if p.kind is p.VAR_KEYWORD]
        reads_kwargs = self._takes_any and any(_is_read(name, layers[-1]) for name in catch_all)
        self._usage = Usage(ignored, reads_reduction, reads_kwargs)
        self._takes_backend = "backend" in own and own["backend"].default is not None
        self._own_default = own["reduction"].default if "reduction" in own else None
        self._default = "sum" if self._own_default == "sum" else "mean"
        self._reduces_itself = reads_reduction and self._own_default != "none"
        self._handles_everything = has_override or (reads_reduction and len(self._takes) > 1)

    @staticmethod
    def _merge(layers: list[Any]) -> list[Parameter]:
        """Return the parameters of the outermost layer, and those that its *args and **kwargs stand for."""
        merged = _parameters(layers[0])
        for layer in layers[1:]:
            passes_positional = any(p.kind is p.VAR_POSITIONAL for p in merged)
            passes_keywords = any(p.kind is p.VAR_KEYWORD for p in merged)
            merged = [p for p in merged if p.kind not in _VARIADIC]
            taken = sum(p.kind is not p.KEYWORD_ONLY for p in merged) if passes_positional else 2
            for i, p in enumerate(_parameters(layer)):
                if (i < taken and p.kind not in _VARIADIC) or p.name in {x.name for x in merged}:
                    continue
                if passes_positional and p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD):
                    merged.append(p)
                elif passes_keywords and p.kind is not p.VAR_POSITIONAL:
                    merged.append(p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY))
        return merged

    def signature(self) -> inspect.Signature:
        """Return the signature of the fused loss."""
        names = self._boxes if {"pred", "target"} & self._own.keys() else ("pred", "target")
        defaults = _COMMON | {"reduction": None if self._is_module else self._default}
        own = [p for p in self._own.values() if p.name not in defaults and p.name != "reduction_override"]
        first = [p for p in own if p.default is p.empty and p.kind is not p.KEYWORD_ONLY]
        parameters = [
            Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in (*names, *(p.name for p in first))
        ]
        parameters += [Parameter(name, Parameter.KEYWORD_ONLY, default=x) for name, x in defaults.items()]
        parameters += [p.replace(kind=p.KEYWORD_ONLY) for p in own if p not in first]
        if self._takes_any:
            parameters.append(Parameter("parameters", Parameter.VAR_KEYWORD))
        return inspect.Signature(parameters, return_annotation=Tensor)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Return the positional arguments, and move all that can be moved into `kwargs`."""
        name = self.place.operation
        for own, usual in list(zip(self._boxes, ("pred", "target"), strict=True))[len(args) :]:
            if own not in kwargs and usual not in kwargs:
                raise TypeError(f"{name} needs its parameter {usual!r}")
            args = (*args, kwargs.pop(own if own in kwargs else usual))
        if self._positional is None:
            return args
        if len(args) > 2 + len(self._positional):
            raise TypeError(f"{name} takes {2 + len(self._positional)} positional arguments, not {len(args)}")
        for key, value in zip(self._positional, args[2:], strict=False):
            if key in kwargs:
                raise TypeError(f"{name} got two values for {key!r}")
            kwargs[key] = value
        return args[:2]

    def split(self, kwargs: dict[str, Any], attribute: Any, may_reduce: bool) -> tuple[Rest, Any]:
        """Turn `kwargs` into the function's keywords, and return the remaining work and the backend.

        Args:
            kwargs: The keywords of the call, which are changed in place.
            attribute: A module's `reduction` attribute, or None.
            may_reduce: Whether the function can reduce this batch as the caller gave it. That needs at least
                one pair, and exactly one axis for the pairs.
        """
        if not kwargs and attribute is None and self._plain_call:
            return self._plain_call, None
        backend = None if self._takes_backend else kwargs.pop("backend", None)
        common = {name: kwargs.pop(name, None) for name in ("anchor", "weight", "avg_factor")}
        asked = kwargs.pop("reduction", None)
        asked = kwargs.pop("reduction_override", None) or asked
        self._pass_on(common, kwargs)
        is_divided = common["avg_factor"] is not None and "avg_factor" in self._takes
        weight = None if "weight" in self._takes else common["weight"]
        avg_factor = None if "avg_factor" in self._takes else common["avg_factor"]

        default = attribute if isinstance(attribute, str) else self._default
        reduction: str | None = asked or default
        is_default, is_left_over = reduction == default, weight is not None or avg_factor is not None
        if self._keyword and self._handles_everything and not is_left_over:
            self._pass_reduction(kwargs, asked, default, attribute)
            reduction = None
        elif self._reduces_itself and may_reduce and not is_left_over and reduction != "none":
            # Its mean need not be the mean of its values. If it returns those anyway, rotloss reduces them.
            self._pass_reduction(kwargs, asked, default, attribute)
            is_default = True
        elif self._keyword:
            kwargs[self._keyword] = "none"
        elif attribute == reduction == "none" and weight is None:
            reduction = None
        for name in self._required:
            if name not in kwargs:
                raise TypeError(f"{self.place.operation} needs its parameter {name!r}")
        return Rest(weight, avg_factor, reduction, is_default, is_divided, self._usage), backend

    def _pass_on(self, common: dict[str, Any], kwargs: dict[str, Any]) -> None:
        """Check the function's own keywords, and add those of the common arguments that it has."""
        for name in kwargs:
            if name not in self._own and not self._takes_any:
                known = ", ".join(sorted(self._own.keys() - _COMMON.keys())) or "none"
                raise TypeError(f"{self.place.operation} has no parameter {name!r}; its own are: {known}")
        for name, value in common.items():
            if name in self._own and (value is not None or name in self._required):
                kwargs[name] = value

    def _pass_reduction(
        self, kwargs: dict[str, Any], asked: str | None, default: str, attribute: Any
    ) -> None:
        """Tell the function how to reduce, unless its own default applies."""
        if asked or self._keyword in self._required or (self._own_default == "none" and not attribute):
            kwargs[str(self._keyword)] = asked or default

    def could_need_weight(self, kwargs: dict[str, Any], error: Exception) -> bool:
        """Return whether an error may be due to the function's use of a `weight` that is None."""
        return "weight" in self._takes and kwargs.get("weight") is None and "NoneType" in str(error)


def divisor_of(rest: Rest, rows: int, terms: int = 1) -> float | Tensor | None:
    """Return the number by which the sum over the pairs is divided, or None if they are not added up."""
    if rest.reduction == "mean":
        if rest.avg_factor is not None:
            return rest.avg_factor
        if rest.is_divided:
            return 1
        return rows * terms if rest.usage.averages_terms else rows
    if rest.reduction is None or choice("reduction", rest.reduction, ("none", "mean", "sum")) == "none":
        return None
    return 1
