"""rotbench curves"""

import math
import os
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli import options
from rotbench.cli.boxes import boxes_given, boxes_options, with_profile
from rotbench.cli.output import progress, report_paths, reports
from rotbench.cli.pictures import PicturePath, drawn, figure_width_option
from rotbench.errors import InputError

if TYPE_CHECKING:
    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document

Box = tuple[float, ...]


def _box(ctx: click.Context, param: click.Parameter, text: str | None) -> Box | None:
    """Parse a box. Brackets are allowed, so that a pair can be pasted from a report."""
    if text is None:
        return None
    try:
        box = tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        box = ()
    if len(box) != 5 or not all(math.isfinite(number) and abs(number) <= 1e12 for number in box):
        raise click.BadParameter(f"{text!r} is not five numbers of size 1e12 or less, such as 0,0,80,20,0.3")
    if param.name == "target" and min(box[2:4]) < 1e-12:
        raise click.BadParameter(f"{text!r} needs sides of 1e-12 or more")
    return box


def _free_names() -> list[Path]:
    """Return default file names that are not in use, so that no file is replaced without being named."""
    stems = ("curves" if number == 1 else f"curves-{number}" for number in count(1))
    sets = ([Path(f"{stem}{kind}.png") for kind in ("", "-scatter", "-masks")] for stem in stems)
    return next(paths for paths in sets if not any(map(os.path.lexists, paths)))


@click.command(
    "curves",
    short_help="Plot each loss and its gradient against angle, offset, size and IoU.",
    epilog="\b\nExample:\n  rotbench curves --loss kld --loss eel --plot curves.pdf --gradients slopes.pdf",
)
@options.loss_option
@click.option(
    "--plot", type=PicturePath(), help="Plot the losses against angle, offset, size and aspect in this file."
)
@click.option(
    "--gradients", type=PicturePath(), help="Plot the losses' gradients along the same curves in this file."
)
@click.option("--scatter", type=PicturePath(), help="Plot the losses against IoU in this file.")
@click.option(
    "--masks", type=PicturePath(), help="Draw the masks that eel makes of --pred and --target in this file."
)
@figure_width_option("plot", "gradients", "scatter", "masks")
@click.option("--raw", is_flag=True, help="Plot the losses' own values, without scaling them to 1 − IoU.")
@click.option(
    "--target",
    metavar="CX,CY,W,H,RAD",
    callback=_box,
    help="Target box of the curves and the masks, in pixels and radians.  "
    "[default: 0,0,80,20,0.3, or a typical box from --boxes]",
)
@click.option(
    "--pred",
    metavar="CX,CY,W,H,RAD",
    callback=_box,
    help="Predicted box of the masks, in pixels and radians.  [default: a box close to the target]",
)
@options.tsize_option
@options.seed_option
@options.device_option
@reports
@boxes_options
def command(
    losses: tuple[str, ...],
    plot: Path | None,
    gradients: Path | None,
    scatter: Path | None,
    masks: Path | None,
    raw: bool,
    target: Box | None,
    pred: Box | None,
    annotations: "Annotations | None",
    **settings: Any,
) -> tuple["Document", bool]:
    """Plot how each loss responds to errors in a box, beside 1 − IoU.

    A figure is written as PNG, SVG or PDF, according to its file name. --csv and --json hold every point. If
    you name no file, the command writes curves.png, curves-scatter.png and curves-masks.png. It adds a number
    to those names if they already exist.
    """
    import numpy as np

    from rotbench.curves import measure, pairs, report
    from rotbench.curves.plots.masks import draw_masks
    from rotbench.curves.plots.scatter import draw_scatter
    from rotbench.curves.plots.sweeps import draw_sweeps
    from rotbench.losses.under_test import resolve, resolve_all

    everything = not (plot or gradients or scatter or masks)
    if everything and not report_paths():
        plot, scatter, masks = _free_names()
    if pred and not (masks or everything):
        raise InputError("--pred is the prediction of the masks: add --masks FILE")
    device = settings["device"] = options.pick_device(settings["device"])
    resolved, boxes = resolve_all(losses, settings["tsize"]), annotations.boxes if annotations else None
    true = np.array(target or (pairs.DEFAULT_TARGET if boxes is None else pairs.typical(boxes)))
    guess = np.array(pred or pairs.near_miss(true))

    sweeps = pairs.sweeps(true) if plot or gradients or everything else []
    series = [*sweeps, pairs.scattered(settings["seed"], boxes)] if scatter or everything else sweeps
    with progress() as update:
        curves = measure.measure(resolved, series, device, update, bool(gradients))
    eels = [loss for loss in resolved if loss.name == "eel"]
    eel = eels[0] if eels else resolve("eel", settings["tsize"])
    seen = measure.masks(eel, guess, true) if masks or everything else None

    settings |= {"losses": losses, "target": true.tolist(), "pred": guess.tolist(), **boxes_given()}
    document = report.document(series, curves, seen, settings)
    pictures = []
    draw = partial(draw_sweeps, sweeps, curves, true, raw)
    if plot or everything:
        pictures += drawn(plot, "curves", "Each loss against one kind of error", draw)
    if gradients:
        title = "Each loss's gradient against one kind of error"
        pictures += drawn(gradients, "gradients", title, partial(draw, gradients=True))
    if scatter or everything:
        pictures += drawn(
            scatter, "scatter", "Each loss against IoU", partial(draw_scatter, series[-1], curves, raw)
        )
    if seen:
        pictures += drawn(masks, "masks", "The masks of one pair", partial(draw_masks, seen))
    document.blocks += pictures
    if files := ", ".join(str(path) for path in (plot, gradients, scatter, masks) if path):
        document.blocks.append(f"\nDrew {files}")
    elif not pictures:
        document.blocks.append("\nFor figures, add --plot, --gradients, --scatter or --masks.")
    return with_profile(document, annotations), True
