"""A loss to be checked, timed or trained with: one of ours with its parameters, or anyone's function."""

import inspect
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, get_args

import torch
from torch import Tensor

import rotloss
import rotref
from rotbench.errors import InputError, unknown
from rotbench.losses.calling import UserCall
from rotbench.losses.catalogue import RECORDS, Record
from rotbench.losses.loading import Address, address_of, construct, load, split_address
from rotbench.losses.parameters import parse, spelled_all
from rotbench.losses.traits import TRAITS, Traits
from rotloss.conventions import convert

_COMMON = ("pred", "target", "anchor", "weight", "reduction", "avg_factor", "backend")
_DISPLAY_NAME = re.compile(r"(?P<name>[^:=]+)=(?P<rest>.+)")


def defaults(name: str) -> dict[str, Any]:
    """A loss's own parameters, read from its public function."""
    signature = inspect.signature(getattr(rotloss, f"{name}_loss"))
    return {key: parameter.default for key, parameter in signature.parameters.items() if key not in _COMMON}


def choices(name: str, key: str) -> tuple[str, ...]:
    """What a parameter of text may be, its default first; nothing for other parameters."""
    return get_args(inspect.signature(getattr(rotloss, f"{name}_loss")).parameters[key].annotation)


@dataclass(frozen=True)
class LossUnderTest:
    label: str  # as reports show it
    function: Callable[..., Tensor]
    record: Record | None = None  # None for a user's function
    parameters: dict[str, Any] = field(default_factory=dict)  # its keywords; of ours, defaults included
    address: Address | None = None  # of a user's function, unless no other process could import it
    display_name: str = ""
    takes_corners: bool = False  # a user's function of (N, 8) corners, to which boxes are converted

    @property
    def spec(self) -> str:
        """What --loss takes to load it again; nothing for a function that only this process has."""
        if self.record:
            usual = defaults(self.record.name)
            changed = {key: self.parameters[key] for key in usual if self.parameters[key] != usual[key]}
            spec = ":".join(filter(None, [self.record.name, spelled_all(changed)]))
        else:
            spec = str(self.address or "")
        return f"{self.display_name}={spec}" if self.display_name and spec else spec

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads it anew, which is what lets Triton's interpreter take its kernels."""
        return _reloaded, (self.spec, self.label)

    @cached_property
    def call(self) -> UserCall:
        return UserCall(self.label, self.function, self.parameters)

    @cached_property
    def original(self) -> "LossUnderTest | None":
        """Of a loss that `rotloss.fuse` made: the PyTorch function that it was made from."""
        if not isinstance(self.function, rotloss.FusedLoss):
            return None
        parameters = {key: value for key, value in self.parameters.items() if key not in _COMMON}
        return replace(self, function=self.function.__wrapped__, parameters=parameters, address=None)

    @property
    def has_backends(self) -> bool:
        """Ours and fused losses run on rotloss's kernels, and have its whole signature."""
        return bool(self.record or self.original)

    @property
    def takes_weight(self) -> bool:
        return self.has_backends or self.call.takes_weight

    def move_to(self, device: str) -> None:
        """Move the parameters and buffers of a user's module to the device."""
        function = (self.original or self).function
        function = getattr(function, "func", function)
        if isinstance(owner := getattr(function, "__self__", function), torch.nn.Module):
            owner.to(device)

    def _boxes(self, pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if not self.takes_corners or pred.shape[-1] == 8:
            return pred, target
        origin = target * target.new_tensor([1, 1, 0, 0, 0])  # far from it, corners would lose digits
        pred, target = (convert(box - origin, "radians", "corners") for box in (pred, target))
        return pred, target

    def on_backend(self, pred: Tensor, target: Tensor, **keywords: Any) -> Tensor:
        """One of ours or a fused loss, with any keywords of their common signature."""
        if keywords.get("anchor") is None and self.original and self.original.call.needs_anchor:
            keywords["anchor"] = target
        given = {key: value for key, value in keywords.items() if value is not None}
        return self.function(*self._boxes(pred, target), **self.parameters | given)

    def __call__(
        self, pred: Tensor, target: Tensor, anchor: Tensor | None = None, backend: str | None = None
    ) -> Tensor:
        """One value per pair. A plain function sees no `backend`, and `anchor` only if it requires one."""
        if self.has_backends:
            return self.on_backend(pred, target, anchor=anchor, reduction="none", backend=backend)
        needed = {"anchor": anchor} if self.call.needs_anchor else {}
        pred, target = self._boxes(pred, target)
        return self.call.per_pair(pred, target, **needed)

    def with_anchor(self, pred: Tensor, target: Tensor, anchor: Tensor | None) -> Tensor:
        """A plain function as `rotloss.fuse` calls it: with `anchor` if it names one."""
        keywords = {"anchor": anchor} if self.call.takes_anchor and anchor is not None else {}
        pred, target = self._boxes(pred, target)
        return self.call.per_pair(pred, target, **keywords)

    def mean(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | Tensor | None = None,
        anchor: Tensor | None = None,
        backend: str | None = None,
    ) -> Tensor:
        """The scalar that a training loop gets. A loss that takes `weight` and `avg_factor` is given them."""
        if self.has_backends:
            return self.on_backend(
                pred, target, anchor=anchor, weight=weight, avg_factor=avg_factor, backend=backend
            )
        needed = {"anchor": anchor} if self.call.needs_anchor else {}
        pred, target = self._boxes(pred, target)
        return self.call.mean(pred, target, weight, avg_factor, **needed)

    def as_set(self, pred: Tensor, target: Tensor) -> Tensor:
        """What a plain function or module returns when it is not told how to reduce."""
        return self.call("own", *self._boxes(pred, target))

    def reference(self, pred: Any, target: Any, **keywords: Any) -> Any:
        assert self.record, "only our own losses have a reference"
        return getattr(rotref, f"{self.record.name}_loss")(pred, target, **self.parameters, **keywords)

    @property
    def tsize(self) -> int | None:
        return self.parameters.get("tsize") if self.record else None

    @property
    def declared(self) -> Traits:
        if not self.record:
            return {}
        sizes = [
            value
            for key, value in self.parameters.items()
            if isinstance(value, float) and key not in ("k", "lam")
        ]
        if any(size and not 1e-3 <= size <= 10 for size in sizes):
            return {}  # a trait that holds in principle may then be too faint to see
        lacks = self.record.lacks.split()
        usual: Traits = {trait: trait not in lacks for trait in TRAITS}
        traits = usual | self.record.adjust(self.parameters)
        return traits | {"stationary": traits["minimum"] or None}  # a minimum must be a place of rest


def built_in(name: str, **parameters: Any) -> LossUnderTest:
    if "@" in name:
        raise InputError(f"cannot read {name!r}: a weight is for train, and comes last, as in kld:tau=1@5.5")
    if name not in RECORDS:
        raise unknown("loss", name, [*RECORDS, "or FILE.py:FUNCTION"])
    usual, function = defaults(name), getattr(rotloss, f"{name}_loss")
    for key in parameters.keys() - usual.keys():
        raise unknown(f"{name} parameter", key, usual)
    try:
        function(torch.empty(0, 5), torch.empty(0, 5), **parameters)  # the function owns validation
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: {error}") from error
    loss = LossUnderTest(name, function, RECORDS[name], usual | parameters)
    return replace(loss, label=loss.spec)


def _users(
    label: str, function: Callable[..., Tensor], parameters: dict[str, Any], address: Address | None
) -> LossUnderTest:
    corners = isinstance(function, rotloss.FusedLoss) and function.widths == (8, 8)
    loss = LossUnderTest(label, function, None, parameters, address, takes_corners=corners)
    assert loss.call  # it refuses a function that lacks a parameter
    return loss


def _from_text(text: str, tsize: int | None) -> LossUnderTest:
    name, _, settings = text.lower().partition(":")
    if name in RECORDS:
        size = {"tsize": tsize} if tsize is not None and "tsize" in defaults(name) else {}
        return built_in(name, **size | parse(name, settings, defaults(name)))
    if address := split_address(text):
        return _users(text, *load(address), address)
    if name.endswith(".py"):
        raise InputError(f"name the function too: {text.partition(':')[0]}:FUNCTION")
    return built_in(name)


def resolve(loss: str | Callable[..., Tensor], tsize: int | None = None) -> LossUnderTest:
    """From `kld`, `kld:tau=1`, `file.py:fn:alpha=2`, `package.module:fn`, `NAME=` before any, or a callable.

    `tsize` applies to those of ours that have one and do not set it themselves.
    """
    if isinstance(loss, LossUnderTest):
        return loss
    if not isinstance(loss, str):
        if not callable(loss):
            raise InputError(f"a loss is a name or a function, not a {type(loss).__name__}")
        name = getattr(getattr(loss, "func", loss), "__name__", type(loss).__name__)
        if getattr(rotloss, name, None) is loss and name.endswith("_loss"):
            return resolve(name.removesuffix("_loss"), tsize)
        function = construct(loss, Address(loss.__module__, name), {}) if isinstance(loss, type) else loss
        return _users(name, function, {}, address_of(loss))
    named, address = _DISPLAY_NAME.fullmatch(loss.strip()), split_address(loss.strip())
    if not named or (address and os.path.isfile(address.place)):  # noqa: PTH113 (a path may hold a =)
        return _from_text(loss.strip(), tsize)
    name = named["name"].strip()
    return replace(_from_text(named["rest"].strip(), tsize), label=name, display_name=name)


def _reloaded(spec: str, label: str) -> LossUnderTest:
    return replace(resolve(spec), label=label)


def resolve_all(
    losses: Iterable[str | Callable[..., Tensor]], tsize: int | None = None
) -> list[LossUnderTest]:
    """Each named loss once; if none is named, all of ours with their defaults."""
    resolved = [resolve(loss, tsize) for loss in list(losses) or RECORDS]
    unique = {(loss.label, loss.spec or id(loss.function)): loss for loss in resolved}.values()
    labelled: dict[str, LossUnderTest] = {}
    for i, loss in enumerate(unique, 1):
        if loss.label in labelled and (loss.display_name or labelled[loss.label].display_name):
            raise InputError(f"two losses are named {loss.label}")
        label = f"{loss.label} #{i}" if loss.label in labelled else loss.label  # two lambdas have one name
        labelled[label] = replace(loss, label=label)
    return list(labelled.values())
