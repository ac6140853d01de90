"""Parse text files with one box per line: find the separator and the title lines, and read the numbers."""

import csv
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotbench.annotations.arrow import read_columns
from rotbench.annotations.records import Floats, NotLabels, TextColumn, check_range
from rotbench.errors import InputError
from rotbench.output.wording import counted

MAX_TITLE_LINES = 100
MAX_LINE_LENGTH = 100_000
MAX_LINES = 50_000_000
_HEAD = 6  # the number of rows from which a file's layout is recognised
_MANY_ROWS = 200

_NUMBER = re.compile(r"\s*[-+]?((\d+(\.\d*|,\d+)?|\.\d+)(e[-+]?\d+)?|nan|inf)\s*", re.IGNORECASE)
# A whole field whose comma cannot be a thousands separator, as the one in 1,234 can.
_DECIMAL_COMMA = re.compile(
    r'(?<![^\s;|"])[-+]?(0,\d+|\d{4,},\d+|\d+,(\d\d?|\d{4,}))([eE][-+]?\d+)?(?![^\s;|"])'
)
_ZEROS = str.maketrans("123456789", "0" * 9)
_METADATA = re.compile(r'"?(imagesource|gsd|acquisition dates?)\s*:', re.IGNORECASE)
_LONE_NUMBER = re.compile(r"(?<![\w.])\d+")
PADDING = " \t,;|`\"'\xa0\x1a"
_RULE = PADDING + "-=:+"  # the characters of a line that underlines a header


class RowLayout(NamedTuple):
    """The columns in which a format keeps its numbers and its text."""

    expected: str  # the line as an error message describes it
    widths: range  # how many fields a line may have
    numbers: slice | Sequence[int]
    texts: Sequence[slice] = ()  # the fields in each slice are joined by spaces


class ParsedRows(NamedTuple):
    values: Floats  # one row for each line
    lines: Sequence[int]  # each row's line number
    texts: list[TextColumn]


def kinds(fields: Sequence[str]) -> str:
    """Return one letter per field: n for a number, t for text."""
    # Replacing all digits by zeros leaves few distinct lines, so the cache is usually hit.
    return (
        _kinds("\n".join(fields).translate(_ZEROS).replace("0000", "0").replace("00", "0")) if fields else ""
    )


@lru_cache(maxsize=4096)
def _kinds(fields: str) -> str:
    return "".join(["n" if _NUMBER.fullmatch(field) else "t" for field in fields.split("\n")])


@lru_cache(maxsize=4096)
def _matches(pattern: str, letters: str) -> bool:
    return bool(re.fullmatch(pattern, letters))


def number(field: str) -> float:
    """Convert a field that `kinds` calls a number."""
    return float(field.replace(",", "."))


def is_whole(field: str) -> bool:
    return field.isdecimal() or (kinds([field]) == "n" and number(field) >= 0 and number(field).is_integer())


def split(line: str, separator: str | None) -> list[str]:
    """Split a line at `separator`, or at white space if that is None.

    A quoted cell never spans lines, because ICDAR's files have unpaired quotes.
    """
    if '"' not in line:
        return line.split(separator)
    line = line if separator else " ".join(line.split())
    return next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))


def mostly_words(line: str) -> bool:
    return len(_LONE_NUMBER.findall(line)) < 4


def _is_remark(line: str) -> bool:
    """Return whether a line is empty, a comment or metadata. Rows may start with #DIV/0! or #1.png."""
    if line.startswith("#"):
        return line[1:2] in " \t#" or mostly_words(line)
    return not line or bool(_METADATA.match(line))


def _first_row(above: list[tuple[int, str]], row: tuple[int, str], separator: str | None) -> int:
    """Return the line number at which the rows begin.

    That is the number of `row`, unless a line above it has a similar layout. Such a line is a damaged row,
    and must be reported instead of being skipped as a title.
    """
    first, usual = row[0], kinds(split(row[1].rstrip(PADDING), separator)) if above else ""
    lead = usual[: usual.find("n") + 1]
    for line, text in reversed(above):
        own = kinds(split(text.rstrip(PADDING), separator))
        as_wide = len(own) == len(usual)
        if as_wide and separator and "n" not in own:  # this is a header, so all above it are titles
            break
        if own.startswith(lead + "n") or (as_wide and (own.startswith(lead) or (separator and "nn" in own))):
            first = line
    return first


