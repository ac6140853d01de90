"""The numbers of `curves`: a short table for people, and every point for CSV and JSON."""

import math
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotbench.checks.safe import describe_fault
from rotbench.curves.measure import Curves, Masks
from rotbench.curves.pairs import SCATTER, Series
from rotbench.losses.names import loss_names
from rotbench.output import environment
from rotbench.output.tables import Block, Cell, Document, Mark, Score, Table


def _peak(values: NDArray) -> Cell:
    fine = values[np.isfinite(values)]
    text = f"{fine.max():.3g}" if len(fine) else "none"
    return text if len(fine) == len(values) else Mark(f"{text} ({len(values) - len(fine)} gaps)", "bad")


def _table(series: list[Series], curves: list[Curves]) -> Table:
    scatter = [one for one in series if one.name == SCATTER]
    names = loss_names(found.loss for found in curves)

    def row(found: Curves) -> list[Cell]:
        ranks = (
            "n/a" if math.isnan(rank) else Score(f"{rank:.3f}", round(rank, 3))
            for rank in map(found.agreement, scatter)
        )
        return [names[found.loss], *(_peak(found.values[one.name]) for one in series), *ranks]

    note = (
        "Gaps: pairs with no finite value."
        if any(not np.isfinite(row).all() for found in curves for row in found.values.values())
        else ""
    )
    columns = ["loss", *(one.name for one in series)]
    if scatter:
        columns.append("rank correlation\nwith 1 − IoU")
    return Table("The largest value of each loss in each panel", columns, list(map(row, curves)), note)


def _records(series: list[Series], curves: list[Curves], masks: Masks | None) -> list[dict[str, Any]]:
    records = []
    for one, found in product(series, curves):
        columns = {"x": one.x, "iou": one.iou, "value": found.values[one.name]}
        if one.name in found.gradients:
            columns["gradient"] = found.gradients[one.name]
        for point in np.column_stack(list(columns.values())).tolist():
            records.append({"series": one.name, "loss": found.loss, **dict(zip(columns, point, strict=True))})
    if masks:
        records += [
            {"series": f"{name} mask", "loss": masks.eel.label, "x": x + 0.5, "y": y + 0.5, "value": value}
            for name, image in masks.images.items()
            for y, line in enumerate(image.tolist())
            for x, value in enumerate(line)
        ]
    return records


def document(
    series: list[Series], curves: list[Curves], masks: Masks | None, options: dict[str, Any]
) -> Document:
    where = environment.describe(options["device"], options["seed"])
    target = ", ".join(f"{number:g}" for number in options["target"])
    blocks: list[Block] = [f"{environment.headline(where)}; target ({target})"]
    data: dict[str, Any] = {**where, "options": options}
    data["series"] = {
        one.name: {
            "axis": one.axis,
            "x": one.x.tolist(),
            "iou": one.iou.tolist(),
            "values": {found.loss: found.values[one.name].tolist() for found in curves},
        }
        for one in series
    }
    for found in curves:
        for name, slopes in found.gradients.items():
            data["series"][name].setdefault("gradients", {})[found.loss] = slopes.tolist()
    if series:
        blocks.append(_table(series, curves))
    blocks += [Mark("\n" + describe_fault(found.loss, found.fault), "bad") for found in curves if found.fault]
    if masks:
        blocks.append(
            f"\nThe masks' pair has IoU {masks.iou:.3f}, and {masks.eel.label} gives {masks.value:.4g}."
        )
        images = {name: image.tolist() for name, image in masks.images.items()}
        data["masks"] = {"loss": masks.eel.label, "value": masks.value, "iou": masks.iou, **images}
    return Document("curves", blocks, _records(series, curves, masks), data)
