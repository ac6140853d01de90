"""The results of `fit` as tables."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from statistics import fmean, stdev
from typing import Any

from rotbench.checks.safe import describe_fault
from rotbench.fitting.cases import CASES
from rotbench.fitting.descent import OPTIMISERS
from rotbench.fitting.run import OVERALL, TUNED, Fit
from rotbench.losses.ablation import Ablation, ablation_tables
from rotbench.losses.names import loss_names
from rotbench.output import environment
from rotbench.output.tables import Cell, Document, Mark, Score, Table
from rotbench.output.wording import counted

_TITLES = {"boundary": "angle boundary"}
_WITH_SPREAD = ("mean_iou", "above_75", "above_90")
_WEIGHTED = "weighted_iou"
_COLUMNS = {
    "mean_iou": "mean IoU",
    _WEIGHTED: "weighted IoU",
    "above_75": "IoU > 0.75",
    "above_90": "IoU > 0.9",
    "failures": "IoU < 0.5",
    "steps_to_90": "steps to IoU 0.9",
}


def _mean(values: Sequence[float], digits: int, most: float = math.inf) -> tuple[str, float]:
    """Return the mean with its spread as text, and the mean as that text shows it."""
    mean = round(min(fmean(values), most), digits)
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{mean:.{digits}f}{spread}", mean


def _cell(fit: Fit, figure: str, case: str = OVERALL) -> Cell:
    """Show one figure at its best learning rate, followed by that rate."""
    trial = fit.best_weighted if figure == _WEIGHTED else fit.best(figure, case)
    values = trial.weighted_iou if figure == _WEIGHTED else trial.values(case, figure)
    rate = f"{trial.lr:g}"
    if figure in ("mean_iou", _WEIGHTED):
        return Score(*_mean(values, 3), rate)
    if figure in ("above_75", "above_90"):
        most = 99 if min(values) < 1 else 100  # rounding must not turn nearly all into all
        text, percent = _mean([100 * share for share in values], 0, most)
        return Score(f"{text}%", percent, rate)
    if never := sum(value is None for value in values):
        if never == len(values):
            return Score("never", -math.inf)
        return Score(f"never in {never} of {len(values)}", -math.inf, rate)
    text, count = _mean(values, 1 if figure == "failures" and len(values) > 1 else 0)
    if figure == "failures" and (broken := trial.figures[case].broken):
        return Mark(f"{text} ({rate}; {broken} NaN or error{' in all' if len(values) > 1 else ''})", "bad")
    return Score(text, -count, rate)


def _method(fit: Fit) -> str:
    """Explain the spread and the parentheses. Every table says this, because each may be quoted alone."""
    seeds, rates = len(fit.trials[0].by_seed), sorted(trial.lr for trial in fit.trials)
    spread = f"Mean ± standard deviation of {seeds} seeds. " if seeds > 1 else ""
    if len(rates) == 1:
        return f"{spread}The learning rate is in parentheses."
    listed = ", ".join(f"{rate:g}" for rate in rates)
    return f"{spread}Each figure is at its own best learning rate (in parentheses) among {listed}."


def _setup(fit: Fit, options: dict[str, Any]) -> str:
    trial = fit.trials[0]
    boxes = counted(trial.figures[OVERALL].pairs // len(trial.by_seed), "box", "boxes")
    return f"{boxes} after {counted(options['steps'], 'step')} of {OPTIMISERS[options['optimiser']].name}"


def _tables(fits: list[Fit], options: dict[str, Any]) -> list[Table]:
    names = loss_names(fit.loss for fit in fits)
    trial, method = fits[0].trials[0], _method(fits[0])
    first = next(iter(trial.by_seed.values()))
    cases = [case for case in first if case != OVERALL]

    def by_case(title: str, figure: str, note: str = "") -> Table:
        rows = [[names[fit.loss], *(_cell(fit, figure, case) for case in cases)] for fit in fits]
        columns = ["loss", *(_TITLES.get(case, case) for case in cases)]
        return Table(title, columns, rows, f"{method} {note}".strip())

    starts = ", ".join(
        f"{case} {trial.figures[case].start_iou:.2f} ({counted(first[case].pairs, 'box', 'boxes')})"
        for case in cases
    )
    absent = " or ".join(case for case in CASES if case not in cases)
    shares = ", ".join(f"{case} {100 * share:.3g}%" for case, share in fits[0].shares.items())
    source = "the given labels" if options.get("boxes") else "aerial labels"
    return [
        Table(
            _setup(fits[0], options),
            ["loss", *_COLUMNS.values()],
            [[names[fit.loss], *(_cell(fit, figure) for figure in _COLUMNS)] for fit in fits],
            f"{method} The weighted IoU counts each case as often as it occurs in {source}: {shares}. "
            "IoU < 0.5 is a count of boxes, and steps are the median over the boxes.",
        ),
        by_case(
            "Mean IoU at the end, by kind of target",
            "mean_iou",
            f"At the start: {starts}." + (f" None of the boxes is {absent}." if absent else ""),
        ),
        by_case("Share of the boxes that end above IoU 0.75", "above_75"),
        by_case("Share of the boxes that end above IoU 0.9", "above_90"),
        by_case(
            "Median steps to reach IoU 0.9",
            "steps_to_90",
            "Each box moves on its own, so a loss that jumps at the boundary may still arrive,"
            " the long way round. A network, whose boxes share weights, pays more for that.",
        ),
        by_case("Boxes that end below IoU 0.5", "failures"),
    ]


def _ablations(fits: list[Fit], ablations: Sequence[Ablation], options: dict[str, Any]) -> list[Table]:
    by_label = {fit.loss: fit for fit in fits}

    def cell(figure: str, label: str) -> Cell:
        return _cell(by_label[label], figure)

    figures = {_COLUMNS[figure]: partial(cell, figure) for figure in ("mean_iou", _WEIGHTED, "steps_to_90")}
    note = f"{_setup(fits[0], options)}. {_method(fits[0])}"
    has_weights = any(axis.is_weight for ablation in ablations for axis in ablation.sweep.axes)
    if has_weights and options["optimiser"] == "adam":
        note += " Adam ignores the scale of a loss, so a weight has almost no effect, unlike with SGD."
    return ablation_tables(ablations, figures, note)


def _remarks(fits: list[Fit]) -> list[Cell]:
    remarks: list[Cell] = []
    degenerate = {fit.loss: fit.best("failures").degenerate_broken for fit in fits}
    if fits[0].degenerate:
        broke = ", ".join(f"{loss} on {count}" for loss, count in degenerate.items() if count)
        remarks.append(
            f"\nLeft out of the figures: {counted(fits[0].degenerate, 'degenerate target')}. "
            + (f"A NaN or an error came from: {broke}." if broke else "No loss gave a NaN or an error there.")
        )
    for fit in fits:
        if fit.fault:
            counts = fit.figures[OVERALL].broken or degenerate[fit.loss]
            aside = "" if counts else f". That did not happen at learning rate {fit.best('failures').lr:g}."
            remarks.append(
                Mark(f"\n{describe_fault(fit.loss, fit.fault)}{aside}", "bad" if counts else "quiet")
            )
    return remarks


def _deviation(values: Sequence[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def _numbers(fit: Fit) -> dict[str, dict[str, Any]]:
    """Return each case's figures, with their spreads and their learning rates."""
    return {
        case: asdict(figures)
        | {f"{name}_std": _deviation(fit.best(name, case).values(case, name)) for name in _WITH_SPREAD}
        | {f"{name}_lr": fit.best(name, case).lr for name in TUNED}
        for case, figures in fit.figures.items()
    }


