"""The user's choices for a model. They are stored in a callback, because a trainer builds its own model."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.utils import LOGGER
from ultralytics.utils.torch_utils import unwrap_model

from rotloss.fusion import FusedLoss, fuse
from rotloss.integrations.ultralytics import checkpoints
from rotloss.integrations.ultralytics.assigner import accelerate_assigner
from rotloss.integrations.ultralytics.nms import accelerate_nms
from rotloss.nn import Loss

Callbacks = dict[str, list[Any]]
_EVENTS = ("on_train_start", "on_val_start", "on_predict_start")


class _BoxLoss(torch.nn.Module):
    """Takes the place of `stock`, and keeps its second term (DFL or L1)."""

    def __init__(self, stock: torch.nn.Module, loss: Loss) -> None:
        super().__init__()
        self.stock, self.loss = getattr(stock, "stock", stock), loss

    def forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        _, pred, _, target, scores, scores_sum, foreground, _, stride = arguments
        # Boxes come in strides. ProbIoU's floor is in that unit too; all other parameters are in pixels.
        if self.loss.name != "probiou":
            to_pixels = torch.nn.functional.pad(stride.float().expand(-1, 4), (0, 1), value=1.0)
            pred, target = pred * to_pixels, target * to_pixels
        # A fused loss that reduces by itself needs the pairs along one axis.
        pred, target, weight = (x.flatten(0, 1) for x in (pred, target, scores.sum(-1) * foreground))
        box = self.loss(pred, target, weight=weight, avg_factor=scores_sum)
        return box, self.stock(*arguments)[1]


def _criteria(model: Any) -> list[Any]:
    """Return a model's loss objects. YOLO26 has one for each of its two branches."""
    if getattr(model, "criterion", None) is None:  # a resumed one holds the state of its schedule
        model.criterion = model.init_criterion()
    whole = model.criterion
    return [whole.one2many, whole.one2one] if hasattr(whole, "one2one") else [whole]


@dataclass(frozen=True)
class Choices:
    """The user's choices, which can be pickled for DDP.

    Where one is None, the checkpoint's record decides.
    """

    loss: Any = None  # the name of a built-in loss, or a fused loss
    settings: dict[str, Any] = field(default_factory=dict)
    exact_iou: bool | None = None
    accelerated: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # DDP's workers cannot import the script, so its function has to travel by value.
        in_script = isinstance(self.loss, FusedLoss) and self.loss.__module__ == "__main__"
        return vars(self) | ({"loss": self.loss.__wrapped__} if in_script else {})

    def __call__(self, runner: Any) -> None:
        """Apply the choices when a trainer, a validator or a predictor starts."""
        if isinstance(runner, BaseTrainer):
            self._prepare(runner)
        elif self.accelerated:
            accelerate_nms(runner)

    def _prepare(self, trainer: Any) -> None:
        models = unwrap_model(trainer.model), trainer.ema.ema  # validation loss comes from the averaged model
        criteria = [criterion for model in models for criterion in _criteria(model)]
        record: checkpoints.Record = {
            "name": None,
            "settings": self.settings,
            "exact_iou": bool(self.exact_iou),
        }
        if self.loss is not None:
            loss = Loss(fuse(self.loss) if callable(self.loss) else self.loss, **self.settings)
            for criterion in criteria:
                criterion.bbox_loss = _BoxLoss(criterion.bbox_loss, loss)
            record["name"] = loss.name
            LOGGER.info(f"rotloss: the box loss is {loss}")
        if record["name"] or record["exact_iou"]:
            checkpoints.keep_record(trainer, models, record)
        if self.accelerated:
            served = [accelerate_assigner(criterion.assigner, trainer.device) for criterion in criteria]
            if all(served):
                LOGGER.info("rotloss: label assignment is accelerated")


def chosen(callbacks: Callbacks) -> Choices:
    return next((x for x in callbacks[_EVENTS[0]] if isinstance(x, Choices)), Choices())


def choose(callbacks: Callbacks, **changes: Any) -> None:
    choices = replace(chosen(callbacks), **changes)
    for event in _EVENTS:
        callbacks[event] = [choices, *(x for x in callbacks[event] if not isinstance(x, Choices))]
