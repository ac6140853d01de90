"""The text formats of public data sets.

For each format, `fits_…` looks only at the first rows, and `read_…` checks every row.
"""

import re
import sys
from collections.abc import Callable

import numpy as np

from rotbench.annotations.lines import (
    PADDING,
    LineFile,
    ParsedRows,
    RowLayout,
    is_whole,
    kinds,
    number,
    split,
)
from rotbench.annotations.records import (
    MAX_VALUE,
    UNNAMED,
    Flags,
    Floats,
    Image,
    Part,
    TextColumn,
    check_range,
)
from rotbench.annotations.shapes import are_fractions, is_plausible
from rotbench.errors import InputError

_DOTA = RowLayout("x1 y1 … x4 y4 class [difficult]", range(9, 14), slice(8), [slice(8, None)])
_YOLO = RowLayout("class x1 y1 … x4 y4", range(9, 10), slice(1, 9), [slice(1)])
_YOLO_SCORED = RowLayout("class x1 y1 … x4 y4 score", range(10, 11), slice(1, 10), [slice(1)])
_ICDAR = RowLayout("x1,y1,…,x4,y4,text", range(8, sys.maxsize), slice(8), [slice(-1, None)])
_UCAS = RowLayout("x1 y1 … x4 y4 theta x y w h", range(13, 14), slice(13))
_UCAS_NAMED = RowLayout("class x1 y1 … x4 y4 theta x y w h", range(14, 15), slice(1, 14), [slice(1)])
_MSRA = RowLayout("index difficult x y w h theta", range(7, 8), slice(7))
_FDDB = RowLayout("major minor angle cx cy score", range(6, 7), slice(6))

# A class, which is a number or words that are not numbers, and then an optional difficulty.
_DOTA_TEXT = re.compile(r"(\d+|(?![-+.,\d]+(?:\s|$))\S+(?:\s+[^-+.\d\s]\S*)*)(?:\s+(\d+)(?:[.,]0+)?)?")
_UNREADABLE = re.compile(r'###[",;| \t]*$', re.MULTILINE)


def _require(file: LineFile, parsed: ParsedRows, good: Flags, problem: str, layout: RowLayout) -> None:
    if not good.all():
        raise InputError(
            f"{file.at(parsed.lines[int(good.argmin())])}: {problem}; expected {layout.expected}"
        )


def _check_texts(
    file: LineFile, parsed: ParsedRows, good: Callable[[str], object], what: str, layout: RowLayout
) -> None:
    for text in parsed.texts[0].distinct:
        if not good(text):
            _require(
                file, parsed, ~parsed.texts[0].where(text.__eq__), f"{text[:40]!r} is not {what}", layout
            )


def _is_class(field: str) -> bool:
    return is_whole(field) or kinds([field]) == "t"


def class_names(names: TextColumn) -> TextColumn:
    """Normalise class numbers that were written as floats, as numpy.savetxt writes 3.000e+00 for 3."""
    return names._replace(
        distinct=[f"{number(n):.0f}" if is_whole(n) and not n.isdecimal() else n for n in names.distinct]
    )


def _is_flag(field: str) -> bool:
    return is_whole(field) and number(field) <= 2


def in_fractions(fields: list[str]) -> bool:
    return all(-1 <= number(field) <= 2 for field in fields)


def boxes_at(file: LineFile, start: int) -> int:
    """Count the first rows that have the corners of a plausible box from column `start` on."""
    rows = [row[start : start + 8] for row, letters in file.head if letters[start : start + 8] == "n" * 8]
    corners = np.array([list(map(number, row)) for row in rows]).reshape(-1, 8)
    return int(is_plausible(np.nan_to_num(corners).clip(-MAX_VALUE, MAX_VALUE)).sum())


def class_may_be_first(file: LineFile) -> bool:
    has_nine = file.mostly("n{9}", lambda row: is_whole(row[0]))
    return has_nine and boxes_at(file, 1) >= max(boxes_at(file, 0), len(file.head) / 2)


def fits_dota(file: LineFile) -> bool:
    named = file.mostly("n{8}t.*")
    numbered = named or file.mostly("n{9,10}", lambda row: is_whole(row[8]) and all(map(_is_flag, row[9:])))
    return numbered and not _UNREADABLE.search(file.text) and not class_may_be_first(file)


def read_dota(file: LineFile) -> Part:
    parsed = file.parse(_DOTA)
    (texts,) = parsed.texts
    matches = {text: match for text in texts.distinct if (match := _DOTA_TEXT.fullmatch(text))}
    # If other lines end in a difficulty, "ship x" has an invalid difficulty and is not a two-word class.
    if any(match[2] for match in matches.values()):
        matches = {text: match for text, match in matches.items() if match[2] or " " not in text}
    _check_texts(file, parsed, matches.get, "a class and a difficulty", _DOTA)
    classes = TextColumn([matches[text][1] for text in texts.distinct], texts.of_row)
    part = Part(
        file.path, parsed.values, classes, texts.where(lambda text: bool((matches[text][2] or "").strip("0")))
    )
    part.lines, part.in_fractions = parsed.lines, are_fractions(parsed.values)
    return part


