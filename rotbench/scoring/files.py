"""Read result and label files, and give both sides the same images, units and classes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations.reader import no_garbage_collection
from rotbench.annotations.records import (
    RULES,
    Annotations,
    Indices,
    ReadSettings,
    Size,
    TextColumn,
    is_ignore_class,
)
from rotbench.annotations.report import object_notes, option_notes
from rotbench.errors import InputError
from rotbench.output.wording import counted
from rotbench.scoring import tiles
from rotbench.scoring.classes import class_names, match_classes
from rotbench.scoring.pairing import ImageMatch, in_one_unit, match_images
from rotbench.scoring.precision import Detections, Labels
from rotbench.scoring.protocols import Protocol, get_protocol
from rotbench.scoring.sides import read_labels, read_results


class Task1(NamedTuple):
    """Detections and labels that are ready for `score`.

    Attributes:
        detections: The detections, merged into whole images if they were made on tiles.
        labels: The labels of the split that the detections belong to.
        images: The number of labelled images.
        skipped_files: The files that hold neither results nor labels.
        notes: Sentences that say how the files were read and matched.
    """

    detections: Detections
    labels: Labels
    images: int
    skipped_files: list[Path]
    notes: list[str]


def _merged(
    detections: Detections, results: Annotations, match: ImageMatch, rules: Protocol
) -> tuple[Detections, str]:
    """Move detections from tiles into whole images and drop duplicates. Also return a note for the report."""
    images, scores, iou = np.asarray(detections.images), np.asarray(detections.scores), rules.merge_iou
    corners = tiles.in_whole_images(results.corners, match.tile, results.image_index)
    distinct = {(image, tile) for image, tile in zip(match.image.tolist(), match.tile, strict=True) if tile}
    # An image of one tile has been through the detector's NMS already.
    tile_counts = np.bincount([image for image, _ in distinct], minlength=images.max() + 1)
    keep = tile_counts[images] < (1 if rules.merge_single_tiles else 2)
    if len(rows := np.flatnonzero(~keep)):
        kept = tiles.without_duplicates(
            corners[rows], images[rows], results.class_index[rows], scores[rows], iou
        )
        keep[rows[kept]] = True
    note = (
        f"Merged the results on {counted(len(distinct), 'tile')} into whole images;"
        f" NMS at IoU {iou:g} dropped {np.count_nonzero(~keep):,} of {counted(len(keep), 'detection')}."
    )
    return Detections(images[keep], np.asarray(detections.classes)[keep], corners[keep], scores[keep]), note


def _labels(annotations: Annotations, images: Indices, names: list[str], rules: int) -> Labels:
    """Build the labels. `names` names their classes, and may reveal that a class number means DontCare."""
    ignored = annotations.ignored | (
        TextColumn(names, annotations.class_index).where(is_ignore_class) & (rules > 1)
    )
    classes = np.array(names, object)[annotations.class_index]
    return Labels(images, classes, annotations.corners, annotations.difficult | ignored, ignored)


@no_garbage_collection()
def read_task1(
    results: Path,
    labels: Path,
    *,
    format: str | None = None,
    results_format: str | None = None,
    image_size: Size | None = None,
    classes: str | Path | Sequence[str] | None = None,
    first_class: int | None = None,
    split: str | None = None,
    merge_iou: float | None = None,
    protocol: str | Protocol = "dota",
    rules: int = RULES,
) -> Task1:
    """Read result files and label files in any supported format, as `rotbench score` does.

    A single Task1 file is matched with the labels of its own class only.

    Args:
        results: A file, folder or zip archive of detections with scores.
        labels: A file, folder, zip archive or data set YAML of labels.
        format: The format of the labels. By default it is recognised from their content.
        results_format: The format of the results. By default it is recognised from their content.
        image_size: The (width, height) in pixels of the images that cannot be found, for corners that are
            fractions of the image.
        classes: The names of classes 0, 1, …, as a sequence, a comma-separated string, or the path of a
            classes.txt or a data set YAML.
        first_class: The number, 0 or 1, that the results give their first class, if the file does not show
            it.
        split: "train", "val", "test", "trainval" or "all". The default is the split that holds the results'
            images.
        merge_iou: The IoU threshold of the NMS that merges tiles. The default is the protocol's.
        protocol: "dota", "mmrotate", "coco" or a `Protocol`. Pass the same value to `score`.
        rules: The version of the reading rules. Run folders store it, so that they get the same boxes in
            later releases. Leave it at its default otherwise.

    Returns:
        The detections and the labels, with notes on how they were matched.

    Raises:
        InputError: If a file is malformed, or the two sides cannot be matched without a guess.

    Examples:
        >>> from pathlib import Path
        >>> from rotbench.scoring import score
        >>> _ = Path("Task1_ship.txt").write_text("P0001 0.9 11 20 51 20 51 30 11 30")
        >>> _ = Path("P0001.txt").write_text("10 20 50 20 50 30 10 30 ship 0")
        >>> task = read_task1(Path("Task1_ship.txt"), Path("P0001.txt"))
        >>> score(task.detections, task.labels).map50
        1.0
    """
    protocol = get_protocol(protocol)
    if merge_iou is not None:
        protocol = replace(protocol, merge_iou=merge_iou)
    if first_class not in (None, 0, 1):
        raise InputError(f"--first-class must be 0 or 1, not {first_class!r}")
    result_boxes, by_class = read_results(Path(results), results_format)
    label_set = read_labels(Path(labels), ReadSettings(format, "dota", rules), result_boxes, split)
    match = match_images(result_boxes, label_set, bool(by_class))
    needs_pixels = any(match.tile) or protocol.rectangles
    result_boxes, label_boxes, size_used = in_one_unit(
        result_boxes, label_set, match, image_size, needs_pixels
    )
    names = match_classes(
        result_boxes, label_boxes, class_names(classes), match.by_id, list(by_class), first_class
    )

    result_classes = np.array(names.results, object)[result_boxes.class_index]
    detections = Detections(
        match.image[result_boxes.image_index], result_classes, result_boxes.corners, result_boxes.scores
    )
    scored_labels = _labels(label_boxes, label_set.image_of_box, names.labels, rules)
    if Path(results) in by_class.values():
        scored_class = (names.results or list(by_class))[0]
        keep = TextColumn(names.labels, label_boxes.class_index).where(
            lambda name: name == scored_class or is_ignore_class(name)
        )
        scored_labels = Labels(*(np.asarray(column)[keep] for column in scored_labels))

    notes = [label_set.note, names.note]
    unused = {"--results" + option[1:]: why for option, why in result_boxes.unused_options.items()}
    unused |= label_boxes.unused_options | names.unused_options
    if any(match.tile):
        detections, note = _merged(detections, result_boxes, match, protocol)
        notes.append(note)
    elif merge_iou is not None:
        unused["--merge-iou"] = "no results are on tiles of a labelled image"
    if image_size and not size_used:
        unused["--image-size"] = "the files give the sizes, or need none"
    if 2 * len(np.unique(match.image)) < len(label_set.images) and Path(results) not in by_class.values():
        notes.append("Most labelled images have no detection; their labels count as missed.")
    if not np.isnan(label_boxes.scores).all():
        notes.append("The labels have scores, which were ignored.")
    notes += (
        object_notes(label_boxes.skipped_objects)
        + object_notes(result_boxes.skipped_objects)
        + option_notes(unused)
    )
    skipped = [*label_boxes.skipped_files, *result_boxes.skipped_files]
    return Task1(detections, scored_labels, len(label_set.images), skipped, list(filter(None, notes)))
