"""Read plain tables of boxes: CSV files, with or without a header, and .npy files."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations.lines import LineFile, RowLayout, is_whole, kinds, mostly_words, number, split
from rotbench.annotations.records import NotLabels, Part, check_range, is_set
from rotbench.annotations.shapes import FULL_TURN, are_fractions
from rotbench.annotations.task1 import TASK1_NAME, class_of
from rotbench.annotations.text_formats import class_names, with_images
from rotbench.errors import InputError

# A headerless row: five or eight numbers side by side, with only text around them.
_PLAIN_ROW = re.compile(r"t*(n{5}|n{8})t*")

# The names that each column may have, starting with the least ambiguous.
_CENTRE = ("c{}", "{}c", "{}center", "{}centre", "center{}", "centre{}", "{}ctr", "ctr{}", "mboxc{}", "{}")
_SIDE = [box + side for box in ("box", "bbox", "mbox", "obb", "b", "") for side in ("{0[0]}", "{0}")]
_IMAGE_DIMENSION = re.compile(r"img|image|^im?[wh]$|^imwidth$|tile|frame|page|orig")
_BOX = [
    [name.format("x") for name in _CENTRE],
    [name.format("y") for name in _CENTRE],
    [name.format("width") for name in _SIDE],
    [name.format("height") for name in _SIDE],
    ["theta", "θ", "angle", "ang", "mboxang", "rotation", "rot", "phi", "r", "a"],
]
_IN_RADIANS = ("theta", "θ", "mboxang")  # a column with any other name for the angle needs a unit
_CORNERS = [[[f"{axis}{first + i}"] for i in range(4) for axis in "xy"] for first in (1, 0)]
_EXTRA_COLUMNS = {
    "image": [
        "filename",
        "imagename",
        "imgname",
        "image",
        "img",
        "file",
        "imagepath",
        "path",
        "imageid",
        "imgid",
    ],
    "class": ["classname", "class", "label", "category", "cls", "name", "classid", "categoryid"],
    "difficult": ["difficult", "difficulty"],
    "ignored": ["ignore", "ignored", "iscrowd"],
    "score": ["score", "confidence", "conf"],
}
_UNIT = re.compile(r"(?:in)?(?:(?P<degrees>deg(?:rees?)?|°)|(?P<radians>rad(?:ians?)?)|px|pixels?)$")
_TOTAL = re.compile(r'\W*(grand total|totals?|sum|average|mean)[:"]*[,;|\t]', re.IGNORECASE)


class Header(NamedTuple):
    width: int
    columns: list[int]  # the columns that hold the box or its corners
    extra_columns: dict[str, int]  # the columns of the image, class, flags and score
    separator: str | None
    unit: str | None
    line: int
    last_name: str  # the name of the last of `columns`, which is the angle if they hold a box


def _name_and_unit(cell: str) -> tuple[str, str | None]:
    name = re.sub(r"[^\w°]|_", "", cell.casefold())
    unit = _UNIT.search(name)
    return (name[: unit.start()] or "angle", unit.lastgroup) if unit else (name, None)


def _other_width(names: list[str]) -> int | None:
    """Return the column of a second width and height that are not named as the image's, if there is one."""
    for column, name in enumerate(names):
        heights = {name.replace("width", "height"), re.sub("^w|w$", "h", name)} - {name}
        if name != "width" and heights.intersection(names) and not _IMAGE_DIMENSION.search(name):
            return column
    return None


def find_header(file: LineFile) -> Header | None:
    """Return the last title line that names the columns of a box or of four corners, if there is one."""
    for at, line in reversed(file.titles):
        # In a table, a tab ends a cell that may be empty or hold blanks.
        separator = file.separator or ("\t" if "\t" in line else None)
        cells = split(line.lstrip("# ").rstrip(f" \t{separator or ''}"), separator)
        named = [_name_and_unit(cell) for cell in cells]
        names = [name for name, _ in named]
        for wanted in (*_CORNERS, _BOX):
            chosen = [next((name for name in choices if name in names), "") for choices in wanted]
            if not all(chosen):
                continue
            columns = [names.index(name) for name in chosen]
            for column in columns:  # an angle may be given once in each unit
                if named.count(named[column]) > 1:
                    raise InputError(f"{file.at(at)}: two columns are named {cells[column].strip()!r}")
            if len(chosen) == 8 and sum(bool(re.fullmatch(r"x\d+", name)) for name in set(names)) > 4:
                raise InputError(
                    f"{file.at(at)}: the header names over four points, but a box has four corners"
                )
            # Many exports give the image's size as width and height.
            if "width" in chosen and (other := _other_width(names)) is not None:
                raise InputError(
                    f"{file.at(at)}: the box's width may be {cells[columns[2]].strip()!r} or"
                    f" {cells[other].strip()!r}; name its sides w and h"
                )
            matching = {
                key: [names.index(n) for n in choices if n in names]
                for key, choices in _EXTRA_COLUMNS.items()
            }
            extra_columns = {key: places[0] for key, places in matching.items() if places}
            return Header(
                len(cells), columns, extra_columns, separator, named[columns[-1]][1], at, chosen[-1]
            )
    return None


def refuse_unknown_header(file: LineFile) -> None:
    """Reject a header with unknown names, such as xmin, so that its columns are not read by position."""
    if not file.titles:
        return
    at, line = file.titles[-1]
    cells = [cell for cell in split(line, file.separator or "\t") if cell.strip()]
    if len(cells) == 1 and re.search(r"\b(x_?min|x1|cx|w|width)\b", line, re.IGNORECASE):
        cells = line.lstrip("# ").split()
    if mostly_words(line) and len(cells) >= max(4, len(file.head[0][0]) - 1):
        raise NotLabels(
            f"{file.at(at)}: the header {line.strip()[:60]!r} names neither cx, cy, w, h, theta"
            " nor x1, y1 … x4, y4; rename the columns"
        )


