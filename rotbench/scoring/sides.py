"""Reading the two sides of a score: which files are the results, and which the labels."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations import ultralytics
from rotbench.annotations.folders import find_files
from rotbench.annotations.images import ImagesBeside, NameIndex, labelled_images
from rotbench.annotations.reader import no_boxes, read_files, read_path, read_splits
from rotbench.annotations.recognise import Settings
from rotbench.annotations.records import Annotations, Image, Indices, class_key
from rotbench.annotations.task1 import TASK1_NAME, class_of
from rotbench.errors import InputError

_ORDER = "the order is RESULTS LABELS"


class Truth(NamedTuple):
    annotations: Annotations
    images: list[Image]  # each once
    image_of_box: Indices
    note: str = ""


def read_results(path: Path, format: str | None) -> tuple[Annotations, dict[str, Path]]:
    """Also returns the Task1 file of each class that has one."""
    with ExitStack() as stack:
        files, others = find_files(path, stack)
        named = [file for file in files if TASK1_NAME.match(file.path.name)]
        if named:  # Task2 files and logs often lie beside them
            others += [file.path for file in files if not TASK1_NAME.match(file.path.name)]
        try:
            results = read_files(path, named or files, others, Settings(format, "task1"), names={})
        except InputError as error:
            raise InputError(str(error).replace("--format", "--results-format")) from None
    if not named and not len(results.shapes) and (results.why_empty or not results.files):
        raise InputError(
            f"no result files in {path}" + (f" ({results.why_empty})" if results.why_empty else "")
        )
    if (unscored := np.isnan(results.scores)).any():
        source = results.images[results.image_index[unscored.argmax()]].source
        advice = "save them with save_conf=True; " if "yolo-obb" in results.formats else ""
        raise InputError(f"{source} has boxes with no score, so they are no results; {advice}{_ORDER}")
    sources = [image.source for image in results.images] if "task1" in results.formats else []
    by_class: dict[str, Path] = {}
    for source in dict.fromkeys([file.path for file in named] or sources):
        if (other := by_class.setdefault(name := class_key(class_of(source)), source)) != source:
            raise InputError(f"class {name!r} has two result files: {other} and {source}")
    return results, by_class


def _truth(labels: Annotations, unlabelled: Sequence[Path], note: str = "") -> Truth:
    """`unlabelled` are image files: in YOLO's layout, one with no label file has no object."""
    if "task1" in labels.formats:
        source = next(image.source for image in labels.images if image.line)
        raise InputError(f"{source} is a result file, found among the labels; {_ORDER}")
    images, image_of_box = labelled_images(labels)
    known = {image.name for image in images}
    images += [Image(file.stem, file) for file in dict.fromkeys(unlabelled) if file.stem not in known]
    return Truth(labels, images, image_of_box, note)


def read_labels(path: Path, format: str | None, results: Annotations, rules: int) -> Truth:
    settings = Settings(format, "dota", rules=rules)
    listed = ultralytics.find_data_set(path)
    if data_set := listed or ultralytics.data_set_by_folders(path):
        names = {image.name for image in results.images}

        def held(split: str) -> int:
            index = NameIndex(file.stem for files in data_set.splits[split] for file in files)
            return sum(bool(index.find(name) or index.find(name.partition("__")[0])) for name in names)

        split = max((name for name in ("val", "test", "train") if name in data_set.splits), key=held)
        note = f"The labels are the {split} split of {data_set.path}."
        labels = read_splits(data_set, [split], settings)
        if listed or "yolo-obb" in labels.formats:
            return _truth(labels, data_set.splits[split].images, note)
    labels = read_path(path, settings)
    if not len(labels.shapes) and (labels.why_empty or not labels.files):
        raise no_boxes(labels)
    is_yolo = "yolo-obb" in labels.formats and path.is_dir()
    folders = dict.fromkeys(image.source.parent for image in labels.images if is_yolo)
    return _truth(labels, [file for folder in folders for file in ImagesBeside().of(folder).values()])
