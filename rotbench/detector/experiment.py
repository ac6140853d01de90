"""Several losses over several seeds on one data set: prepare, train, detect and score."""

import os
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch

from rotbench.annotations.task1 import write_labels, write_results
from rotbench.detector import pictures
from rotbench.detector.data.images import ImageFile, check_images, find_images, read_pixels, result_names
from rotbench.detector.data.samples import IGNORE, Pixels, Source
from rotbench.detector.data.tiled import Tiled
from rotbench.detector.layout import Layout, LossFolder, Shared, locked, loss_folder
from rotbench.detector.model.inference import Found, detect
from rotbench.detector.model.weights import load_weights
from rotbench.detector.preparation import ExperimentRequest, Prepared, prepare
from rotbench.detector.results import Experiment, read_run
from rotbench.detector.storage import digest, file_digest, save_record
from rotbench.detector.training.distributed import Distributed
from rotbench.detector.training.loop import Run, RunSetup
from rotbench.detector.training.loss_files import forget_modules
from rotbench.detector.training.loss_state import LossState, resolve_seeded
from rotbench.detector.training.objective import try_out
from rotbench.errors import InputError
from rotbench.losses.loss import Loss
from rotbench.losses.weighted import Weighted
from rotbench.output import canvas
from rotbench.output.environment import describe, threads
from rotbench.output.progress import Progress, silent
from rotbench.output.wording import some_of


def _detect_all(run: Run, count: int, pixels: Callable[[int], Pixels], progress: Progress) -> list[Found]:
    """Detect objects in all images. The processes share the work, and the main one gets the results."""
    distributed, own = run.setup.distributed, {}
    run.model.eval()
    for index in range(distributed.rank, count, distributed.size):
        progress(f"{run.name}: detecting", index, count)
        own[index] = detect(run.model, pixels(index), run.setup.recipe)
    found = {index: each for part in distributed.gather(own) for index, each in part.items()}
    return [found[index] for index in sorted(found)]


def _finish(run: Run, folder: Path, code: LossFolder, progress: Progress) -> None:
    """Train a run to its end and write its results.

    The record is written last, because it marks the run as done.
    """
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
        files = {str(path): content for path, content in code.sources.items()}
        identity = {
            "loss": run.label,
            "seed": run.seed,
            "head": run.head,
            "sources": files,
            "packages": code.packages,
        }
        resuming = {"unsaved": run.unsaved, "restarted": run.restarted}
        save_record(
            folder / "run.json", identity | asdict(run.tally) | resuming | {"environment": environment}
        )

    distributed.from_main(write)


def _submit(run: Run, folder: Path, images: list[ImageFile], progress: Progress) -> None:
    distributed, classes = run.setup.distributed, run.setup.source.classes
    if not distributed.from_main((folder / f"Task1_{classes[-1]}.txt").exists):
        found = _detect_all(
            run, len(images), lambda index: read_pixels(images[index].path, check_depth=False), progress
        )
        names = result_names([image.path for image in images])
        distributed.from_main(lambda: write_results(folder, classes, names, found))


def _write_held_out_labels(folder: Path, source: Source) -> None:
    for index, name in enumerate(source.held_out):
        if not (path := folder / f"{name}.txt").exists():
            quads, numbers, difficult = source.held_out_objects(index)
            names = ["DontCare" if number == IGNORE else source.classes[number] for number in numbers]
            write_labels(path, quads, names, difficult)


def _in_turn(folders: Sequence[Path], distributed: Distributed, progress: Progress) -> Generator[Path]:
    """Lock and yield each folder.

    Folders that another command has locked come last, so that several commands share the runs.
    """
    queue = deque((folder, False) for folder in folders)
    while queue:
        folder, wait = queue.popleft()
        if wait:
            progress(f"waiting for another command to finish {folder}", 0, 1)
        with ExitStack() as stack:
            if distributed.from_main(partial(stack.enter_context, locked(folder, wait))):
                yield folder
            else:
                queue.append((folder, True))


def _all_exist(*paths: Path) -> bool:
    return all(path.exists() for path in paths)


def _stored(out: Path | None) -> Shared | None:
    if not out:
        return None
    Layout(out).check_free()
    return Layout(out).stored()


def _check_distinct(losses: Sequence[Weighted], folders: dict[str, LossFolder]) -> None:
    labels: dict[tuple[str, float], str] = {}
    for each in losses:
        other = labels.setdefault((folders[each.loss.label].name, each.weight), each.label)
        if other != each.label:
            raise InputError(f"{other} and {each.label} are the same loss")


