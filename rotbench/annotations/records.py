"""What the readers return, and the checks that every format shares."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rotbench.errors import InputError

Floats = NDArray[np.float64]

# Far above any pixel or map coordinate, and low enough that areas cannot overflow in float32.
MAX_VALUE = 1e12


class NotLabels(InputError):
    """Another kind of file, such as a README: skipped in a folder, and an error when named alone."""


@dataclass
class Part:
    """One file's boxes."""

    format: str
    values: Floats  # (N, 5) boxes in radians, or (N, 8) corners
    difficult: int = 0
    unreadable: int = 0
    skipped_bndbox: int = 0
    normalised: bool = False  # corners as fractions of the image


@dataclass(frozen=True, eq=False)
class Annotations:
    path: Path
    boxes: Floats  # (N, 5): cx, cy, w, h, theta in radians
    formats: dict[str, int]  # boxes read in each format
    files: int  # label files, the empty ones too
    difficult: int
    unreadable: int  # ICDAR's ###
    degenerate: int
    skipped_bndbox: int
    skipped_files: tuple[Path, ...]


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
