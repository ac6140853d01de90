"""The ablation tables that `fit` and `train` print for a parameter sweep."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from rotbench.losses.loss import Loss
from rotbench.losses.names import loss_names
from rotbench.losses.sweeps import Setting, Sweep, parse_sweep
from rotbench.losses.weighted import resolve_weighted
from rotbench.output.tables import Cell, Name, Table

# Each figure's heading, and the function that returns its cell for the label of a loss.
Figures = Mapping[str, Callable[[str], Cell]]

_GREEK = {"alpha": "α", "beta": "β", "gamma": "γ", "lam": "λ", "sigma": "σ", "tau": "τ"}


class Ablation(NamedTuple):
    """A sweep, with the label that each combination of its values has in the results."""

    sweep: Sweep
    labels: dict[tuple[str, ...], str]

    def as_dict(self) -> dict[str, Any]:
        """Return the entry of `sweeps` in a command's JSON."""
        return {
            "loss": self.sweep.base,
            "parameters": [axis.name for axis in self.sweep.axes],
            "members": [{"values": list(values), "loss": label} for values, label in self.labels.items()],
        }


def find_ablations(texts: Iterable[str], load: Callable[[str], Loss]) -> list[Ablation]:
    """Return an ablation for each sweep among the values of `--loss`.

    Args:
        texts: The values of `--loss`, as typed.
        load: The function that loaded the losses. Wrap it in `functools.cache`, so that a user's class is
            constructed only once.
    """
    ablations = []
    for sweep in dict.fromkeys(map(parse_sweep, texts)):
        if sweep and sweep.axes:
            members = sweep.members().items()
            labels = {values: resolve_weighted([text], load)[0].label for values, text in members}
            ablations.append(Ablation(sweep, labels))
    return ablations


def _heading(axis: Setting, value: str = "") -> Name:
    """Return a parameter's heading. For publication, names such as `lam` become Greek letters."""
    suffix = f" = {value}" if value else ""
    return Name(axis.name + suffix, _GREEK.get(axis.name, axis.name) + suffix)


def _title(sweep: Sweep, figure: str = "") -> Name:
    def worded(loss: str, axes: list[str]) -> str:
        listed = " and ".join(filter(None, [", ".join(axes[:-1]), axes[-1]]))
        return f"Ablation of {listed} in {loss}" + (f": {figure}" if figure else "")

    loss, axes = loss_names([sweep.base])[sweep.base], [_heading(axis) for axis in sweep.axes]
    return Name(
        worded(loss.text, [axis.text for axis in axes]), worded(loss.display, [axis.display for axis in axes])
    )


def _grid(ablation: Ablation, figure: str, cell: Callable[[str], Cell], note: str) -> Table:
    down, across = ablation.sweep.axes
    columns: list[Cell] = ["parameter", *(_heading(across, value) for value in across.values)]
    rows = [
        [_heading(down, first), *(cell(ablation.labels[first, second]) for second in across.values)]
        for first in down.values
    ]
    return Table(_title(ablation.sweep, figure), columns, rows, note, compare="table")


def _listing(ablation: Ablation, figures: Figures, note: str) -> Table:
    axes = ablation.sweep.axes
    rows = [
        [*values, *(cell(label) for cell in figures.values())] for values, label in ablation.labels.items()
    ]
    return Table(_title(ablation.sweep), [*map(_heading, axes), *figures], rows, note, labels=len(axes))


def ablation_tables(ablations: Iterable[Ablation], figures: Figures, note: str) -> list[Table]:
    """Lay out the results of each sweep.

    A sweep of two settings gives one grid per figure, with the first setting in the rows. Any other sweep
    gives one table, with a row per combination and a column per figure.

    Args:
        ablations: The result of `find_ablations`.
        figures: The figures to show. Where a cell is a `Score`, the best one is set in bold.
        note: How the figures were measured. Every table repeats it, because each may be quoted alone.
    """
    tables = []
    for ablation in ablations:
        if len(ablation.sweep.axes) == 2:
            tables += [_grid(ablation, figure, cell, note) for figure, cell in figures.items()]
        else:
            tables.append(_listing(ablation, figures, note))
    return tables
