"""Register every loss as a `loss_bbox` of MMRotate 1.x, as in `dict(type="rotloss.KLDLoss")`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rotloss import shapes, smooth_l1_loss, tensors
from rotloss.arguments import choice, number
from rotloss.fusion import FusedLoss
from rotloss.nn import Loss, classes_for_each_loss

try:
    import mmengine
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{__name__} needs MMRotate: install rotbench's mmrotate extra") from error

# A child of the root registry is found from both MMRotate's and MMDetection's.
# The modules under `locations` import MMDetection, so they are loaded only when a config is built.
MODELS = mmengine.Registry("model", parent=mmengine.MODELS, scope="rotloss", locations=[f"{__name__}_heads"])
TASK_UTILS = mmengine.Registry(
    "task util",
    parent=mmengine.TASK_UTILS,
    scope="rotloss",
    locations=[f"{__name__}_assigners", f"{__name__}_costs"],
)

# The losses that add a centre term to the rest, and its coefficient.
_CENTRE_SHARE = {"eel": 0.5, "kfiou": 1.0, "l1": 1.0, "modulated_5p": 1.0, "smooth_l1": 1.0}
# In units of an anchor this large, the centre term vanishes.
_BOUNDLESS = 1e20
# A few rows of deltas can pass for boxes by chance, so checks go on until this many have been seen.
_ROWS_TO_CHECK = 32


def _live(weight: Tensor | None, pred: Tensor) -> Tensor:
    if weight is None:
        return pred.new_ones(pred.shape[:-1], dtype=torch.bool)
    weight = shapes.as_weight(weight, pred)
    return (weight.sum(-1) if weight.ndim == pred.ndim else weight) > 0


def _check_are_boxes(pred: Tensor, target: Tensor, anchor_based: bool) -> None:
    # About half of all deltas are negative. So may the sides be that an anchor-free head predicts.
    if any(
        x.shape[-1] == 5 and (x[:, 2:4] < 0).any() for x in ([target, pred] if anchor_based else [target])
    ):
        raise ValueError(
            "this loss needs boxes, but the negative sides show that the head passed deltas: "
            "set reg_decoded_bbox=True on the head, or loss_bbox_type='kfiou' on a RotatedRetinaHead"
        )


def _check_are_deltas(target: Tensor) -> None:
    # The four deltas of a matched anchor add up to far less than this, even over stds of 0.05.
    if (target[:, 2:4] > 0).all() and target[:, :4].float().sum(-1).mean() > 32:
        raise ValueError(
            "with loss_bbox_type='kfiou' the head decodes its targets, but these were boxes already: "
            "set reg_decoded_bbox=False on the head"
        )


class BoxLoss(torch.nn.Module):
    """A built-in or fused loss with the call signature of MMRotate's losses.

    Args:
        name: The name of a built-in loss, a fused loss, or a fused loss's "package.module:function".
        reduction: "mean", "sum", "none" or "positives". The last is the plain mean over the rows whose weight
            is above zero, whatever `avg_factor` is. MMRotate's `GDLoss_v1` reduces in that way.
        loss_weight: Factor on the result.
        **settings: The loss's own parameters.

    Examples:
        >>> loss = BoxLoss("kld", tau=1, loss_weight=5.5)
        >>> loss(torch.tensor([[54.0, 49, 70, 24, 0.1]]), torch.tensor([[50.0, 50, 80, 20, 0.3]])).shape
        torch.Size([])
    """

    def __init__(
        self, name: str | FusedLoss, *, reduction: str = "mean", loss_weight: float = 1.0, **settings: Any
    ) -> None:
        super().__init__()
        self.reduction = choice("reduction", reduction, ("none", "mean", "sum", "positives"))
        self.loss_weight = number("loss_weight", loss_weight)
        try:
            self.loss = Loss(name, **settings)
        except TypeError as error:
            raise TypeError(f"{error}. If that key comes from a base config, add _delete_=True") from None
        self._rows_checked = 0

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | Tensor | None = None,
        reduction_override: str | None = None,
        *,
        pred_decode: Tensor | None = None,
        targets_decode: Tensor | None = None,
        **settings: Any,
    ) -> Tensor:
        """Compute the loss. `pred` and `target` may be offsets if the `*_decode` arguments hold the boxes."""
        if (pred_decode is None) != (targets_decode is None):
            raise ValueError("pred_decode and targets_decode must be given together")
        # Refinement stages and RoI heads make their targets from earlier predictions.
        target, weight = target.detach(), None if weight is None else weight.detach()
        avg_factor = avg_factor.detach() if isinstance(avg_factor, Tensor) else avg_factor
        if not torch.compiler.is_compiling() and self._rows_checked < _ROWS_TO_CHECK:
            self._check(pred, target, weight, deltas=pred_decode is not None)

        reduction = reduction_override or self.reduction
        if reduction == "positives":
            weight = _live(weight, pred)
            reduction, avg_factor = "mean", weight.sum()
        settings = self.loss.settings() | settings
        settings.update(weight=weight, reduction=reduction, avg_factor=avg_factor)
        if pred_decode is None or targets_decode is None:
            return self.loss_weight * self.loss.function(pred, target, **settings)
        return self.loss_weight * self._with_deltas(
            pred, target, pred_decode, targets_decode.detach(), settings
        )

    def _check(self, pred: Tensor, target: Tensor, weight: Tensor | None, deltas: bool) -> None:
        """Check that the inputs are boxes. This waits for the device, so it runs only on the first rows."""
        if isinstance(pred, Tensor) and pred.shape[-1:] == (4,):
            raise ValueError(
                "this loss needs rotated boxes, but the head passed upright ones of four numbers, "
                "as the hbox configs do: set use_hbbox_loss=False on the head, or keep its own loss_bbox"
            )
        tensors.check_boxes("pred", pred, (5, 8))
        target = shapes.as_partner("target", target, (5, 8), "pred", pred)
        live = _live(weight, pred)
        if deltas:
            _check_are_deltas(target[live])
        else:  # only heads with anchors or proposals weigh each column
            _check_are_boxes(pred[live], target[live], weight is not None and weight.ndim == pred.ndim)
        self._rows_checked += int(live.sum())

    def _with_deltas(
        self, deltas: Tensor, target_deltas: Tensor, pred: Tensor, target: Tensor, settings: dict[str, Any]
    ) -> Tensor:
        """Compute a loss whose centre term is in the anchor's units.

        The anchor cannot be recovered, but the first two deltas are already in its units.
        """
        share = _CENTRE_SHARE.get(self.loss.name)
        if share is None or not settings.get("relative", True):
            return self.loss.function(pred, target, **settings)
        anchor = pred.new_full((), _BOUNDLESS, dtype=tensors.working_dtype(pred, target)).expand(pred.shape)
        rest = self.loss.function(pred, target, anchor=anchor, **settings)
        points = (pad(x[..., :2], (0, 3)) for x in (deltas, target_deltas))
        shared = {key: settings[key] for key in ("weight", "reduction", "avg_factor", "backend")}
        weight = shared["weight"]
        if weight is not None and weight.ndim == pred.ndim and self.loss.name not in ("l1", "smooth_l1"):
            shared["weight"] = weight.to(anchor.dtype).mean(-1)  # the other losses do not weight each column
        return rest + share * smooth_l1_loss(
            *points, beta=settings.get("beta", 0.0), relative=False, **shared
        )

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}, loss_weight={self.loss_weight}"


for _title, _class in {"BoxLoss": BoxLoss, **classes_for_each_loss(BoxLoss)}.items():
    globals()[_title] = MODELS.register_module(module=_class)
