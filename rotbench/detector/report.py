"""An experiment as a report."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import cache, partial
from itertools import combinations, pairwise, product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from rotbench.annotations.records import RULES
from rotbench.detector.differences import FIGURES, Gain, Measured, differences, measure
from rotbench.detector.rankings import CLAIMS, name_in_papers
from rotbench.detector.recipe import Recipe
from rotbench.detector.results import Experiment, Result, read_experiment
from rotbench.losses.ablation import Ablation, ablation_tables
from rotbench.losses.names import loss_names
from rotbench.output.environment import headline
from rotbench.output.tables import Block, Cell, Document, Mark, Name, Score, Table
from rotbench.output.wording import counted, some_of
from rotbench.scoring import Scores
from rotbench.scoring import report as scoring
from rotbench.timing.ratios import CONFIDENCE

_TALLY = ("step", "skipped", "seconds", "cpu_seconds")

ByLoss = dict[str, list[Result]]
Pair = dict[str, Any]  # "better", "worse", a Gain for each figure, and what a paper says of them


def _scores(runs: list[Result]) -> list[Scores]:
    """Return each seed's scores, or none if a seed diverged, because the others would flatter the loss."""
    scores = [run.scores for run in runs if run.scores]
    return scores if len(scores) == len(runs) else []


def _percent(runs: list[Result], figure: str) -> list[float]:
    return [100 * getattr(scores, figure) for scores in _scores(runs)]


def _mean(values: list[float]) -> Cell:
    if not values:
        return Mark("diverged", "bad")
    spread = f" ± {stdev(values):.2f}" if len(values) > 1 else ""
    return Score(f"{fmean(values):.2f}{spread}", round(fmean(values), 2))


def _method(recipe: Recipe, by_loss: ByLoss) -> str:
    least, most = (f(map(len, by_loss.values())) for f in (min, max))
    seeds = f"{least} to {most}" if least < most else most
    spread = f", mean ± standard deviation of {seeds} seeds" if most > 1 else ""
    return f"Backbone: {recipe.backbone}{'+refine' if recipe.refine else ''}. AP is in percent{spread}."


def _losses(recipe: Recipe, by_loss: ByLoss) -> Table:
    names = loss_names(by_loss)
    rows = [
        [
            names[loss],
            "five-param." if runs[0].head == 5 else "eight-param.",
            *(_mean(_percent(runs, figure)) for figure in FIGURES),
            *(str(timedelta(seconds=round(fmean(run.record[key] for run in runs)))) for key in _TALLY[2:]),
        ]
        for loss, runs in by_loss.items()
    ]
    note = _method(recipe, by_loss)
    columns = ["loss", "regression", *FIGURES.values(), "time", "CPU time"]
    return Table("Losses", columns, rows, f"{note} Times are for training one run.", 2)


def _ablations(ablations: Sequence[Ablation], recipe: Recipe, by_loss: ByLoss) -> list[Table]:
    def cell(figure: str, loss: str) -> Cell:
        return _mean(_percent(by_loss[loss], figure)) if loss in by_loss else Mark("not finished", "quiet")

    figures = {heading: partial(cell, figure) for figure, heading in FIGURES.items()}
    return ablation_tables(ablations, figures, _method(recipe, by_loss))


def _class_score(name: Any, seeds: list[Scores]) -> Score:
    percent = 100 * fmean(fmean(scores.classes[name].ap.values()) for scores in seeds)
    return Score(f"{percent:.1f}", round(percent, 1))


def _by_class(by_loss: ByLoss) -> Iterator[Table]:
    scored = {loss: scores for loss, runs in by_loss.items() if (scores := _scores(runs))}
    classes = [name for each in list(scored.values())[:1] for name, own in each[0].classes.items() if own.ap]
    if len(classes) > 1:
        rows = [[str(name)] + [_class_score(name, each) for each in scored.values()] for name in classes]
        yield Table("AP50:95 by class", ["class", *loss_names(scored).values()], rows, compare="row")


