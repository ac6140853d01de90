"""Train Ultralytics' oriented-box (OBB) models with any box loss, and with faster label assignment and NMS.

Once this module is imported, resumed runs and validation use the loss and the metric that a checkpoint
records.
"""

from typing import Any

from rotloss.arguments import flag
from rotloss.fusion import FusedLoss
from rotloss.nn import Loss

try:
    from ultralytics.engine.model import Model
    from ultralytics.utils.loss import RotatedBboxLoss
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs Ultralytics: install rotbench's ultralytics extra"
    ) from error

from rotloss.integrations.ultralytics import checkpoints, hooks
from rotloss.integrations.ultralytics.choices import choose

__all__ = ["accelerate", "use_exact_iou", "use_loss"]

hooks.install()


def _check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be an ultralytics.YOLO, not {type(model).__name__}")
    if model.task != "obb":
        raise ValueError(f"model must be an OBB model, but its task is {model.task!r}")


def accelerate(model: Model) -> Model:
    """Speed up label assignment and NMS in a model's `train`, `tune`, `val` and `predict`.

    The results are the same as Ultralytics' own. Each run checks that on a small scene first. If the check
    fails, it warns and uses Ultralytics' code.

    Args:
        model: An `ultralytics.YOLO` for the OBB task.

    Returns:
        The same model.

    Examples:
        >>> from ultralytics import YOLO
        >>> model = accelerate(YOLO("yolo11n-obb.yaml"))
    """
    _check_model(model)
    choose(model.callbacks, accelerated=True)
    return model


def use_exact_iou(model: Model, enabled: bool = True) -> Model:
    """Make validation match detections to labels by exact IoU, instead of Ultralytics' ProbIoU.

    Args:
        model: An `ultralytics.YOLO` for the OBB task.
        enabled: Pass False to return to ProbIoU.

    Returns:
        The same model.

    Examples:
        >>> from ultralytics import YOLO
        >>> model = use_exact_iou(YOLO("yolo11n-obb.yaml"))
    """
    _check_model(model)
    choose(model.callbacks, exact_iou=flag("enabled", enabled))
    return model


def use_loss(
    model: Model, name: str | FusedLoss | None = None, *, exact_iou: bool | None = None, **settings: Any
) -> Model:
    """Make a model's `train` and `tune` use another box loss, in training and in validation.

    Args:
        model: An `ultralytics.YOLO` for the OBB task.
        name: The name of a built-in loss, or a fused loss. By default, the loss and the settings that the
            model's checkpoint was trained with.
        exact_iou: If given, it is passed on to `use_exact_iou`.
        **settings: The loss's own parameters.

    Returns:
        The same model.

    Examples:
        >>> from ultralytics import YOLO
        >>> model = use_loss(YOLO("yolo11n-obb.yaml"), "kld", tau=1)
    """
    _check_model(model)
    if name is None:
        record = checkpoints.record_of(model.model)
        if not record.get("name"):
            raise ValueError("name is needed, since this model was not trained with use_loss")
        name, settings = checkpoints.loss_named(record["name"]), record["settings"] | settings
        exact_iou = record["exact_iou"] if exact_iou is None else exact_iou
    if "reduction" in settings:
        raise TypeError("reduction cannot be set: Ultralytics takes the mean weighted by its target scores")
    if name == "probiou":
        settings.setdefault("floor", RotatedBboxLoss.floor)
    Loss(name, **settings)  # fail now, not after the data has been scanned
    if exact_iou is not None:
        use_exact_iou(model, flag("exact_iou", exact_iou))
    choose(model.callbacks, loss=name, settings=settings)
    return model
