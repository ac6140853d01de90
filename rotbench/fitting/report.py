"""The results of `fit` as tables."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from rotbench.checks.safe import describe_fault
from rotbench.fitting.cases import CASES
from rotbench.fitting.descent import OPTIMISERS
from rotbench.fitting.run import OVERALL, Figures, Fit
from rotbench.output import environment
from rotbench.output.tables import Cell, Document, Mark, Table
from rotbench.output.wording import counted

_TITLES = {"boundary": "angle boundary"}


def _iou(figures: Figures) -> Cell:
    return f"{figures.mean_iou:.3f}"


def _share(share: float) -> str:
    """Rounding must not turn nearly all into all."""
    return f"{min(share, 0.99) if share < 1 else 1:.0%}"


def _steps(figures: Figures) -> Cell:
    return Mark("never", "quiet") if figures.steps_to_90 is None else str(figures.steps_to_90)


def _failures(figures: Figures, with_unit: bool = False) -> Cell:
    count = counted(figures.failures, "box", "boxes") if with_unit else str(figures.failures)
    return Mark(f"{count} ({figures.broken} NaN or error)", "bad") if figures.broken else count


def _tables(fits: list[Fit], options: dict[str, Any]) -> list[Table]:
    first, optimiser = fits[0].figures, OPTIMISERS[options["optimiser"]]
    cases = [case for case in first if case != OVERALL]

    def overall(fit: Fit) -> list[Cell]:
        found = fit.figures[OVERALL]
        shares = _share(found.above_75), _share(found.above_90)
        return [fit.loss, _iou(found), *shares, _failures(found, True), _steps(found), f"{fit.step_size:g}"]

    def by_case(title: str, cell: Callable[[Figures], Cell], note: str = "") -> Table:
        rows: list[list[Cell]] = [[fit.loss, *(cell(fit.figures[case]) for case in cases)] for fit in fits]
        return Table(title, ["loss", *(_TITLES.get(case, case) for case in cases)], rows, note)

    starts = ", ".join(
        f"{case} {first[case].start_iou:.2f} ({counted(first[case].pairs, 'box', 'boxes')})" for case in cases
    )
    absent = " or ".join(case for case in CASES if case not in cases)
    return [
        Table(
            f"{counted(first[OVERALL].pairs, 'box', 'boxes')} after"
            f" {counted(options['steps'], 'step')} of {optimiser.name}",
            [
                "loss",
                "mean IoU",
                "IoU > 0.75",
                "IoU > 0.9",
                "IoU < 0.5",
                "steps to IoU 0.9",
                "learning rate",
            ],
            list(map(overall, fits)),
            "Steps are the median over the boxes. Each loss has the best learning rate of "
            f"{', '.join(f'{size:g}' for size in optimiser.step_sizes)}.",
        ),
        by_case(
            "Mean IoU at the end, by kind of target",
            _iou,
            f"At the start: {starts}." + f" None of the boxes is {absent}." * bool(absent),
        ),
        by_case(
            "Share of the boxes that end above IoU 0.75 / 0.9",
            lambda found: f"{_share(found.above_75)} / {_share(found.above_90)}",
        ),
        by_case(
            "Median steps to reach IoU 0.9",
            _steps,
            "Each box moves on its own, so a loss that jumps at the boundary may still arrive,"
            " the long way round. A network, whose boxes share weights, pays more for that.",
        ),
        by_case("Boxes that end below IoU 0.5", _failures),
    ]


def _remarks(fits: list[Fit]) -> list[Cell]:
    remarks: list[Cell] = []
    if fits[0].degenerate:
        broke = ", ".join(f"{fit.loss} on {fit.degenerate_broken}" for fit in fits if fit.degenerate_broken)
        remarks.append(
            f"\nLeft out of the figures: {counted(fits[0].degenerate, 'degenerate target')}. "
            + (f"A NaN or an error came from: {broke}." if broke else "No loss gave a NaN or an error there.")
        )
    for fit in fits:
        if fit.fault:
            counts = fit.figures[OVERALL].broken or fit.degenerate_broken
            aside = "" if counts else ". That did not happen at the learning rate shown."
            remarks.append(
                Mark(f"\n{describe_fault(fit.loss, fit.fault)}{aside}", "bad" if counts else "quiet")
            )
    return remarks


def _entry(fit: Fit) -> dict[str, Any]:
    cases = {name: asdict(found) for name, found in fit.figures.items()}
    return {
        "loss": fit.loss,
        "step_size": fit.step_size,
        "overall": cases.pop(OVERALL),
        "cases": cases,
        "search": [{"step_size": size, "mean_iou": iou} for size, iou in fit.search.items()],
        "degenerate": {"pairs": fit.degenerate, "broken": fit.degenerate_broken},
        "fault": fit.fault and {key: getattr(fit.fault, key) for key in ("what", "got", "pred", "target")},
    }


def document(fits: list[Fit], options: dict[str, Any], repeat: str) -> Document:
    """`repeat` is the command that gives these results again."""
    where = environment.describe(options["device"], options["seed"])
    fits = sorted(fits, key=lambda fit: -fit.figures[OVERALL].mean_iou) if not options["losses"] else fits
    records = [
        {"loss": fit.loss, "case": name, "step_size": fit.step_size, **asdict(found)}
        for fit in fits
        for name, found in fit.figures.items()
    ]
    heading = f"{repeat}\n{environment.headline(where)}; seed {options['seed']}"
    data = {**where, "repeat": repeat, "options": options, "losses": list(map(_entry, fits))}
    return Document("fit", [heading, *_tables(fits, options), *_remarks(fits)], records, data)