class _Comparisons(NamedTuple):
    claims: list[Pair]  # the papers'
    own: list[Pair]  # each of the user's losses against each other loss
    over_first: list[Pair]  # each loss against the first, unless one of the lists above has that pair
    leaders: list[Pair]  # the best in mAP50:95 against the next, if there are two


def _comparisons(experiment: Experiment, by_loss: ByLoss, form: str) -> _Comparisons:
    images = len(list(experiment.layout.labels.glob("*.txt")))
    kinds = {loss: runs[0].built_in for loss, runs in by_loss.items() if _scores(runs)}

    @cache
    def measured(loss: str) -> Measured:
        return measure([run.matches for run in by_loss[loss] if run.matches], images, form)

    def pair(better: str, worse: str, **more: Any) -> Pair:
        return {"better": better, "worse": worse} | more | differences(measured(better), measured(worse))

    in_papers = {
        loss: name_in_papers(kind, by_loss[loss][0].folder.parent.name)
        for loss, kind in kinds.items()
        if kind
    }
    claims = [
        pair(better, worse, source=claim.source, gain=claim.gain)
        for claim, better, worse in product(CLAIMS, in_papers, in_papers)
        if (in_papers[better], in_papers[worse]) == (claim.better, claim.worse)
    ]
    users_first = sorted(kinds, key=lambda loss: bool(kinds[loss]))
    own = [pair(first, second) for first, second in combinations(users_first, 2) if not kinds[first]]
    shown = [{each["better"], each["worse"]} for each in claims + own]
    losses = list(kinds)
    over_first = [pair(loss, losses[0]) for loss in losses[1:] if {loss, losses[0]} not in shown]
    current = [loss for loss in kinds if not by_loss[loss][0].edited]
    ranked = sorted(current, key=lambda loss: -fmean(_percent(by_loss[loss], "map50_95")))
    return _Comparisons(claims, own, over_first, [pair(*both) for both in pairwise(ranked[:2])])


def _pairs_table(title: str, pairs: list[Pair], names: dict[str, Name]) -> Table:
    def cell(difference: Gain) -> Cell:
        gain, margin, verdict = *difference, difference.verdict
        text = f"{gain:+z.1f}" + ("" if margin is None else f" ± {margin:.1f} {verdict}")
        return Mark(text, "good" if verdict == "holds" else "bad" if verdict == "reversed" else "quiet")

    sources = "; ".join(dict.fromkeys(pair["source"] for pair in pairs if "source" in pair))
    rows: list[list[Cell]] = [
        [
            Name(*map(" > ".join, zip(names[pair["better"]], names[pair["worse"]], strict=True))),
            *([f"{pair['gain']:+.1f}"] if sources else []),
            *(cell(pair[figure]) for figure in FIGURES),
        ]
        for pair in pairs
    ]
    note = "Gains in points, with" + (
        f" {CONFIDENCE:.0%} confidence intervals over seeds and held-out images."
        if any(pair["map50"].margin is not None for pair in pairs)
        else " no confidence intervals: those need two seeds or more."
    )
    note += f" The papers' gains are in AP50 on DOTA ({sources})." if sources else ""
    return Table(title, ["claim", *(["paper"] if sources else []), *FIGURES.values()], rows, note)


def _saved(pair: Pair) -> dict[str, Any]:
    return pair | {figure: pair[figure]._asdict() | {"verdict": pair[figure].verdict} for figure in FIGURES}


def _record(run: Result) -> dict[str, Any]:
    figures = {figure: getattr(run.scores, figure, None) for figure in FIGURES}
    identity = {"loss": run.loss, "seed": run.seed, "head": run.head, "diverged": not run.scores}
    return identity | figures | {key: run.record[key] for key in _TALLY}


def _troubles(results: list[Result]) -> Iterator[Cell]:
    for run in results:
        name, step, skipped = f"{run.loss}, seed {run.seed}", run.record["step"], run.record["skipped"]
        if not run.scores:
            yield Mark(f"{name} was stopped at step {step:,}: its gradient stayed NaN or infinite.", "bad")
        elif skipped:
            yield Mark(f"{name} skipped {counted(skipped, 'step')} whose gradient was not finite.", "bad")
        if run.record["restarted"]:
            unsaved = some_of(run.record["unsaved"])
            yield f"{name} started again from step 0: a checkpoint cannot hold the state in {unsaved}."


