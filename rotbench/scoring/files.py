"""From result and label files to what `score` takes: the same images, units and classes on both sides."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations import ultralytics
from rotbench.annotations.folders import find_files
from rotbench.annotations.formats import Settings
from rotbench.annotations.images import ImagesBeside, NameIndex, labelled_images
from rotbench.annotations.reader import (
    images_in_fractions,
    in_pixels,
    no_boxes,
    read_files,
    read_path,
    read_splits,
)
from rotbench.annotations.records import Annotations, Image, Indices, Size, class_key
from rotbench.annotations.report import object_notes, option_notes
from rotbench.annotations.task1 import TASK1_NAME, class_of
from rotbench.errors import InputError
from rotbench.output.wording import counted, some_of
from rotbench.scoring import tiles
from rotbench.scoring.classes import match_classes
from rotbench.scoring.precision import Detections, Labels

_ORDER = "the order is RESULTS LABELS"


class Task1(NamedTuple):
    detections: Detections
    labels: Labels
    images: int
    skipped_files: list[Path]
    notes: list[str]  # on how the files were read and matched


class _Truth(NamedTuple):
    annotations: Annotations
    images: list[Image]  # each once
    image_of_box: Indices
    note: str = ""


class _Match(NamedTuple):
    """For each image of the results."""

    image: Indices  # the labelled image that it is, or is a tile of; -1 if it has no detection and no label
    tile: list[tiles.Tile | None]
    by_id: bool


def _read_results(path: Path, format: str | None) -> tuple[Annotations, dict[str, Path]]:
    """Also returns the Task1 file of each class that has one."""
    with ExitStack() as stack:
        files, others = find_files(path, stack)
        named = [file for file in files if TASK1_NAME.match(file.path.name)]
        if named:  # Task2 files and logs often lie beside them
            files, others = (
                named,
                others + [file.path for file in files if not TASK1_NAME.match(file.path.name)],
            )
        try:
            results = read_files(path, files, others, Settings(format, "task1"), names={})
        except InputError as error:
            raise InputError(str(error).replace("--format", "--results-format")) from None
    if not named and not len(results.shapes) and (results.why_empty or not results.files):
        raise InputError(
            f"no result files in {path}" + (f" ({results.why_empty})" if results.why_empty else "")
        )
    if (unscored := np.isnan(results.scores)).any():
        source = results.images[results.image_index[unscored.argmax()]].source
        advice = "save them with save_conf=True; " if "yolo-obb" in results.formats else ""
        raise InputError(f"{source} has boxes with no score, so they are no results; {advice}{_ORDER}")
    sources = [image.source for image in results.images] if "task1" in results.formats else []
    by_class: dict[str, Path] = {}
    for source in dict.fromkeys([file.path for file in named] or sources):
        if (other := by_class.setdefault(name := class_key(class_of(source)), source)) != source:
            raise InputError(f"class {name!r} has two result files: {other} and {source}")
    return results, by_class


def _truth(labels: Annotations, unlabelled: Sequence[Path], note: str = "") -> _Truth:
    """`unlabelled` are image files: in YOLO's layout, one with no label file has no object."""
    if "task1" in labels.formats:
        source = next(image.source for image in labels.images if image.line)
        raise InputError(f"{source} is a result file, found among the labels; {_ORDER}")
    images, image_of_box = labelled_images(labels)
    known = {image.name for image in images}
    images += [Image(file.stem, file) for file in dict.fromkeys(unlabelled) if file.stem not in known]
    return _Truth(labels, images, image_of_box, note)


def _read_labels(path: Path, format: str | None, results: Annotations) -> _Truth:
    settings = Settings(format, "dota")
    listed = ultralytics.find_data_set(path)
    if data_set := listed or ultralytics.data_set_by_folders(path):
        names = {image.name for image in results.images}

        def held(split: str) -> int:
            index = NameIndex(file.stem for files in data_set.splits[split] for file in files)
            return sum(bool(index.find(name) or index.find(name.partition("__")[0])) for name in names)

        split = max((name for name in ("val", "test", "train") if name in data_set.splits), key=held)
        note = f"The labels are the {split} split of {data_set.path}."
        labels = read_splits(data_set, [split], settings)
        if listed or "yolo-obb" in labels.formats:
            return _truth(labels, data_set.splits[split].images, note)
    labels = read_path(path, settings)
    if not len(labels.shapes) and (labels.why_empty or not labels.files):
        raise no_boxes(labels)
    is_yolo = "yolo-obb" in labels.formats and path.is_dir()
    folders = dict.fromkeys(image.source.parent for image in labels.images if is_yolo)
    return _truth(labels, [file for folder in folders for file in ImagesBeside().of(folder).values()])


def _match_images(results: Annotations, truth: _Truth, by_class: bool) -> _Match:
    index = NameIndex(image.name for image in truth.images)
    ids = {image.id: number for number, image in enumerate(truth.images) if image.id is not None}
    by_id = bool(ids) and "mmrotate-json" in results.formats and results.images[0].id is not None

    def locate(image: Image) -> tuple[int, tiles.Tile | None]:
        tile = None
        found = ([ids[image.id]] if image.id in ids else []) if by_id else index.find(image.name)
        if not found and (tile := tiles.parse_tile(image.name)):
            found = index.find(tile.image)
        if len(found) != 1:
            which = some_of([truth.images[i].name for i in found])
            problem = f"may be any of {which}" if found else "has no label file"
            raise InputError(
                f"{image.where}: image {image.name[:100]!r} {problem} in {truth.annotations.path}"
            )
        return found[0], tile

    known: dict[str, tuple[int, tiles.Tile | None]] = {}
    sources: dict[tuple[int, tiles.Tile | None], Path] = {}
    for number in np.flatnonzero(np.bincount(results.image_index)).tolist():
        image = results.images[number]
        if image.name not in known:
            known[image.name] = locate(image)
        if not by_class and (other := sources.setdefault(known[image.name], image.source)) != image.source:
            raise InputError(
                f"image {image.name!r} has two result files: {other} and {image.source}; name one"
            )
    places = [known.get(image.name, (-1, None)) for image in results.images]
    return _Match(np.array([number for number, _ in places], np.intp), [tile for _, tile in places], by_id)


