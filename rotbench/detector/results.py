"""Finished runs, read back from their folder. Nothing here needs the images or the network."""

import re
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rotbench.detector.layout import Layout, Shared
from rotbench.detector.storage import file_digest, load_run
from rotbench.detector.training.loss_packages import installed_version
from rotbench.detector.training.tally import Tally
from rotbench.errors import InputError
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.weighted import split_weight
from rotbench.output.wording import counted
from rotbench.scoring import Scores, Task1, read_task1
from rotbench.scoring.precision import Matches, match


@dataclass(frozen=True)
class Result:
    loss: str
    seed: int
    head: int
    folder: Path
    record: dict[str, Any]  # the tally and the environment
    matches: Matches | None  # this and the next are None if it diverged
    scores: Scores | None

    @property
    def built_in(self) -> str | None:
        """The name of the built-in loss, without its label, parameters and weight, or None."""
        folder = split_weight(self.folder.parent.name)[0]
        names = [name for name in RECORDS if re.fullmatch(rf"{name}(_\w+=.*)?", folder)]
        return max(names, key=len, default=None)

    @property
    def edited(self) -> bool:
        """Whether a file or package of the user's loss has changed since. One that is gone does not count."""
        sources, packages = self.record["sources"], self.record["packages"]
        if any(installed_version(name) not in (None, packages[name]) for name in packages):
            return True
        return any(Path(path).is_file() and file_digest(Path(path)) != sources[path] for path in sources)


@dataclass(frozen=True)
class Experiment:
    shared: Shared
    layout: Layout
    results: list[Result]
    last_task: Task1 | None = None
    test_folder: str | None = None
    curves: Figure | None = None
    unfinished: list[Path] = field(default_factory=list)


def read_run(
    layout: Layout, folder: Path, loss: str, seed: int, head: int, form: str, rules: int
) -> tuple[Result, Task1 | None]:
    """Read a run and score it from its files, so that `rotbench score` gives the same result."""
    record = load_run(folder)
    if missing := {"environment", *asdict(Tally())} - record.keys():
        raise InputError(f"{folder / 'run.json'} is damaged: it has no {min(missing)!r}")
    if Tally.of(record).diverged:
        return Result(loss, seed, head, folder, record, None, None), None
    task = read_task1(
        folder / "Task1", layout.labels, format="dota", results_format="task1", split="all", rules=rules
    )
    matches = match(task.detections, task.labels)
    return Result(loss, seed, head, folder, record, matches, matches.scores(form)), task


def read_experiment(root: Path, form: str) -> Experiment:
    """Read every finished run in a folder, in the order in which the losses were first trained."""
    layout = Layout(root)
    if not (stored := layout.stored()):
        raise InputError(f"{root} is not a folder that rotbench train wrote: it has no experiment.json")
    folders = sorted(path for path in root.glob("*/seed*") if re.fullmatch(r"seed\d+", path.name))
    results = []
    for folder in (folder for folder in folders if (folder / "run.json").exists()):
        record = load_run(folder)
        identity = record["loss"], record["seed"], record["head"]
        results.append(read_run(layout, folder, *identity, form, stored.rules)[0])
    if not results:
        raise InputError(f"{root} holds no finished run")
    results.sort(key=lambda run: (run.seed, run.record["environment"]["datetime"]))
    # A loss that was edited has several folders, and one that was renamed has several names.
    names = {run.folder.parent.name: f"earlier {run.loss}" if run.edited else run.loss for run in results}
    uses = Counter(names.values())
    names = {folder: name if uses[name] == 1 else f"{folder} ({name})" for folder, name in names.items()}
    held_out = counted(len(list(layout.labels.glob("*.txt"))), "held-out image")
    return Experiment(
        replace(stored, in_words=stored.in_words or held_out),
        layout,
        [replace(run, loss=names[run.folder.parent.name]) for run in results],
        unfinished=sorted(set(folders) - {run.folder for run in results}),
    )
