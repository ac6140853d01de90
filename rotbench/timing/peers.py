"""Other libraries' versions of our losses, where they are installed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rotbench.losses.loss import Loss
from rotbench.operations.operation import installed

PACKAGES = ("onedl-mmrotate", "mmrotate", "ultralytics")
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
    """Functions of (pred, target, anchor) with one value per pair."""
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
