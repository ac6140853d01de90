"""Text files with one box a line: their separator, their titles, and their numbers."""

import csv
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotbench.annotations.folders import reading
from rotbench.annotations.records import Floats, NotLabels, check_range
from rotbench.errors import InputError
from rotbench.output.wording import counted

MAX_TITLE_LINES = 100
MAX_LINE_LENGTH = 100_000

_NUMBER = re.compile(r"\s*[-+]?((\d+(\.\d*|,\d+)?|\.\d+)(e[-+]?\d+)?|nan|inf)\s*", re.IGNORECASE)
# A whole field whose comma cannot be a thousands separator, as the one in 1,234 can.
_DECIMAL_COMMA = re.compile(
    r'(?<![^\s;|"])[-+]?(0,\d+|\d{4,},\d+|\d+,(\d\d?|\d{4,}))([eE][-+]?\d+)?(?![^\s;|"])'
)
_METADATA = re.compile(r'"?(imagesource|gsd|acquisition dates?)\s*:', re.IGNORECASE)
_LONE_NUMBER = re.compile(r"(?<![\w.])\d+")
_PADDING = " \t,;|`\"'\xa0\x1a"
_RULE = _PADDING + "-=:+"  # a line of these alone is drawn under a header


@dataclass(frozen=True)
class Layout:
    """Where a format keeps its numbers and its text."""

    expected: str  # the line as an error message describes it
    widths: range  # how many fields a line may have
    numbers: slice | Sequence[int]
    text: slice | None = None


class Parsed(NamedTuple):
    values: Floats  # one row for each line
    lines: Sequence[int]  # each row's line number
    texts: list[str]  # the distinct texts, so that a caller checks each only once
    text_of_row: NDArray[np.int64]

    def first_line(self, text: int) -> int:
        return self.lines[int((self.text_of_row == text).argmax())]

    def count(self, wanted: Callable[[str], bool]) -> int:
        return int(np.array([wanted(text) for text in self.texts], bool)[self.text_of_row].sum())


def shape(fields: Sequence[str]) -> str:
    """One letter for each field: n for a number, t for text."""
    return "".join(["n" if _NUMBER.fullmatch(field) else "t" for field in fields])


def split(line: str, separator: str | None) -> list[str]:
    """None splits at any run of blanks. A quote never spans lines: ICDAR's texts hold unpaired ones."""
    if '"' not in line:
        return line.split(separator)
    line = line if separator else " ".join(line.split())
    return next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))


def mostly_words(line: str) -> bool:
    return len(_LONE_NUMBER.findall(line)) < 4


def _is_remark(line: str) -> bool:
    """A row that starts with #DIV/0! or with the image #1.png is not a comment."""
    if line.startswith("#"):
        return line[1:2] in " \t#" or mostly_words(line)
    return not line or bool(_METADATA.match(line))


def _first_row(lines: list[tuple[int, str]], separator: str | None) -> int:
    """The number of the last line, a row; or of an earlier one that is a broken row, and so no title."""
    shapes = [(number, shape(split(line.rstrip(_PADDING), separator))) for number, line in lines]
    first, usual = shapes.pop()
    lead = usual[: usual.find("n") + 1]
    for number, own in reversed(shapes):
        as_wide = len(own) == len(usual)
        if as_wide and separator and "n" not in own:  # a header, and what is above one is a title
            break
        if own.startswith(lead + "n") or (as_wide and (own.startswith(lead) or (separator and "nn" in own))):
            first = number
    return first


def _with_decimal_comma(field: str) -> float:
    """A point in such a file may mark thousands, so it is made to fail."""
    return float(field.replace(".", "?").replace(",", "."))


