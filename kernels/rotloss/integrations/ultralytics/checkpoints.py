"""The record of a run's loss and metric in its checkpoints.

The record is plain data. Ultralytics would refuse an instance of a rotloss class under restricted loading,
and would otherwise run pip on the name of a module that it lacks.

A trainer that does not know the record must not resume such a run. So in an unfinished run's checkpoints
the gain `box` is followed by a message. Ultralytics refuses a gain that is text, and prints it.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from ultralytics.utils import RANK
from ultralytics.utils.patches import torch_load, torch_save

from rotloss.fusion import BY_ADDRESS, FusedLoss
from rotloss.integrations.ultralytics.replacing import setting

Record = dict[str, Any]  # the loss's "name" (None for the stock loss) and "settings", and "exact_iou"
_MARK = " (rotloss: "


class LossNotGivenError(ValueError):
    """A checkpoint names a fused loss that this program does not have."""


def record_of(model: Any) -> Record:
    """Return a model's record, which is empty if it has none.

    A distilled model keeps the record on its student, and a loaded model keeps it in its backend.
    """
    model = getattr(getattr(model, "backend", None), "model", model)
    return getattr(model, "rotloss", None) or getattr(getattr(model, "student_model", None), "rotloss", {})


def loss_named(name: str) -> str | FusedLoss:
    """Return the loss that a record names.

    A checkpoint must not cause an import, so a fused loss has to be loaded already.
    """
    if ":" not in name:
        return name
    if name not in BY_ADDRESS:
        raise LossNotGivenError(
            f"this model was trained with the fused loss {name}: give that again, to use_loss or as --loss"
        )
    return BY_ADDRESS[name]


def unlocked(arguments: Any) -> Any:
    """Return a run's arguments with the gain `box` turned back into a number."""
    if isinstance(arguments, dict) and _MARK in str(arguments.get("box")):
        return arguments | {"box": float(arguments["box"].partition(_MARK)[0])}
    return arguments


def _save_locked(trainer: Any, record: Record) -> Any:
    chosen = [f"the loss {record['name']}"] if record["name"] else []
    if record["exact_iou"]:
        chosen.append("exact IoU")
    message = (
        f"this run uses {' and '.join(chosen)}, which would be lost here. Resume it with "
        "`rotbench yolo train resume model=...`, or in a program that imports rotloss's integration"
    )
    with setting(trainer.args, "box", f"{trainer.args.box}{_MARK}{message})"):
        return type(trainer).save_model(trainer)


def _unlock_finished(trainer: Any) -> None:
    """Restore the gain in the weights of a finished run, which cannot be resumed anyway."""
    for path in (trainer.last, trainer.best):
        if RANK in (-1, 0) and path.exists():
            checkpoint, part = torch_load(path, map_location="cpu"), path.with_suffix(".part")
            torch_save(checkpoint | {"train_args": unlocked(checkpoint["train_args"])}, part)
            part.replace(path)


def keep_record(trainer: Any, models: Iterable[Any], record: Record) -> None:
    for model in models:
        getattr(model, "student_model", model).rotloss = record  # finished weights hold the student alone
    trainer.save_model = partial(_save_locked, trainer, record)
    trainer.callbacks["on_train_end"] = [_unlock_finished, *trainer.callbacks["on_train_end"]]
