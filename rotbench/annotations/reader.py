"""Read a file, a folder, a zip archive or a data set into one `Annotations` record."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from rotbench.annotations import columns, ultralytics
from rotbench.annotations.folders import PICKLES, SUFFIXES, File, find_files, on_disk, pickle_refusal
from rotbench.annotations.formats import ANGLE_UNITS, FORMATS, canonical
from rotbench.annotations.images import ImagesBeside, without_suffix
from rotbench.annotations.recognise import (
    ONE_IMAGE_FORMATS,
    SMALL_BYTES,
    AmbiguousFormat,
    read_as_one,
    read_file,
)
from rotbench.annotations.records import (
    MAX_VALUE,
    NO_ROTATED_BOX,
    RULES,
    Annotations,
    Floats,
    Image,
    NotLabels,
    Part,
    ReadSettings,
    Size,
    TextColumn,
    counted_from,
    is_ignore_class,
)
from rotbench.annotations.shapes import boxes_around
from rotbench.annotations.task1 import TASK1_NAME
from rotbench.errors import InputError
from rotbench.output.wording import counted

_SHORTEST_RUN, _RUN = 20, 500  # the fewest and the most files that are parsed together


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which would double the time of parsing millions of acyclic objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _runs(files: list[File]) -> Iterator[list[File]]:
    """Group consecutive small text files of one folder for `read_as_one`, and yield other files singly."""

    def key(file: File) -> object:
        name = file.path.name
        is_plain = file.size <= SMALL_BYTES and name.endswith(".txt") and not TASK1_NAME.match(name)
        return file.path.parts[:-1] if is_plain else file

    for _, group in groupby(files, key):
        while run := list(islice(group, _RUN)):
            yield run


def _read_parts(files: list[File], settings: ReadSettings) -> tuple[list[Part], dict[Path, str]]:
    """Return the parts, and the reason why each remaining file is not an annotation file."""
    refused: dict[Path, str] = {}
    seen: dict[Path, Counter[str]] = defaultdict(Counter)

    def read(file: File, usual: str | None) -> Part | File | None:
        """Read a file, or return the file itself if its neighbours must decide its format."""
        try:
            return read_file(file, settings, usual)
        except AmbiguousFormat:
            return file
        except NotLabels as reason:
            if TASK1_NAME.match(file.path.name) and settings.format in (None, "task1"):
                raise
            refused[file.path] = str(reason)
            return None

    first: list[Part | File | None] = []
    for run in _runs(files):
        may_join = len(run) >= _SHORTEST_RUN and settings.format in (None, *ONE_IMAGE_FORMATS)
        joined = read_as_one(run, settings) if may_join else None
        first += [read(file, None) for file in run] if joined is None else [joined]
    for part in first:
        if isinstance(part, Part) and part.format not in ("", "csv") and FORMATS[part.format].kind == "text":
            seen[part.path.parent][part.format] += part.files
    usual = {folder: formats.most_common(1)[0][0] for folder, formats in seen.items()}
    parts = [
        read(each, usual.get(each.path.parent, "")) if isinstance(each, File) else each for each in first
    ]
    return [part for part in parts if isinstance(part, Part)], refused


def _image_names(part: Part) -> list[str]:
    return [part.path.stem] if part.images is None else [without_suffix(image.name) for image in part.images]


def _has_objects(part: Part) -> bool:
    return len(part) > 0 and (part.ignored is None or not part.ignored.all())


def _settle_upright_objects(parts: list[Part]) -> None:
    """Keep the objects with no rotated box as ignored regions, except where that would be wrong.

    Labels with no rotated box at all are refused later. DIOR-R and others ship every object twice, as an
    upright box and as a rotated one in separate files, and there the upright copy is skipped.
    """
    if all(part.upright is None for part in parts):
        return
    rotated = {name for part in parts if _has_objects(part) for name in _image_names(part)}
    for part in parts:
        if part.upright is None:
            continue
        if _has_objects(part) or (rotated and rotated.isdisjoint(_image_names(part))):
            part.skipped -= part.upright.skipped
            part.skipped[NO_ROTATED_BOX] = len(part.upright)
        else:
            part.upright = None


def _joined(path: Path, parts: list[Part], skipped_files: list[Path], names: dict[int, str]) -> Annotations:
    """Join the parts into one record. `names` are the names of YOLO's class numbers."""
    images: list[Image] = []
    formats: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    categories = dict(names)
    pieces: list[tuple[Part, int]] = []  # each with the index of its first image
    for part in parts:
        pieces += [(piece, len(images)) for piece in (part, part.upright) if piece is not None and len(piece)]
        images += [Image(part.path.stem, part.path)] if part.images is None else part.images
        if len(part):
            formats[part.format] += len(part)
        categories |= part.categories
        skipped.update(part.skipped)

    count = sum(len(part) for part, _ in pieces)
    shapes, scores = np.full((count, 8), np.nan), np.full(count, np.nan)
    image_index, class_index = np.zeros((2, count), np.intp)
    difficult, ignored, in_fractions = np.zeros((3, count), bool)
    classes: dict[str, int] = {}
    polygons: dict[int, Floats] = {}
    spelled, start = {str(number): name for number, name in names.items()}, 0
    for part, first_image in pieces:
        rows = slice(start, start := start + len(part))
        shapes[rows, : part.shapes.shape[1]] = part.shapes
        image_index[rows] = first_image + (0 if part.image_of_box is None else part.image_of_box)
        own = part.classes if isinstance(part.classes, TextColumn) else TextColumn.of([part.classes])
        texts = (
            [spelled.get(text, text) for text in own.distinct] if part.format == "yolo-obb" else own.distinct
        )
        class_index[rows] = np.array([classes.setdefault(text, len(classes)) for text in texts])[own.of_row]
        difficult[rows] = False if part.difficult is None else part.difficult
        ignored[rows] = False if part.ignored is None else part.ignored
        scores[rows] = np.nan if part.scores is None else part.scores
        in_fractions[rows] = part.in_fractions
        polygons |= {rows.start + row: points for row, points in part.polygons.items()}
    in_fractions &= ~np.isnan(shapes[:, 7])
    first_classes = {part.first_class for part, _ in pieces}
    if polygons:
        shapes[list(polygons), :5] = boxes_around(list(polygons.values()), path)
        shapes[list(polygons), 5:] = np.nan
    return Annotations(
        path=path,
        shapes=shapes,
        image_index=image_index,
        class_index=class_index,
        difficult=difficult,
        scores=scores,
        in_fractions=in_fractions,
        images=images,
        classes=list(classes),
        categories=categories,
        first_class=first_classes.pop() if len(first_classes) == 1 else None,
        formats=dict(formats),
        files=sum(part.files for part in parts),
        ignored=ignored,
        skipped_objects=dict(skipped),
        skipped_files=tuple(sorted(skipped_files)),
        unused_options={},
        why_empty="",
    )


