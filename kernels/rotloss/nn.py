"""A `torch.nn.Module` for every loss.

Each built-in loss has a class, such as `KLDLoss(tau=1)`, whose settings are the keyword arguments of its
function. `Loss("kld", tau=1)` chooses a loss by name, and `Loss(fused)` wraps a fused function.
"""

import copy
import inspect
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, dataclass_transform

import torch
from torch import Tensor

import rotloss
from rotloss.arguments import Backend, Reduction, choice
from rotloss.fusion import FusedLoss, FusedModule
from rotloss.losses.gaussian import Squash

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name.removesuffix("_loss"): value
    for name, value in sorted(vars(rotloss).items())
    if name.endswith("_loss")
}

_PER_CALL = ("pred", "target", "anchor", "weight", "avg_factor")
_PLAIN = (int, float, str, type(None))
_ACRONYMS = {
    word.lower(): word for word in ("BCD", "EEL", "GWD", "IoU", "KFIoU", "KLD", "MGIoU", "PIoU", "ProbIoU")
}


def function_of(loss: str | FusedLoss) -> Callable[..., Tensor]:
    """Return the function of a built-in loss's name, of a fused loss, or of a fused loss's address."""
    if isinstance(loss, str) and "=" in loss:
        raise ValueError(f"{loss!r} is not the name of a loss: pass its parameters as keyword arguments")
    if isinstance(loss, str) and ":" not in loss:
        return FUNCTIONS[choice("name", loss, tuple(FUNCTIONS))]
    function = pkgutil.resolve_name(loss) if isinstance(loss, str) else loss
    if not isinstance(function, FusedLoss):
        raise TypeError(f"name must be the name of a loss or what rotloss.fuse returns, not {function!r}")
    return function


def _settings(function: Callable[..., Tensor]) -> dict[str, inspect.Parameter]:
    """Return the parameters of a loss that stay the same from call to call."""
    parameters = inspect.signature(function).parameters
    return {key: parameter for key, parameter in parameters.items() if key not in _PER_CALL}


def with_attributes(module: FusedModule, settings: dict[str, Any]) -> tuple[FusedModule, dict[str, Any]]:
    """Apply the settings that are attributes of a module. Return the module, and the other settings."""
    attributes = [key for key in settings if key not in _settings(module) and hasattr(module, key)]
    if attributes:  # Another loss may use the same module with other settings.
        module = copy.copy(module)
    for key in attributes:
        setattr(module, key, settings[key])
    return module, {key: value for key, value in settings.items() if key not in attributes}


class Loss(torch.nn.Module):
    """A module that computes a built-in or fused loss with fixed settings.

    Call it as `loss(pred, target, anchor=None, weight=None, avg_factor=None)`.

    Args:
        name: The name of a built-in loss, a fused loss, or a fused loss's "package.module:function".
        **settings: The loss's own parameters, `reduction` and `backend`. They become attributes, which you
            may change later.

    Examples:
        >>> loss = rotloss.nn.Loss("kld", tau=1, reduction="none")
        >>> loss(torch.tensor([[54.0, 49, 70, 24, 0.1]]), torch.tensor([[50.0, 50, 80, 20, 0.3]]))
        tensor([0.2862])
    """

    def __init__(self, name: str | FusedLoss, /, **settings: Any) -> None:
        super().__init__()
        function = function_of(name)
        if isinstance(function, FusedModule) and type(self) is Loss:
            settings = _ModuleLoss.adopt(self, function, settings)
        else:
            self.function = function
        self.name = self.function.address if isinstance(self.function, FusedLoss) else str(name)
        known = _settings(self.function)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
        for key in settings:
            if key in _PER_CALL or not (key in known or takes_any):
                hint = "pass it with each call" if key in _PER_CALL else f"it takes {', '.join(known)}"
                raise TypeError(f"{self.name} has no setting {key!r}: {hint}")
        defaults = {key: p.default for key, p in known.items() if isinstance(p.default, _PLAIN)}
        self._keys = tuple(defaults | settings)
        for key, value in (defaults | settings).items():
            if key in vars(self) or hasattr(Loss, key):
                raise TypeError(f"a module has a {key!r} of its own: rename that parameter of {self.name}")
            torch.nn.Module.__setattr__(self, key, value)  # type: ignore[arg-type]
        if not isinstance(function, FusedLoss):  # Calling a user's function could have side effects.
            # The function owns validation, and on no boxes it compiles nothing.
            nothing = torch.empty(0, 5, device="cpu")
            function(nothing, nothing, **self.settings())

    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self._keys}

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        *,
        anchor: Tensor | None = None,
        weight: Tensor | None = None,
        avg_factor: float | Tensor | None = None,
    ) -> Tensor:
        settings = self.settings()
        return self.function(pred, target, anchor=anchor, weight=weight, avg_factor=avg_factor, **settings)

    def extra_repr(self) -> str:
        settings = [f"{key}={value!r}" for key, value in self.settings().items()]
        return ", ".join(settings if isinstance(self, _Named) else [repr(self.name), *settings])


class _ModuleLoss(Loss):
    """A `Loss` around a fused module. It has that module's attributes, parameters, buffers and children."""

    _version = 2  # Checkpoints of version 1 hold nothing of the fused module.
    function: FusedModule

    @classmethod
    def adopt(cls, loss: Loss, module: FusedModule, settings: dict[str, Any]) -> dict[str, Any]:
        """Turn `loss` into this class. Set the module's attributes, and return the other settings."""
        module, settings = with_attributes(module, settings)
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(loss).update(
            {key: vars(module)[key] for key in shared}, function=module, training=module.training
        )
        loss.__class__ = cls
        return settings

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "function" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("name", "_keys") or name in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.function, name, value)

    def train(self, mode: bool = True) -> "_ModuleLoss":
        self.training = mode
        self.function.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "_ModuleLoss":
        self.function._apply(*args, **kwargs)
        return self

    def _save_to_state_dict(self, *args: Any) -> None:
        self.function._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        metadata = metadata if metadata.get("version", 1) > 1 else {}
        self.function._load_from_state_dict(state, prefix, metadata, *rest)


