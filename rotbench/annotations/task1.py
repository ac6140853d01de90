"""Read and write DOTA's Task 1 results, which have one file per class and one line per detection."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from numpy.typing import NDArray

from rotbench.annotations.lines import LineFile, RowLayout, is_whole, number
from rotbench.annotations.records import Part
from rotbench.annotations.shapes import are_fractions
from rotbench.annotations.text_formats import in_fractions, with_images
from rotbench.output.files import write_atomically

TASK1_NAME = re.compile(r"task1[_ -]", re.IGNORECASE)
_RESULT = RowLayout("image score x1 y1 … x4 y4", range(10, sys.maxsize), slice(-9, None), [slice(-9)])
_CORNERS = " ".join(["{:.2f}"] * 8)


def class_of(path: Path) -> str:
    """Return the class in a file name such as Task1_ship.txt or ship.txt."""
    return TASK1_NAME.split(path.stem, maxsplit=1)[-1]


def fits_task1(file: LineFile) -> bool:
    def numbered(row: list[str]) -> bool:
        """Recognise a line whose image name is a number.

        Only its score and its pixel coordinates distinguish such a line from a label.
        """
        return is_whole(row[0]) and 0 <= number(row[1]) <= 1 and not in_fractions(row[2:])

    return bool(TASK1_NAME.match(file.path.name)) or file.mostly("t+n{9}") or file.mostly("n{10}", numbered)


def read_task1(file: LineFile) -> Part:
    parsed = file.parse(_RESULT)
    part = Part(file.path, parsed.values[:, 1:], class_of(file.path), None, parsed.values[:, 0])
    part.lines, part.in_fractions = parsed.lines, are_fractions(part.shapes)
    return with_images(part, parsed.texts[0])


def write_labels(path: Path, quads: NDArray, classes: Iterable[str], difficult: NDArray) -> None:
    """Write one image's labels in DOTA's format."""
    lines = [
        f"{' '.join(map(repr, quad.ravel().tolist()))} {name} {hard:d}\n"
        for quad, name, hard in zip(quads, classes, difficult, strict=True)
    ]
    write_atomically(path, "".join(lines))


def write_results(
    folder: Path,
    classes: Sequence[str],
    images: Sequence[str],
    detections: Sequence[tuple[NDArray, NDArray, NDArray]],
) -> None:
    """Write one Task1 file per class. `detections` has each image's corners, class numbers and scores."""
    for kind, name in enumerate(classes):
        lines = [
            f"{image} {score:.8f} {_CORNERS.format(*quad)}\n"
            for image, (quads, kinds, scores) in zip(images, detections, strict=True)
            for quad, score in zip(quads[kinds == kind].tolist(), scores[kinds == kind], strict=True)
        ]
        write_atomically(folder / f"Task1_{name}.txt", "".join(lines))
