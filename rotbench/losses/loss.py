"""One interface to every loss: built-in, fused or written by the user.

Other packages call a `Loss` with the library's signature, and read what it can do from its attributes.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

import rotloss
import rotref
from rotbench.errors import InputError
from rotbench.losses.calling import NotPerPair, UserCall, weighted_mean
from rotbench.losses.catalogue import Record
from rotbench.losses.loading import Address
from rotbench.losses.parameters import spelled_all
from rotbench.losses.preserving import SavedState, preserved
from rotbench.losses.traits import TRAITS, Traits
from rotloss.conventions import convert
from rotloss.fusion import accepted_widths

COMMON = ("pred", "target", "anchor", "weight", "reduction", "avg_factor", "backend")
Shape = tuple[int, ...]  # of the weight of one pair


def defaults(name: str) -> dict[str, Any]:
    """Return a built-in loss's own parameters, read from its public function."""
    signature = inspect.signature(getattr(rotloss, f"{name}_loss"))
    return {key: parameter.default for key, parameter in signature.parameters.items() if key not in COMMON}


@dataclass(frozen=True)
class Loss:
    """The attributes from `device` on are measured by `adapting.adapt`, which has to call the loss."""

    label: str  # as reports show it
    function: Callable[..., Tensor]
    parameters: dict[str, Any] = field(default_factory=dict)  # those of a built-in loss include the defaults
    address: Address | None = None  # where another process can import a user's function
    display_name: str = ""

    device: str = "cpu"
    no_gradient: str = ""  # the reason, if it has none
    no_float64: str = ""  # the reason, if it cannot compute in float64
    needs_gpu: bool = False  # it launches a Triton kernel that cannot run here
    takes_corners: bool = False  # it takes only (N, 8) corners, so boxes are converted
    weight_shapes: tuple[Shape, ...] = ((), (5,), (8,))  # those that it is given; empty if it takes no weight
    state: SavedState | None = field(default=None, compare=False, repr=False)

    has_kernels = False  # it runs on rotloss's backends, and so keeps all of the library's promises
    has_reference = False  # `reference` is a second, independent definition
    takes_avg_factor = True
    reduces = True  # it can compute the mean and the sum itself
    # A report adds these to a failure, if the loss has both a kernel and a function that could be at fault.
    kernel_blame = function_blame = ""

    @property
    def spec(self) -> str:
        """What --loss takes to load it again. It is empty for a function that only this process has."""
        spec = self._spec()
        return f"{self.display_name}={spec}" if self.display_name and spec else spec

    def _spec(self) -> str:
        return str(self.address or "")

    @property
    def users_code(self) -> object:
        """The objects through which the user's code and its state are reached, if there are any."""
        return None

    @property
    def source(self) -> "UserLoss | None":
        """The user's function that defines this loss, and that is therefore audited."""
        return None

    @property
    def takes_weight(self) -> bool:
        return bool(self.weight_shapes)

    @property
    def applies_weights(self) -> bool:
        """Whether rotloss applies the weights, and not the user's function."""
        return self.has_kernels and not (self.source and self.source.takes_weight)

    @property
    def widest_dtype(self) -> str:
        return "float32" if self.no_float64 else "float64"

    @property
    def tsize(self) -> int | None:
        """The size of its grid of pixels, if it is known to have one."""
        return None

    @property
    def name(self) -> str:
        """Its name in the catalogue, which also names other libraries' versions of it."""
        return ""

    @property
    def takes_quads(self) -> bool | None:
        """Whether it takes any four corners as well as boxes. None means that this is unknown."""
        return None

    @property
    def on_exact_iou(self) -> bool:
        """Whether it is known to be a function of the exact overlap."""
        return False

    @property
    def on_log_iou(self) -> bool | None:
        """Whether it is a logarithm of the overlap. None means that this is unknown."""
        return None

    @property
    def weights_columns(self) -> bool:
        """Whether its reference takes a weight for each column."""
        return False

    @property
    def other_settings(self) -> list[str]:
        """Specs that between them reach every other branch of its formula."""
        return []

    @property
    def declared(self) -> Traits:
        """The traits that it must have or lack."""
        return {}

    def reference(self, pred: Any, target: Any, **keywords: Any) -> Any:
        raise TypeError(f"{self.label} has no reference")

    def reset(self) -> None:
        """Put back the state that it had when it was adapted."""
        if self.state:
            self.state.reset()

    def _boxes(self, pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if not self.takes_corners or pred.shape[-1] == 8:
            return pred, target
        origin = target * target.new_tensor([1, 1, 0, 0, 0])  # far from it, corners would lose digits
        return convert(pred - origin, "radians", "corners"), convert(target - origin, "radians", "corners")

    def _caller(self, reduction: str, **keywords: Any) -> Callable[[Tensor, Tensor], Tensor]:
        raise NotImplementedError

    def caller(
        self,
        reduction: str = "none",
        anchor: Tensor | None = None,
        weight: Tensor | None = None,
        avg_factor: float | Tensor | None = None,
        backend: str | None = None,
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function of (pred, target) that adds as little as possible to the time of a call.

        `reduction` is "none", "mean", "sum", or "own" for whatever the loss does when it is not told.
        A loss that takes no weight can be given one only for "mean".
        """
        if weight is not None and not self.takes_weight:
            return weighted_mean(self, anchor, weight, avg_factor)
        if weight is not None and weight.shape[1:] not in self.weight_shapes:
            weight = _reshaped(weight, self.weight_shapes[0])
        call = self._caller(reduction, anchor=anchor, weight=weight, avg_factor=avg_factor, backend=backend)
        if self.takes_corners:
            return lambda pred, target: call(*self._boxes(pred, target))
        return call

    def __call__(self, pred: Tensor, target: Tensor, anchor: Tensor | None = None, **keywords: Any) -> Tensor:
        """Call it with the keywords of `caller`. By default it returns one value per pair."""
        return self.caller(anchor=anchor, **keywords)(pred, target)


def _reshaped(weight: Tensor, shape: Shape) -> Tensor:
    per_pair = weight if weight.ndim == 1 else weight.mean(1)
    return per_pair[:, None].repeat(1, *shape) if shape else per_pair


@dataclass(frozen=True)
class _KernelLoss(Loss):
    has_kernels = True

    def _caller(self, reduction: str, **keywords: Any) -> Callable[[Tensor, Tensor], Tensor]:
        given = {key: value for key, value in keywords.items() if value is not None}
        if reduction != "own":
            given["reduction"] = reduction
        return partial(self.function, **self.parameters | given)


@dataclass(frozen=True)
class BuiltInLoss(_KernelLoss):
    record: Record = field(kw_only=True)

    has_reference = True

    def _spec(self) -> str:
        usual = defaults(self.record.name)
        changed = {key: self.parameters[key] for key in usual if self.parameters[key] != usual[key]}
        return ":".join(filter(None, [self.record.name, spelled_all(changed)]))

    def reference(self, pred: Any, target: Any, **keywords: Any) -> Any:
        return getattr(rotref, f"{self.record.name}_loss")(pred, target, **self.parameters, **keywords)

    @property
    def tsize(self) -> int | None:
        return self.parameters.get("tsize")

    @property
    def takes_quads(self) -> bool:
        return self.record.corners

    @property
    def on_exact_iou(self) -> bool:
        return self.record.on_exact_iou

    @property
    def on_log_iou(self) -> bool | None:
        return self.record.on_log_iou(self.parameters)

    @property
    def other_settings(self) -> list[str]:
        return [f"{self.record.name}:{setting}" for setting in self.record.settings]

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def weights_columns(self) -> bool:
        return "column_weight" in inspect.signature(getattr(rotref, f"{self.name}_loss")).parameters

    @property
    def declared(self) -> Traits:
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


@dataclass(frozen=True)
class FusedLoss(_KernelLoss):
    """A loss that `rotloss.fuse` made."""

    plain: "UserLoss" = field(kw_only=True)  # the function that it was made from
    widths: tuple[int, int] = field(kw_only=True)  # of the pred and the target that it takes

    kernel_blame = (
        "The function itself gives what is expected, so this is a fault in rotloss.fuse. Please report it."
    )
    function_blame = (
        "This is the function's own fault: it does the same in plain PyTorch, with no rotloss.fuse."
    )

    @property
    def users_code(self) -> object:
        return self.function

    @property
    def source(self) -> "UserLoss":
        return replace(self.plain, label=self.label)

    def _caller(self, reduction: str, **keywords: Any) -> Callable[[Tensor, Tensor], Tensor]:
        call: Any = super()._caller(reduction, **keywords)
        if keywords["anchor"] is None and self.plain.call.needs_anchor:
            call = partial(_with_target_as_anchor, call)
        if reduction == "none":  # it may return several terms per pair
            return lambda pred, target: self.plain.call.one_per_pair(call(pred, target), pred)
        return call


def _with_target_as_anchor(call: Callable[..., Tensor], pred: Tensor, target: Tensor) -> Tensor:
    return call(pred, target, anchor=target)


@dataclass(frozen=True)
class UserLoss(Loss):
    """A function or module with any signature that `UserCall` understands."""

    call: UserCall = field(kw_only=True, compare=False)
    passes_anchor: bool = False
    default_weight: Shape | None = None  # it needs a weight, and gets ones of this shape if there is none
    default_avg_factor: bool = False  # it needs a number for avg_factor

    @property
    def users_code(self) -> object:
        return self.call

    @property
    def source(self) -> "UserLoss":
        return self

    @property
    def takes_avg_factor(self) -> bool:  # type: ignore[override]
        # A function that cannot reduce and always divides is given 1, or its values would be divided twice.
        always_divides = self.default_avg_factor and not self.call.reduces
        return self.call.takes_avg_factor and not always_divides

    @property
    def reduces(self) -> bool:  # type: ignore[override]
        return self.call.reduces

    def on_arrays(self, pred: NDArray, target: NDArray) -> Any:
        """Call a function that is written in NumPy."""
        return self.call("none", pred, target)

    def _keywords(self, reduction: str, pred: Tensor, given: dict[str, Any]) -> dict[str, Any]:
        """Add the arguments that it cannot do without."""
        if self.default_weight is not None and "weight" not in given:
            given = given | {"weight": pred.new_ones((len(pred), *self.default_weight))}
        if self.default_avg_factor and "avg_factor" not in given:
            rows = max(len(pred), 1) if reduction != "none" and self.takes_avg_factor else 1
            given = given | {"avg_factor": rows}
        return given

    def _caller(self, reduction: str, **keywords: Any) -> Callable[[Tensor, Tensor], Tensor]:
        anchor, weight, avg_factor = (keywords[key] for key in ("anchor", "weight", "avg_factor"))
        given = {"anchor": anchor} if self.passes_anchor and anchor is not None else {}
        if weight is not None:
            given["weight"] = weight
        if avg_factor is not None and self.takes_avg_factor:
            given["avg_factor"] = avg_factor
        divided = avg_factor is None or "avg_factor" in given
        asked = reduction if divided else "none"

        def call(pred: Tensor, target: Tensor) -> Tensor:
            pred = pred.to(target.dtype)
            out = self.call(asked, pred, target, **self._keywords(asked, pred, given))
            if asked == "none":
                out = self.call.one_per_pair(out, pred)
            return out if reduction in ("none", "own") else _reduced(out, reduction, avg_factor)

        return call


def _reduced(out: object, reduction: str, avg_factor: float | Tensor | None) -> Tensor:
    if not isinstance(out, Tensor):
        raise NotPerPair(f"it returned a {type(out).__name__}, not a tensor")
    if out.ndim == 0:
        return out
    if reduction == "sum":
        return out.sum()
    return out.mean() if avg_factor is None else out.sum() / avg_factor


def user_loss(
    label: str, function: Callable[..., Tensor], parameters: dict[str, Any], address: Address | None
) -> UserLoss:
    """Adapt a function as far as its signature allows. One that lacks a parameter is refused."""
    call = UserCall(label, function, parameters)
    shapes: tuple[Shape, ...] = ((), (5,)) if call.like_mmrotate else ((),)
    return UserLoss(
        label,
        function,
        parameters,
        address,
        call=call,
        weight_shapes=shapes if call.takes_weight else (),
        passes_anchor=call.needs_anchor,
        default_weight=() if "weight" in call.required else None,
        default_avg_factor="avg_factor" in call.required,
    )


def fused_loss(label: str, function: Any, parameters: dict[str, Any], address: Address | None) -> FusedLoss:
    own = {key: value for key, value in parameters.items() if key not in COMMON}
    try:
        with preserved([function], "cpu"):
            widths = accepted_widths(function) or (5, 5)
    except rotloss.FuseError as error:
        raise InputError(f"{label}: {error}") from error
    plain, corners = user_loss(label, function.__wrapped__, own, None), widths == (8, 8)
    plain = replace(plain, takes_corners=corners, passes_anchor=plain.call.takes_anchor)
    shapes = ((),) if corners else FusedLoss.weight_shapes
    return FusedLoss(
        label,
        function,
        parameters,
        address,
        takes_corners=corners,
        weight_shapes=shapes,
        plain=plain,
        widths=widths,
    )
