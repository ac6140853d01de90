"""The command `rotbench fit`."""

import shlex
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli import options
from rotbench.cli.boxes import boxes_given, boxes_options, with_profile
from rotbench.cli.output import progress, reports
from rotbench.cli.pictures import PicturePath, drawn, figure_width_option

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document

_MOST_RATES = 16


def _rates(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> tuple[float, ...]:
    if not texts:
        return ()
    text = ",".join(texts)
    try:
        rates = sorted({float(word) for word in text.replace(",", " ").split()})
    except ValueError:
        rates = []
    if not rates or not all(0 < rate <= 1e6 for rate in rates):
        raise click.BadParameter(f"{text!r} is not a list of numbers above 0 and up to 1e6, such as 0.03,0.1")
    if len(rates) > _MOST_RATES:
        raise click.BadParameter(f"give at most {_MOST_RATES} learning rates, not {len(rates)}")
    return tuple(rates)


def _repeat(settings: dict[str, Any]) -> str:
    """Return the command line, without its output files and the options that have their default values."""
    usual = {param.name: param.default for param in command.params} | {"device": "cpu"}
    settings = settings | {"lr": ",".join(map(str, settings["lr"])) or None}
    given = [("loss", loss) for loss in settings["losses"]]
    given += [(name, value) for name, value in settings.items() if name != "losses"]
    changed = [(f"--{name}", str(value)) for name, value in given if value not in (None, usual.get(name))]
    return shlex.join(["rotbench", "fit", *(word for option in changed for word in option)])


@click.command(
    "fit",
    short_help="Fit boxes to targets by gradient descent with each loss.",
    epilog="\b\nExamples:\n  rotbench fit --loss my_losses.py:my_loss --loss kld --plot fit.png\n"
    "  rotbench fit --loss 'eel:k=10|100,lam=1/500|1/1000'",
)
@options.loss_option
@click.option(
    "--plot", type=PicturePath(), help="Plot the mean IoU against the step in this PNG, SVG or PDF file."
)
@figure_width_option("plot")
@click.option("--pairs", type=click.IntRange(1, 10_000), default=200, help="Number of boxes in each case.")
@click.option("--steps", type=click.IntRange(1, 10_000), default=200, help="Number of optimiser steps.")
@click.option(
    "--optimiser",
    "--optimizer",
    type=click.Choice(["adam", "sgd"], case_sensitive=False),
    default="adam",
    help="Optimiser that moves the boxes. Adam ignores the scale of a gradient, whereas SGD (with momentum "
    "0.9) depends on it.",
)
@click.option(
    "--lr",
    metavar="RATE[,RATE...]",
    multiple=True,
    callback=_rates,
    help="Use this learning rate for every figure, or search among these.  "
    "[default: 0.003 to 0.3 with Adam, 0.001 to 1 with SGD]",
)
@options.tsize_option
@options.seed_option
@click.option(
    "--seeds",
    type=click.IntRange(1, 100),
    default=1,
    help="Number of seeds to run, starting at --seed. With several, the tables and the plot show the spread.",
)
@options.device_option
@reports
@boxes_options
def command(plot: Path | None, annotations: "Annotations | None", **settings: Any) -> tuple["Document", bool]:
    """Compare losses without a data set, by fitting boxes to targets with gradient descent.

    Each box starts as an upright anchor, and the report shows the IoU that it reaches. There are five cases:
    ordinary targets, targets at an angle boundary, squares, thin targets, and anchors that do not touch their
    target. Every loss gets the same search over learning rates, and each figure is reported at the rate that
    is best for it.
    """
    from rotbench.fitting import report, run
    from rotbench.losses.ablation import find_ablations
    from rotbench.losses.under_test import resolve

    settings["device"] = options.pick_device(settings["device"])
    load = cache(partial(resolve, tsize=settings["tsize"]))
    ablations = find_ablations(settings["losses"], load)
    with progress() as update:
        boxes = annotations.boxes if annotations else None
        fits = run.fit(boxes=boxes, progress=update, load=load, **settings)

    def draw() -> "Figure":
        from rotbench.fitting.plot import draw_convergence

        return draw_convergence(fits)

    settings |= boxes_given()
    document = report.document(fits, settings, _repeat(settings), ablations)
    document.blocks[1:1] = drawn(plot, "fit", "IoU during gradient descent", draw)
    return with_profile(document, annotations), True
