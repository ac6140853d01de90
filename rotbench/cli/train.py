"""The command `rotbench train`."""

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


@click.command(
    "train",
    short_help="Train a detector with each loss, and compare their accuracy.",
    epilog="\b\nExamples:\n  rotbench train --loss smooth_l1 --loss modulated_5p --seeds 3\n"
    "  rotbench train --data ships --backbone small --loss 'gwd@1|5' --loss my_losses.py:my_loss\n"
    "  torchrun --standalone --nproc-per-node 4 -m rotbench train --data DOTA --out runs/dota",
)
@click.option(
    "--loss",
    "losses",
    multiple=True,
    default=["modulated_8p"],
    metavar="LOSS",
    help="Box loss to train with: a built-in loss (kld or kld:tau=1), or your own function (file.py:fn or "
    "file.py:fn:alpha=2). Append a weight as in gwd@5. Separate values with | to run every combination, as "
    "in 'eel:k=10|100' or 'gwd@1|5'. Repeat the option for more losses.",
)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, metavar="N", help="Seed of the first run.")
@click.option("--seeds", type=click.IntRange(1, 100), default=1, help="Number of seeds to run for each loss.")
@click.option(
    "--out",
    type=click.Path(file_okay=False),
    help="Folder for checkpoints and results.  [default: runs/NAME, named after the data and settings]",
)
@click.option(
    "--data",
    type=_DATA,
    help="Data set to train on: a folder, a YAML file, or a label file beside its images.  "
    "[default: synthetic scenes]",
)
@click.option(
    "--val",
    type=_DATA,
    help="Data set to score on.  [default: the held-out split of --data, or else a fifth of its images]",
)
@click.option(
    "--format",
    metavar="NAME",
    help="Format of the labels, such as dota or coco.  [default: recognised from the content]",
)
@click.option(
    "--test", type=_FOLDER, help="Also write DOTA Task 1 results for the unlabelled images in this folder."
)
@click.option(
    "--scenes",
    type=click.IntRange(1, 100_000),
    help="Number of synthetic scenes to train on.  [default: 4096]",
)
@click.option(
    "--backbone",
    type=_choice("small", "resnet18", "resnet50", "resnet101", "resnet152"),
    help="Network that computes the image features. Choose small or resnet18 on a CPU.  "
    "[default: small; resnet50 with --data]",
)
@click.option(
    "--weights",
    metavar="imagenet|none|FILE",
    help="Initial weights of a ResNet: torchvision's ImageNet weights, random weights, or a PyTorch or "
    "safetensors file.  [default: imagenet]",
)
@click.option(
    "--head",
    type=_choice(5, 8),
    help="Number of parameters that the network predicts per box: 5 for the centre, sides and angle, or 8 "
    "for the corners.  [default: 8 for modulated_8p and smooth_l1_8p, otherwise 5]",
)
@click.option("--refine", is_flag=True, help="Add a second head that refines the boxes, as in R3Det.")
@click.option(
    "--convention",
    type=_choice("oc", "le90", "le135"),
    default="oc",
    help="Angle convention of the five-parameter targets. The range of oc is 90°, and the others have 180°.",
)
@click.option(
    "--box-weight",
    type=_POSITIVE,
    default=1.0,
    help="Weight of every box loss, relative to the classification loss.",
)
@click.option(
    "--epochs",
    type=click.IntRange(1, 10_000),
    help="Number of passes over the training data.  [default: 12; 30 with --data]*",
)
@click.option(
    "--batch-size",
    type=click.IntRange(1, 1024),
    help="Number of images per step, over all processes.  [default: 16; one per process with --data]*",
)
@click.option(
    "--lr", type=_POSITIVE, help="Peak learning rate.  [default: 0.004; 0.0005 × batch size for a ResNet]*"
)
@click.option(
    "--tile",
    type=click.IntRange(64, 4096),
    help="Side, in pixels, of the square tiles that the images are cut into.  [default: 600]*",
)
@click.option(
    "--overlap",
    type=click.IntRange(0, 4096),
    help="Overlap of neighbouring tiles, in pixels.  [default: a quarter of --tile]*",
)
@click.option(
    "--size",
    type=click.IntRange(64, 8192),
    help="Side, in pixels, to which each tile is resized for the network.  [default: 4/3 of --tile]*",
)
@click.option(
    "--augment/--no-augment",
    default=None,
    help="Flip the images at random, and with --data also rotate them.  [default: augment]*",
)
@click.option(
    "--balance/--no-balance",
    default=None,
    help="Show objects of rare classes more often during training.  [default: balance]",
)
@click.option(
    "--form",
    type=_choice("11-point", "101-point", "area"),
    default="11-point",
    help="Average the precision at 11 or 101 recall levels, or take the area under the whole curve.",
)
@device_option
@click.option(
    "--workers",
    type=click.IntRange(0, 64),
    help="Number of workers that load images.  [default: 0; 4 on a GPU]",
)
@click.option(
    "--checkpoint-seconds",
    type=click.IntRange(0, 10**6),
    help="Time between checkpoints, in seconds.  [default: 10; 60 for resnet18; 300 for a larger ResNet]",
)
@reports
def command(
    losses: tuple[str, ...], seed: int, seeds: int, out: str | None, device: str | None, **options: Any
) -> tuple["Document", bool]:
    """Train the RSDet detector with each loss and seed, and compare their accuracy on held-out images.

    To resume, run the same command again; finished runs are kept. If you start the command twice, the two
    processes share the runs.

    With --data and --backbone small or resnet18, the defaults marked * are instead computed from the labels.
    """
    for name in _NEED_DATA:
        if options[name] is not None and not options["data"]:
            raise InputError(f"--{name} needs --data")
    if options["scenes"] and options["data"]:
        raise InputError("--scenes applies only to the synthetic scenes; remove either --scenes or --data")
    if not find_spec("torchvision"):
        raise InputError("training needs torchvision: install the release that matches your torch")
    for name in ("data", "val"):
        if options[name]:
            protect_data_set(options[name], f"'--{name}'")
    import torch

    from rotbench.detector.experiment import run_experiment
    from rotbench.detector.model.weights import identify_weights
    from rotbench.detector.preparation import ExperimentRequest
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
    request = ExperimentRequest(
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
            experiment = run_experiment(request, distributed, update if distributed.is_main else silent)
    except torch.OutOfMemoryError as error:
        raise InputError(f"lower --batch-size or --size ({describe_exception(error)})") from error
    if not experiment:
        ctx.exit()
    report = document(experiment, request.form, find_ablations(losses, load))
    if experiment.curves and ctx.params["html_path"]:
        report.blocks.append(Picture("train-curves", "Loss curves", experiment.curves))
    return report, all(run.scores for run in experiment.results)
