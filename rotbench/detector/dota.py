"""Reading and checking a folder in DOTA's layout."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations.lines import LineFile
from rotbench.annotations.task1 import read_labels
from rotbench.detector.images import ImageFile, check_images, find_images
from rotbench.detector.samples import Objects
from rotbench.detector.storage import digest
from rotbench.errors import InputError
from rotbench.output.progress import Progress
from rotbench.output.wording import counted

MAX_CLASSES = 256
_LABEL_FOLDERS = ("labelTxt", "labelTxt-v1.0", "annfiles")


class Labelled(NamedTuple):
    image: ImageFile
    objects: Objects


class _Entry(NamedTuple):
    path: Path
    quads: np.ndarray
    names: np.ndarray
    difficult: np.ndarray


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    train: list[Labelled]
    held_out: list[Labelled]

    def fingerprint(self) -> str:
        """Of the content, so that a run still resumes when the folder has moved."""
        parts = [
            [
                digest([image.path.stem, image.digest, *(column.tolist() for column in objects)])
                for image, objects in part
            ]
            for part in (self.train, self.held_out)
        ]
        return digest([self.classes, parts])


def _read_part(folder: Path) -> list[_Entry]:
    """Pairs each image with its labels."""
    label_folder = next((folder / name for name in _LABEL_FOLDERS if (folder / name).is_dir()), None)
    if not label_folder or not (folder / "images").is_dir():
        raise InputError(f"{folder} is not in DOTA's layout: expected the folders images and labelTxt in it")
    images = find_images(folder / "images")
    skipped: list[Path] = []
    try:
        labels, numbers = read_labels(label_folder, skipped)
    finally:
        for path in skipped:  # scoring passes over what does not look like labels; this says what is wrong
            if path.suffix.lower() == ".txt" and path.stem in images:
                LineFile(path)
    for name in sorted(images.keys() - numbers.keys()):
        raise InputError(f"{images[name]} has no {name}.txt in {label_folder}; an empty one means no object")
    for name in sorted(numbers.keys() - images.keys()):
        raise InputError(f"{name}.txt in {label_folder} has no image in {folder / 'images'}")
    ends = np.searchsorted(np.asarray(labels.images), np.arange(1, len(numbers)))
    columns = (
        np.split(np.asarray(column), ends) for column in (labels.boxes, labels.classes, labels.difficult)
    )
    return [_Entry(images[name], *row) for name, *row in zip(numbers, *columns, strict=True)]


def _split(root: Path, val: Path | None) -> tuple[list[_Entry], list[_Entry]]:
    train = root if (root / "images").is_dir() or not (root / "train").is_dir() else root / "train"
    entries = _read_part(train)
    if val or (root / "val").is_dir():
        return entries, _read_part(val or root / "val")
    # Tiles that DOTA's tools cut are named P0001__1__0___0. They overlap, so they must stay together.
    origin = [entry.path.stem.partition("__")[0] for entry in entries]
    shuffled = sorted(set(origin), key=lambda name: (zlib.crc32(name.encode()), name))
    if len(shuffled) < 2:
        raise InputError(f"{train} has one image, so none can be held out; give --val")
    held = set(shuffled[::5])
    return (
        [entry for entry, name in zip(entries, origin, strict=True) if name not in held],
        [entry for entry, name in zip(entries, origin, strict=True) if name in held],
    )


def _classes(entries: list[_Entry], root: Path) -> list[str]:
    seen = {name: entry.path for entry in entries for name in entry.names}
    if len(seen) > MAX_CLASSES:
        raise InputError(f"{root} has {len(seen):,} classes, more than the limit of {MAX_CLASSES}")
    for name, path in seen.items():
        if re.search(r'[/\\:*?"<>|]', name) or len(name) > 60 or not name.isprintable():
            raise InputError(f"the class {name[:60]!r} of {path} cannot be part of a Task1 file's name")
    return sorted(seen)


def read_dataset(root: Path, val: Path | None, threads: int, progress: Progress) -> Dataset:
    """`root` holds train and val, or itself images and labelTxt. With no val, a fifth is held out."""
    train, held_out = _split(root, val)
    entries = train + held_out
    classes = _classes(entries, root)
    if all(entry.difficult.all() for entry in held_out):
        raise InputError(
            f"there is no label to find in the {counted(len(held_out), 'held-out image')}; give another --val"
        )
    labelled = []
    images = check_images([entry.path for entry in entries], threads, progress)
    for image, entry in zip(images, entries, strict=True):
        numbers = np.array([classes.index(name) for name in entry.names], np.int64)
        labelled.append(Labelled(image, Objects(entry.quads.reshape(-1, 4, 2), numbers, entry.difficult)))
    return Dataset(classes, labelled[: len(train)], labelled[len(train) :])
