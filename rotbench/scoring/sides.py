"""Read the two inputs of `rotbench score`: the results and the labels."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from rotbench.annotations import ultralytics
from rotbench.annotations.folders import find_files
from rotbench.annotations.images import ImagesBeside, labelled_images
from rotbench.annotations.reader import no_boxes, read_files, read_path, read_splits
from rotbench.annotations.records import Annotations, Image, ReadSettings, class_key
from rotbench.annotations.task1 import TASK1_NAME, class_of
from rotbench.errors import InputError
from rotbench.scoring.pairing import LabelSet
from rotbench.scoring.splits import choose_split, splits_of

ALL = "all"  # the value of --split that chooses every split
_ORDER = "the order is RESULTS LABELS"


def read_results(path: Path, format: str | None) -> tuple[Annotations, dict[str, Path]]:
    """Return the results, and the Task1 file of each class that has one."""
    with ExitStack() as stack:
        files, others = find_files(path, stack)
        named = [file for file in files if TASK1_NAME.match(file.path.name)]
        if named:  # Task2 files and logs often lie beside them
            others += [file.path for file in files if not TASK1_NAME.match(file.path.name)]
        try:
            results = read_files(
                path, named or files, others, ReadSettings(format, "task1", upright_regions=False), names={}
            )
        except InputError as error:
            raise InputError(str(error).replace("--format", "--results-format")) from None
    if not named and not len(results.shapes) and (results.why_empty or not results.files):
        raise InputError(
            f"no result files in {path}" + (f" ({results.why_empty})" if results.why_empty else "")
        )
    if (unscored := np.isnan(results.scores)).any():
        source = results.images[results.image_index[unscored.argmax()]].source
        advice = "save them with save_conf=True; " if "yolo-obb" in results.formats else ""
        raise InputError(f"{source} has boxes with no score, so they cannot be results; {advice}{_ORDER}")
    sources = [image.source for image in results.images] if "task1" in results.formats else []
    by_class: dict[str, Path] = {}
    for source in dict.fromkeys([file.path for file in named] or sources):
        if (other := by_class.setdefault(name := class_key(class_of(source)), source)) != source:
            raise InputError(f"class {name!r} has two result files: {other} and {source}")
    return results, by_class


def _refuse_results(labels: Annotations) -> None:
    if "task1" in labels.formats:
        source = next(image.source for image in labels.images if image.line)
        raise InputError(f"{source} is a result file, found among the labels; {_ORDER}")


def _label_set(labels: Annotations, unlabelled: Sequence[Path], note: str = "") -> LabelSet:
    """Collect the labels by image. The image files `unlabelled` are added as images with no objects."""
    images, image_of_box = labelled_images(labels)
    if all(isinstance(image.id, int) for image in images):  # COCO's code breaks ties in the order of the ids
        order = sorted(range(len(images)), key=lambda number: images[number].id or 0)
        images, image_of_box = [images[number] for number in order], np.argsort(order)[image_of_box]
    known = {image.name for image in images}
    images += [Image(file.stem, file) for file in dict.fromkeys(unlabelled) if file.stem not in known]
    return LabelSet(labels, images, image_of_box, note)


def _data_set_labels(
    data_set: ultralytics.DataSet, settings: ReadSettings, results: Annotations, split: str | None
) -> tuple[Annotations, list[Path], str]:
    """Return the labels of an Ultralytics data set, its image files, and a note for the report."""
    names, note = list(data_set.splits), ""
    if split != ALL:
        splits = {
            name: [Image(file.stem, file) for file in (*files.labels, *files.images)]
            for name, files in data_set.splits.items()
        }
        name, _ = choose_split(splits, results, split, data_set.path)
        names, note = [name], f"The labels are the {name} split of {data_set.path}."
    images = [file for name in names for file in data_set.splits[name].images]
    return read_splits(data_set, names, settings), images, note


def _own_split(labels: Annotations, results: Annotations, split: str | None) -> tuple[Annotations, str]:
    """Return the labels of the results' split and a note, or all labels if no one split holds the results."""
    if split != ALL and ((splits := splits_of(labels)) or split is not None):
        name, is_complete = choose_split(splits, results, split, labels.path)
        if is_complete and len(splits[name]) < len(labels.images):
            members = set(splits[name])
            keep = np.array([image in members for image in labels.images])
            skipped = tuple(file for file in labels.skipped_files if "ImageSets" not in file.parts)
            labels = replace(labels.in_images(keep), skipped_files=skipped)
            return labels, f"The labels are the {name} split of {labels.path}."
    return labels, ""


def read_labels(path: Path, settings: ReadSettings, results: Annotations, split: str | None) -> LabelSet:
    """Read the labels. If they are divided into splits, keep the one that the results were made on."""
    split = split and split.lower()
    listed = ultralytics.find_data_set(path)
    if data_set := listed or ultralytics.data_set_by_folders(path):
        labels, images, note = _data_set_labels(data_set, settings, results, split)
        if listed or "yolo-obb" in labels.formats:
            _refuse_results(labels)
            return _label_set(labels, images, note)
    labels = read_path(path, settings)
    if not len(labels.shapes) and (labels.why_empty or not labels.files):
        raise no_boxes(labels)
    _refuse_results(labels)
    labels, note = _own_split(labels, results, ALL if settings.rules == 1 else split)
    is_yolo = "yolo-obb" in labels.formats and path.is_dir()
    folders = dict.fromkeys(image.source.parent for image in labels.images if is_yolo)
    return _label_set(
        labels, [file for folder in folders for file in ImagesBeside().of(folder).values()], note
    )
