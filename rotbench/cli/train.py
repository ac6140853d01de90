"""rotbench train"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from rotbench.cli.boxes import protect_data_set
from rotbench.cli.options import device_option, pick_device
from rotbench.cli.output import progress, report_paths, reports
from rotbench.errors import InputError, describe_exception
from rotbench.output.progress import silent

if TYPE_CHECKING:
    from rotbench.output.tables import Document

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_DATA = click.Path(exists=True, path_type=Path)
_POSITIVE = click.FloatRange(0, 1e6, min_open=True)
_NEED_DATA = ("val", "format", "test", "tile", "overlap", "size", "balance")


def _choice(*choices: Any) -> click.Choice:
    return click.Choice(choices, case_sensitive=False)


@click.command("train", short_help="Train the RSDet detector with each loss, and compare them.")
@click.option(
    "--loss",
    "losses",
    multiple=True,
    default=["modulated_8p"],
    metavar="LOSS",
    help="A name (kld), a name with parameters (kld:tau=1), or your own function (file.py:fn, "
    "file.py:fn:alpha=2). End it with a weight of its own as in gwd@5. "
    "Values separated by | are a sweep, as in 'eel:k=10|100' or 'gwd@1|5'. Repeatable.",
)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="The first seed.")
@click.option("--seeds", type=click.IntRange(1, 100), default=1, help="How many seeds to run with each loss.")
@click.option(
    "--out",
    type=click.Path(file_okay=False),
    help="The folder for the runs.  [default: runs/NAME, after the data and settings]",
)
@click.option(
    "--data",
    type=_DATA,
    help="A data set's folder or YAML, or a label file beside its images.  [default: synthetic scenes]",
)
@click.option(
    "--val", type=_DATA, help="Score on this data.  [default: DATA's val split, else a fifth of DATA]"
)
@click.option("--format", metavar="NAME", help="The format of the labels, where their content is ambiguous.")
@click.option("--test", type=_FOLDER, help="Also write Task1 files for the unlabelled images in this folder.")
@click.option(
    "--scenes", type=click.IntRange(1, 100_000), help="How many scenes to train on.  [default: 4096]"
)
@click.option(
    "--backbone",
    type=_choice("small", "resnet18", "resnet50", "resnet101", "resnet152"),
    help="[default: small; resnet50 with --data]",
)
@click.option(
    "--weights", metavar="imagenet|none|FILE", help="What a ResNet starts from.  [default: imagenet]"
)
@click.option("--head", type=_choice(5, 8), help="Parameters a box.  [default: 8 for the _8p losses, else 5]")
@click.option("--refine", is_flag=True, help="Add the refinement stage.")
@click.option(
    "--convention",
    type=_choice("oc", "le90", "le135"),
    default="oc",
    help="How five-parameter targets are written.",
)
@click.option("--box-weight", type=_POSITIVE, default=1.0, help="Of every box loss against the focal loss.")
@click.option("--epochs", type=click.IntRange(1, 10_000), help="[default: 12; 30 with --data]*")
@click.option(
    "--batch-size",
    type=click.IntRange(1, 1024),
    help="Of all processes together.  [default: 16; one a process with --data]*",
)
@click.option(
    "--lr", type=_POSITIVE, help="Peak learning rate.  [default: 0.004; ResNets 0.0005 × batch size]*"
)
@click.option("--tile", type=click.IntRange(64, 4096), help="Side of a tile in pixels.  [default: 600]*")
@click.option("--overlap", type=click.IntRange(0, 4096), help="Of tiles.  [default: a quarter of --tile]*")
@click.option("--size", type=click.IntRange(64, 8192), help="Scale tiles to this.  [default: 4/3 of --tile]*")
@click.option(
    "--augment/--no-augment", default=None, help="Flip; with --data also rotate.  [default: augment]*"
)
@click.option(
    "--balance/--no-balance", default=None, help="Repeat tiles of rare classes.  [default: balance]"
)
@click.option(
    "--form",
    type=_choice("11-point", "101-point", "area"),
    default="11-point",
    help="Of AP, as in rotbench score.",
)
@device_option
@click.option("--workers", type=click.IntRange(0, 64), help="That load images.  [default: 0; 4 on a GPU]")
@click.option(
    "--checkpoint-seconds",
    type=click.IntRange(0, 10**6),
    help="Time between checkpoints.  [default: 10; ResNets 300]",
)
@reports
def command(
    losses: tuple[str, ...], seed: int, seeds: int, out: str | None, device: str | None, **options: Any
) -> tuple["Document", bool]:
    """Train RSDet with each loss and seed, score it on held-out images, and print one table.

    Run the same command again to resume: runs that are done are kept. Started twice, it trains two runs at a
    time. With --data and --backbone small, the options marked * are set to suit the labels.

    \b
    rotbench train --loss eel
    rotbench train --loss smooth_l1 --loss modulated_5p --seeds 3
    rotbench train --data ships --backbone small --loss gwd@5 --loss mine.py:fn
    torchrun --standalone --nproc-per-node 4 -m rotbench train --data DOTA --out runs/dota
    """
    for name in _NEED_DATA:
        if options[name] is not None and not options["data"]:
            raise InputError(f"--{name} needs --data")
    if options["scenes"] and options["data"]:
        raise InputError("--scenes is for the synthetic scenes; leave out it or --data")
    if not find_spec("torchvision"):
        raise InputError("training needs torchvision: install the release that matches your torch")
    for name in ("data", "val"):
        if options[name]:
            protect_data_set(options[name], f"'--{name}'")
    import torch

    from rotbench.detector.experiment import conduct
    from rotbench.detector.model.weights import identify_weights
    from rotbench.detector.preparation import Request
    from rotbench.detector.report import document
    from rotbench.detector.training.distributed import joined
    from rotbench.detector.training.loss_state import resolve_seeded
    from rotbench.losses.ablation import find_ablations
    from rotbench.losses.weighted import resolve_weighted
    from rotbench.output.tables import Picture

    ctx, device, workers = click.get_current_context(), pick_device(device), options.pop("workers")
    own = ("weights", "scenes", "data", "val", "format", "test", "form", "checkpoint_seconds")
    given = {
        name: value
        for name, value in options.items()
        if name not in own and ctx.get_parameter_source(name) is not ParameterSource.DEFAULT
    }
    load = cache(resolve_seeded)
    request = Request(
        resolve_weighted(losses, load),
        range(seed, seed + seeds),
        out=Path(out) if out else None,
        reports=report_paths(),
        workers=(0 if device == "cpu" else 4) if workers is None else workers,
        settings=given | ({"weights": identify_weights(options["weights"])} if options["weights"] else {}),
        **{name: options[name] for name in own},
    )
    try:
        with joined(device) as distributed, progress() as update:
            experiment = conduct(request, distributed, update if distributed.is_main else silent)
    except torch.OutOfMemoryError as error:
        raise InputError(f"lower --batch-size or --size ({describe_exception(error)})") from error
    if not experiment:
        ctx.exit()
    report = document(experiment, request.form, find_ablations(losses, load))
    if experiment.curves and ctx.params["html_path"]:
        report.blocks.append(Picture("train-curves", "Loss curves", experiment.curves))
    return report, all(run.scores for run in experiment.results)
