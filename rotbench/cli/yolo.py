"""The command `rotbench yolo`, which runs Ultralytics with another loss and faster assignment and NMS."""

import sys
from pathlib import Path
from typing import Any

import click

from rotbench.errors import InputError


def _loss(text: str) -> tuple[Any, dict[str, Any]]:
    """Return the arguments of `use_loss`: a name or a fused loss, and the parameters that the user gave."""
    import rotloss
    from rotbench.losses.loading import load, split_address
    from rotbench.losses.parameters import parse
    from rotbench.losses.under_test import defaults, resolve

    loss = resolve(text)
    if name := loss.name:
        return name, parse(name, text.lower().partition(":")[2], defaults(name))
    address = split_address(text)
    if address and address.place.endswith(".py"):
        # Checkpoints and DDP's workers know a loss by its module, so it is imported under its plain name.
        path = Path(address.place).expanduser().resolve()
        function, parameters = load(address._replace(place=path.stem))
        if Path(sys.modules[path.stem].__file__ or "").resolve() != path:
            raise InputError(f"another module is called {path.stem} too: rename {address.place}")
        return rotloss.fuse(function), parameters
    return rotloss.fuse(loss.function), loss.parameters


@click.command(
    "yolo",
    context_settings={"ignore_unknown_options": True},
    no_args_is_help=True,
    short_help="Run Ultralytics' yolo command, faster and with any box loss.",
    epilog="\b\nExamples:\n  rotbench yolo --loss kld train model=yolo11n-obb.pt data=DOTAv1.yaml\n"
    "  rotbench yolo train resume model=runs/obb/train/weights/last.pt",
)
@click.option(
    "--loss",
    metavar="LOSS",
    help="Box loss to train with: a built-in loss (kld or kld:tau=2), or your own function (file.py:fn), "
    "which is compiled with rotloss.fuse.  [default: the checkpoint's loss, or else Ultralytics' own]",
)
@click.option(
    "--exact-iou/--no-exact-iou",
    default=None,
    help="Validate with exact IoU instead of Ultralytics' approximation, ProbIoU.  "
    "[default: the checkpoint's setting, or else ProbIoU]",
)
@click.option(
    "--accelerate/--no-accelerate",
    default=True,
    help="Use faster label assignment and NMS, which give the same results.",
)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="MODE [KEY=VALUE]...")
def command(loss: str | None, exact_iou: bool | None, accelerate: bool, words: tuple[str, ...]) -> None:
    """Run Ultralytics' yolo command on an oriented-box (OBB) model, faster and with any box loss.

    MODE and the KEY=VALUE settings are passed to Ultralytics unchanged.
    """
    try:
        from rotloss.integrations import ultralytics as ours
    except ModuleNotFoundError as error:
        raise InputError("this command needs Ultralytics: install rotbench's ultralytics extra") from error
    import ultralytics
    from ultralytics.cfg import entrypoint
    from ultralytics.utils import ARGV

    from rotloss.integrations.ultralytics.replacing import setting

    stock = ultralytics.YOLO
    if not any(word.startswith(("model=", "cfg=")) or word in ("obb", "task=obb") for word in words):
        raise InputError("name an OBB model, as in model=yolo11n-obb.pt")

    def prepared(*arguments: Any, **keywords: Any) -> Any:
        ultralytics.YOLO = stock  # only the command's own model, and none that it makes along the way
        model = stock(*arguments, **keywords)
        try:
            if loss:
                name, parameters = _loss(loss)
                ours.use_loss(model, name, **parameters)
            if exact_iou is not None:
                ours.use_exact_iou(model, exact_iou)
            return ours.accelerate(model) if accelerate else model
        except (TypeError, ValueError) as error:
            raise InputError(str(error)) from error

    # Ultralytics reads this list, and saves predictions only if the program is called yolo.
    before, ARGV[:] = ARGV[:], ["yolo", *words]
    try:
        with setting(ultralytics, "YOLO", prepared):
            entrypoint()
    except (SyntaxError, FileNotFoundError, ours.checkpoints.LossNotGivenError) as error:
        raise InputError(str(error).strip()) from error
    finally:
        ARGV[:] = before
