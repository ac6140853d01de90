"""The records that the readers return: a `Part` for each file, and `Annotations` for all files together."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotbench.annotations import shapes
from rotbench.errors import InputError

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]
Size = tuple[float, float]  # width and height

# Far above any pixel or map coordinate, and low enough that areas cannot overflow in float32.
MAX_VALUE = 1e12
UNNAMED = "object"  # the class where a file gives none
NO_ROTATED_BOX = "object with no rotated box"  # a key of `skipped_objects`, for those kept as ignored regions
# The version of the rules by which files are read. Run folders and baselines store it, so that they get the
# same boxes from the same files in every later release. Version 1 is that of releases 0.1.0 and 0.2.0.
RULES = 2
_IGNORE_CLASS = re.compile(r"###|dontcare|donotcare|ignored?(region|area)?s?")


class NotLabels(InputError):
    """The file holds no annotations. In a folder it is skipped, and named directly it is an error."""


class ReadSettings(NamedTuple):
    """The options that control how files are read."""

    format: str | None = None
    prefer: str = "icdar2015"  # the format to choose if several give the same boxes
    rules: int = RULES
    upright_regions: bool = True  # read objects that have no rotated box as ignored regions


class Image(NamedTuple):
    """An annotated image. Only its name and the file that mentions it are always known."""

    name: str
    source: Path  # the file that names it
    size: Size | None = None
    id: int | None = None  # COCO's number for it
    line: int | None = None
    split: str = ""  # such as "val", where the file assigns one

    @property
    def where(self) -> str:
        return f"{self.source}:{self.line}" if self.line else str(self.source)


class TextColumn(NamedTuple):
    """A column of text, with each distinct text stored once."""

    distinct: list[str]  # in the order of their first rows
    of_row: Indices

    @classmethod
    def of(cls, column: Sequence[Hashable]) -> "TextColumn":
        numbers = {value: i for i, value in enumerate(dict.fromkeys(column))}
        return cls(
            list(map(str, numbers)), np.fromiter(map(numbers.__getitem__, column), np.intp, len(column))
        )

    def first_rows(self) -> Indices:
        """Return the first row at which each distinct text occurs."""
        return np.searchsorted(np.maximum.accumulate(self.of_row), np.arange(len(self.distinct)))

    def where(self, wanted: Callable[[str], bool]) -> Flags:
        """Return, for each row, whether its text satisfies `wanted`."""
        return np.array([wanted(text) for text in self.distinct], bool)[self.of_row]


@dataclass
class Part:
    """The boxes of one file, or of several that were read together. Each format sets the fields it has."""

    path: Path
    shapes: Floats  # (N, 5) boxes or (N, 8) corners; among corners, a box is padded with NaN
    classes: TextColumn | str = UNNAMED
    difficult: Flags | None = None
    scores: Floats | None = None
    images: list[Image] | None = None  # None means one image that has the file's name
    image_of_box: Indices | None = None
    lines: Sequence[int] | None = None
    polygons: dict[int, Floats] = field(default_factory=dict)  # polygons of over four points, by row
    categories: dict[int, str] = field(default_factory=dict)  # the names of the class numbers
    in_fractions: bool = False  # the corners are fractions of the image's width and height
    needs_unit: bool = False  # nothing in the file says whether its angles are radians
    unit_question: str = ""  # the error to raise if --format gives no unit, where radians cannot be assumed
    first_class: int | None = 0  # the number that the writer gives its first class; None if unknown
    upright: "Part | None" = None  # the bounds of the objects that have no rotated box, in the same images
    ignored: Flags | None = None
    skipped: Counter[str] = field(default_factory=Counter)  # counts of the skipped objects, by kind
    format: str = ""
    files: int = 1

    def __len__(self) -> int:
        return len(self.shapes)

    def where(self, row: int) -> str:
        return f"{self.path}, box {row + 1}" if self.lines is None else f"{self.path}:{self.lines[row]}"


class Collector:
    """Builds a `Part` one object at a time, for the XML and JSON formats."""

    def __init__(self, path: Path, settings: ReadSettings) -> None:
        self.path, self.settings = path, settings
        self._upright: Collector | None = None
        self.images: list[Image] = []
        self.skipped: Counter[str] = Counter()
        self._numbers, self._scores = array("d"), array("d")
        self._images: list[int] = []
        self._classes: list[Hashable] = []
        self._difficult: list[bool] = []
        self._ignored: list[int] = []  # row numbers
        self._boxes: list[bool] = []
        self._polygons: dict[int, Floats] = {}

    def __len__(self) -> int:
        return len(self._classes)

    def image(self, name: str, width: Any = None, height: Any = None, id: int | None = None) -> int:
        """Add an image and return its index. A missing or invalid size is treated as unknown."""
        try:
            size = float(width), float(height)
        except (TypeError, ValueError):
            size = 0, 0
        known = all(0 < side <= MAX_VALUE for side in size)
        self.images.append(Image(name, self.path, size if known else None, id))
        return len(self.images) - 1

    def add(
        self, image: int, name: Hashable, numbers: list[float], difficult: Any = False, score: Any = None
    ) -> None:
        """Add an object. `numbers` are cx, cy, w, h and radians, or the x and y of three or more points."""
        count = len(numbers)
        if count != 8:
            numbers = [*numbers, 0, 0, 0] if count == 5 else self._four_points(numbers)
        self._numbers.fromlist(numbers)
        self._scores.append(math.nan if score is None else score)
        self._boxes.append(count == 5)
        self._images.append(image)
        self._difficult.append(bool(difficult) and is_set(difficult))
        self._classes.append(name)

    def add_ignored(self, image: int, name: Hashable, numbers: list[float]) -> None:
        """Add a region that counts as neither an object nor background."""
        self._ignored.append(len(self))
        self.add(image, name, numbers, difficult=True)

    def add_upright(
        self, kind: str, image: int, name: Hashable, bounds: Callable[[], Sequence[float]]
    ) -> None:
        """Count an object that has no rotated box. `bounds` returns its left, top, right and bottom."""
        self.skipped[kind] += 1
        if self.settings.upright_regions and self.settings.rules > 1:
            if self._upright is None:
                self._upright = Collector(self.path, self.settings)
            self._upright.add_ignored(image, name, shapes.upright_corners(*bounds()))
            self._upright.skipped[kind] += 1

    def _four_points(self, numbers: list[float]) -> list[float]:
        if len(numbers) % 2 or not numbers:
            raise ValueError(f"{len(numbers)} numbers are not a list of points")
        if len(numbers) > 10 or (len(numbers) == 10 and numbers[:2] != numbers[8:]):
            self._polygons[len(self)] = points = np.frombuffer(array("d", numbers)).reshape(-1, 2)
            check_range(points, lambda _: f"{self.path}, box {len(self) + 1}")
        return [*numbers[:8], *numbers[-2:] * 3][:8]

    def part(self) -> Part:
        values, scores = np.frombuffer(self._numbers).reshape(-1, 8), np.frombuffer(self._scores)
        part = Part(self.path, values, TextColumn.of(self._classes), np.array(self._difficult, bool), scores)
        part.images, part.image_of_box = self.images, np.array(self._images, np.intp)
        part.polygons, part.skipped = self._polygons, self.skipped
        part.ignored = np.zeros(len(self), bool)
        part.ignored[self._ignored] = True
        check_range(values, part.where)
        is_box = np.array(self._boxes, bool)
        values[is_box, 5:] = np.nan
        # An ignored region may be a plain bbox among polygons, and must not decide their unit.
        part.in_fractions = shapes.are_fractions(values[~(is_box & part.ignored)])
        part.upright = None if self._upright is None else self._upright.part()
        if part.in_fractions and part.polygons:
            raise InputError(
                f"{self.path} has polygons of over four points as fractions of the image; write pixels"
            )
        return part


@dataclass(frozen=True, eq=False)
class Annotations:
    """The boxes that were read, in the same form for every format. Each array has one row per box.

    Attributes:
        path: The path that was read.
        shapes: (N, 8) rows as written: four corners, or a box padded with NaN. `boxes` and `corners` are
            easier to use.
        image_index: (N,) indices into `images`.
        class_index: (N,) indices into `classes`.
        difficult: (N,) flags of the objects that a detector need not find. They include every ignored region.
        ignored: (N,) flags of the regions that are neither an object nor background, such as COCO's crowds.
        scores: (N,) detection scores, with NaN where a box has none.
        in_fractions: (N,) flags of the rows that are fractions of the image. After `read_boxes` none is set.
        images: The images, including those with no box. Each has a `name`, the `source` file that mentions it
            and, if that file gives it, a `size`. An image that several files mention is listed once for each.
        classes: The class names. A box with no class in its file has the class "object".
        categories: The names of the class numbers, if the files give them.
        first_class: The number that the files give their first class, or None if that is unknown.
        formats: The number of boxes that were read in each format.
        files: The number of files that were read, including empty ones.
        skipped_objects: The number of objects without a rotated box, by kind.
        skipped_files: The files that hold no annotations.
        unused_options: The options that had no effect, each with the reason.
        why_empty: What the files held instead, if they held no rotated box.
    """

    path: Path
    shapes: Floats
    image_index: Indices
    class_index: Indices
    difficult: Flags
    ignored: Flags
    scores: Floats
    in_fractions: Flags
    images: list[Image]
    classes: list[str]
    categories: dict[int, str]
    first_class: int | None
    formats: dict[str, int]
    files: int
    skipped_objects: dict[str, int]
    skipped_files: tuple[Path, ...]
    unused_options: dict[str, str]
    why_empty: str

    def in_images(self, keep: Flags) -> "Annotations":
        """Return the boxes of the images for which `keep` is true, with those images and their classes."""
        rows = keep[self.image_index]
        used, class_index = np.unique(self.class_index[rows], return_inverse=True)
        return replace(
            self,
            shapes=self.shapes[rows],
            image_index=(np.cumsum(keep) - 1)[self.image_index[rows]],
            class_index=class_index,
            difficult=self.difficult[rows],
            ignored=self.ignored[rows],
            scores=self.scores[rows],
            in_fractions=self.in_fractions[rows],
            images=list(compress(self.images, keep)),
            classes=[self.classes[i] for i in used],
        )

    @cached_property
    def boxes(self) -> Floats:
        """The boxes as a float64 array of shape (N, 5): cx, cy, w and h in pixels, and theta in radians."""
        return shapes.as_boxes(self.shapes)

    @cached_property
    def corners(self) -> Floats:
        """The corners as a float64 array of shape (N, 8): x1, y1, …, x4, y4 in pixels."""
        return shapes.as_corners(self.shapes)


def counted_from(classes: list[str], first: int) -> list[str]:
    """Renumber the classes that are numbers, so that `first` becomes 0."""
    return [str(int(name) - first) if first and is_class_number(name) else name for name in classes]


def is_class_number(name: str) -> bool:
    return name.isdecimal() and len(name) < 19


def is_set(flag: object) -> bool:
    """Interpret a flag, which tools write as a boolean, a number or text."""
    return str(flag).strip().casefold() not in ("", "0", "0.0", "false", "no", "none")


def class_key(name: str) -> str:
    """Normalise a class name, whose letter case and separators may differ between files."""
    return re.sub(r"[\s_]+", "-", name.strip().casefold())


def is_ignore_class(name: str) -> bool:
    """Return whether a class, such as DontCare, marks regions to ignore and not a kind of object."""
    return bool(_IGNORE_CLASS.fullmatch(re.sub(r"[-\s_'’]", "", name.casefold())))


def check_range(
    values: Floats,
    where: Callable[[int], str],
    low: float = -MAX_VALUE,
    high: float = MAX_VALUE,
    advice: str = "",
) -> None:
    """Refuse the first row that holds NaN or a value out of range. `where` names a row for the message."""
    inside = (values >= low) & (values <= high)
    if not inside.all():
        first = np.unravel_index(inside.argmin(), inside.shape)
        raise InputError(
            f"{where(int(first[0]))}: {values[first]:g} is not a number from {low:g} to {high:g}{advice}"
        )