def _with_decimal_comma(field: str) -> float:
    """Parse a number with a decimal comma. A point is an error, because it may separate thousands."""
    return float(field.replace(".", "?").replace(",", "."))


class LineFile:
    """A text file, divided into the titles and the rows that start at the first line of numbers."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        if b"\0" in data:
            raise InputError(
                f"{path} has NUL bytes, so it is not UTF-8 text; if it holds labels, save it as UTF-8"
            )
        # Files that were joined end to end have byte-order marks in the middle.
        text = data.decode(errors="backslashreplace").replace("\ufeff", "").replace("−", "-")
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        self.text = text = text.rstrip("\n")
        if text.count("\n") >= MAX_LINES:
            raise InputError(f"{path} has more than the limit of {MAX_LINES:,} lines")
        self._lines = text.split("\n")
        if max(map(len, self._lines)) > MAX_LINE_LENGTH:
            line = next(i for i, line in enumerate(self._lines, 1) if len(line) > MAX_LINE_LENGTH)
            raise InputError(f"{self.at(line)}: longer than the limit of {MAX_LINE_LENGTH:,} characters")
        self.separator: str | None = None
        self.start = self._find_start()
        self.titles = [
            (i, line) for i, line in enumerate(self._lines[: self.start], 1) if line.strip(PADDING)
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

    def content(self, start: int = 0) -> Iterator[tuple[int, str]]:
        """Yield the numbered lines that are neither empty nor a comment."""
        for line, text in enumerate(islice(self._lines, start, None), start + 1):
            if text[:1].isdigit() or not _is_remark(text.strip(PADDING)):
                yield line, text

    def _find_start(self) -> int:
        """Find the first line of numbers, and choose the separator that finds the most numbers in it."""
        above: list[tuple[int, str]] = []
        broken, is_box = None, False  # the first line that starts with numbers
        for line, text in islice(self.content(), MAX_TITLE_LINES + 1):
            kinds_by_mark = {
                mark: kinds(split(text, mark)) for mark in (None, *";,|") if not mark or mark in text
            }
            separator = max(kinds_by_mark, key=lambda mark: kinds_by_mark[mark].count("n"))
            letters = kinds_by_mark[separator]
            # Prose has numbers here and there; only a table may have text between them.
            if "nnnn" in letters or (letters.count("n") >= 4 and (separator or "\t" in text)):
                self.separator = separator
                return min(_first_row(above, (line, text), separator), broken or line) - 1
            if not broken and letters.startswith("nn"):
                broken, self.separator = line, separator
                is_box = letters.startswith("nnn") or not mostly_words(text)
            above.append((line, text))
        if broken and is_box:
            return broken - 1
        # An image with no object may be saved as a header alone.
        if len(above) > 1 or any("x1" not in text.lower() for _, text in above):
            line, text = above[0]
            is_dota = any(
                map(_METADATA.match, self._lines[:line])
            )  # DOTA's metadata proves it is a label file
            raise (InputError if is_dota else NotLabels)(
                f"{self.at(line)}: {text[:40]!r} is not a box, and no box follows it"
            )
        return len(self._lines)

    def end_titles_at(self, header: int) -> None:
        """Treat every line after the line number `header` as a row, except one that underlines the header."""
        below = (line for line, text in self.titles if line > header and text.strip(_RULE))
        self.start = next(below, self.start + 1) - 1
        self.titles = [title for title in self.titles if title[0] <= self.start]

    def rows(self, trim: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and fields. `trim` drops the empty cells at either end of a row."""
        separator = self.separator
        ends = f" \t{separator or ''}" if trim else ""
        # Files that were joined end to end repeat their header.
        titles = {text for _, text in self.titles}
        for line, text in self.content(self.start):
            if not titles or text not in titles:
                fields = split(text.strip(ends), separator)
                while trim and len(fields) > 1 and not fields[-1]:  # empty, but quoted
                    fields.pop()
                yield line, fields

    @cached_property
    def head(self) -> list[tuple[list[str], str]]:
        """The fields of the first rows, with their `kinds`."""
        return [(fields, kinds(fields)) for _, fields in islice(self.rows(), _HEAD)]

    def mostly(self, pattern: str, test: Callable[[list[str]], bool] = bool) -> bool:
        """Return whether at least half of the first rows have matching `kinds` and pass `test`."""
        fitting = 0
        for fields, letters in self.head:
            fitting += _matches(pattern, letters) and test(fields)
            if 2 * fitting >= len(self.head):
                return True
        return False

    def parse(self, layout: RowLayout, rows: Iterable[tuple[int, list[str]]] | None = None) -> ParsedRows:
        """Parse the rows by `layout`. A format that selects its own rows passes them as `rows`."""
        parsed = self._parse_at_once(layout) or self._parse_by_line(
            layout, self.rows() if rows is None else rows
        )
        check_range(parsed.values, lambda row: self.at(parsed.lines[row]))
        return parsed

    def _parse_at_once(self, layout: RowLayout) -> ParsedRows | None:
        """Parse a long, regular table with Arrow, which is ten times as fast. Return None for any other."""
        count = len(self._lines) - self.start
        if count < _MANY_ROWS:
            return None
        body = self.text[sum(len(line) + 1 for line in self._lines[: self.start]) :]
        separator = self.separator or ("\t" if "\t" in self._lines[self.start] else " ")
        columns = range(self._lines[self.start].count(separator) + 1)
        has_comments = "#" in body and any(
            line.lstrip(PADDING).startswith("#") for line in self._lines[self.start :]
        )
        if len(columns) not in layout.widths or len(columns) != len(
            self._lines[self.start].split(self.separator)
        ):
            return None
        if has_comments or '"' in body:
            return None
        numbers = columns[layout.numbers] if isinstance(layout.numbers, slice) else layout.numbers
        texts = [columns[text] for text in layout.texts]
        if not all(text and set(text).isdisjoint(numbers) for text in texts):
            return None
        table = read_columns(
            body, separator, "." if self.number is float else ",", len(columns), numbers, texts
        )
        return table and ParsedRows(table[0], range(self.start + 1, self.start + count + 1), table[1])

    def _parse_by_line(self, layout: RowLayout, rows: Iterable[tuple[int, list[str]]]) -> ParsedRows:
        numbers, widths = layout.numbers, layout.widths
        pick = itemgetter(numbers) if isinstance(numbers, slice) else itemgetter(*numbers)
        values, lines = array("d"), array("q")
        texts: list[tuple[slice, list[str]]] = [(text, []) for text in layout.texts]
        for line, fields in rows:
            while len(fields) not in widths:
                if len(fields) < widths.start or fields[-1].strip():
                    raise self._wrong_width(line, len(fields), layout)
                fields.pop()
            try:
                values.extend(map(self.number, pick(fields)))
            except ValueError:
                raise self._not_a_number(line, pick(fields), layout) from None
            lines.append(line)
            for text, column in texts:
                column.append(" ".join(fields[text]).strip())
        table = np.frombuffer(values).reshape(-1, len(pick(range(widths.start))))
        return ParsedRows(table, lines, [TextColumn.of(column) for _, column in texts])

    def _wrong_width(self, line: int, width: int, layout: RowLayout) -> InputError:
        advice = "; a quoted cell may not span lines" if self.line(line).count('"') % 2 else ""
        return InputError(
            f"{self.at(line)}: found {counted(width, 'field')}; expected {layout.expected}{advice}"
        )

    def _not_a_number(self, line: int, fields: Sequence[str], layout: RowLayout) -> InputError:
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
