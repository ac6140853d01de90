"""A data set on disk: finding its splits, and pairing each image with its labels."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations import ultralytics
from rotbench.annotations.folders import File, walk
from rotbench.annotations.image_sets import find_image_sets
from rotbench.annotations.images import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    SUFFIXES,
    NameIndex,
    labelled_images,
    twin,
)
from rotbench.annotations.reader import no_boxes, read_path, read_splits
from rotbench.annotations.recognise import ReadSettings, read_file
from rotbench.annotations.records import RULES, Annotations, Image, class_key, is_ignore_class
from rotbench.annotations.report import object_notes, option_notes
from rotbench.detector.data.images import ImageFile, check_images, result_names
from rotbench.detector.data.samples import IGNORE, Objects
from rotbench.detector.data.splits import Split, declared_split, hold_out_a_fifth, official_split
from rotbench.detector.storage import digest
from rotbench.errors import InputError
from rotbench.output.progress import Progress
from rotbench.output.wording import counted
from rotbench.scoring.splits import splits_by_place

MAX_CLASSES = 256
_HELD_OUT = ("val", "valid", "validation")


class Labelled(NamedTuple):
    image: ImageFile
    objects: Objects


class _Entry(NamedTuple):
    path: Path
    quads: np.ndarray
    names: np.ndarray
    difficult: np.ndarray
    ignored: np.ndarray
    in_fractions: np.ndarray
    split: str  # where the labels name one


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    train: list[Labelled]
    held_out: list[Labelled]
    held_out_names: list[str]  # as label and result files call the images
    notes: list[str]

    def fingerprint(self) -> str:
        """Return a digest of the content, so that a run can resume after the folder has moved."""
        parts = [
            [
                digest([image.path.stem, image.digest, *(column.tolist() for column in objects)])
                for image, objects in part
            ]
            for part in (self.train, self.held_out)
        ]
        return digest([self.classes, parts])

    def copies(self) -> list[ImageFile]:
        """Return the training images that have exactly the same pixels as a held-out image."""
        held_out = {(image.width, image.pixel_digest) for image, _ in self.held_out}
        return [image for image, _ in self.train if (image.width, image.pixel_digest) in held_out]

    def without(self, images: list[ImageFile]) -> "Dataset":
        unwanted = set(images)
        return replace(self, train=[each for each in self.train if each.image not in unwanted])


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    """Return the first of these subfolders that exists, in any letter case."""
    spellings = (spelling for name in names for spelling in (name, name.capitalize()))
    return next((folder / name for name in spellings if (folder / name).is_dir()), None)


def _image_folder(labels: Path) -> Path:
    """Return the folder that contains the images of a label file or folder, at any depth."""
    folder = labels if labels.is_dir() else labels.parent
    twins = [twin(folder, LABEL_FOLDERS, name) for name in IMAGE_FOLDERS]
    if own := re.fullmatch(r"(train|val|test)label(r?)", folder.absolute().name):  # DroneVehicle's
        twins.append(folder.absolute().with_name(f"{own[1]}img{own[2]}"))
    places = [_child(folder, IMAGE_FOLDERS), *(place for place in twins if place and place.is_dir())]
    beside_labels = folder.absolute().parent if folder.absolute().name in LABEL_FOLDERS else folder
    return next(filter(None, places), beside_labels)


def _file_of(image: Image, files: list[Path], where: Path) -> Path:
    """Choose among image files with the same name.

    The choice is the file beside the labels, or the one in the split that the labels are named after.
    """
    files = [file for file in files if file.stem == image.name] or files
    files = [file for file in files if file.parent == image.source.parent] or files
    files = [file for file in files if file.parent.name in image.source.stem] or files
    if not files:
        raise InputError(f"{image.name!r} of {image.where} has no image in {where}")
    if len(files) > 1:
        raise InputError(f"two images are named {image.name!r}: {files[0]} and {files[1]}")
    return files[0]


def _splits_in(root: Path) -> tuple[Path, Path | None]:
    """Return the training part of a folder that has no YAML, and its validation part if there is one."""
    files = list(root.glob("annotations/*.json"))
    train, val = ([file for file in files if name in file.stem.lower()] for name in ("train", "val"))
    if len(train) == len(val) == 1 and train != val:
        return train[0], val[0]
    top = root / "labels" if (root / "labels" / "train").is_dir() else root
    own = None if _child(top, IMAGE_FOLDERS) else _child(top, ("train",))
    return own or root, _child(top, _HELD_OUT)


def _listed_parts(root: Path) -> list[Path]:
    """Return the folders that hold the images which `ImageSets` lists. HRSC2016 has them in two layouts."""
    if _child(root, IMAGE_FOLDERS):
        return [root]
    if whole := _child(root, ("FullDataSet",)):
        return [whole]
    train, test = _child(root, ("train",)), _child(root, ("test",))
    if train and test and _child(test, LABEL_FOLDERS):
        return [train, test]
    return [_splits_in(root)[0]]


class _Reader:
    """Reads the parts of one data set, and keeps what the report should say of them."""

    def __init__(self, format: str | None, rules: int) -> None:
        self.settings = ReadSettings(format, "dota", rules=rules)
        self.notes: list[str] = []

    def _paired(self, found: Annotations, files: list[Path], where: Path) -> list[_Entry]:
        if not found.files or found.why_empty:
            raise no_boxes(found)
        self.notes += object_notes(found.skipped_objects) + option_notes(found.unused_options)
        images, image_of_box = labelled_images(found)
        index, paths = NameIndex(map(str, files)), []
        for image in images:
            paths.append(_file_of(image, [files[i] for i in index.find(image.name)], where))
        for path, count in Counter(paths).items():
            if count > 1:
                raise InputError(f"{path} is labelled twice in {found.path}")
        unlabelled = sorted(set(files) - set(paths))
        if "yolo-obb" in found.formats and found.path.suffix.lower() != ".txt":
            paths += unlabelled  # in YOLO's layout, such an image has no object
        elif unlabelled and found.path.is_dir() and all(i.name == i.source.stem for i in images):
            name = unlabelled[0].stem + images[0].source.suffix
            raise InputError(f"{unlabelled[0]} has no {name} in {found.path}; an empty one means no object")
        order = np.argsort(image_of_box, kind="stable")
        ends = np.searchsorted(image_of_box[order], np.arange(1, len(paths)))
        names = np.array(list(map(class_key, found.classes)), object)[found.class_index]
        whole = found.corners, names, found.difficult, found.ignored, found.in_fractions
        columns = (np.split(column[order], ends) for column in whole)
        split_of = {image: name for name, members in splits_by_place(found).items() for image in members}
        splits = [split_of.get(image, "") for image in images] + [""] * (len(paths) - len(images))
        return [_Entry(*row) for row in zip(paths, *columns, splits, strict=True)]

    def split(self, data_set: ultralytics.DataSet, name: str) -> list[_Entry]:
        found = read_splits(data_set, [name], self.settings)
        return self._paired(found, data_set.splits[name].images, data_set.path)

    def part(self, path: Path) -> list[_Entry]:
        """Read one split. `path` is its labels, or a folder that holds both the labels and the images."""
        if data_set := ultralytics.find_data_set(path):
            return self.split(data_set, "val" if "val" in data_set.splits else next(iter(data_set.splits)))
        labels = _child(path, LABEL_FOLDERS)
        if not labels and (mirrored := twin(path, ["images"], "labels")) and mirrored.is_dir():
            labels = mirrored
        labels = labels or path
        folder = _image_folder(labels)
        files = [file for file in walk(folder) if file.suffix.lower() in SUFFIXES]
        if not files:
            advice = (
                "unpack the zip" if path.suffix.lower() == ".zip" else "name a folder that holds them too"
            )
            raise InputError(
                f"{path} is not in DOTA's layout or another that is known: there are no images in {folder};"
                f" {advice}"
            )
        found, stems = read_path(labels, self.settings), {file.stem for file in files}
        # A reader passes over what is no label file. If an image needs it, say what is wrong with it.
        for other in found.skipped_files if self.settings.format is None else ():
            if other.suffix.lower() == ".txt" and other.stem in stems and other.is_file():
                read_file(File(other, other.stat().st_size), self.settings, "")
        return self._paired(found, files, folder)

    def _divided(self, entries: list[_Entry], split: Split) -> tuple[list[_Entry], list[_Entry]]:
        self.notes += split.notes
        return [entries[number] for number in split.train], [entries[number] for number in split.held_out]

    def _own_split(self, entries: list[_Entry], lists: dict[str, Path], has_val: bool) -> Split | None:
        """Return the split that the lists in `ImageSets` or the label files give these images."""
        if lists and (split := official_split([entry.path for entry in entries], lists, has_val)):
            return split
        if self.settings.rules == 1:
            return None
        labelled = [not entry.difficult.all() for entry in entries]
        return declared_split([entry.split for entry in entries], labelled, has_val)

    def splits(self, root: Path, val: Path | None) -> tuple[list[_Entry], list[_Entry]]:
        """Return the training images and the held-out images."""
        lists = {}
        if (data_set := ultralytics.find_data_set(root)) and "train" in data_set.splits:
            if not val and data_set.splits.get("val") not in (None, data_set.splits["train"]):
                val = root
            entries = [entry._replace(split="train") for entry in self.split(data_set, "train")]
        else:
            train, own_val = _splits_in(root)
            val = val or own_val
            if self.settings.rules > 1 and not own_val:
                lists = find_image_sets(root)
            entries = [
                entry for part in (_listed_parts(root) if lists else [train]) for entry in self.part(part)
            ]
        held_out: list[_Entry] = []
        if split := self._own_split(entries, lists, bool(val)):
            entries, held_out = self._divided(entries, split)
        if val:
            return entries, self.part(val)
        if held_out:
            return entries, held_out
        if lists:
            self.notes.append("The lists in ImageSets do not divide these images, so a fifth is held out.")
        return self._divided(
            entries, hold_out_a_fifth([entry.path for entry in entries], root, self.settings.rules)
        )


def _classes(entries: list[_Entry], root: Path) -> list[str]:
    seen = {
        name: entry.path
        for entry in entries
        for name, ignored in zip(entry.names, entry.ignored, strict=True)
        if not (ignored and is_ignore_class(name))
    }
    if len(seen) > MAX_CLASSES:
        raise InputError(f"{root} has {len(seen):,} classes, more than the limit of {MAX_CLASSES}")
    for name, path in seen.items():
        if re.search(r'[/\\:*?"<>|]', name) or len(name) > 60 or not name.isprintable():
            raise InputError(f"the class {name[:60]!r} of {path} cannot be part of a Task1 file's name")
    return sorted(seen)


def _labelled(image: ImageFile, entry: _Entry, classes: list[str], for_training: bool) -> Labelled:
    """Convert an entry to pixels and class numbers. Only scoring needs the class of an ignored region."""
    numbers = np.array([classes.index(name) if name in classes else IGNORE for name in entry.names], np.int64)
    if for_training:
        numbers[entry.ignored] = IGNORE
    scale = np.where(entry.in_fractions[:, None, None], (image.width, image.height), 1)
    return Labelled(image, Objects(entry.quads.reshape(-1, 4, 2) * scale, numbers, entry.difficult))


def read_dataset(
    root: Path, val: Path | None, format: str | None, threads: int, progress: Progress, rules: int = RULES
) -> Dataset:
    """Read and check a data set. If it has no split of its own and `val` is None, a fifth is held out.

    `rules` is the version of the rules for reading and splitting that the run folder stores.
    """
    reader = _Reader(format, rules)
    train, held_out = reader.splits(root, val)
    names = result_names([entry.path for entry in held_out])
    entries = train + held_out
    classes = _classes(entries, root)
    if all(entry.difficult.all() for entry in held_out):
        raise InputError(
            f"there is no label to find in the {counted(len(held_out), 'held-out image')}; give another --val"
        )
    images = check_images([entry.path for entry in entries], threads, progress, rules)
    labelled = [
        _labelled(image, entry, classes, for_training=number < len(train))
        for number, (image, entry) in enumerate(zip(images, entries, strict=True))
    ]
    notes = list(dict.fromkeys(reader.notes))
    if regions := sum(int(entry.ignored.sum()) for entry in train):
        notes.append(f"Training ignores {counted(regions, 'region')}, as the labels say.")
    return Dataset(classes, labelled[: len(train)], labelled[len(train) :], names, notes)
