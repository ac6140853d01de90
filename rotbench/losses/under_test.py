"""A loss to be checked, timed or trained with: one of ours with its parameters, or anyone's function."""

import difflib
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

import rotloss
import rotref
from rotbench.errors import InputError, describe_exception, unknown
from rotbench.losses.catalogue import RECORDS, Record
from rotbench.losses.traits import TRAITS, Traits

_COMMON = ("pred", "target", "anchor", "weight", "reduction", "avg_factor", "backend")


class NotPerPair(ValueError):
    """A user's function ran, but returned something else than one value per pair."""


def defaults(name: str) -> dict[str, Any]:
    """A loss's own parameters, read from its public function."""
    signature = inspect.signature(getattr(rotloss, f"{name}_loss"))
    return {key: parameter.default for key, parameter in signature.parameters.items() if key not in _COMMON}


def choices(name: str, key: str) -> tuple[str, ...]:
    """What a parameter of text may be, its default first; nothing for other parameters."""
    return get_args(inspect.signature(getattr(rotloss, f"{name}_loss")).parameters[key].annotation)


def spelled(value: object) -> str:
    """A parameter as the command line takes it, with no digit lost."""
    if isinstance(value, float):
        fraction = Fraction(value).limit_denominator(100)
        forms = [f"{value:g}", str(fraction), repr(value)]
        return next(form for form in forms if float(Fraction(form)) == value)
    return str(value).lower()


@dataclass(frozen=True)
class LossUnderTest:
    label: str  # what --loss takes to name it again
    function: Callable[..., Tensor]
    record: Record | None = None  # None for a user's function
    parameters: dict[str, Any] = field(default_factory=dict)  # all of ours, defaults included

    def __call__(
        self, pred: Tensor, target: Tensor, anchor: Tensor | None = None, backend: str | None = None
    ) -> Tensor:
        """One value per pair. A user's function sees neither `anchor` nor `backend`."""
        if self.record:
            return self.function(
                pred, target, anchor=anchor, reduction="none", backend=backend, **self.parameters
            )
        out = self.function(pred, target)
        if not isinstance(out, Tensor):
            raise NotPerPair(f"it returned a {type(out).__name__}, not a tensor with one value per pair")
        if out.shape not in (pred.shape[:-1], (*pred.shape[:-1], 1)) and not out.numel() == len(pred) == 1:
            advice = '; wrap it in a function that passes reduction="none"' if out.ndim == 0 else ""
            raise NotPerPair(
                f"it returned shape {tuple(out.shape)} for {len(pred)} pairs, not one value per pair{advice}"
            )
        return out.reshape(pred.shape[:-1])

    def reference(self, pred: Any, target: Any, **keywords: Any) -> Any:
        assert self.record, "only our own losses have a reference"
        return getattr(rotref, f"{self.record.name}_loss")(pred, target, **self.parameters, **keywords)

    @property
    def tsize(self) -> int | None:
        return self.parameters.get("tsize")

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
        return usual | self.record.adjust(self.parameters)


def built_in(name: str, **parameters: Any) -> LossUnderTest:
    if name not in RECORDS:
        raise unknown("loss", name, [*RECORDS, "or FILE.py:FUNCTION"])
    usual, function = defaults(name), getattr(rotloss, f"{name}_loss")
    for key in parameters.keys() - usual.keys():
        raise unknown(f"{name} parameter", key, usual)
    try:
        function(torch.empty(0, 5), torch.empty(0, 5), **parameters)  # the function owns validation
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: {error}") from error
    changed = ",".join(
        f"{key}={spelled(parameters[key])}" for key in usual if parameters.get(key, usual[key]) != usual[key]
    )
    return LossUnderTest(
        f"{name}:{changed}" if changed else name, function, RECORDS[name], usual | parameters
    )