class LineFile:
    """A text file, divided into the titles and the rows that start at the first line of numbers."""

    def __init__(self, path: Path) -> None:
        with reading(path):
            text = path.read_text(encoding="utf-8-sig", errors="backslashreplace")
        if "\0" in text:
            raise InputError(
                f"{path} has NUL bytes, so it is not UTF-8 text; if it holds labels, save it as UTF-8"
            )
        self.path = path
        # Files that were joined end to end have byte-order marks in the middle.
        self._lines = text.replace("\ufeff", "").replace("−", "-").split("\n")
        if max(map(len, self._lines)) > MAX_LINE_LENGTH:
            number = next(i for i, line in enumerate(self._lines, 1) if len(line) > MAX_LINE_LENGTH)
            raise InputError(f"{self.at(number)}: longer than the limit of {MAX_LINE_LENGTH:,} characters")
        self.separator: str | None = None
        self.start = self._find_start()
        self.titles = [
            (i, line) for i, line in enumerate(self._lines[: self.start], 1) if line.strip(_PADDING)
        ]
        has_commas = self.separator != "," and "," in text and _DECIMAL_COMMA.search(text)
        self.number: Callable[[str], float] = _with_decimal_comma if has_commas else float

    @property
    def empty(self) -> bool:
        return self.start == len(self._lines)

    def at(self, line: int) -> str:
        return f"{self.path}:{line}"

    def line(self, number: int) -> str:
        return self._lines[number - 1]

    def _content(self, start: int) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(islice(self._lines, start, None), start + 1):
            if line[:1].isdigit() or not _is_remark(line.strip(_PADDING)):
                yield number, line

    def _find_start(self) -> int:
        """Also settles the separator: the one that finds the most numbers in the first line of numbers."""
        before: list[tuple[int, str]] = []
        broken, is_box = None, False  # the first line that starts with numbers
        for number, line in islice(self._content(0), MAX_TITLE_LINES + 1):
            shapes = {
                mark: shape(split(line, mark)) for mark in (None, ";", ",", "|") if not mark or mark in line
            }
            separator = max(shapes, key=lambda mark: shapes[mark].count("n"))
            letters = shapes[separator]
            # Prose has numbers here and there; only a table may have text between them.
            if "nnnn" in letters or (letters.count("n") >= 4 and (separator or "\t" in line)):
                self.separator = separator
                return min(_first_row([*before, (number, line)], separator), broken or number) - 1
            if not broken and letters.startswith("nn"):
                broken, self.separator = number, separator
                is_box = letters.startswith("nnn") or not mostly_words(line)
            before.append((number, line))
        if broken and is_box:
            return broken - 1
        # An image with no object may be saved as a header alone.
        if len(before) > 1 or any("x1" not in line.lower() for _, line in before):
            number, line = before[0]
            is_dota = any(map(_METADATA.match, self._lines[:number]))  # then it is broken, not another kind
            raise (InputError if is_dota else NotLabels)(
                f"{self.at(number)}: {line[:40]!r} is not a box, and no box follows it"
            )
        return len(self._lines)

    def end_titles_at(self, header: int) -> None:
        """Whatever follows a table's header is a row."""
        below = (number for number, line in self.titles if number > header and line.strip(_RULE))
        self.start = next(below, self.start + 1) - 1
        self.titles = [title for title in self.titles if title[0] <= self.start]

    def rows(self, trim: bool = True) -> Iterator[tuple[int, list[str]]]:
        """`trim` drops the empty cells that a spreadsheet leaves at either end."""
        separator = self.separator
        ends = f" \t{separator or ''}" if trim else ""
        # Files that were joined end to end repeat their header.
        titles = {line for _, line in self.titles}
        for number, line in self._content(self.start):
            if not titles or line not in titles:
                fields = split(line.strip(ends), separator)
                while trim and len(fields) > 1 and not fields[-1]:  # empty, but quoted
                    fields.pop()
                yield number, fields

    def parse(self, layout: Layout, trim: bool = True) -> Parsed:
        numbers, widths, text, convert = layout.numbers, layout.widths, layout.text, self.number
        pick = itemgetter(numbers) if isinstance(numbers, slice) else itemgetter(*numbers)
        values, lines, text_of_row = array("d"), array("q"), array("q")
        texts: dict[str, int] = {}
        for line, fields in self.rows(trim):
            while len(fields) not in widths:
                if len(fields) < widths.start or fields[-1].strip():
                    raise self._wrong_width(line, len(fields), layout)
                fields.pop()
            try:
                values.extend(map(convert, pick(fields)))
            except ValueError:
                raise self._not_a_number(line, pick(fields), layout) from None
            lines.append(line)
            if text:
                text_of_row.append(texts.setdefault(" ".join(fields[text]), len(texts)))
        table = np.frombuffer(values).reshape(-1, len(pick(range(widths.start))))
        check_range(table, lambda row: self.at(lines[row]))
        return Parsed(table, lines, [text.strip() for text in texts], np.frombuffer(text_of_row, np.int64))

    def _wrong_width(self, line: int, width: int, layout: Layout) -> InputError:
        advice = "; a quoted cell may not span lines" if self.line(line).count('"') % 2 else ""
        return InputError(
            f"{self.at(line)}: found {counted(width, 'field')}; expected {layout.expected}{advice}"
        )

    def _not_a_number(self, line: int, fields: Sequence[str], layout: Layout) -> InputError:
        for field in fields:
            try:
                self.number(field)
            except ValueError:
                break
        if re.fullmatch(r"[-+]?\d+([.,\s]\d+)+", field.strip()):
            problem = "is ambiguous; write numbers with one kind of decimal mark and no thousands separator"
        else:
            problem = f"is not a number; expected {layout.expected}"
        return InputError(f"{self.at(line)}: {field[:40]!r} {problem}")