def is_visdrone(file: LineFile) -> bool:
    """Return whether the rows are VisDrone's: left, top, w, h, and then four small integers."""
    most = (1, 11, 2, 2)
    return file.mostly(
        "n{8}", lambda row: all(is_whole(a) and number(a) <= b for a, b in zip(row[4:], most, strict=True))
    )


def fits_corners(file: LineFile) -> bool:
    """Return whether the rows are eight numbers with no header. Text after them means DOTA or ICDAR."""
    return file.mostly("n{8}|t+n{8}t*") and not is_visdrone(file)


def _part(path: Path, values: np.ndarray, unit: str | None) -> Part:
    part = Part(path, values)
    if values.shape[1] == 8:
        part.in_fractions = are_fractions(values, margin=0.5)
    elif unit == "degrees":
        values[:, 4] = np.radians(values[:, 4])
    part.needs_unit = values.shape[1] == 5 and unit is None
    return part


def set_unit(part: Part, unit: str | None, rules: int) -> None:
    """Convert the angles of a part that `needs_unit` to radians. `unit` is the one that --format gives."""
    angles = part.shapes[:, 4]
    if unit is None and part.unit_question and len(part) and rules > 1:
        raise InputError(part.unit_question)
    if unit == "degrees":
        np.radians(angles, out=angles)
    elif unit is None and (large := np.abs(angles) > FULL_TURN).any():
        row = int(large.argmax())
        raise InputError(
            f"{part.where(row)}: the angle {angles[row]:g} is more than a full turn in radians;"
            " give --format degrees if it is in degrees, clockwise with y down"
        )


def _read_by_header(file: LineFile, header: Header) -> Part:
    file.separator = header.separator
    file.end_titles_at(header.line)
    texts = {key: slice(column, column + 1) for key, column in header.extra_columns.items() if key != "score"}
    scores = [header.extra_columns["score"]] if "score" in header.extra_columns else []
    expected, widths = (
        f"the {header.width} columns named on line {header.line}",
        range(header.width, header.width + 1),
    )
    # A table of labels may have no number in its score column.
    scores = [
        i for i in scores if all(kinds(row[i : i + 1]) == "n" for _, row in islice(file.rows(False), 100))
    ]
    parsed = file.parse(
        RowLayout(expected, widths, header.columns + scores, list(texts.values())), file.rows(trim=False)
    )
    named = dict(zip(texts, parsed.texts, strict=True))
    part = _part(file.path, parsed.values[:, : len(header.columns)], header.unit)
    part.lines, part.scores = parsed.lines, parsed.values[:, -1] if scores else None
    part.first_class = None
    if part.needs_unit and header.last_name not in _IN_RADIANS:
        part.unit_question = (
            f"{file.at(header.line)}: the column {header.last_name!r} may hold degrees or radians; if it"
            " turns the box clockwise about its centre, give --format degrees or --format radians,"
            " or rename it to angle_deg or angle_rad"
        )
    if "class" in named:
        part.classes = class_names(named["class"])
    elif TASK1_NAME.match(file.path.name):
        part.classes = class_of(file.path)
    if "difficult" in named:
        part.difficult = named["difficult"].where(is_set)
    if "ignored" in named:
        part.ignored = named["ignored"].where(is_set)
    return with_images(part, named["image"]) if "image" in named else part


def _read_by_position(file: LineFile) -> Part:
    refuse_unknown_header(file)
    line, fields = next(file.rows())
    if fields == [str(i) for i in range(len(fields))]:  # what pandas writes over unnamed columns
        file.start = line
    usual = (letters for letters, _ in Counter(letters for _, letters in file.head).most_common())
    if not (plain_row := next(filter(None, map(_PLAIN_ROW.fullmatch, usual)), None)):
        raise InputError(
            f"{file.at(line)}: a table with no header needs 5 or 8 numbers per row; add a header"
        )
    width, numbers = len(plain_row[0]), "cx cy w h theta" if len(plain_row[1]) == 5 else "x1 y1 … x4 y4"
    parsed = file.parse(
        RowLayout(f"{width} fields with {numbers}", range(width, width + 1), slice(*plain_row.span(1)))
    )
    part = _part(file.path, parsed.values, None)
    part.lines = parsed.lines
    return part


def read_csv(file: LineFile) -> Part:
    header = find_header(file)
    part = _read_by_header(file, header) if header else _read_by_position(file)
    if part.lines and _TOTAL.match(file.line(part.lines[-1])):
        raise InputError(f"{part.where(-1)}: a row of totals is not a box; remove it")
    return part


def read_npy(path: Path) -> Part:
    try:  # mapped, so that the shape is known before anything is loaded; a map never unpickles
        stored = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy parses the header as Python, so a damaged one raises almost anything
        raise InputError(f"{path} is not a .npy file of numbers: {' '.join(str(error).split())}") from error
    width = 8 if stored.shape[-2:] == (4, 2) else stored.shape[-1] if stored.ndim else 0
    if stored.dtype.kind not in "fiu" or width not in (5, 8):
        raise NotLabels(
            f"{path} holds {stored.dtype} of shape {stored.shape};"
            " expected numbers of shape (N, 5), (N, 8) or (N, 4, 2)"
        )
    values = np.array(stored, np.float64).reshape(-1, width)
    check_range(values, lambda row: f"{path}, row {row}")
    return _part(path, values, None)
