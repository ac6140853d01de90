"""rotbench fit"""

import shlex
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli import options
from rotbench.cli.boxes import boxes_given, boxes_options, with_profile
from rotbench.cli.output import progress, reports
from rotbench.cli.pictures import PicturePath, drawn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rotbench.annotations import Annotations
    from rotbench.output.tables import Document

_MOST_RATES = 16


def _rates(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[float, ...]:
    if text is None:
        return ()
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
    """The command line, less its outputs and what it leaves at the default."""
    usual = {param.name: param.default for param in command.params} | {"device": "cpu"}
    settings = settings | {"lr": ",".join(map(str, settings["lr"])) or None}
    given = [("loss", loss) for loss in settings["losses"]]
    given += [(name, value) for name, value in settings.items() if name != "losses"]
    changed = [(f"--{name}", str(value)) for name, value in given if value not in (None, usual.get(name))]
    return shlex.join(["rotbench", "fit", *(word for option in changed for word in option)])


@click.command("fit", short_help="Regress boxes onto targets with each loss, and see where it leads.")
@options.loss_option
@click.option("--plot", type=PicturePath(), help="Draw mean IoU against steps, as PNG, SVG or PDF.")
@click.option("--pairs", type=click.IntRange(1, 10_000), default=200, help="Boxes in each case.")
@click.option("--steps", type=click.IntRange(1, 10_000), default=200, help="Steps of descent.")
@click.option(
    "--optimiser",
    "--optimizer",
    type=click.Choice(["adam", "sgd"], case_sensitive=False),
    default="adam",
    help="Adam ignores the size of a gradient; SGD, with momentum 0.9, feels it.",
)
@click.option(
    "--lr",
    metavar="RATE[,RATE...]",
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
    help="How many seeds to run, from --seed on. Tables and the plot then show the spread.",
)
@options.device_option
@reports
@boxes_options
def command(plot: Path | None, annotations: "Annotations | None", **settings: Any) -> tuple["Document", bool]:
    """Regress boxes onto targets from upright anchors with each loss, and report the IoU that they reach.

    The cases are ordinary, boundary, square, thin and disjoint. Every loss gets the same search over
    learning rates, and each figure is reported at the rate that is best for it.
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
