"""Match the names of annotated images, and find their files and sizes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from rotbench.annotations.folders import reading
from rotbench.annotations.records import Annotations, Image, Indices, Size
from rotbench.errors import InputError, describe_exception

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
# Data sets keep labels and images in folders of these names, side by side. Earlier names are preferred.
LABEL_FOLDERS = ("labelTxt", "labelTxt-v1.0", "annfiles", "labels", "labelXml", "Annotations", "annotations")
IMAGE_FOLDERS = ("images", "JPEGImages", "AllImages")
_SUFFIX = re.compile(r"\.(png|jpe?g|tiff?|bmp|webp|txt)$", re.IGNORECASE)
# ICDAR's labels start with gt_, Label Studio puts a hash before an upload, and Ultralytics drops zeros.
_PREFIX = re.compile(r"^(gt_|[0-9a-f]{8}-|0+(?=\d+$))")
_EXIF_ORIENTATION = 274


def without_suffix(name: str) -> str:
    return _SUFFIX.sub("", name)


def _parts(name: str) -> list[str]:
    """Split a path into its lower-case file name, without the suffix, and its folders from inner to outer."""
    return re.split(r"[/\\]", _SUFFIX.sub("", name.casefold()))[::-1]


def _bare(stem: str) -> str:
    return _PREFIX.sub("", unquote(stem))


class NameIndex:
    """Finds an image by a name that may differ in letter case, suffix and folders."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        self._by_bare: dict[str, list[int]] = defaultdict(list)
        self._parts = []
        for number, name in enumerate(names):
            self._parts.append(parts := _parts(name))
            self._exact[name].append(number)
            self._by_stem[parts[0]].append(number)
            self._by_bare[_bare(parts[0])].append(number)

    def find(self, name: str) -> list[int]:
        """Return the indices of the names that match `name` best."""
        if name in self._exact:
            return self._exact[name]
        parts = _parts(name)
        matches = self._by_stem.get(parts[0]) or self._by_bare.get(_bare(parts[0]), [])
        for depth, folder in enumerate(parts[1:], 1):
            if len(matches) < 2 or not (
                closer := [i for i in matches if self._parts[i][depth : depth + 1] == [folder]]
            ):
                break
            matches = closer
        return matches


def labelled_images(annotations: Annotations) -> tuple[list[Image], Indices]:
    """Return the distinct images and each box's image. An image that is labelled twice is an error."""
    has_boxes = np.bincount(annotations.image_index, minlength=len(annotations.images)) > 0
    numbers: dict[str, int] = {}
    first: dict[str, Image] = {}
    for image, has_box in zip(annotations.images, has_boxes, strict=True):
        numbers.setdefault(name := without_suffix(image.name), len(numbers))
        # DIOR-R comes with its upright boxes in files of the same names, and Task1 has a file for each class.
        may_repeat = "task1" in annotations.formats or (not has_box and image.source.suffix.lower() == ".xml")
        if not may_repeat and (other := first.setdefault(name, image)) is not image:
            raise InputError(f"image {name!r} has two label files: {other.source} and {image.source}")
    index = np.array([numbers[without_suffix(image.name)] for image in annotations.images], np.intp)
    return [annotations.images[i] for i in np.unique(index, return_index=True)[1]], index[
        annotations.image_index
    ]


def twin(folder: Path, names: Iterable[str], other: str) -> Path | None:
    """Return `folder` with its last component that is in `names` replaced by `other`."""
    parts = Path(os.path.normpath(folder.absolute())).parts
    at = max((i for i, part in enumerate(parts) if part in names), default=None)
    return None if at is None else Path(*parts[:at], other, *parts[at + 1 :])


class ImagesBeside:
    """Finds the images in a folder of label files, or in the matching folder of images."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, Path]] = {}

    def of(self, folder: Path) -> dict[str, Path]:
        """Return the image files that belong to a label folder, by their stems."""
        if folder not in self._folders:
            places = [folder, *(twin(folder, LABEL_FOLDERS, name) for name in IMAGE_FOLDERS)]
            with reading(folder):
                files = [
                    file for place in places if place and place.is_dir() for file in sorted(place.iterdir())
                ]
            self._folders[folder] = {
                file.stem: file for file in files if file.suffix.lower() in SUFFIXES and file.name[0] != "."
            }
        return self._folders[folder]

    def size(self, image: Image) -> Size | None:
        if image.size:
            return image.size
        folder, stem = image.source.parent, image.name.rpartition("/")[2]
        file = self.of(folder).get(stem)
        if not file and folder.absolute().name == "labels":  # where Ultralytics' predict saves its pictures
            file = self.of(folder.absolute().parent).get(stem)
        return image_size(file) if file else None


def image_size(path: Path) -> Size:
    """Return the size of the image as it is displayed, after any EXIF rotation."""
    from PIL import Image as Pillow

    Pillow.MAX_IMAGE_PIXELS = None  # DOTA 2's largest images exceed it, and only the header is read
    try:
        with Pillow.open(path) as image:
            on_its_side = "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
            return (image.height, image.width) if on_its_side else image.size
    except Exception as error:  # each of Pillow's decoders has its own errors
        raise InputError(f"cannot read the image {path}: {describe_exception(error)}") from error