class _Named:
    """Fills in the first argument of the class that follows it among the bases."""

    _name: ClassVar[str]

    def __init__(self, **settings: Any) -> None:
        super().__init__(self._name, **settings)  # type: ignore[call-arg]


Base = TypeVar("Base", bound=torch.nn.Module)


def classes_for_each_loss(base: type[Base]) -> dict[str, type[Base]]:
    """Return a subclass of `base` for each built-in loss, by class name.

    A subclass fills in the first argument of `base(name, **settings)`. Pickle finds it in `base`'s module.
    """
    own = inspect.signature(base.__init__).parameters
    keywords = {key: parameter for key, parameter in own.items() if parameter.kind is parameter.KEYWORD_ONLY}
    classes = {}
    for name, function in FUNCTIONS.items():
        title = "".join(_ACRONYMS.get(word, word.capitalize()) for word in name.split("_")) + "Loss"
        members = {
            "_name": name,
            "__doc__": function.__doc__,
            "__module__": base.__module__,
            "__signature__": inspect.Signature(list((_settings(function) | keywords).values())),
        }
        classes[title] = type(title, (_Named, base), members)
    return classes


@dataclass_transform(kw_only_default=True, eq_default=False)
class _Declared(_Named, Loss):
    """A type checker reads the attributes of a subclass as the keyword arguments of its constructor."""

    def __init_subclass__(cls, name: str | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if name is not None:
            cls._name, cls.__doc__ = name, f"{cls.__doc__}\n\n{inspect.getdoc(FUNCTIONS[name])}"
            cls.__signature__ = inspect.Signature(list(_settings(FUNCTIONS[name]).values()))  # type: ignore[attr-defined]


class _BuiltIn(_Declared):
    reduction: Reduction = "mean"
    backend: Backend | None = None


class BCDLoss(_BuiltIn, name="bcd"):
    """The module form of `rotloss.bcd_loss`."""

    fun: Squash = "sqrt"
    tau: float = 1.0


class EELLoss(_BuiltIn, name="eel"):
    """The module form of `rotloss.eel_loss`."""

    tsize: int = 50
    k: float = 10.0
    lam: float = 0.001
    beta: float = 1 / 9


class GWDLoss(_BuiltIn, name="gwd"):
    """The module form of `rotloss.gwd_loss`."""

    fun: Squash = "log1p"
    tau: float = 0.0
    alpha: float = 1.0
    normalize: bool = True


class IoUSmoothL1Loss(_BuiltIn, name="iou_smooth_l1"):
    """The module form of `rotloss.iou_smooth_l1_loss`."""

    beta: float = 1 / 9


class KFIoULoss(_BuiltIn, name="kfiou"):
    """The module form of `rotloss.kfiou_loss`."""

    fun: Literal["none", "ln", "exp"] = "none"
    beta: float = 1 / 9


class KLDLoss(_BuiltIn, name="kld"):
    """The module form of `rotloss.kld_loss`."""

    fun: Squash = "log1p"
    tau: float = 0.0
    alpha: float = 1.0
    sqrt: bool = True
    direction: Literal["target_pred", "pred_target", "mean", "max", "min"] = "target_pred"
    scale: float = 1.0


class L1Loss(_BuiltIn, name="l1"):
    """The module form of `rotloss.l1_loss`."""

    relative: bool = True


class MGIoULoss(_BuiltIn, name="mgiou"):
    """The module form of `rotloss.mgiou_loss`."""


class Modulated5pLoss(_BuiltIn, name="modulated_5p"):
    """The module form of `rotloss.modulated_5p_loss`."""

    beta: float = 0.0
    relative: bool = True


class Modulated8pLoss(_BuiltIn, name="modulated_8p"):
    """The module form of `rotloss.modulated_8p_loss`."""

    beta: float = 0.0
    relative: bool = True


class PIoULoss(_BuiltIn, name="piou"):
    """The module form of `rotloss.piou_loss`."""

    tsize: int = 50
    k: float = 10.0


class ProbIoULoss(_BuiltIn, name="probiou"):
    """The module form of `rotloss.probiou_loss`."""

    floor: float = 0.0


class SkewIoULoss(_BuiltIn, name="skew_iou"):
    """The module form of `rotloss.skew_iou_loss`."""

    mode: Literal["linear", "square", "log", "giou", "diou"] = "linear"


class SmoothL18pLoss(_BuiltIn, name="smooth_l1_8p"):
    """The module form of `rotloss.smooth_l1_8p_loss`."""

    beta: float = 1 / 9
    relative: bool = True


class SmoothL1Loss(_BuiltIn, name="smooth_l1"):
    """The module form of `rotloss.smooth_l1_loss`."""

    beta: float = 1 / 9
    relative: bool = True
    angle: Literal["plain", "tan"] = "plain"


_CLASSES = {title: globals().setdefault(title, made) for title, made in classes_for_each_loss(Loss).items()}
__all__ = ["FUNCTIONS", "Loss", *_CLASSES]

if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> type[Loss]:
        """Capitals and underscores are ignored, so `KldLoss` and `SmoothL1_8PLoss` are found too."""
        for title, found in _CLASSES.items():
            if title.lower() == name.replace("_", "").lower():
                return found
        raise AttributeError(f"rotloss.nn has no {name}; its classes are Loss, {', '.join(_CLASSES)}")
