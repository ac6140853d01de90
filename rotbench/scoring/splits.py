"""Choose the split of a data set that the results belong to."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from rotbench.annotations.image_sets import find_image_sets, listed_names
from rotbench.annotations.images import NameIndex, without_suffix
from rotbench.annotations.records import Annotations, Image
from rotbench.errors import InputError
from rotbench.output.wording import some_of
from rotbench.scoring.pairing import ImageFinder

Splits = dict[str, list[Image]]

_SPLIT_NAME = re.compile(r"(?<![a-z])(trainval|train|val|test)(id|idation|ing|labelr?)?(?![a-z])")
_PREFERRED = ("val", "test", "train", "trainval")


def _split_in(name: str) -> str:
    match = _SPLIT_NAME.search(name.lower())
    return match[1] if match else ""


def splits_by_place(labels: Annotations) -> Splits:
    """Group the images by the split that their record, their folder or their file's name gives."""

    @cache
    def of_folder(folder: Path) -> str:
        inside = folder.relative_to(labels.path).parts if folder.is_relative_to(labels.path) else ()
        return next(filter(None, map(_split_in, inside)), "")

    splits: Splits = defaultdict(list)
    for image in labels.images:
        name = _split_in(image.split) or of_folder(image.source.parent)
        # A file of many images may be named after its split, as COCO's instances_val2017.json is.
        if not name and image.name != image.source.stem and image.source != labels.path:
            name = _split_in(image.source.stem)
        if not name:
            return {}
        splits[name].append(image)
    return splits


def splits_of(labels: Annotations) -> Splits:
    """Return the labels' images by split, or nothing if the labels are not divided."""
    if len(splits := splits_by_place(labels)) > 1:
        return splits
    lists = find_image_sets(labels.path) if labels.path.is_dir() else {}
    index = NameIndex(image.name for image in labels.images if lists)
    for name, path in lists.items():
        if numbers := {number for listed in listed_names(path) for number in index.find(listed)}:
            splits[name] = [labels.images[number] for number in sorted(numbers)]
    return splits


def _images_held(images: list[Image], results: Annotations) -> tuple[int, set[tuple[str, Path]]]:
    """Return how many of the results' images are missing from `images`, and the ones that are found."""
    finder = ImageFinder(images, results)
    matches = [finder.find(image)[0] for image in {image.name: image for image in results.images}.values()]
    held = {(without_suffix(images[i].name), images[i].source) for numbers in matches for i in numbers}
    return matches.count([]), held


def choose_split(splits: Splits, results: Annotations, given: str | None, where: Path) -> tuple[str, bool]:
    """Return the split that holds the most of the results' images, and whether it holds them all."""
    if given is not None:
        if (name := _split_in(given)) not in splits:
            has = f"its splits are {some_of(list(splits))}" if splits else "it is not divided into splits"
            raise InputError(f"{where} has no split {given[:40]!r}; {has}")
        return name, True
    held = {name: _images_held(splits[name], results) for name in _PREFERRED if name in splits}
    complete = [name for name, (missing, _) in held.items() if not missing]
    if not complete:
        return min(held, key=lambda name: held[name][0]), False
    # Splits may share their label files, as val and trainval do. Otherwise equal names are different images.
    if any(held[name][1] != held[complete[0]][1] for name in complete):
        raise InputError(
            f"the splits {' and '.join(complete)} of {where} each have images with the names of the results;"
            f" give {' or '.join(f'--split {name}' for name in complete)}"
        )
    return complete[0], True