def _weighted(fit: Fit) -> dict[str, Any]:
    trial = fit.best_weighted
    values = trial.weighted_iou
    return {"mean_iou": fmean(values), "mean_iou_std": _deviation(values), "mean_iou_lr": trial.lr}


def _overall_and_cases(cases: dict[str, Any]) -> dict[str, Any]:
    return {"overall": cases.pop(OVERALL), "cases": cases}


def _entry(fit: Fit) -> dict[str, Any]:
    def of_seed(seed: int) -> dict[str, Any]:
        cases = fit.tuned(lambda trial: trial.by_seed[seed])
        return {"seed": seed, **_overall_and_cases({case: asdict(cases[case]) for case in cases})}

    return {
        "loss": fit.loss,
        "step_size": fit.best("mean_iou").lr,
        **_overall_and_cases(_numbers(fit)),
        "weighted": _weighted(fit) | {"shares": fit.shares},
        "seeds": list(map(of_seed, fit.trials[0].by_seed)),
        "search": [
            {"step_size": trial.lr, **asdict(trial.figures[OVERALL]), _WEIGHTED: fmean(trial.weighted_iou)}
            for trial in sorted(fit.trials, key=lambda trial: trial.lr)
        ],
        "degenerate": {"pairs": fit.degenerate, "broken": fit.best("failures").degenerate_broken},
        "fault": fit.fault and {key: getattr(fit.fault, key) for key in ("what", "got", "pred", "target")},
    }


def document(
    fits: list[Fit], options: dict[str, Any], repeat: str, ablations: Sequence[Ablation] = ()
) -> Document:
    """Build the report. `repeat` is the command that reproduces these results."""
    where = environment.describe(options["device"], options["seed"])
    fits = sorted(fits, key=lambda fit: -fit.figures[OVERALL].mean_iou) if not options["losses"] else fits
    records = [
        {"loss": fit.loss, "case": case, "step_size": numbers["mean_iou_lr"], **numbers}
        for fit in fits
        for case, numbers in (_numbers(fit) | {"weighted": _weighted(fit)}).items()
    ]
    first, *more = fits[0].trials[0].by_seed
    seeds = f"seeds {first} to {more[-1]}" if more else f"seed {first}"
    heading = f"{repeat}\n{environment.headline(where)}; {seeds}"
    data = {**where, "repeat": repeat, "options": options, "losses": list(map(_entry, fits))}
    data["sweeps"] = [ablation.as_dict() for ablation in ablations]
    return Document(
        "fit",
        [heading, *_tables(fits, options), *_ablations(fits, ablations, options), *_remarks(fits)],
        records,
        data,
    )
