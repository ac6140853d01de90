"""From result and label files to what `score` takes: the same images, units and classes on both sides."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations.reader import no_garbage_collection
from rotbench.annotations.records import RULES, Annotations, Indices, Names, Settings, Size, is_ignore_class
from rotbench.annotations.report import object_notes, option_notes
from rotbench.errors import InputError
from rotbench.output.wording import counted
from rotbench.scoring import tiles
from rotbench.scoring.classes import class_names, match_classes
from rotbench.scoring.pairing import Match, in_one_unit, match_images
from rotbench.scoring.precision import Detections, Labels
from rotbench.scoring.protocols import Protocol, get_protocol
from rotbench.scoring.sides import read_labels, read_results


class Task1(NamedTuple):
    detections: Detections
    labels: Labels
    images: int
    skipped_files: list[Path]
    notes: list[str]  # on how the files were read and matched


def _merged(found: Detections, results: Annotations, match: Match, rules: Protocol) -> tuple[Detections, str]:
    images, scores, iou = np.asarray(found.images), np.asarray(found.scores), rules.merge_iou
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
    return Detections(images[keep], np.asarray(found.classes)[keep], corners[keep], scores[keep]), note


def _labels(true: Annotations, images: Indices, names: list[str], rules: int) -> Labels:
    """`names` are those of `true.classes`. Only now may a class number turn out to mean DontCare."""
    ignored = true.ignored | (Names(names, true.class_index).where(is_ignore_class) & (rules > 1))
    classes = np.array(names, object)[true.class_index]
    return Labels(images, classes, true.corners, true.difficult | ignored, ignored)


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
    """Read results and labels in any format. The keywords are the options of `rotbench score`.

    Pass the same `protocol` to `score`. A single Task1 file is scored against the labels of its class alone.
    `rules` is the version of the reading rules that a run folder stores.
    """
    protocol = get_protocol(protocol)
    if merge_iou is not None:
        protocol = replace(protocol, merge_iou=merge_iou)
    if first_class not in (None, 0, 1):
        raise InputError(f"--first-class must be 0 or 1, not {first_class!r}")
    found, by_class = read_results(Path(results), results_format)
    truth = read_labels(Path(labels), Settings(format, "dota", rules), found, split)
    match = match_images(found, truth, bool(by_class))
    needs_pixels = any(match.tile) or protocol.rectangles
    found, true, size_used = in_one_unit(found, truth, match, image_size, needs_pixels)
    names = match_classes(found, true, class_names(classes), match.by_id, list(by_class), first_class)

    found_classes = np.array(names.found, object)[found.class_index]
    detections = Detections(match.image[found.image_index], found_classes, found.corners, found.scores)
    wanted = _labels(true, truth.image_of_box, names.true, rules)
    if Path(results) in by_class.values():
        own = (names.found or list(by_class))[0]
        keep = Names(names.true, true.class_index).where(lambda name: name == own or is_ignore_class(name))
        wanted = Labels(*(np.asarray(column)[keep] for column in wanted))

    notes = [truth.note, names.note]
    unused = {"--results" + option[1:]: why for option, why in found.unused_options.items()}
    unused |= true.unused_options | names.unused_options
    if any(match.tile):
        detections, note = _merged(detections, found, match, protocol)
        notes.append(note)
    elif merge_iou is not None:
        unused["--merge-iou"] = "no results are on tiles of a labelled image"
    if image_size and not size_used:
        unused["--image-size"] = "the files give the sizes, or need none"
    if 2 * len(np.unique(match.image)) < len(truth.images) and Path(results) not in by_class.values():
        notes.append("Most labelled images have no detection; their labels count as missed.")
    if not np.isnan(true.scores).all():
        notes.append("The labels have scores, which were ignored.")
    notes += object_notes(true.skipped_objects) + object_notes(found.skipped_objects) + option_notes(unused)
    skipped = [*true.skipped_files, *found.skipped_files]
    return Task1(detections, wanted, len(truth.images), skipped, list(filter(None, notes)))
