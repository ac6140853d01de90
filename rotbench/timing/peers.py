"""Other libraries' versions of the built-in losses, if those libraries are installed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rotbench.checks.inputs import Inputs
from rotbench.losses.loss import Loss
from rotbench.operations.operation import installed
from rotbench.timing import plain
from rotbench.timing.calls import Result

PACKAGES = ("onedl-mmrotate", "mmrotate", "ultralytics", "jax")
_KLD_TYPES = {"target_pred": "kld", "mean": "jd", "max": "kld_symmax", "min": "kld_symmin"}


def _mmrotate(name: str, parameters: dict[str, Any]) -> Callable[..., Tensor] | None:
    library = installed("mmrotate.models.losses")
    if library is None:
        return None
    if name == "kfiou":
        loss = library.KFLoss(parameters["fun"], reduction="none")

        def kfiou(pred: Tensor, target: Tensor, anchor: Tensor | None) -> Tensor:
            unit = (target[:, 2:3] * target[:, 3:4]).sqrt() if anchor is None else anchor[:, 2:4]
            return loss(pred[:, :2] / unit, target[:, :2] / unit, pred_decode=pred, targets_decode=target)

        return kfiou
    kind = "gwd" if name == "gwd" else _KLD_TYPES.get(parameters.pop("direction"))
    if kind is None or parameters.pop("scale", 1) != 1:
        return None
    gaussian = library.GDLoss(kind, reduction="none", **parameters)
    return lambda pred, target, anchor: gaussian(pred, target)


def losses(loss: Loss) -> dict[str, Callable[..., Tensor]]:
    """Return each library's version as a function of (pred, target, anchor) with one value per pair."""
    name = loss.name
    if name in ("gwd", "kld", "kfiou") and (theirs := _mmrotate(name, dict(loss.parameters))):
        return {"mmrotate": theirs}
    if (
        name == "probiou"
        and not loss.parameters["floor"]
        and (metrics := installed("ultralytics.utils.metrics"))
    ):
        return {"ultralytics": lambda pred, target, anchor: 1 - metrics.probiou(pred, target)[:, 0]}
    return {}


class _JaxFunctions:
    """`jax.numpy`, with the sigmoid that the references use where they find one."""

    def __init__(self, jax: Any) -> None:
        self.sigmoid = jax.nn.sigmoid
        vars(self).update(vars(jax.numpy))


def in_jax(loss: Loss, inputs: Inputs, gradient: bool) -> dict[str, Callable[[], Result]]:
    """Return the mean and its gradient as one function under `jax.jit`.

    Converting the inputs is not timed.
    """
    formula = plain.formula_of(loss)
    is_plain_call = inputs.weight is None and inputs.pred.dtype == inputs.target.dtype
    if not (loss.has_reference and inputs.pred.is_cpu and is_plain_call and (jax := installed("jax"))):
        return {}
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # this makes small calls faster
    xp = _JaxFunctions(jax)

    def mean(pred: Any, target: Any) -> Any:
        if formula:
            return formula(pred, target, xp).mean()
        return loss.reference(pred, target, held=jax.lax.stop_gradient(pred), xp=xp).mean()

    function = jax.jit(jax.value_and_grad(mean) if gradient else lambda *boxes: (mean(*boxes), None))
    arrays = [jax.device_put(boxes.detach().numpy(), jax.devices("cpu")[0]) for boxes in inputs[:2]]
    return {"jax": lambda: jax.block_until_ready(function(*arrays))}
