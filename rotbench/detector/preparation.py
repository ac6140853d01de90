"""Turn a request into a recipe, a folder and a source of images.

This checks everything and writes nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from rotbench.annotations.records import RULES
from rotbench.detector.crop_recipe import crop_recipe
from rotbench.detector.data.crops import Cropped
from rotbench.detector.data.dataset import Dataset, read_dataset
from rotbench.detector.data.samples import Source
from rotbench.detector.data.scenes import SCENES, Scenes
from rotbench.detector.data.tiled import Tiled
from rotbench.detector.layout import Layout, Shared
from rotbench.detector.recipe import CROP_BACKBONES, Recipe, choose_recipe
from rotbench.detector.storage import digest
from rotbench.errors import InputError
from rotbench.losses.weighted import Weighted
from rotbench.output.progress import Progress
from rotbench.output.wording import counted, some_of


@dataclass(frozen=True)
class ExperimentRequest:
    losses: Sequence[Weighted]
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


class Prepared(NamedTuple):
    layout: Layout
    shared: Shared
    source: Source


def _identity(dataset: Dataset) -> str:
    return f"folder {dataset.fingerprint()[:16]}"


def _without_copies(dataset: Dataset, stored: Shared | None) -> Dataset:
    """Remove copies of held-out images from training, unless the folder's runs already use them."""
    if not (copies := dataset.copies()):
        return dataset
    if stored and stored.data == _identity(dataset):
        outcome = "This folder's runs train on them all the same, which flatters their AP"
    elif len(copies) == len(dataset.train):
        raise InputError("every training image is also held out; give another --val")
    else:
        dataset, outcome = dataset.without(copies), "Left out of training"
    originals = counted(
        len({image.pixel_digest for image in copies}), "held-out image is", "held-out images are"
    )
    names = some_of([image.path.name for image in copies])
    note = f"{originals} among the training images, in {counted(len(copies), 'file')}.\n{outcome}: {names}."
    return replace(dataset, notes=[*dataset.notes, note])


def _layout(request: ExperimentRequest, name: str, shared: Shared) -> Layout:
    layout = Layout(request.out or Path("runs", f"{name}-{digest(shared.settings)[:8]}"))
    for path in filter(layout.owns, request.reports):
        raise InputError(f"{path} lies among the files of the runs; save the report elsewhere")
    return layout


def _real(
    request: ExperimentRequest,
    recipe: Recipe | None,
    stored: Shared | None,
    processes: int,
    progress: Progress,
) -> Prepared:
    assert request.data
    rules = stored.rules if stored else RULES
    dataset = read_dataset(request.data, request.val, request.format, request.workers, progress, rules)
    dataset = _without_copies(dataset, stored)
    recipe = recipe or crop_recipe(dataset, processes, **request.settings)
    shared = Shared(_identity(dataset), recipe, notes=dataset.notes, rules=rules)
    layout = _layout(
        request, request.data.resolve().name if request.data.is_dir() else request.data.stem, shared
    )
    for image, _ in (dataset.train[0], dataset.held_out[0]):
        if layout.root.resolve().is_relative_to(image.path.parent.resolve()):
            raise InputError(f"{layout.root} lies among the images; give another --out")
    source = (Cropped if recipe.crop else Tiled)(dataset, recipe, layout.tiles)
    tiles = f"{counted(len(source.tiles), 'tile')}, {len(source):,} per epoch"
    words = f"{counted(len(dataset.train), 'image')} ({tiles}), {len(dataset.held_out):,} held out"
    return Prepared(layout, replace(shared, in_words=words), source)


def prepare(
    request: ExperimentRequest, stored: Shared | None, processes: int, progress: Progress
) -> Prepared:
    """Prepare an experiment. A folder's stored settings apply wherever the request gives none."""
    recipe = None
    if stored:
        stored.check_agrees(request.settings, request.out)
        recipe = stored.recipe
    elif not (request.data and request.settings.get("backbone") in CROP_BACKBONES):
        recipe = choose_recipe(bool(request.data), processes, **request.settings)
    batch_size = recipe.batch_size if recipe else request.settings.get("batch_size", processes)
    if batch_size < processes:
        raise InputError(f"--batch-size {batch_size} cannot be shared by {processes} processes")
    if request.data:
        return _real(request, recipe, stored, processes, progress)
    assert recipe
    scenes = Scenes(request.scenes or (stored and stored.scenes) or SCENES, recipe.augment)
    words = f"{counted(len(scenes), 'synthetic scene')}, {len(scenes.held_out):,} held out"
    shared = Shared(f"{len(scenes)} scenes", recipe, words)
    return Prepared(_layout(request, "synthetic", shared), shared, scenes)