def fits_icdar(file: LineFile) -> bool:
    if not file.mostly("n{8}.+", lambda row: not in_fractions(row[:8])):
        return False
    # A text may end in ",0" too, but not on most lines.
    has_text = file.mostly("n{8}(n|n?t.*)", lambda row: len(row) == 9 or not _is_flag(row[-1]))
    # Texts with commas, such as 1,000, make lines of several widths.
    uneven = len({len(row) for row, _ in file.head}) > 1
    has_text = has_text or (uneven and any(letters.endswith("t") for _, letters in file.head))
    is_named = file.path.name.startswith("gt_img_") or (has_text and not class_may_be_first(file))
    return bool(_UNREADABLE.search(file.text) or (file.separator and is_named))


def _refuse_polygons(file: LineFile) -> None:
    """Reject curved text, which has more points. A text such as 1,000,000 is not mistaken for points."""
    for line, fields in file.rows():
        rest = kinds(fields[8:]) if len(fields) > 10 else ""
        if rest.startswith("nn") and rest != "nnn" and fields[9] != "000":
            points = np.reshape(list(map(number, fields[:10])), (5, 2))
            step = np.abs(points[4] - points[3]).max()
            if step <= np.ptp(points[:4], axis=0).max():
                raise InputError(
                    f"{file.at(line)}: a polygon of over four points; expected {_ICDAR.expected}"
                )


def read_icdar(file: LineFile) -> Part:
    """Read ICDAR 2015 labels. Unreadable text is marked ###, and the benchmark ignores those regions."""
    parsed = file.parse(_ICDAR)
    _refuse_polygons(file)
    unreadable = parsed.texts[0].where("###".__eq__)
    return Part(file.path, parsed.values, "text", unreadable, ignored=unreadable)


def _without_closing_corner(fields: list[str]) -> list[str]:
    """Drop the copy of the first corner with which Roboflow closes a box's outline."""
    is_closed = len(fields) == 11 and [x.strip() for x in fields[1:3]] == [x.strip() for x in fields[9:]]
    return fields[:9] if is_closed else fields


def fits_yolo(file: LineFile) -> bool:
    def is_box(row: list[str]) -> bool:
        return len(_without_closing_corner(row)) < 11 and _is_class(row[0]) and in_fractions(row[1:9])

    return file.mostly(".n{8,10}", is_box)


def read_yolo(file: LineFile) -> Part:
    layout = _YOLO_SCORED if file.mostly(".{10}") else _YOLO
    parsed = file.parse(layout, ((line, _without_closing_corner(fields)) for line, fields in file.rows()))
    _check_texts(file, parsed, _is_class, "a class", layout)
    part = Part(file.path, parsed.values[:, :8], class_names(parsed.texts[0]), lines=parsed.lines)
    check_range(part.shapes, part.where, -1, 2, "; YOLO-OBB corners are fractions of the image")
    part.in_fractions = True
    if layout is _YOLO_SCORED and parsed.values[:, 8].max() <= 1:  # a tracker writes its number there
        part.scores = parsed.values[:, 8]
    return part


def fits_ucas(file: LineFile) -> bool:
    return file.mostly(
        ".?n{13}", lambda row: all(map(_is_class, row[:-13])) and not in_fractions(row[-12:-5])
    )


def _agrees_with_upright_box(corners: Floats, upright: Floats) -> Flags:
    """Return whether the corners roughly match the upright box, which was annotated separately."""
    low, high = corners.reshape(-1, 4, 2).min(axis=1), corners.reshape(-1, 4, 2).max(axis=1)
    start, sides = upright[:, :2], upright[:, 2:]
    shared = (np.minimum(high, start + sides) - np.maximum(low, start)).clip(0).prod(axis=1)
    return shared > 0.25 * ((high - low).prod(axis=1) + sides.prod(axis=1) - shared)


def read_ucas(file: LineFile) -> Part:
    """Read UCAS-AOD labels. Only the corners are used, because the sign of theta is inconsistent."""
    layout = _UCAS_NAMED if file.mostly(".{14}") else _UCAS
    parsed = file.parse(layout)
    part = Part(file.path, parsed.values[:, :8])
    agree = _agrees_with_upright_box(part.shapes, parsed.values[:, 9:]) & (abs(parsed.values[:, 8]) <= 360)
    if agree.mean() < 0.5:
        _require(file, parsed, agree, "the last five numbers do not describe the corners' box", layout)
    # As published, the folders CAR and PLANE give the class, and each has its own P0001.
    folder = file.path.absolute().parent.name
    if parsed.texts:
        _check_texts(file, parsed, _is_class, "a class", layout)
        part.classes = class_names(parsed.texts[0])
    else:
        part.classes = folder.lower() if folder.lower() in ("car", "plane") else UNNAMED
    if folder.lower() in ("car", "plane"):
        part.images = [Image(f"{folder}/{file.path.stem}", file.path)]
    return part


