"""The results of `fit` as tables."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from statistics import fmean, stdev
from typing import Any

from rotbench.checks.safe import describe_fault
from rotbench.fitting.cases import CASES
from rotbench.fitting.descent import OPTIMISERS
from rotbench.fitting.run import OVERALL, Figures, Fit
from rotbench.losses.names import loss_names
from rotbench.output import environment
from rotbench.output.tables import Cell, Document, Mark, Table
from rotbench.output.wording import counted

_TITLES = {"boundary": "angle boundary"}
_WITH_SPREAD = ("mean_iou", "above_75", "above_90")

Seeds = list[Figures]  # one loss in one case


def _seeds(fit: Fit, case: str) -> Seeds:
    return [figures[case] for figures in fit.by_seed.values()]


def _mean(values: Sequence[float], digits: int = 0, most: float = math.inf) -> str:
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{min(fmean(values), most):.{digits}f}{spread}"


def _iou(seeds: Seeds) -> Cell:
    return _mean([found.mean_iou for found in seeds], 3)


def _share(seeds: Seeds, figure: str) -> str:
    """Rounding must not turn nearly all into all."""
    shares = [100 * getattr(found, figure) for found in seeds]
    return _mean(shares, most=99 if min(shares) < 100 else 100) + "%"


def _steps(seeds: Seeds) -> Cell:
    steps = [found.steps_to_90 for found in seeds if found.steps_to_90 is not None]
    if len(steps) == len(seeds):
        return _mean(steps)
    return Mark(f"never in {len(seeds) - len(steps)} of {len(seeds)}" if steps else "never", "quiet")


def _failures(seeds: Seeds, with_unit: bool = False) -> Cell:
    counts, broken = [found.failures for found in seeds], sum(found.broken for found in seeds)
    if len(seeds) > 1:
        text, faults = _mean(counts, 1), f"{broken} NaN or error in all"
    else:
        text = counted(counts[0], "box", "boxes") if with_unit else str(counts[0])
        faults = f"{broken} NaN or error"
    return Mark(f"{text} ({faults})", "bad") if broken else text


def _tables(fits: list[Fit], options: dict[str, Any]) -> list[Table]:
    optimiser, names = OPTIMISERS[options["optimiser"]], loss_names(fit.loss for fit in fits)
    first, *more = fits[0].by_seed.values()
    cases = [case for case in first if case != OVERALL]
    spread = f"Mean ± standard deviation of {len(more) + 1} seeds. " if more else ""
    counts = "IoU < 0.5 is a count of boxes. " if more else ""

    def overall(fit: Fit) -> list[Cell]:
        seeds = _seeds(fit, OVERALL)
        shares = _share(seeds, "above_75"), _share(seeds, "above_90")
        return [
            names[fit.loss],
            _iou(seeds),
            *shares,
            _failures(seeds, True),
            _steps(seeds),
            f"{fit.step_size:g}",
        ]

    def by_case(title: str, cell: Callable[[Seeds], Cell], note: str = "") -> Table:
        rows: list[list[Cell]] = [
            [names[fit.loss], *(cell(_seeds(fit, case)) for case in cases)] for fit in fits
        ]
        return Table(
            title, ["loss", *(_TITLES.get(case, case) for case in cases)], rows, (spread + note).strip()
        )

    def above(levels: dict[str, str]) -> Table:
        title = f"Share of the boxes that end above IoU {' / '.join(levels)}"
        return by_case(title, lambda seeds: " / ".join(_share(seeds, figure) for figure in levels.values()))

    levels = {"0.75": "above_75", "0.9": "above_90"}
    starts = ", ".join(
        f"{case} {fits[0].figures[case].start_iou:.2f} ({counted(first[case].pairs, 'box', 'boxes')})"
        for case in cases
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
            f"{spread}{counts}Steps are the median over the boxes. "
            "Each loss has the best learning rate of "
            f"{', '.join(f'{size:g}' for size in optimiser.step_sizes)}.",
        ),
        by_case(
            "Mean IoU at the end, by kind of target",
            _iou,
            f"At the start: {starts}." + (f" None of the boxes is {absent}." if absent else ""),
        ),
        # With their spreads, the two shares are too wide for one table.
        *([above({level: figure}) for level, figure in levels.items()] if more else [above(levels)]),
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


def _numbers(fit: Fit, case: str) -> dict[str, Any]:
    seeds = _seeds(fit, case)
    return asdict(fit.figures[case]) | {
        f"{figure}_std": stdev(getattr(found, figure) for found in seeds) if len(seeds) > 1 else None
        for figure in _WITH_SPREAD
    }


def _overall_and_cases(cases: dict[str, Any]) -> dict[str, Any]:
    return {"overall": cases.pop(OVERALL), "cases": cases}


def _entry(fit: Fit) -> dict[str, Any]:
    return {
        "loss": fit.loss,
        "step_size": fit.step_size,
        **_overall_and_cases({case: _numbers(fit, case) for case in fit.figures}),
        "seeds": [
            {"seed": seed, **_overall_and_cases({case: asdict(found) for case, found in figures.items()})}
            for seed, figures in fit.by_seed.items()
        ],
        "search": [{"step_size": size, "mean_iou": iou} for size, iou in fit.search.items()],
        "degenerate": {"pairs": fit.degenerate, "broken": fit.degenerate_broken},
        "fault": fit.fault and {key: getattr(fit.fault, key) for key in ("what", "got", "pred", "target")},
    }


def document(fits: list[Fit], options: dict[str, Any], repeat: str) -> Document:
    """`repeat` is the command that gives these results again."""
    where = environment.describe(options["device"], options["seed"])
    fits = sorted(fits, key=lambda fit: -fit.figures[OVERALL].mean_iou) if not options["losses"] else fits
    records = [
        {"loss": fit.loss, "case": case, "step_size": fit.step_size, **_numbers(fit, case)}
        for fit in fits
        for case in fit.figures
    ]
    first, *more = fits[0].by_seed
    seeds = f"seeds {first} to {more[-1]}" if more else f"seed {first}"
    heading = f"{repeat}\n{environment.headline(where)}; {seeds}"
    data = {**where, "repeat": repeat, "options": options, "losses": list(map(_entry, fits))}
    return Document("fit", [heading, *_tables(fits, options), *_remarks(fits)], records, data)
