"""Plain tables of boxes: CSV, with or without a header, and .npy."""

import math
import re
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations.lines import Layout, LineFile, mostly_words, shape, split
from rotbench.annotations.records import Floats, NotLabels, Part, check_range
from rotbench.errors import InputError

# A headerless row: five or eight numbers side by side, with only text around them.
PLAIN_ROW = re.compile(r"t*(n{5}|n{8})t*")

# Each column's names, the most telling first.
_CENTRE = ("c{}", "{}c", "{}center", "{}centre", "center{}", "centre{}", "{}ctr", "ctr{}", "mboxc{}", "{}")
_SIDE = [box + side for box in ("box", "bbox", "mbox", "obb", "b", "") for side in ("{0[0]}", "{0}")]
_OF_IMAGE = re.compile(r"img|image|^im?[wh]$|^imwidth$|tile|frame|page|orig")
_BOX = [
    [name.format("x") for name in _CENTRE],
    [name.format("y") for name in _CENTRE],
    [name.format("width") for name in _SIDE],
    [name.format("height") for name in _SIDE],
    ["theta", "θ", "angle", "ang", "mboxang", "rotation", "rot", "phi", "r", "a"],
]
_CORNERS = [[[f"{axis}{first + i}"] for i in range(4) for axis in "xy"] for first in (1, 0)]
_UNIT = re.compile(r"(?:in)?(?:(?P<degrees>deg(?:rees?)?|°)|(?P<radians>rad(?:ians?)?)|px|pixels?)$")
_TOTAL = re.compile(r'\W*(grand total|totals?|sum|average|mean)[:"]*[,;|\t]', re.IGNORECASE)
_FULL_TURN = 2 * math.pi + 0.02  # with room for rounding


class Header(NamedTuple):
    layout: Layout
    separator: str | None
    unit: str | None
    line: int


def _name_and_unit(cell: str) -> tuple[str, str | None]:
    name = re.sub(r"[^\w°]|_", "", cell.casefold())
    unit = _UNIT.search(name)
    return (name[: unit.start()] or "angle", unit.lastgroup) if unit else (name, None)


def _other_width(names: list[str]) -> int | None:
    """The column of a second width that has a height beside it, and is not named as the image's."""
    for column, name in enumerate(names):
        heights = {name.replace("width", "height"), re.sub("^w|w$", "h", name)} - {name}
        if name != "width" and heights.intersection(names) and not _OF_IMAGE.search(name):
            return column
    return None


def find_header(file: LineFile) -> Header | None:
    for number, line in reversed(file.titles):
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
                    raise InputError(f"{file.at(number)}: two columns are named {cells[column].strip()!r}")
            # Many exports give the image's size as width and height.
            if "width" in chosen and (other := _other_width(names)) is not None:
                raise InputError(
                    f"{file.at(number)}: the box's width may be {cells[columns[2]].strip()!r} or"
                    f" {cells[other].strip()!r}; name its sides w and h"
                )
            difficult = next(
                (slice(i, i + 1) for i, name in enumerate(names) if name.startswith("difficult")), None
            )
            expected = f"the {len(cells)} columns named on line {number}"
            layout = Layout(expected, range(len(cells), len(cells) + 1), columns, difficult)
            return Header(layout, separator, named[columns[-1]][1], number)
    return None


def refuse_unknown_header(file: LineFile) -> None:
    """Columns with other names, such as xmin and xmax, must not be taken by their position."""
    if not file.titles:
        return
    number, line = file.titles[-1]
    cells = [cell for cell in split(line, file.separator or "\t") if cell.strip()]
    if len(cells) == 1 and re.search(r"\b(x_?min|x1|cx|w|width)\b", line, re.IGNORECASE):
        cells = line.lstrip("# ").split()
    if mostly_words(line) and len(cells) >= max(4, len(next(file.rows())[1]) - 1):
        raise NotLabels(
            f"{file.at(number)}: the header {line.strip()[:60]!r} names neither cx, cy, w, h, theta"
            " nor x1, y1 … x4, y4; rename the columns"
        )


def _plain_layout(file: LineFile) -> Layout:
    head = list(islice(file.rows(), 9))
    line, fields = head[0]
    if fields == [str(i) for i in range(len(fields))]:  # what pandas writes over unnamed columns
        file.start = line
    shapes = Counter(shape(fields) for _, fields in head).most_common()
    if not (found := next(filter(None, (PLAIN_ROW.fullmatch(letters) for letters, _ in shapes)), None)):
        raise InputError(f"{file.at(line)}: a table with no header needs 5 or 8 numbers a row; add a header")
    width, numbers = len(found[0]), "cx cy w h theta" if len(found[1]) == 5 else "x1 y1 … x4 y4"
    return Layout(f"{width} fields with {numbers}", range(width, width + 1), slice(*found.span(1)))


def _part(format: str, values: Floats, unit: str | None, where: Callable[[int], str]) -> Part:
    if values.shape[1] == 8:
        fractions = np.abs(values - 0.5).max(initial=0) <= 1 and (values % 1).any()
        return Part(format, values, normalised=bool(fractions))
    if unit == "degrees":
        values[:, 4] = np.radians(values[:, 4])
    elif unit is None and (large := np.abs(values[:, 4]) > _FULL_TURN).any():
        row = int(large.argmax())
        raise InputError(
            f"{where(row)}: the angle {values[row, 4]:g} is more than a full turn in radians;"
            " give --format degrees or --format radians"
        )
    return Part(format, values)


def read_table(file: LineFile, header: Header | None, unit: str | None) -> Part:
    if header:
        file.separator = header.separator
        file.end_titles_at(header.line)
        parsed = file.parse(header.layout, trim=False)
        unit = header.unit or unit
    else:
        parsed = file.parse(_plain_layout(file))
    if parsed.lines and _TOTAL.match(file.line(parsed.lines[-1])):
        raise InputError(f"{file.at(parsed.lines[-1])}: a row of totals is not a box; remove it")
    part = _part("csv", parsed.values, unit, lambda row: file.at(parsed.lines[row]))
    part.difficult = parsed.count(lambda text: text.casefold() not in ("", "0", "0.0", "false", "no"))
    return part


def read_npy(path: Path, unit: str | None) -> Part:
    try:  # mapped, so that the shape is known before anything is loaded; a map never unpickles
        stored = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, SyntaxError) as error:
        raise InputError(f"{path} is not a .npy file of numbers: {' '.join(str(error).split())}") from error
    width = 8 if stored.shape[-2:] == (4, 2) else stored.shape[-1] if stored.ndim else 0
    if stored.dtype.kind not in "fiu" or width not in (5, 8):
        raise NotLabels(
            f"{path} holds {stored.dtype} of shape {stored.shape};"
            " expected numbers of shape (N, 5), (N, 8) or (N, 4, 2)"
        )
    values = np.array(stored, np.float64).reshape(-1, width)

    def where(row: int) -> str:
        return f"{path}, row {row}"

    check_range(values, where)
    return _part("npy", values, unit, where)