def fits_vedai(file: LineFile) -> bool:
    def centred(row: list[str]) -> bool:
        values = list(map(number, row[-14:]))
        xs, ys = (values[6:10], values[10:]) if len(row) == 14 else (values[3:7], values[7:11])
        return abs(sum(xs) / 4 - values[0]) + abs(sum(ys) / 4 - values[1]) < 0.25 * (max(xs) - min(xs))

    return file.mostly(".?n{14}", centred)


def read_vedai(file: LineFile) -> Part:
    """Read VEDAI labels: either one image's file, or the combined file whose rows start with the image."""
    if file.mostly(".{14}"):
        expected = "cx cy angle class whole hidden x1 … x4 y1 … y4"
        layout = RowLayout(expected, range(14, 15), [6, 10, 7, 11, 8, 12, 9, 13], [slice(3, 4)])
    else:
        expected = "image cx cy angle x1 … x4 y1 … y4 class whole hidden"
        layout = RowLayout(expected, range(15, 16), [4, 8, 5, 9, 6, 10, 7, 11], [slice(12, 13), slice(1)])
    parsed = file.parse(layout)
    _require(file, parsed, np.array([fits_vedai(file)]), "cx and cy are not the corners' centre", layout)
    part = Part(file.path, parsed.values, parsed.texts[0], lines=parsed.lines)
    return with_images(part, parsed.texts[1]) if len(parsed.texts) > 1 else part


def with_images(part: Part, names: TextColumn) -> Part:
    """Give `part` the images that its rows name."""
    assert part.lines is not None
    rows = zip(names.distinct, names.first_rows().tolist(), strict=True)
    part.images = [Image(name, part.path, None, None, part.lines[row]) for name, row in rows]
    part.image_of_box = names.of_row
    return part


def fits_msra(file: LineFile) -> bool:
    """Require the suffix .gt or consecutively numbered rows, because other tables have seven numbers too."""
    counts = len(file.head) > 1 and all(row[0].strip() == str(i) for i, (row, _) in enumerate(file.head))
    whole = file.mostly("n{7}", lambda row: _is_flag(row[1]) and all(map(is_whole, row[4:6])))
    return (counts and whole) or (file.path.suffix.lower() == ".gt" and file.mostly("n{7}"))


def read_msra(file: LineFile) -> Part:
    """Read MSRA-TD500 labels, whose x and y are the top left corner before the box is rotated."""
    parsed = file.parse(_MSRA)
    index, difficult, x, y, w, h, theta = parsed.values.T
    good = (index % 1 == 0) & ((difficult == 0) | (difficult == 1))
    _require(file, parsed, good, "the line does not start with an index and a 0 or 1", _MSRA)
    return Part(file.path, np.stack([x + w / 2, y + h / 2, w, h, theta], axis=1), "text", difficult == 1)


def fits_fddb(file: LineFile) -> bool:
    has_count = len(file.titles) >= 2 and file.titles[-1][1].strip(PADDING).isdecimal()
    return has_count and file.head[0][1] == "n" * 6


def read_fddb(file: LineFile) -> Part:
    """Read each image's name, number of faces and ellipses. An ellipse becomes the box around it."""
    lines = [(line, text.strip(PADDING)) for line, text in file.content()]
    at = next((i for i, (_, text) in enumerate(lines[1:]) if text.isdecimal()), 0)
    images, counts, rows = [], [], []
    while at < len(lines):
        (line, name), count = lines[at], "".join(text for _, text in lines[at + 1 : at + 2])
        if not count.isdecimal() or len(count) > 9 or at + 2 + int(count) > len(lines):
            raise InputError(f"{file.at(line)}: expected an image's name, a count, and that many ellipses")
        images.append(Image(name, file.path, line=line))
        counts.append(int(count))
        rows += [(line, split(text, file.separator)) for line, text in lines[at + 2 : at + 2 + counts[-1]]]
        at += 2 + counts[-1]
    values = file.parse(_FDDB, rows).values
    part = Part(file.path, values[:, [3, 4, 0, 1, 2]] * [1, 1, 2, 2, 1], "face", images=images)
    part.image_of_box = np.repeat(np.arange(len(images)), counts)
    part.scores = values[:, 5] if (values[:, 5] != 1).any() else None
    return part
