"""DOTA's Task 1 on disk: a result file for each class, and a label file for each image."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rotbench.annotations.folders import TEXT_SUFFIXES, find_files
from rotbench.annotations.lines import Layout, LineFile
from rotbench.annotations.records import NotLabels
from rotbench.annotations.text import read_dota
from rotbench.errors import InputError
from rotbench.output.files import write_atomically

_RESULT = Layout("image score x1 y1 … x4 y4", range(10, sys.maxsize), slice(-9, None), slice(-9))
_CORNERS = " ".join(["{:.2f}"] * 8)
_TASK1 = re.compile(r"task1[_ -]", re.IGNORECASE)
_IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|tiff?|bmp|webp|txt)$", re.IGNORECASE)


class Detections(NamedTuple):
    """Images and classes are integers or names. Boxes are (N, 5), or corners as (N, 8) or (N, 4, 2)."""

    images: ArrayLike
    classes: ArrayLike
    boxes: ArrayLike
    scores: ArrayLike


class Labels(NamedTuple):
    images: ArrayLike
    classes: ArrayLike
    boxes: ArrayLike
    difficult: ArrayLike | None = None


class Task1(NamedTuple):
    detections: Detections
    labels: Labels
    images: int
    skipped_files: list[Path]


def _class_name(text: str) -> str:
    """A class is spelled once in a file's name and once in the labels, not always alike."""
    return re.sub(r"[\s_]+", "-", text.strip().casefold())


def _line_files(root: Path, skipped: list[Path], prefer_task1: bool = False) -> Iterator[LineFile]:
    wanted, others = find_files(root, TEXT_SUFFIXES)
    named = {path for path in wanted if _TASK1.match(path.name)} if prefer_task1 else set()
    skipped += others
    for path in wanted:
        if named and path not in named:
            skipped.append(path)
            continue
        try:
            yield LineFile(path)
        except NotLabels:
            if path == root or _TASK1.match(path.name):
                raise
            skipped.append(path)


def read_labels(root: Path, skipped: list[Path]) -> tuple[Labels, dict[str, int]]:
    """Also returns each image's number by its name."""
    paths: dict[str, Path] = {}
    columns = []
    for image, file in enumerate(_line_files(root, skipped)):
        if (other := paths.setdefault(file.path.stem, file.path)) != file.path:
            raise InputError(f"image {file.path.stem!r} has two label files: {other} and {file.path}")
        if _TASK1.match(file.path.name):
            raise InputError(
                f"{file.path} is a result file, found among the labels; the order is RESULTS LABELS"
            )
        found = read_dota(file)
        classes = np.array([_class_name(name) for name in found.names], object)[found.name_of_row]
        columns.append((np.full(len(classes), image), classes, found.quads, found.difficult))
    if not columns:
        raise InputError(f"no DOTA label files in {root}")
    return Labels(*map(np.concatenate, zip(*columns, strict=True))), {name: i for i, name in enumerate(paths)}


def _with_other_spellings(images: dict[str, int]) -> dict[str, int]:
    """Adds each name in lower case and without an image's suffix, unless two images would share it."""
    loose: dict[str, list[int]] = {}
    for name, image in images.items():
        loose.setdefault(_loose(name), []).append(image)
    return {name: found[0] for name, found in loose.items() if len(found) == 1} | images


def _loose(image: str) -> str:
    return _IMAGE_SUFFIX.sub("", image).casefold()


def _read_results(
    root: Path, labels: Path, images: dict[str, int], skipped: list[Path]
) -> tuple[Detections, list[str]]:
    """Also returns the classes that have a file."""
    images = _with_other_spellings(images)
    paths: dict[str, Path] = {}
    columns = []
    for file in _line_files(root, skipped, prefer_task1=True):
        name = _class_name(_TASK1.split(file.path.stem, maxsplit=1)[-1])
        if (other := paths.setdefault(name, file.path)) != file.path:
            raise InputError(f"class {name!r} has two result files: {other} and {file.path}")
        parsed = file.parse(_RESULT)
        numbers = [images.get(image, images.get(_loose(image), -1)) for image in parsed.texts]
        if -1 in numbers:
            missing = numbers.index(-1)
            raise InputError(
                f"{file.at(parsed.first_line(missing))}: image {parsed.texts[missing][:100]!r}"
                f" has no label file in {labels}"
            )
        image_of_row = np.array(numbers, np.intp)[parsed.text_of_row]
        classes = np.repeat(np.array([name], object), len(image_of_row))
        columns.append((image_of_row, classes, parsed.values[:, 1:], parsed.values[:, 0]))
    if not columns:
        raise InputError(f"no result files in {root}; expected Task1_<class>.txt")
    return Detections(*map(np.concatenate, zip(*columns, strict=True))), list(paths)


def read_task1(results: Path, labels: Path) -> Task1:
    """Each is a folder or one file. One result file brings only the labels of its class."""
    results, labels = Path(results), Path(labels)
    skipped: list[Path] = []
    true, images = read_labels(labels, skipped)
    found, classes = _read_results(results, labels, images, skipped)
    labelled = set(np.asarray(true.classes))
    if labelled and labelled.isdisjoint(classes):
        raise InputError(
            f"no result file is named after a labelled class: found {classes[0]!r},"
            f" expected a name such as Task1_{min(labelled)}.txt"
        )
    if results.is_file():
        same_class = np.asarray(true.classes) == classes[0]
        true = Labels(*(np.asarray(column)[same_class] for column in true))
    return Task1(found, true, len(images), skipped)


def write_labels(path: Path, quads: NDArray, classes: Iterable[str], difficult: NDArray) -> None:
    lines = [
        f"{' '.join(map(repr, quad.ravel().tolist()))} {name} {hard:d}\n"
        for quad, name, hard in zip(quads, classes, difficult, strict=True)
    ]
    write_atomically(path, "".join(lines))


def write_results(
    folder: Path,
    classes: Sequence[str],
    images: Sequence[str],
    found: Sequence[tuple[NDArray, NDArray, NDArray]],
) -> None:
    """`found` holds each image's corners, class numbers and scores."""
    for number, name in enumerate(classes):
        lines = [
            f"{image} {score:.8f} {_CORNERS.format(*quad)}\n"
            for image, (quads, kinds, scores) in zip(images, found, strict=True)
            for quad, score in zip(quads[kinds == number].tolist(), scores[kinds == number], strict=True)
        ]
        write_atomically(folder / f"Task1_{name}.txt", "".join(lines))