def _with_ignored_regions(annotations: Annotations, rules: int) -> Annotations:
    if rules == 1:
        return replace(annotations, ignored=np.zeros_like(annotations.ignored))
    ignored = annotations.ignored | TextColumn(annotations.classes, annotations.class_index).where(
        is_ignore_class
    )
    return replace(annotations, ignored=ignored, difficult=annotations.difficult | ignored)


def read_files(
    path: Path,
    files: list[File],
    others: list[Path],
    settings: ReadSettings,
    names: dict[int, str] | None = None,
) -> Annotations:
    """Read the files as they are: corners in fractions are not scaled, and there may be no box."""
    settings = settings._replace(format=settings.format and canonical(settings.format))
    unit = settings.format if settings.format in ANGLE_UNITS else None
    with no_garbage_collection():
        parts, refused = _read_parts(files, settings)
    if path in refused:
        raise NotLabels(refused[path])
    for part in parts:
        if part.needs_unit:
            columns.set_unit(part, unit, settings.rules)
    _settle_upright_objects(parts)
    yolo = next((part.path.parent for part in parts if part.format == "yolo-obb"), None)
    if names is None:
        names = ultralytics.class_names_near(yolo) if yolo else {}
    annotations = _with_ignored_regions(_joined(path, parts, [*others, *refused], names), settings.rules)
    if unit and not any(part.needs_unit for part in parts):
        annotations.unused_options[f"--format {unit}"] = "no angle lacks a unit"
    # The crowd regions of a data set of upright boxes do not make it a data set of rotated boxes.
    if (
        annotations.skipped_objects.keys() - {NO_ROTATED_BOX}
        and annotations.ignored.all()
        and "coco" in annotations.formats
    ):
        annotations = annotations.in_images(np.zeros(len(annotations.images), bool))
    if len(annotations.shapes):
        return annotations
    reasons = [f"only {counted(count, kind)}" for kind, count in annotations.skipped_objects.items()]
    reasons += [*refused.values(), *(str(pickle_refusal(p)) for p in others if p.suffix.lower() in PICKLES)]
    reasons += [f"to read a zip, name it: {other}" for other in others if other.suffix.lower() == ".zip"]
    reasons += [] if files else [f"it has no file that ends in {', '.join(SUFFIXES)}"]
    return replace(annotations, why_empty=reasons[0] if reasons else "")


