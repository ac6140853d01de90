"""Finding out, by a few calls on easy pairs, how a user's loss wants to be called and what it can do."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rotbench.boxes.families import family
from rotbench.errors import describe_exception, needs_gpu_driver
from rotbench.losses.calling import differentiate
from rotbench.losses.loss import FusedLoss, Loss, Shape, UserLoss
from rotbench.losses.preserving import SavedState, modules_of
from rotbench.losses.process import settings_restored

_WEIGHT_SHAPES: tuple[Shape, ...] = ((), (5,), (1,))


class _Attempt(NamedTuple):
    value: Tensor | None = None
    gradient: Tensor | None = None
    error: BaseException | None = None


def _call(loss: Loss, pred: Tensor, target: Tensor, gradient: bool, weight_shape: Shape | None) -> _Attempt:
    weight = None if weight_shape is None else pred.new_ones((len(pred), *weight_shape))
    call = loss.caller("none" if weight is None else "mean", weight=weight)
    loss.reset()
    with torch.inference_mode(False), torch.set_grad_enabled(gradient):
        if gradient:
            return _Attempt(*differentiate(lambda boxes: call(boxes, target), pred))
        return _Attempt(call(pred, target))


def _attempt(
    loss: Loss, dtype: str = "float32", gradient: bool = False, weight: Shape | None = None, scale: float = 1
) -> _Attempt:
    """Call the loss on easy pairs, whose predictions are multiplied by `scale`.

    A single pair that raises must not hide what the loss can do, so a few others are tried too.
    """
    pred, target = (boxes.astype(dtype) for boxes in family("ordinary", 16, dtype="float32"))
    for rows in (slice(None), slice(2), slice(-2, None)):
        tensors = [torch.tensor(boxes[rows], device=loss.device) for boxes in (pred * scale, target)]
        try:
            with warnings.catch_warnings(action="ignore"):  # these calls may well be of the wrong kind
                return _call(loss, tensors[0], tensors[1], gradient, weight)
        except (Exception, SystemExit) as error:
            failed = _Attempt(error=error)
    return failed


def _ways_to_call(loss: UserLoss) -> Iterator[UserLoss]:
    """Yield the loss as its signature suggests, and then with corners and with the arguments it may need."""
    weights = [loss.default_weight, *(_WEIGHT_SHAPES if loss.call.takes_weight else ())]
    factors = [loss.default_avg_factor, *([True, False] if loss.call.takes_avg_factor else [])]
    for way in dict.fromkeys(product((loss.takes_corners, True), weights, factors)):
        yield replace(loss, takes_corners=way[0], default_weight=way[1], default_avg_factor=way[2])


def _weight_shapes(loss: UserLoss) -> tuple[Shape, ...]:
    """Return the first shape that it takes. MMRotate's heads pass two shapes, so such a module gets both."""
    if not loss.takes_weight:
        return ()
    shapes = ((),) if loss.takes_corners else _WEIGHT_SHAPES
    taken = [x for x in shapes if not _attempt(replace(loss, weight_shapes=(x,)), weight=x).error]
    if loss.call.like_mmrotate and taken[:2] == [(), (5,)]:
        return (), (5,)
    return (taken[0] if taken else (),)


class _NumPyWatcher(TorchFunctionMode):
    """Notices when a tensor that requires a gradient is converted to NumPy, which PyTorch refuses."""

    converted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__) and args[0].requires_grad and torch.is_grad_enabled():
            self.converted = True
        return func(*args, **kwargs or {})


def _why_no_gradient(loss: Loss, attempt: _Attempt) -> str:
    """Return why a loss has no gradient, if its result is detached or computed in NumPy.

    A backward pass that raises an error is a different fault.
    """
    if not attempt.error:
        return "it has no gradient" if attempt.gradient is None else ""
    with _NumPyWatcher() as watcher:
        _attempt(loss, gradient=True)
    return "it has no gradient (it converts its boxes to NumPy)" if watcher.converted else ""


def _why_no_float64(loss: Loss, gradient: bool) -> str:
    if error := _attempt(loss, "float64", gradient).error:
        return f"it does not take float64 ({describe_exception(error)})"
    before, *after = (_attempt(loss, "float64", scale=1 + change).value for change in (0, 1e-11, 1e-5))
    same = [before is not None and value is not None and torch.equal(before, value) for value in after]
    # A cast hides a change that float32 cannot hold, and shows one that it can.
    return "it computes in float32 whatever it is given" if same == [True, False] else ""


def _adapt_function(given: UserLoss) -> UserLoss:
    with settings_restored():
        loss = next((way for way in _ways_to_call(given) if not _attempt(way).error), given)
        first = _attempt(loss, gradient=True)
    # The state is saved only now, or whatever the first calls set up would be made again at every call.
    loss = replace(loss, state=SavedState(loss.users_code, loss.device))
    adapted = replace(
        loss,
        no_gradient=_why_no_gradient(loss, first),
        no_float64=_why_no_float64(loss, first.gradient is not None),
        needs_gpu=needs_gpu_driver(str(first.error)),
        weight_shapes=_weight_shapes(loss),
    )
    adapted.reset()
    return adapted


def adapt(loss: Loss, device: str) -> Loss:
    """Move the loss's modules to the device, and fill in the attributes that say what it can do."""
    loss = replace(loss, device=device)
    for module in modules_of(loss.users_code):
        module.to(device)
    if isinstance(loss, FusedLoss):
        plain = _adapt_function(replace(loss.plain, device=device))
        return replace(loss, plain=plain, state=plain.state)
    return _adapt_function(loss) if isinstance(loss, UserLoss) else loss
