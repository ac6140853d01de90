"""The places where Ultralytics would lose a choice, and offers no callback in time."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from ultralytics.engine import trainer as engine
from ultralytics.engine.tuner import Tuner
from ultralytics.models.yolo.obb import OBBTrainer, OBBValidator, val
from ultralytics.nn.tasks import load_checkpoint
from ultralytics.utils import LOGGER, metrics
from ultralytics.utils.callbacks import get_default_callbacks

from rotloss import pairwise_skew_iou
from rotloss.integrations.ultralytics import checkpoints
from rotloss.integrations.ultralytics.choices import Choices, choose, chosen
from rotloss.integrations.ultralytics.replacing import Function, replacing, setting


def _get_unlocked(get_cfg: Function, cfg: Any, *arguments: Any, **keywords: Any) -> Any:
    return get_cfg(checkpoints.unlocked(cfg), *arguments, **keywords)


def _resume_as_recorded(stock: Function, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    with replacing(engine, "get_cfg", _get_unlocked):
        stock(trainer, *arguments, **keywords)
    # The trainer's model will be a new one, with the checkpoint's weights but not its attributes.
    if trainer.resume and (record := checkpoints.record_of(load_checkpoint(trainer.args.resume)[0])):
        choices = chosen(trainer.callbacks)
        if choices.loss is None and record["name"]:
            choose(
                trainer.callbacks, loss=checkpoints.loss_named(record["name"]), settings=record["settings"]
            )
        if choices.exact_iou is None:
            choose(trainer.callbacks, exact_iou=record["exact_iou"])


def _log_stock_loss(
    stock: Function, trainer: Any, cfg: Any = None, weights: Any = None, *rest: Any, **keywords: Any
) -> Any:
    """Log when a run uses the stock loss. A new run inherits no settings from its weights."""
    if chosen(trainer.callbacks).loss is None:
        message = "rotloss: the box loss is Ultralytics' own"
        if name := checkpoints.record_of(weights).get("name"):
            LOGGER.warning(
                f"{message}, although these weights were trained with {name}. "
                f"To keep that loss, call use_loss(model), or give --loss to rotbench yolo"
            )
        else:
            LOGGER.info(message)
    return stock(trainer, cfg, weights, *rest, **keywords)


def _exact_iou(stock: Function, a: Any, b: Any) -> Any:
    return pairwise_skew_iou(a, b)


def _update_metrics_exactly(validator: Any, *arguments: Any, **keywords: Any) -> None:
    # Average precision and the confusion matrix each call this function.
    with replacing(val, "batch_probiou", _exact_iou), replacing(metrics, "batch_probiou", _exact_iou):
        type(validator).update_metrics(validator, *arguments, **keywords)


def _validate_as_recorded(stock: Function, validator: Any, model: Any) -> None:
    stock(validator, model)
    said, recorded = chosen(validator.callbacks).exact_iou, checkpoints.record_of(model).get("exact_iou")
    if exact := recorded if said is None else said:
        validator.update_metrics = partial(_update_metrics_exactly, validator)
    elif getattr(validator.update_metrics, "func", None) is _update_metrics_exactly:  # from its last model
        del validator.update_metrics
    metric = "exact IoU" if exact else "ProbIoU"
    if exact and said is None:
        metric += ", as the checkpoint records"
    if vars(validator).get("rotloss_metric") != metric:  # not again at every epoch
        validator.rotloss_metric = metric
        LOGGER.info(f"rotloss: validation matches detections to labels by {metric}")


def _tune_as_chosen(stock: Function, tuner: Any, *arguments: Any, **keywords: Any) -> Any:
    """Run the trials of `tune` in this process. Otherwise each would run the stock `yolo` command."""
    if (choices := chosen(tuner.callbacks)) == Choices():
        return stock(tuner, *arguments, **keywords)
    if "MultiTrainer" not in stock.__code__.co_names:
        raise RuntimeError("this version of Ultralytics would tune without what rotloss was asked for")
    callbacks = get_default_callbacks()
    choose(callbacks, **vars(choices))

    class Trials(engine.MultiTrainer):
        def __init__(self, trainer: Any, args: Any, model: Any, _callbacks: Any = None) -> None:
            super().__init__(trainer or OBBTrainer, args, model, _callbacks or callbacks)

    with setting(engine, "MultiTrainer", Trials):
        return stock(tuner, *arguments, **keywords)


def _wrap(owner: type, name: str, hook: Callable[..., Any]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, wraps(stock)(lambda *arguments, **keywords: hook(stock, *arguments, **keywords)))


def install() -> None:
    _wrap(OBBTrainer, "__init__", _resume_as_recorded)
    _wrap(OBBTrainer, "get_model", _log_stock_loss)
    _wrap(OBBValidator, "init_metrics", _validate_as_recorded)
    _wrap(Tuner, "__call__", _tune_as_chosen)