def read_path(path: Path, settings: ReadSettings) -> Annotations:
    with ExitStack() as stack:
        return read_files(path, *find_files(path, stack), settings)


def read_splits(data_set: ultralytics.DataSet, splits: Sequence[str], settings: ReadSettings) -> Annotations:
    """Read the named splits of a data set. Label files that two splits share are read once."""
    labels = sorted({label for name in splits for label in data_set.splits[name].labels})
    return read_files(data_set.path, on_disk(labels, data_set.path), [], settings, data_set.names)


def no_boxes(annotations: Annotations) -> InputError:
    """Return the error for annotations that hold no rotated box."""
    return InputError(
        f"no rotated boxes in {annotations.path}"
        + (f" ({annotations.why_empty})" if annotations.why_empty else "")
    )


def in_pixels(annotations: Annotations, sizes: dict[int, Size]) -> Annotations:
    """Scale corners from fractions to pixels. `sizes` has every image that `images_in_fractions` lists."""
    if not sizes:
        return annotations
    scale = np.ones((len(annotations.images), 2))
    scale[list(sizes)] = list(sizes.values())
    rows, shapes = annotations.in_fractions, annotations.shapes.copy()
    shapes[rows] *= np.tile(scale, 4)[annotations.image_index[rows]]
    return replace(annotations, shapes=shapes, in_fractions=np.zeros_like(rows))


def images_in_fractions(annotations: Annotations) -> list[int]:
    """Return the indices of the images whose corners are fractions of the image's size."""
    return np.unique(annotations.image_index[annotations.in_fractions]).tolist()


def read_boxes(
    path: Path, format: str | None = None, image_size: Size | None = None, *, rules: int = RULES
) -> Annotations:
    """Read the rotated boxes of an annotation file, a folder, a zip archive or an Ultralytics data set.

    Args:
        path: The file, folder, zip archive or data set YAML. A folder is searched to any depth.
        format: The name of the format, as `--format` takes it. By default, each file's format is recognised
            from its content.
        image_size: The (width, height) in pixels of the images that cannot be found. It is used only for
            corners that are fractions of the image, such as YOLO-OBB's.
        rules: The version of the reading rules. Saved baselines store it, so that they get the same boxes in
            later releases. Leave it at its default otherwise.

    Returns:
        The boxes in pixels, with their images, classes and flags.

    Raises:
        InputError: If a file is malformed or ambiguous, or if there is no rotated box.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("P0001.txt").write_text("10 20 50 20 50 30 10 30 ship 0")
        >>> annotations = read_boxes(Path("P0001.txt"))
        >>> annotations.boxes.round(6).tolist(), annotations.classes
        ([[30.0, 25.0, 40.0, 10.0, 0.0]], ['ship'])
    """
    path, settings = Path(path), ReadSettings(format, rules=rules, upright_regions=False)
    if image_size is not None and not (len(image_size) == 2 and all(0 < s <= MAX_VALUE for s in image_size)):
        raise InputError(f"the image size must be a positive width and height, not {image_size}")
    data_set = ultralytics.find_data_set(path)
    annotations = (
        read_splits(data_set, list(data_set.splits), settings) if data_set else read_path(path, settings)
    )
    if not len(annotations.shapes):
        raise no_boxes(annotations)
    if annotations.first_class and "0" not in annotations.classes:
        annotations = replace(
            annotations, classes=counted_from(annotations.classes, annotations.first_class), first_class=0
        )
    beside = ImagesBeside()
    image_sizes = {
        image: beside.size(annotations.images[image]) for image in images_in_fractions(annotations)
    }
    unknown = [image for image, size in image_sizes.items() if size is None]
    if unknown and not (image_size or rules == 1):
        unpack = "unpack the zip if it holds the images, or " if path.suffix.lower() == ".zip" else ""
        raise InputError(
            f"{annotations.images[unknown[0]].source} gives corners as fractions of the image, so angles and"
            " aspects need its size, and the image was not found;"
            f" {unpack}add --image-size 640 or --image-size WxH if all have that size"
        )
    if image_size and not unknown:
        reason = (
            "each image's size was taken from the image"
            if image_sizes
            else "no corners are fractions of the image"
        )
        annotations.unused_options["--image-size"] = reason
    return in_pixels(
        annotations, {image: size or image_size or (1, 1) for image, size in image_sizes.items()}
    )
