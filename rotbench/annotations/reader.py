"""Reading a file or a folder: which reader each file goes to, and the sum of what they find."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from rotbench.annotations import columns, text
from rotbench.annotations.folders import SUFFIXES, find_files, reading
from rotbench.annotations.formats import ANGLE_UNITS, FORMATS, LINE_FORMATS, XML_FORMATS, canonical
from rotbench.annotations.lines import LineFile
from rotbench.annotations.markup import read_xml
from rotbench.annotations.records import MAX_VALUE, Annotations, Floats, NotLabels, Part
from rotbench.annotations.rectangles import least_area_rectangles
from rotbench.errors import InputError, unknown

_FORMATS_OF = {"text": (*LINE_FORMATS, *ANGLE_UNITS), "XML": XML_FORMATS, "NumPy": ("npy", *ANGLE_UNITS)}


def is_degenerate(boxes: Floats) -> np.ndarray:
    """A side that is negative, zero, or so short that the losses raise it to their floor."""
    return boxes[:, 2:4].min(axis=1) <= 1e-6 * boxes[:, 2:4].max(axis=1)


def _kind(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
        return "NumPy"
    is_xml = path.suffix.lower() == ".xml" or start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
    return "XML" if start and is_xml else "text"


def _read_text(path: Path, format: str | None, unit: str | None, neighbours: set[str] | None) -> Part | None:
    """None asks to be called again once `neighbours`, the formats in the file's folder, are known."""
    file = LineFile(path)
    if file.empty:
        return Part("", np.empty((0, 5)))
    if format not in (None, "csv"):
        return text.read_lines(file, str(format))
    guess = None if format else text.recognise(file)
    # Over lines that are plainly labels, a title may list the fields and is still only a title.
    plain_labels = file.separator is None and guess in ("dota", "yolo-obb", "ucas-aod")
    header = columns.find_header(file)
    if header and not (plain_labels and guess == "dota" and header.layout.numbers == list(range(8))):
        return columns.read_table(file, header, unit)
    if not plain_labels:
        columns.refuse_unknown_header(file)
    if not format:
        format = guess
        # Among labels, a .txt of bare numbers is one of them: a short line, or a text that is a number.
        if format is None or (format == "csv" and path.suffix.lower() == ".txt"):
            if neighbours is None:
                return None
            format = next(iter(neighbours)) if len(neighbours) == 1 else format
        if format is None:
            raise text.unrecognised(file)
    return columns.read_table(file, None, unit) if format == "csv" else text.read_lines(file, format)


def _read_file(path: Path, format: str | None, neighbours: set[str] | None) -> Part | None:
    unit = format if format in ANGLE_UNITS else None
    with reading(path):
        kind = _kind(path)
        if format and format not in _FORMATS_OF[kind]:
            raise NotLabels(f"{path} is a {kind} file, which --format {format} does not fit")
        if kind == "XML":
            return read_xml(path, format)
        if kind == "NumPy":
            return columns.read_npy(path, unit)
        return _read_text(path, "csv" if unit else format, unit, neighbours)


def _read_files(paths: list[Path], format: str | None) -> tuple[dict[Path, Part], dict[Path, NotLabels]]:
    parts: dict[Path, Part] = {}
    refused: dict[Path, NotLabels] = {}
    undecided = []
    in_folder: defaultdict[Path, set[str]] = defaultdict(set)
    for path in paths:
        try:
            part = _read_file(path, format, None)
        except NotLabels as reason:
            refused[path] = NotLabels(str(reason))  # without the traceback, which holds the file's text
            continue
        if part is None:
            undecided.append(path)
            continue
        parts[path] = part
        if part.format in LINE_FORMATS and part.format != "csv":
            in_folder[path.parent].add(part.format)
    for path in undecided:
        if part := _read_file(path, format, in_folder[path.parent]):
            parts[path] = part
    return {path: parts[path] for path in paths if path in parts}, refused


def _boxes(parts: dict[Path, Part], image_size: tuple[float, float] | None) -> Floats:
    """All corners are turned into rectangles in one call, which is what makes many small files fast."""
    rows: dict[int, list[Floats]] = {5: [np.empty((0, 5))], 8: [np.empty((0, 8))]}
    scale = np.tile(image_size or (1, 1), 4)
    for path, part in parts.items():
        if part.normalised and image_size is None:
            raise InputError(
                f"{path} gives corners as fractions of the image, so angles and aspects need its size;"
                " add --image-size 640 or --image-size WxH"
            )
        rows[part.values.shape[1]].append(part.values * scale if part.normalised else part.values)
    counts, widths = np.array([part.values.shape for part in parts.values()]).T
    from_corners = np.repeat(widths == 8, counts)
    boxes = np.empty((len(from_corners), 5))
    boxes[from_corners] = least_area_rectangles(np.concatenate(rows[8]))
    boxes[~from_corners] = np.concatenate(rows[5])
    return boxes


def read_boxes(
    path: Path, format: str | None = None, image_size: tuple[float, float] | None = None
) -> Annotations:
    """Read a label file, or all those under a folder in name order. `image_size` is (width, height)."""
    path = Path(path)
    if format is not None and (format := canonical(format)) not in FORMATS:
        raise unknown("format", format, FORMATS)
    if image_size is not None and not (
        len(image_size) == 2 and all(0 < side <= MAX_VALUE for side in image_size)
    ):
        raise InputError(f"the image size must be a positive width and height, not {image_size}")
    wanted, others = find_files(path, SUFFIXES)
    parts, refused = _read_files(wanted, format)
    formats: Counter[str] = Counter()
    for part in parts.values():
        formats[part.format] += len(part.values)
    skipped_bndbox = sum(part.skipped_bndbox for part in parts.values())
    if not formats.total():
        if path in refused:
            raise refused[path]
        reasons = (
            [f"only {skipped_bndbox} plain bndbox objects"] if skipped_bndbox else list(refused.values())
        )
        if not wanted:
            reasons = [f"it has no file that ends in {', '.join(SUFFIXES)}"]
        raise InputError(f"no rotated boxes in {path}" + (f" ({reasons[0]})" if reasons else ""))
    boxes = _boxes(parts, image_size)
    return Annotations(
        path=path,
        boxes=boxes,
        formats=dict(+formats),
        files=len(parts),
        difficult=sum(part.difficult for part in parts.values()),
        unreadable=sum(part.unreadable for part in parts.values()),
        degenerate=int(is_degenerate(boxes).sum()),
        skipped_bndbox=skipped_bndbox,
        skipped_files=tuple(sorted([*others, *refused])),
    )