def _in_one_unit(
    results: Annotations, truth: _Truth, match: _Match, given: Size | None
) -> tuple[Annotations, Annotations, bool]:
    """Also returns whether `given` was used."""
    labels, beside, used = truth.annotations, ImagesBeside(), False
    # Stretching an image changes no IoU.
    if results.in_fractions.all() and labels.in_fractions.all() and not any(match.tile):
        return results, labels, False

    def size(named: Image, whole: Image | None, other_side: str) -> Size:
        nonlocal used
        if own := (whole and beside.size(whole)) or beside.size(named):
            return own
        if given is None:
            raise InputError(
                f"{named.source} gives corners as fractions of the image, but the {other_side} are in pixels,"
                f" and the image {named.name!r} was not found; add --image-size 640 or --image-size WxH"
            )
        used = True
        return given

    sizes = {
        i: size(results.images[i], None if match.tile[i] else truth.images[match.image[i]], "labels")
        for i in images_in_fractions(results)
    }
    results = in_pixels(results, sizes)
    labels = in_pixels(
        labels, {i: size(labels.images[i], None, "results") for i in images_in_fractions(labels)}
    )
    if len(results.shapes) and len(labels.shapes):
        small, large = sorted((results, labels), key=lambda side: side.corners[:, 0].max())
        if np.abs(small.corners).max() <= 2 < 10 < np.median(large.corners):
            raise InputError(
                f"the boxes of {small.path} look like fractions of the image, but those of {large.path}"
                " are in pixels; write them in pixels, since boxes of five numbers are never scaled"
            )
    return results, labels, used


def _class_names(classes: str | Path | Sequence[str] | None) -> dict[int, str]:
    if isinstance(classes, str | Path):
        if os.path.isfile(classes) or Path(classes).suffix.lower() in (".txt", *ultralytics.YAML):  # noqa: PTH113
            return ultralytics.read_class_names(Path(classes))
        classes = str(classes).split(",")
    return dict(enumerate(name.strip() for name in classes or ()))


def _merged(found: Detections, results: Annotations, match: _Match, iou: float) -> tuple[Detections, str]:
    images, scores = np.asarray(found.images), np.asarray(found.scores)
    corners = tiles.in_whole_images(results.corners, match.tile, results.image_index)
    distinct = {(image, tile) for image, tile in zip(match.image.tolist(), match.tile, strict=True) if tile}
    # As in `train`, an image of one tile has been through NMS already.
    keep = np.bincount([image for image, _ in distinct], minlength=images.max() + 1)[images] < 2
    if len(rows := np.flatnonzero(~keep)):
        keep[
            rows[
                tiles.without_duplicates(
                    corners[rows], images[rows], results.class_index[rows], scores[rows], iou
                )
            ]
        ] = True
    note = (
        f"Merged the results on {counted(len(distinct), 'tile')} into whole images;"
        f" NMS at IoU {iou:g} dropped {np.count_nonzero(~keep):,} of {counted(len(keep), 'detection')}."
    )
    return Detections(images[keep], np.asarray(found.classes)[keep], corners[keep], scores[keep]), note


def read_task1(
    results: Path,
    labels: Path,
    *,
    format: str | None = None,
    results_format: str | None = None,
    image_size: Size | None = None,
    classes: str | Path | Sequence[str] | None = None,
    merge_iou: float | None = None,
) -> Task1:
    """Results and labels in any format. The keywords are the options of `rotbench score`.

    One Task1 file brings only the labels of its class.
    """
    if merge_iou is not None and not 0 <= merge_iou <= 1:
        raise InputError(f"--merge-iou must be from 0 to 1, not {merge_iou}")
    found, by_class = _read_results(Path(results), results_format)
    truth = _read_labels(Path(labels), format, found)
    match = _match_images(found, truth, bool(by_class))
    found, true, size_used = _in_one_unit(found, truth, match, image_size)
    names = match_classes(found, true, _class_names(classes), match.by_id)
    if names.found and names.true and {*names.true}.isdisjoint([*names.found, *by_class]):
        if by_class:
            raise InputError(
                f"no result file is named after a labelled class: found {names.found[0]!r},"
                f" expected a name such as Task1_{min(names.true)}.txt"
            )
        raise InputError(
            f"no class of the results ({some_of(names.found)}) is one of the labels' ({some_of(names.true)})"
        )

    found_classes, true_classes = np.array(names.found, object), np.array(names.true, object)
    detections = Detections(
        match.image[found.image_index], found_classes[found.class_index], found.corners, found.scores
    )
    wanted = Labels(truth.image_of_box, true_classes[true.class_index], true.corners, true.difficult)
    if Path(results) in by_class.values():
        same_class = np.asarray(wanted.classes) == (names.found or list(by_class))[0]
        wanted = Labels(*(np.asarray(column)[same_class] for column in wanted))

    notes = [truth.note, names.note]
    unused = {
        "--results" + option[1:]: why for option, why in found.unused_options.items()
    } | true.unused_options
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
