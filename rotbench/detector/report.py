"""An experiment as a report."""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from statistics import fmean, stdev
from typing import Any

from rotbench.detector.experiment import Experiment, Result
from rotbench.detector.rankings import CLAIMS, verdict
from rotbench.output.environment import headline
from rotbench.output.tables import Cell, Document, Mark, Table
from rotbench.output.wording import counted
from rotbench.scoring import Scores
from rotbench.scoring import report as scoring

_FIGURES = {"map50": "AP50", "map75": "AP75", "map50_95": "mAP50:95"}
_TALLY = ("step", "skipped", "seconds", "cpu_seconds")

ByLoss = dict[str, list[Result]]


def _scores(runs: list[Result]) -> list[Scores]:
    """None at all if a seed diverged: the mean of the others would flatter the loss."""
    scores = [run.scores for run in runs if run.scores]
    return scores if len(scores) == len(runs) else []


def _percent(runs: list[Result], figure: str) -> list[float]:
    return [100 * getattr(scores, figure) for scores in _scores(runs)]


def _mean(values: list[float]) -> Cell:
    if not values:
        return Mark("diverged", "bad")
    return f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")


def _comparison(experiment: Experiment, by_loss: ByLoss) -> Table:
    rows = [
        [
            experiment.recipe.backbone + "+refine" * experiment.recipe.refine,
            loss,
            "five-param." if runs[0].head == 5 else "eight-param.",
            *(_mean(_percent(runs, figure)) for figure in _FIGURES),
            *(str(timedelta(seconds=round(fmean(run.record[key] for run in runs)))) for key in _TALLY[2:]),
        ]
        for loss, runs in by_loss.items()
    ]
    seeds = len(experiment.results) // len(by_loss)
    spread = f", mean ± standard deviation of {seeds} seeds" if seeds > 1 else ""
    columns = ["backbone", "loss", "regression", *_FIGURES.values(), "time", "CPU time"]
    return Table("Losses", columns, rows, f"AP is in percent{spread}. Times are of one run's training.", 3)


def _by_class(by_loss: ByLoss) -> Iterator[Table]:
    scored = {loss: scores for loss, runs in by_loss.items() if (scores := _scores(runs))}
    if scored:
        rows = [
            [str(name)]
            + [
                f"{100 * fmean(fmean(s.classes[name].ap.values()) for s in each):.1f}"
                for each in scored.values()
            ]
            for name, result in next(iter(scored.values()))[0].classes.items()
            if result.ap
        ]
        yield Table("AP50:95 by class", ["class", *scored], rows)


def _claims(by_loss: ByLoss) -> list[dict[str, Any]]:
    records = []
    for claim in CLAIMS:
        pair = [by_loss.get(loss, []) for loss in (claim.better, claim.worse)]
        if all(map(_scores, pair)):
            record = claim._asdict()
            for figure in _FIGURES:
                better, worse = (_percent(runs, figure) for runs in pair)
                record[figure] = {"gain": fmean(better) - fmean(worse), "verdict": verdict(better, worse)}
            records.append(record)
    return records


def _claims_table(claims: list[dict[str, Any]]) -> Table:
    def cell(gain: float, verdict: str) -> Cell:
        text = f"{gain:+.2f} {verdict}"
        return Mark(text, "good" if verdict == "holds" else "bad" if verdict == "reversed" else "quiet")

    rows = [
        [f"{c['better']} > {c['worse']}", f"{c['gain']:+.2f}", *(cell(**c[figure]) for figure in _FIGURES)]
        for c in claims
    ]
    sources = "; ".join(dict.fromkeys(claim["source"] for claim in claims))
    note = (
        f"Gains in points. The papers' are in AP50 on DOTA ({sources}).\n"
        "The spread is twice the standard deviation of a difference between two runs, rough with few seeds."
    )
    return Table("The papers' rankings", ["claim", "paper", *_FIGURES.values()], rows, note)


def _record(run: Result) -> dict[str, Any]:
    figures = {figure: getattr(run.scores, figure, None) for figure in _FIGURES}
    identity = {"loss": run.loss, "seed": run.seed, "head": run.head, "diverged": not run.scores}
    return identity | figures | {key: run.record[key] for key in _TALLY}


def _troubles(results: list[Result]) -> Iterator[Cell]:
    for run in results:
        name, step, skipped = f"{run.loss}, seed {run.seed}", run.record["step"], run.record["skipped"]
        if not run.scores:
            yield Mark(f"{name} was stopped at step {step:,}: its gradient stayed NaN or infinite.", "bad")
        elif skipped:
            yield Mark(f"{name} skipped {counted(skipped, 'step')} whose gradient was not finite.", "bad")


def _files(experiment: Experiment) -> str:
    root, results = experiment.layout.root, experiment.results
    run = results[0].folder.relative_to(root).as_posix() if len(results) == 1 else "LOSS/seedN"
    test = f", {experiment.test_folder}" if experiment.test_folder else ""
    files = f"checkpoint.pt{', detections.png, Task1' + test if experiment.last_task else ''}"
    return f"\nIn {root}: curves.png, labelTxt, and in {run}: {files}"


def document(experiment: Experiment, form: str) -> Document:
    recipe, results = experiment.recipe, experiment.results
    by_loss: ByLoss = {}
    for run in results:
        by_loss.setdefault(run.loss, []).append(run)
    claims = _claims(by_loss)
    blocks: list[Table | Cell] = [
        *dict.fromkeys(headline(run.record["environment"]) for run in results),
        f"{experiment.data}; {counted(recipe.epochs, 'epoch')} in batches of {recipe.batch_size}; {form} AP."
        + "\nThese are not DOTA figures, and the losses may rank otherwise on real images."
        * experiment.synthetic,
        *experiment.notes,
    ]
    if len(results) == 1 and results[0].scores and experiment.last_task:
        blocks += scoring.document(results[0].scores, experiment.last_task).blocks
    blocks.append(_comparison(experiment, by_loss))
    if len(results) > 1:
        blocks += _by_class(by_loss)
    if claims:
        blocks.append(_claims_table(claims))
    blocks += [*_troubles(results), _files(experiment)]
    runs = [
        _record(run)
        | {
            "ap_by_class": {name: c.ap for name, c in run.scores.classes.items()} if run.scores else None,
            "folder": run.folder.relative_to(experiment.layout.root).as_posix(),
            "environment": run.record["environment"],
        }
        for run in results
    ]
    data = {
        "data": experiment.data,
        "synthetic": experiment.synthetic,
        "form": form,
        "recipe": asdict(recipe),
    }
    return Document("train", blocks, list(map(_record, results)), data | {"runs": runs, "claims": claims})
