"""From result and label files to what `score` takes: the same images, units and classes on both sides."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations.reader import no_garbage_collection
from rotbench.annotations.records import RULES, Annotations, Size, class_key
from rotbench.annotations.report import object_notes, option_notes
from rotbench.errors import InputError
from rotbench.output.wording import counted
from rotbench.scoring import tiles
from rotbench.scoring.classes import class_names, match_classes
from rotbench.scoring.pairing import Match, in_one_unit, match_images
from rotbench.scoring.precision import Detections, Labels
from rotbench.scoring.sides import read_labels, read_results


class Task1(NamedTuple):
    detections: Detections
    labels: Labels
    images: int
    skipped_files: list[Path]
    notes: list[str]  # on how the files were read and matched


def _merged(found: Detections, results: Annotations, match: Match, iou: float) -> tuple[Detections, str]:
    images, scores = np.asarray(found.images), np.asarray(found.scores)
    corners = tiles.in_whole_images(results.corners, match.tile, results.image_index)
    distinct = {(image, tile) for image, tile in zip(match.image.tolist(), match.tile, strict=True) if tile}
    # As in `train`, an image of one tile has been through NMS already.
    keep = np.bincount([image for image, _ in distinct], minlength=images.max() + 1)[images] < 2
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


@no_garbage_collection()
def read_task1(
    results: Path,
    labels: Path,
    *,
    format: str | None = None,
    results_format: str | None = None,
    image_size: Size | None = None,
    classes: str | Path | Sequence[str] | None = None,
    merge_iou: float | None = None,
    rules: int = RULES,
) -> Task1:
    """Results and labels in any format. The keywords are the options of `rotbench score`.

    One Task1 file brings only the labels of its class. `rules` is the version of the reading rules that a run
    folder stores.
    """
    if merge_iou is not None and not 0 <= merge_iou <= 1:
        raise InputError(f"--merge-iou must be from 0 to 1, not {merge_iou}")
    found, by_class = read_results(Path(results), results_format)
    truth = read_labels(Path(labels), format, found, rules)
    match = match_images(found, truth, bool(by_class))
    found, true, size_used = in_one_unit(found, truth, match, image_size)
    names = match_classes(found, true, class_names(classes), match.by_id, list(by_class))

    found_classes, true_classes = np.array(names.found, object), np.array(names.true, object)
    detections = Detections(
        match.image[found.image_index], found_classes[found.class_index], found.corners, found.scores
    )
    wanted = Labels(truth.image_of_box, true_classes[true.class_index], true.corners, true.difficult)
    if Path(results) in by_class.values():
        same_class = np.asarray(wanted.classes) == (names.found or list(by_class))[0]
        wanted = Labels(*(np.asarray(column)[same_class] for column in wanted))

    notes = [truth.note, names.note]
    unused = {"--results" + option[1:]: why for option, why in found.unused_options.items()}
    unused |= true.unused_options
    if any(match.tile):
        detections, note = _merged(
            detections, found, match, tiles.NMS_IOU if merge_iou is None else merge_iou
        )
        notes.append(note)
    elif merge_iou is not None:
        unused["--merge-iou"] = "no results are on tiles of a labelled image"
    if image_size and not size_used:
        unused["--image-size"] = "the files give the sizes, or need none"
    if classes and not names.note and names.true == list(map(class_key, true.classes)):
        unused["--classes"] = "no class is a number without a name"
    if 2 * len(np.unique(match.image)) < len(truth.images) and Path(results) not in by_class.values():
        notes.append("Most labelled images have no detection; their labels count as missed.")
    if not np.isnan(true.scores).all():
        notes.append("The labels have scores, which were ignored.")
    notes += object_notes(true.skipped_objects) + object_notes(found.skipped_objects) + option_notes(unused)
    skipped = [*true.skipped_files, *found.skipped_files]
    return Task1(detections, wanted, len(truth.images), skipped, list(filter(None, notes)))
