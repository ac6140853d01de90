"""Summarise the sizes, aspect ratios and angles of a set of boxes."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rotbench.annotations.records import NO_ROTATED_BOX, RULES, Annotations, Floats, TextColumn
from rotbench.annotations.shapes import is_degenerate
from rotbench.annotations.xml_formats import UPRIGHT
from rotbench.output.tables import Table
from rotbench.output.wording import counted, some_of

PERCENTILES = (1, 10, 50, 90, 99)
NEAR_SQUARE_ASPECT = 1.1
NEAR_BOUNDARY_DEGREES = 2


@dataclass(frozen=True)
class Profile:
    """Statistics of a set of boxes.

    The percentiles and shares exclude degenerate boxes, which have no aspect ratio. If all boxes are
    degenerate, the percentiles are empty and the shares are None.

    Attributes:
        path: The path that was read.
        boxes_read: The number of boxes, including difficult, ignored and degenerate ones.
        formats: The number of boxes that were read in each format.
        files: The number of files that were read.
        difficult: The number of difficult objects, without the ignored regions.
        ignored: The number of ignored regions.
        unreadable: The number of ignored regions that are marked with `###`.
        degenerate: The number of boxes whose short side is at most 1e-6 times their long side.
        skipped_bndbox: The number of skipped Pascal VOC objects that have only an upright box.
        skipped_objects: The number of all skipped objects, by kind.
        skipped_files: The files that hold no annotations.
        unused_options: The options that had no effect, each with the reason.
        short_side: Percentiles of the short side in pixels, under the keys "p1", "p10", "p50", "p90" and
            "p99".
        long_side: The same percentiles of the long side.
        aspect: The same percentiles of the long side divided by the short side.
        near_square: The share of boxes whose aspect ratio is below 1.1.
        near_boundary: The share of boxes that lie within 2° of an axis, where angle conventions wrap around.
    """

    path: str
    boxes_read: int
    formats: dict[str, int]
    files: int
    difficult: int
    ignored: int
    unreadable: int
    degenerate: int
    skipped_bndbox: int
    skipped_objects: dict[str, int]
    skipped_files: list[str]
    unused_options: dict[str, str]
    short_side: dict[str, float]
    long_side: dict[str, float]
    aspect: dict[str, float]
    near_square: float | None
    near_boundary: float | None


def _percentiles(values: Floats) -> dict[str, float]:
    if not len(values):
        return {}
    return {
        f"p{p}": float(value)
        for p, value in zip(PERCENTILES, np.percentile(values, PERCENTILES), strict=True)
    }


def _count_unreadable(annotations: Annotations) -> int:
    # ICDAR's boxes all have the class "text", and only ### makes one of them an ignored region.
    classes = ("###", "text") if "icdar2015" in annotations.formats else ("###",)
    marked = TextColumn(annotations.classes, annotations.class_index).where(classes.__contains__)
    return int((annotations.ignored & marked).sum())


def profile(annotations: Annotations) -> Profile:
    """Compute statistics of the boxes' sizes, aspect ratios and angles.

    Args:
        annotations: The result of `read_boxes`.

    Returns:
        The statistics that `--boxes` prints at the top of a report.

    Examples:
        >>> from pathlib import Path
        >>> from rotbench.annotations import read_boxes
        >>> _ = Path("P0001.txt").write_text("10 20 50 20 50 30 10 30 ship 0")
        >>> profile(read_boxes(Path("P0001.txt"))).aspect["p50"]
        4.0
    """
    boxes = annotations.boxes[~is_degenerate(annotations.boxes)]
    short, long = boxes[:, 2:4].min(axis=1), boxes[:, 2:4].max(axis=1)
    off_axis = np.abs((np.degrees(boxes[:, 4]) + 45) % 90 - 45)
    return Profile(
        path=str(annotations.path),
        boxes_read=len(annotations.boxes),
        formats=annotations.formats,
        files=annotations.files,
        difficult=int((annotations.difficult & ~annotations.ignored).sum()),
        ignored=int(annotations.ignored.sum()),
        unreadable=_count_unreadable(annotations),
        degenerate=len(annotations.boxes) - len(boxes),
        skipped_bndbox=annotations.skipped_objects.get(UPRIGHT, 0),
        skipped_objects=annotations.skipped_objects,
        unused_options=annotations.unused_options,
        skipped_files=[str(file.relative_to(annotations.path)) for file in annotations.skipped_files],
        short_side=_percentiles(short),
        long_side=_percentiles(long),
        aspect=_percentiles(long / short),
        near_square=float(np.mean(long < NEAR_SQUARE_ASPECT * short)) if len(boxes) else None,
        near_boundary=float(np.mean(off_axis <= NEAR_BOUNDARY_DEGREES)) if len(boxes) else None,
    )


def as_dict(profile: Profile) -> dict[str, Any]:
    """Return the keys that a profile adds to the top level of a command's JSON."""
    return {"boxes_read": profile.boxes_read, "boxes": asdict(profile) | {"rules": RULES}}


def object_notes(skipped: dict[str, int]) -> list[str]:
    return [
        f"Read {counted(count, 'object')} with no rotated box as ignored regions."
        if kind == NO_ROTATED_BOX
        else f"Skipped {counted(count, kind)}."
        for kind, count in skipped.items()
    ]


def option_notes(unused: dict[str, str]) -> list[str]:
    return [f"{option} had no effect: {reason}." for option, reason in unused.items()]


def _note(profile: Profile) -> str:
    sentences = []
    if profile.near_square is not None:
        sentences.append(
            f"{profile.near_square:.1%} near-square (aspect under {NEAR_SQUARE_ASPECT});"
            f" {profile.near_boundary:.1%} near an angle boundary"
            f" (within {NEAR_BOUNDARY_DEGREES}° of an axis)."
        )
    kept = {
        "degenerate": profile.degenerate,
        "difficult": profile.difficult,
        "marked to be ignored": profile.ignored,
    }
    if any(kept.values()):
        sentences.append(f"Kept: {', '.join(f'{count:,} {kind}' for kind, count in kept.items() if count)}.")
    sentences += object_notes(profile.skipped_objects)
    if profile.skipped_files:
        sentences.append(
            f"Skipped {counted(len(profile.skipped_files), 'other file')}: {some_of(profile.skipped_files)}."
        )
    return "\n".join(sentences + option_notes(profile.unused_options))


def table(profile: Profile) -> Table:
    """Return a profile as a table for a command's report."""
    sizes = {"short side": profile.short_side, "long side": profile.long_side, "aspect": profile.aspect}
    return Table(
        title=f"{counted(profile.boxes_read, 'box', 'boxes')} from {profile.path}"
        f" ({', '.join(profile.formats)}; {counted(profile.files, 'file')})",
        columns=["percentile", *(f"{p}%" for p in PERCENTILES)],
        rows=[
            [name, *(f"{value:.3g}" if value < 100 else f"{value:,.0f}" for value in values.values())]
            for name, values in sizes.items()
            if values
        ],
        note=_note(profile),
    )