def _loaded_again(loss: Loss, sources: Mapping[Path, str]) -> Loss:
    """Run the user's files again, to be rid of state that cannot be put back."""
    for path, content in sources.items():
        if file_digest(path) != content:
            raise InputError(f"{path} was edited, so {loss.label} cannot be loaded again for its next run")
    forget_modules(sources)
    return replace(resolve_seeded(loss.spec), label=loss.label)


def _check_nothing_is_left(label: str, state: LossState, leftovers: Mapping[str, object]) -> None:
    if shared := [name for name, thing in leftovers.items() if state.reaches(thing)]:
        raise InputError(
            f"the last run has changed the state of {label} in an installed package ({some_of(shared)});"
            " run the same command again to train the next one"
        )


def run_experiment(
    request: ExperimentRequest, distributed: Distributed, progress: Progress = silent
) -> Experiment | None:
    """Train and score the runs that are not yet done. Only the main process gets the results."""
    stored = distributed.from_main(partial(_stored, request.out))
    head = request.settings.get("head", stored and stored.recipe.head)
    losses = {loss.label: loss for loss, _ in request.losses}
    states = {label: try_out(loss, head, distributed.device) for label, loss in losses.items()}
    # Now, since a user may edit a loss's file while the runs go on.
    folders = {label: loss_folder(loss, bool(states[label].parameters)) for label, loss in losses.items()}
    _check_distinct(request.losses, folders)
    pretrained = None

    def begin() -> tuple[Prepared, list[ImageFile]]:
        nonlocal pretrained
        unlabelled = find_images(request.test) if request.test else []
        layout, shared, source = prepared = prepare(request, stored, distributed.size, progress)
        pretrained = load_weights(shared.recipe.backbone, request.weights or shared.recipe.weights)
        test = check_images(unlabelled, request.workers, progress, shared.rules)
        with layout.opened(shared):
            for each in folders.values():
                layout.take_over(each)
            _write_held_out_labels(layout.labels, source)
            if isinstance(source, Tiled):
                source.store.write_blocks(request.workers, progress)
        return prepared, test

    (layout, shared, source), test = distributed.from_main(begin)
    test_folder = f"Task1_test_{digest([[i.path.stem, i.digest] for i in test])[:8]}" if test else None
    seconds = request.checkpoint_seconds
    if seconds is None:
        seconds = {"small": 10, "resnet18": 60}.get(shared.recipe.backbone, 300)
    setup = RunSetup(shared.recipe, source, pretrained, distributed, request.workers, seconds)
    runs = {
        layout.run(folders[each.loss.label].name, each.weight, seed): (each, seed)
        for seed, each in product(request.seeds, request.losses)
    }
    results, curves, task, has_trained = {}, {}, None, False
    # Steps on crops are too short to share: a second thread doubles their CPU time and saves a seventh.
    short_steps = shared.recipe.crop and shared.recipe.backbone == "small"
    count = 1 if short_steps and "OMP_NUM_THREADS" not in os.environ else torch.get_num_threads()
    with threads(count), closing(_in_turn(list(runs), distributed, progress)) as turns:
        for folder in turns:
            each, seed = runs[folder]
            label, checkpoint = each.loss.label, folder / "checkpoint.pt"
            sources = folders[label].sources
            done = distributed.from_main(partial(_all_exist, folder / "run.json", checkpoint))
            if not done and (leftovers := states[label].leftovers()):
                losses[label] = _loaded_again(losses[label], sources)
                states[label] = try_out(losses[label], head, distributed.device)
                if has_trained:
                    _check_nothing_is_left(label, states[label], leftovers)
            run = Run(setup, each._replace(loss=losses[label]), states[label], seed, checkpoint)
            if not done or not run.tally.step:
                _finish(run, folder, folders[label], progress)
                has_trained = True
            if test_folder and not run.tally.diverged:
                _submit(run, folder / test_folder, test, progress)
            if distributed.is_main:
                results[folder], found = read_run(
                    layout, folder, each.label, seed, run.head, request.form, shared.rules
                )
                curves[folder], task = (each.label, run.head, run.curve.numpy()), found or task
    if not distributed.is_main:
        return None
    figure = pictures.draw_curves([curves[folder] for folder in runs])
    for path in layout.curves:
        canvas.save(figure, path)
    return Experiment(shared, layout, [results[folder] for folder in runs], task, test_folder, figure)
