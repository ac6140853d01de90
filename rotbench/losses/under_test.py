"""Make a `Loss` from a function, or from anything that --loss takes."""

import copyreg
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

import rotloss
from rotbench.errors import InputError, unknown
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.loading import Address, address_of, construct, load, split_address, split_display_name
from rotbench.losses.loss import BuiltInLoss, FusedLoss, Loss, UserLoss, defaults, fused_loss, user_loss
from rotbench.losses.parameters import parse
from rotbench.losses.sweeps import expand_sweeps


def choices(name: str, key: str) -> tuple[str, ...]:
    """Return the allowed values of a text parameter, its default first. Other parameters have none."""
    return get_args(inspect.signature(getattr(rotloss, f"{name}_loss")).parameters[key].annotation)


def built_in(name: str, **parameters: Any) -> Loss:
    if "@" in name:
        raise InputError(
            f"cannot read {name!r}: only fit and train take a weight. It is a decimal number, "
            "and comes last, as in kld:tau=1@5.5"
        )
    if name not in RECORDS:
        raise unknown("loss", name, [*RECORDS, "or FILE.py:FUNCTION"])
    usual, function = defaults(name), getattr(rotloss, f"{name}_loss")
    for key in parameters.keys() - usual.keys():
        raise unknown(f"{name} parameter", key, usual)
    try:
        function(torch.empty(0, 5), torch.empty(0, 5), **parameters)  # the function owns validation
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: {error}") from error
    loss = BuiltInLoss(name, function, usual | parameters, record=RECORDS[name])
    return replace(loss, label=loss.spec)


def _users(
    label: str, function: Callable[..., Tensor], parameters: dict[str, Any], address: Address | None
) -> Loss:
    make = fused_loss if isinstance(function, rotloss.FusedLoss) else user_loss
    return make(label, function, parameters, address)


def _from_text(text: str, tsize: int | None) -> Loss:
    name, _, settings = text.lower().partition(":")
    if name in RECORDS:
        size = {"tsize": tsize} if tsize is not None and "tsize" in defaults(name) else {}
        return built_in(name, **size | parse(name, settings, defaults(name)))
    if address := split_address(text):
        return _users(text, *load(address), address)
    if name.endswith(".py"):
        raise InputError(f"name the function too: {text.partition(':')[0]}:FUNCTION")
    return built_in(name)


def resolve(loss: str | Callable[..., Tensor], tsize: int | None = None) -> Loss:
    """Load `kld`, `kld:tau=1`, `file.py:fn:alpha=2`, `package.module:fn`, any after `NAME=`, or a callable.

    `tsize` applies to the built-in losses that have one and do not set it themselves.
    """
    if isinstance(loss, Loss):
        return loss
    if not isinstance(loss, str):
        if not callable(loss):
            raise InputError(f"a loss is a name or a function, not a {type(loss).__name__}")
        name = getattr(getattr(loss, "func", loss), "__name__", type(loss).__name__)
        if getattr(rotloss, name, None) is loss and name.endswith("_loss"):
            return resolve(name.removesuffix("_loss"), tsize)
        function = construct(loss, Address(loss.__module__, name), {}) if isinstance(loss, type) else loss
        return _users(name, function, {}, address_of(loss))
    name, text = split_display_name(loss)
    loaded = _from_text(text, tsize)
    return replace(loaded, label=name, display_name=name) if name else loaded


def _reloaded(spec: str, label: str) -> Loss:
    return replace(resolve(spec), label=label)


# Another process loads a loss anew, which is what lets Triton's interpreter take its kernels.
for _kind in (BuiltInLoss, FusedLoss, UserLoss):
    copyreg.pickle(_kind, lambda loss: (_reloaded, (loss.spec, loss.label)))


def resolve_all(losses: Iterable[str | Callable[..., Tensor]], tsize: int | None = None) -> list[Loss]:
    """Expand the sweeps and load each loss once. If none is named, load every built-in loss."""
    resolved = [resolve(loss, tsize) for loss in expand_sweeps(losses) or RECORDS]
    unique = {(loss.label, loss.spec or id(loss.function)): loss for loss in resolved}.values()
    labelled: dict[str, Loss] = {}
    for i, loss in enumerate(unique, 1):
        if loss.label in labelled and (loss.display_name or labelled[loss.label].display_name):
            raise InputError(f"two losses are named {loss.label}")
        label = f"{loss.label} #{i}" if loss.label in labelled else loss.label  # two lambdas have one name
        labelled[label] = replace(loss, label=label)
    return list(labelled.values())
