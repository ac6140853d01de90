"""Train an Ultralytics OBB model with any loss: `use_loss(model, "eel")`, then `model.train(...)`.

Once this module is imported, a resumed run goes on with the loss that its checkpoint records.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from rotloss import pairwise_skew_iou
from rotloss.arguments import flag
from rotloss.fusion import BY_ADDRESS, FusedLoss, fuse
from rotloss.nn import Loss

try:
    from ultralytics.engine.model import Model
    from ultralytics.models.yolo.obb import val
    from ultralytics.nn.tasks import load_checkpoint
    from ultralytics.utils import LOGGER, metrics
    from ultralytics.utils.callbacks import default_callbacks
    from ultralytics.utils.loss import RotatedBboxLoss
    from ultralytics.utils.torch_utils import unwrap_model
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs Ultralytics: install rotbench's ultralytics extra"
    ) from error


class _BoxLoss(torch.nn.Module):
    """Takes the place of `stock`, and keeps its second term (DFL or L1)."""

    def __init__(self, stock: torch.nn.Module, loss: Loss) -> None:
        super().__init__()
        self.stock, self.loss = stock, loss

    def forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        _, pred, _, target, scores, scores_sum, foreground, _, stride = arguments
        # Boxes come in strides. ProbIoU's floor is in that unit too; all other parameters are in pixels.
        if self.loss.name != "probiou":
            to_pixels = torch.nn.functional.pad(stride.float().expand(-1, 4), (0, 1), value=1.0)
            pred, target = pred * to_pixels, target * to_pixels
        box = self.loss(pred, target, weight=scores.sum(-1) * foreground, avg_factor=scores_sum)
        return box, self.stock(*arguments)[1]


@dataclass
class _Swap:
    """A callback, because the trainer builds a model of its own. It can be pickled for DDP."""

    name: Any  # of one of our losses, or a fused loss
    settings: dict[str, Any]
    exact_iou: bool

    def __getstate__(self) -> dict[str, Any]:
        # DDP's workers cannot import the script, so its function has to travel by value.
        in_script = isinstance(self.name, FusedLoss) and self.name.__module__ == "__main__"
        return vars(self) | ({"name": self.name.__wrapped__} if in_script else {})

    def __call__(self, trainer: Any) -> None:
        loss = Loss(fuse(self.name) if callable(self.name) else self.name, **self.settings)
        # Validation loss comes from the averaged model.
        for model in (unwrap_model(trainer.model), trainer.ema.ema):
            # Plain data, so that checkpoints load without this package.
            model.rotloss = vars(self) | {"name": loss.name}
            if getattr(model, "criterion", None) is None:  # a resumed one holds the state of its schedule
                model.criterion = model.init_criterion()
            for branch in ("one2many", "one2one"):
                criterion = getattr(model.criterion, branch, model.criterion)
                criterion.bbox_loss = _BoxLoss(
                    getattr(criterion.bbox_loss, "stock", criterion.bbox_loss), loss
                )
        LOGGER.info(f"rotloss: the box loss is {loss}")


def _update_metrics_exactly(validator: Any, *arguments: Any, **keywords: Any) -> None:
    # Average precision and the confusion matrix each call this function by its global name.
    with (
        patch.object(val, "batch_probiou", pairwise_skew_iou),
        patch.object(metrics, "batch_probiou", pairwise_skew_iou),
    ):
        type(validator).update_metrics(validator, *arguments, **keywords)


def _match_exactly(validator: Any) -> None:
    validator.update_metrics = partial(_update_metrics_exactly, validator)


def _recorded_loss(name: str) -> str | FusedLoss:
    """A checkpoint is no reason to import a module, so a fused loss must be there already."""
    if ":" not in name:
        return name
    if name not in BY_ADDRESS:
        raise ValueError(f"this model was trained with the fused loss {name}: pass that to use_loss")
    return BY_ADDRESS[name]


def _resume_recorded_loss(trainer: Any) -> None:
    callbacks = trainer.callbacks
    chosen = any(isinstance(callback, _Swap) for callback in callbacks["on_train_start"])
    if chosen or not trainer.resume or trainer.args.task != "obb":
        return
    # The trainer's model is a new one, with the checkpoint's weights but not its attributes.
    if recorded := getattr(load_checkpoint(trainer.args.resume)[0], "rotloss", None):
        if recorded["exact_iou"] and _match_exactly not in callbacks["on_val_start"]:
            callbacks["on_val_start"].append(_match_exactly)
        exact_iou = _match_exactly in callbacks["on_val_start"]
        _Swap(_recorded_loss(recorded["name"]), recorded["settings"], exact_iou)(trainer)


# Every YOLO made from here on starts with these callbacks. A checkpoint cannot bring its own: Ultralytics
# would refuse it under restricted loading, and otherwise run pip on the name of a module that it lacks.
default_callbacks["on_train_start"].append(_resume_recorded_loss)


def _check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be an ultralytics.YOLO, not {type(model).__name__}")
    if model.task != "obb":
        raise ValueError(f"model must be an OBB model, but its task is {model.task!r}")


def use_exact_iou(model: Model, enabled: bool = True) -> Model:
    """Make validation match detections to labels by exact IoU, not by ProbIoU. Returns `model`."""
    _check_model(model)
    others = [callback for callback in model.callbacks["on_val_start"] if callback is not _match_exactly]
    model.callbacks["on_val_start"] = [*others, _match_exactly] if flag("enabled", enabled) else others
    return model


def use_loss(
    model: Model, name: str | FusedLoss | None = None, *, exact_iou: bool | None = None, **settings: Any
) -> Model:
    """Make `model.train()` use the loss called `name`, or a fused one, also to validate. Returns `model`.

    Without a name, it takes the loss and the settings that the model's checkpoint was trained with.
    `exact_iou=True` also calls `use_exact_iou`.
    """
    _check_model(model)
    if name is None:
        recorded = getattr(model.model, "rotloss", None)
        if recorded is None:
            raise ValueError("name is needed, since this model was not trained with use_loss")
        name, settings = _recorded_loss(recorded["name"]), recorded["settings"] | settings
        exact_iou = recorded["exact_iou"] if exact_iou is None else exact_iou
    if "reduction" in settings:
        raise TypeError("reduction cannot be set: Ultralytics takes the mean weighted by its target scores")
    if name == "probiou":
        settings.setdefault("floor", RotatedBboxLoss.floor)
    Loss(name, **settings)  # fail now, not after the data has been scanned
    if exact_iou is not None:
        use_exact_iou(model, flag("exact_iou", exact_iou))
    swap = _Swap(name, settings, _match_exactly in model.callbacks["on_val_start"])
    others = [callback for callback in model.callbacks["on_train_start"] if not isinstance(callback, _Swap)]
    model.callbacks["on_train_start"] = [swap, *others]
    return model
