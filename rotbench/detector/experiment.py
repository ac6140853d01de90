"""Several losses over several seeds on one data set: prepare, train, detect and score."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rotbench.annotations.task1 import write_labels, write_results
from rotbench.detector import pictures
from rotbench.detector.dataset import read_dataset
from rotbench.detector.distributed import Distributed
from rotbench.detector.images import ImageFile, check_images, find_images, read_pixels, result_names
from rotbench.detector.inference import Found, detect
from rotbench.detector.layout import Layout, loss_folder
from rotbench.detector.objective import try_out
from rotbench.detector.recipe import Recipe, choose_recipe
from rotbench.detector.samples import Pixels, Source
from rotbench.detector.scenes import SCENES, Scenes
from rotbench.detector.storage import digest, load_record, save_record
from rotbench.detector.tiled import Tiled, plan_tiles
from rotbench.detector.training import Run, Setup
from rotbench.detector.weights import identify, load_weights
from rotbench.errors import InputError
from rotbench.losses.under_test import LossUnderTest
from rotbench.output.environment import describe
from rotbench.output.progress import Progress, silent
from rotbench.output.wording import counted
from rotbench.scoring import Scores, Task1, read_task1, score


@dataclass(frozen=True)
class Request:
    losses: Sequence[LossUnderTest]
    seeds: Sequence[int] = (0,)
    settings: dict[str, Any] = field(default_factory=dict)  # the fields of Recipe that were given
    weights: str | None = None
    scenes: int | None = None
    data: Path | None = None
    val: Path | None = None
    format: str | None = None
    test: Path | None = None
    out: Path | None = None
    reports: Sequence[Path] = ()  # files that the caller will write
    form: str = "11-point"
    workers: int = 0
    checkpoint_seconds: float | None = None


@dataclass(frozen=True)
class Result:
    loss: str
    seed: int
    head: int
    folder: Path
    record: dict[str, Any]  # the tally and the environment
    curve: np.ndarray
    scores: Scores | None  # None if it diverged


@dataclass(frozen=True)
class Experiment:
    recipe: Recipe
    synthetic: bool
    data: str  # in words
    layout: Layout
    results: list[Result]
    last_task: Task1 | None
    test_folder: str | None
    notes: list[str]  # on how the data was read


def _prepare_data(
    request: Request, recipe: Recipe, progress: Progress
) -> tuple[Layout, Source, dict[str, Any]]:
    """Reads and checks everything, and writes nothing."""
    dataset = request.data and read_dataset(
        request.data, request.val, request.format, request.workers, progress
    )
    scenes = request.scenes or SCENES
    data = f"folder {dataset.fingerprint()[:16]}" if dataset else f"{scenes} scenes"
    settings = {"data": data} | asdict(recipe)
    name = (
        (request.data.resolve().name if request.data.is_dir() else request.data.stem)
        if request.data
        else "synthetic"
    )
    layout = Layout(request.out or Path("runs", f"{name}-{digest(settings)[:8]}"))
    for path in filter(layout.owns, request.reports):
        raise InputError(f"{path} lies among the files of the runs; save the report elsewhere")
    if not dataset:
        return layout, Scenes(scenes, recipe.augment), settings
    for image, _ in (dataset.train[0], dataset.held_out[0]):
        if layout.root.resolve().is_relative_to(image.path.parent.resolve()):
            raise InputError(f"{layout.root} lies among the images; give another --out")
    return layout, Tiled(dataset, plan_tiles(dataset, recipe), recipe, layout.tiles), settings


def _in_words(source: Source) -> str:
    held_out = f"{len(source.held_out):,} held out"
    if not isinstance(source, Tiled):
        return f"{counted(len(source), 'synthetic scene')}, {held_out}"
    tiles = f"{counted(len(source.tiles), 'tile')}, {len(source):,} an epoch"
    return f"{counted(len(source.dataset.train), 'image')} ({tiles}), {held_out}"


def _detect_all(run: Run, count: int, pixels: Callable[[int], Pixels], progress: Progress) -> list[Found]:
    """The processes share the images, and the main process gets all the detections."""
    distributed, own = run.setup.distributed, {}
    run.model.eval()
    for index in range(distributed.rank, count, distributed.size):
        progress(f"{run.name}: detecting", index, count)
        own[index] = detect(run.model, pixels(index), run.setup.recipe)
    found = {index: each for part in distributed.gather(own) for index, each in part.items()}
    return [found[index] for index in sorted(found)]


def _finish(run: Run, folder: Path, progress: Progress) -> None:
    """The record is written last: it marks the run as done."""
    distributed, source = run.setup.distributed, run.setup.source
    run.train(progress)
    found = (
        [] if run.tally.diverged else _detect_all(run, len(source.held_out), source.held_out_pixels, progress)
    )

    def write() -> None:
        if found:
            write_results(folder / "Task1", source.classes, source.held_out, found)
            pictures.draw_detections(folder / "detections.png", source, found, run.name)
        environment = describe(str(distributed.device), run.seed) | {"processes": distributed.size}
        save_record(folder / "run.json", asdict(run.tally) | {"environment": environment})

    distributed.from_main(write)


def _submit(run: Run, folder: Path, images: list[ImageFile], progress: Progress) -> None:
    distributed, classes = run.setup.distributed, run.setup.source.classes
    if not distributed.from_main((folder / f"Task1_{classes[-1]}.txt").exists):
        found = _detect_all(run, len(images), lambda index: read_pixels(images[index].path), progress)
        names = result_names([image.path for image in images])
        distributed.from_main(lambda: write_results(folder, classes, names, found))


def _write_held_out_labels(folder: Path, source: Source) -> None:
    for index, name in enumerate(source.held_out):
        if not (path := folder / f"{name}.txt").exists():
            quads, numbers, difficult = source.held_out_objects(index)
            write_labels(path, quads, [source.classes[number] for number in numbers], difficult)


def conduct(request: Request, distributed: Distributed, progress: Progress = silent) -> Experiment | None:
    """Does what is not yet done. Only the main process gets the results."""
    recipe = choose_recipe(
        bool(request.data), distributed.size, weights=identify(request.weights), **request.settings
    )
    states = {loss.label: try_out(loss, recipe, distributed.device) for loss in request.losses}
    # Now, since a user may edit a loss's file while the runs go on.
    folders = {loss.label: loss_folder(loss, bool(states[loss.label].parameters)) for loss in request.losses}
    pretrained = None

    def check() -> tuple[Layout, Source, dict[str, Any], list[ImageFile]]:
        nonlocal pretrained
        if request.out:
            Layout(request.out).check_free()
        unlabelled = find_images(request.test) if request.test else []
        prepared = _prepare_data(request, recipe, progress)
        pretrained = load_weights(recipe.backbone, request.weights or recipe.weights)
        return *prepared, check_images(unlabelled, request.workers, progress)

    layout, source, settings, test = distributed.from_main(check)
    test_folder = f"Task1_test_{digest([[i.path.stem, i.digest] for i in test])[:8]}" if test else None
    seconds = request.checkpoint_seconds
    if seconds is None:
        seconds = 10 if recipe.backbone == "small" else 300
    setup = Setup(recipe, source, pretrained, distributed, request.workers, seconds)
    results, task = [], None
    with ExitStack() as stack:

        def open_folder() -> None:
            stack.enter_context(layout.claimed(settings))
            for each in folders.values():
                layout.take_over(each)
            _write_held_out_labels(layout.labels, source)
            if isinstance(source, Tiled):
                source.write_tiles(request.workers, progress)

        distributed.from_main(open_folder)
        for seed, loss in product(request.seeds, request.losses):
            folder = layout.run(folders[loss.label].name, seed)
            run = Run(setup, loss, states[loss.label], seed, folder / "checkpoint.pt")
            if not distributed.from_main((folder / "run.json").exists) or not run.tally.step:
                _finish(run, folder, progress)
            if test_folder and not run.tally.diverged:
                _submit(run, folder / test_folder, test, progress)
            if distributed.is_main:
                scores = None
                if not run.tally.diverged:  # from the files, so that `rotbench score` gives the same
                    task = read_task1(folder / "Task1", layout.labels, format="dota", results_format="task1")
                    scores = score(task.detections, task.labels, request.form)
                record = load_record(folder / "run.json")
                results.append(Result(loss.label, seed, run.head, folder, record, run.curve.numpy(), scores))
        if not distributed.is_main:
            return None
        pictures.draw_curves(layout.curves, [(r.loss, r.head, r.curve) for r in results])
    notes = source.dataset.notes if isinstance(source, Tiled) else []
    return Experiment(recipe, not request.data, _in_words(source), layout, results, task, test_folder, notes)