def _files(experiment: Experiment) -> str:
    root, results = experiment.layout.root, experiment.results
    run = results[0].folder.relative_to(root).as_posix() if len(results) == 1 else "LOSS/seedN"
    test = f", {experiment.test_folder}" if experiment.test_folder else ""
    files = f"checkpoint.pt{', detections.png, Task1' + test if experiment.last_task else ''}"
    return f"\nIn {root}: curves.png, curves.pdf, labelTxt, and in {run}: {files}"


def _setting(experiment: Experiment, form: str) -> Iterator[str]:
    shared, recipe = experiment.shared, experiment.shared.recipe
    yield from dict.fromkeys(headline(run.record["environment"]) for run in experiment.results)
    yield (
        f"{shared.in_words}; {counted(recipe.epochs, 'epoch')} in batches of {recipe.batch_size}; {form} AP."
        + (
            "\nThese are not DOTA figures, and the losses may rank otherwise on real images."
            if shared.scenes
            else ""
        )
    )
    if sizes := recipe.anchor_sizes:
        yield (
            f"Tiles of {recipe.tile} pixels scaled to {recipe.size}, crops of {recipe.crop},"
            f" anchors of {sizes[0][0]:.0f} to {sizes[-1][-1]:.0f},"
            f" {'with' if recipe.augment else 'without'} flips and rotations."
        )
    yield from shared.notes
    if shared.rules < RULES and not shared.scenes:
        yield "An earlier release began this folder, so its rules for reading and splitting the data apply."
    for loss in dict.fromkeys(run.loss for run in experiment.results if run.edited):
        yield f"The code of {loss} has changed since these runs began. Train it again."
    if experiment.unfinished:
        names = [path.relative_to(experiment.layout.root).as_posix() for path in experiment.unfinished]
        yield f"Not finished, and left out: {some_of(names)}."


def document(experiment: Experiment, form: str, ablations: Sequence[Ablation] = ()) -> Document:
    shared, results = experiment.shared, experiment.results
    by_loss: ByLoss = {}
    for run in results:
        by_loss.setdefault(run.loss, []).append(run)
    claims, own, over_first, leaders = _comparisons(experiment, by_loss, form)
    blocks: list[Block] = [*_setting(experiment, form)]
    if len(results) == 1 and results[0].scores and experiment.last_task:
        blocks += scoring.document(results[0].scores, experiment.last_task).blocks
    blocks.append(_losses(shared.recipe, by_loss))
    if len(results) > 1:
        blocks += _by_class(by_loss)
    comparisons = {
        "The papers' rankings": claims,
        "Your losses against the others": own,
        "Other gains over the first loss" if claims or own else "Gains over the first loss": over_first,
    }
    for title, pairs in comparisons.items():
        if pairs:
            blocks.append(_pairs_table(title, pairs, loss_names(by_loss)))
    blocks += _ablations(ablations, shared.recipe, by_loss)
    blocks += _troubles(results)
    if experiment.curves:
        blocks.append(_files(experiment))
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
        "data": shared.in_words,
        "notes": shared.notes,
        "synthetic": bool(shared.scenes),
        "form": form,
        "recipe": shared.recipe.settings,
        "runs": runs,
        "claims": list(map(_saved, claims)),
        "comparisons": list(map(_saved, own)),
        "over_first": list(map(_saved, over_first)),
        "leaders": next(map(_saved, leaders), None),
        "sweeps": [ablation.as_dict() for ablation in ablations],
    }
    return Document("train", blocks, list(map(_record, results)), data)


def folder_document(folder: Path, form: str = "11-point") -> Document:
    """Return the report of all finished runs in a folder, without writing anything."""
    return document(read_experiment(folder, form), form)