def _value(text: str, default: object) -> object:
    """Text that does not fit the default's type stays text, for the loss's own check to refuse."""
    if isinstance(default, bool):
        return {"true": True, "false": False, "1": True, "0": False}.get(text, text)
    if isinstance(default, str):
        return text
    try:
        top, slash, bottom = text.partition("/")
        number = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ArithmeticError):
        return text
    return int(number) if isinstance(default, int) and number.is_integer() else number


def _parameters(name: str, text: str) -> dict[str, object]:
    parameters, usual = {}, defaults(name)
    for setting in filter(str.strip, text.lower().split(",")):
        key, equals, value = map(str.strip, setting.partition("="))
        if not equals:
            raise InputError(f"{name}: write {key!r} as NAME=VALUE; the names are {', '.join(usual)}")
        if key in parameters:
            raise InputError(f"{name}: {key} is given twice")
        parameters[key] = _value(value, usual.get(key))
    return parameters


def _module(place: str) -> Any:
    """Import as `python FILE` or `python -m` would, so that the user's own imports work."""
    if not place.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return import_module(place)
    path = Path(place).expanduser().resolve()
    spec = spec_from_file_location(f"rotbench_user_{path.stem}_{abs(hash(path))}", path)
    assert spec
    assert spec.loader
    if spec.name not in sys.modules:
        sys.path.insert(0, str(path.parent))
        sys.modules[spec.name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
    return sys.modules[spec.name]


def _users(spec: str) -> LossUnderTest:
    place, _, name = spec.rpartition(":")
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise InputError(f"there is no file {place}")
    try:
        module = _module(place)
    except (Exception, SystemExit) as error:
        near = difflib.get_close_matches(place, RECORDS, 1)
        hint = f" (did you mean {near[0]}?)" if near else ""
        raise InputError(f"cannot import {place}{hint}: {describe_exception(error)}") from error
    try:
        function = reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, item in vars(module).items() if callable(item) and not key.startswith("_")]
        raise unknown(f"function in {place}:", name, own[:20]) from None
    if not callable(function):
        raise InputError(f"{spec} is a {type(function).__name__}, not a function")
    if isinstance(function, type):
        try:
            function = function()
        except Exception as error:
            raise InputError(f"{spec} is a class that needs arguments: name an instance of it") from error
    return LossUnderTest(spec, function)


def resolve(loss: str | Callable[..., Tensor], tsize: int | None = None) -> LossUnderTest:
    """From `kld`, `kld:tau=1,sqrt=false`, `file.py:fn`, `package.module:fn` or a callable.

    `tsize` applies to those of ours that have one and do not set it themselves.
    """
    if isinstance(loss, LossUnderTest):
        return loss
    if not isinstance(loss, str):
        name = getattr(loss, "__name__", type(loss).__name__)
        if getattr(rotloss, name, None) is loss and name.endswith("_loss"):
            return resolve(name.removesuffix("_loss"), tsize)
        return LossUnderTest(name, loss)
    name, colon, text = loss.strip().partition(":")
    name = name.lower()
    if name not in RECORDS:
        if loss.endswith(".py"):
            raise InputError(f"name the function too: {loss}:FUNCTION")
        return _users(loss) if colon and "=" not in loss.rpartition(":")[2] else built_in(name)
    size = {"tsize": tsize} if tsize is not None and "tsize" in defaults(name) else {}
    return built_in(name, **size | _parameters(name, text))


def resolve_all(
    losses: Iterable[str | Callable[..., Tensor]], tsize: int | None = None
) -> list[LossUnderTest]:
    """Each named loss once; if none is named, all of ours with their defaults."""
    subjects = [resolve(loss, tsize) for loss in list(losses) or RECORDS]
    unique = {(subject.label, id(subject.function)): subject for subject in subjects}.values()
    labelled: dict[str, LossUnderTest] = {}
    for i, subject in enumerate(unique, 1):  # two lambdas have one name
        label = f"{subject.label} #{i}" if subject.label in labelled else subject.label
        labelled[label] = replace(subject, label=label)
    return list(labelled.values())
