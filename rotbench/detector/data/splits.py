"""Choosing the held-out images of a data set that has no validation folder."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rotbench.annotations.image_sets import listed_names
from rotbench.annotations.images import NameIndex
from rotbench.errors import InputError
from rotbench.output.wording import counted

# Roboflow names each augmented copy NAME_jpg.rf.HASH. Exporting it again turns the dots into hyphens.
_ROBOFLOW_SUFFIX = re.compile(r"\.rf\.|[-_]rf[-_][0-9a-f]{32}", re.IGNORECASE)
_FORMER_EXTENSION = re.compile(r"[-_.](png|jpe?g|tiff?|bmp|webp)$", re.IGNORECASE)


class Split(NamedTuple):
    """The indices of the training and held-out images, and a note for the report."""

    train: list[int]
    held_out: list[int]
    notes: list[str]


def _origin(image: Path, rules: int) -> str:
    """Return the name of the image that this one was cut or augmented from."""
    name = image.stem
    if rules > 1:
        name = _FORMER_EXTENSION.sub("", _ROBOFLOW_SUFFIX.split(name)[0])
    return name.partition("__")[0]  # DOTA's tools name a tile P0001__1__0___0


def hold_out_a_fifth(images: Sequence[Path], root: Path, rules: int) -> Split:
    """Hold out a fifth of the original images, each with all of its tiles and augmented copies."""
    origins = [_origin(image, rules) for image in images]
    shuffled = sorted(set(origins), key=lambda name: (zlib.crc32(name.encode()), name))
    if len(shuffled) < 2:
        raise InputError(f"{root} has only one original image, so none can be held out; give --val")
    held_out = set(shuffled[::5])
    return Split(
        [number for number, origin in enumerate(origins) if origin not in held_out],
        [number for number, origin in enumerate(origins) if origin in held_out],
        [],
    )


def declared_split(names: Sequence[str], labelled: Sequence[bool], has_val: bool) -> Split | None:
    """Split the images by the names of their splits, or return None unless those divide all of the images.

    The images of `val` are held out, or else those of `test`, if any is `labelled`. If the caller has other
    validation data (`has_val`), none is held out. The images of `test` are never trained on.
    """
    if "" in names or not {"train", "trainval"} & set(names) or not {"val", "test"} & set(names):
        return None
    with_labels = {name for name, has_labels in zip(names, labelled, strict=True) if has_labels}
    chosen = None if has_val else next((name for name in ("val", "test") if name in with_labels), None)
    train = [number for number, name in enumerate(names) if name not in (chosen, "test")]
    held_out = [number for number, name in enumerate(names) if name == chosen]
    if chosen:
        return Split(train, held_out, [f"The images that the labels assign to {chosen} are held out."])
    return Split(train, [], ["The test images are not trained on."] if "test" in names else [])


def official_split(images: Sequence[Path], lists: dict[str, Path], has_val: bool) -> Split | None:
    """Split the images as the lists say, or return None if the lists do not divide these images.

    The `test` list is held out, or `val` if there are no labelled test images. If the caller has other
    validation data (`has_val`), the `test` list is only kept out of training, and may be absent.
    """
    index = NameIndex(map(str, images))
    matches = {split: [index.find(name) for name in listed_names(path)] for split, path in lists.items()}
    members = {split: {number for numbers in rows for number in numbers} for split, rows in matches.items()}
    choices = ("test",) if has_val else ("test", "val")
    held_out_list = next((split for split in choices if members.get(split)), None)
    if not (held_out_list or has_val):
        return None
    held_out = members[held_out_list] if held_out_list else set()
    train_lists = [split for split in lists if split != held_out_list and members[split] - held_out]
    listed_train = set().union(*(members[split] for split in train_lists))
    if "trainval" not in train_lists and "train" not in train_lists:
        listed_train = set(range(len(images)))
    train = listed_train - held_out
    if not train or len(train) == len(images):
        return None

    folder = next(iter(lists.values())).parent
    note = f"The split is the one in {folder.parent.name}/{folder.name}."
    if held_out_list and not has_val:
        note += f" The images of {lists[held_out_list].name} are held out."
    notes = [note]
    if unlisted := len(images) - len(train) - len(held_out):
        notes.append(f"Left out: {counted(unlisted, 'image')} that none of its lists names.")
    if held_out_list and not has_val and (absent := matches[held_out_list].count([])):
        notes.append(f"Not found in the data: {counted(absent, 'image')} of {lists[held_out_list].name}.")
    return Split(sorted(train), sorted(held_out), notes)
