"""The label formats with one box a line, and how to tell them apart."""

import re
import sys
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotbench.annotations.columns import PLAIN_ROW
from rotbench.annotations.lines import Layout, LineFile, shape
from rotbench.annotations.records import Floats, Part, check_range
from rotbench.errors import InputError

_DOTA = Layout("x1 y1 … x4 y4 class [difficult]", range(9, 14), slice(8), slice(8, None))
_YOLO = Layout("class x1 y1 … x4 y4 [score]", range(9, 11), slice(1, 9), slice(1))
_ICDAR = Layout("x1,y1,…,x4,y4,text", range(8, sys.maxsize), slice(8), slice(-1, None))
_UCAS = Layout("x1 y1 … x4 y4 theta x y w h", range(13, 14), slice(8))
_UCAS_NAMED = Layout("class x1 y1 … x4 y4 theta x y w h", range(14, 15), slice(1, 9))

# An index, or words that are not numbers; then the difficulty.
_DOTA_TEXT = re.compile(r"(\d+|(?![-+.,\d]+(?:\s|$))\S+(?:\s+[^-+.\d\s]\S*)*)(?:\s+(\d+)(?:[.,]0+)?)?")
_WHOLE = re.compile(r"\s*\d+([.,]0*)?(e\+?\d+)?\s*")
# Corners of a box that leaves the image lie outside [0, 1], but not by a whole image.
_YOLO_RANGE = (-1.0, 2.0)


class DotaLabels(NamedTuple):
    quads: Floats
    names: list[str]
    name_of_row: NDArray[np.int64]
    difficult: NDArray[np.bool_]


def read_dota(file: LineFile) -> DotaLabels:
    parsed = file.parse(_DOTA)
    names, difficult = [], []
    flagged = any(text[-1:].isdigit() and " " in text for text in parsed.texts)
    for index, text in enumerate(parsed.texts):
        found = _DOTA_TEXT.fullmatch(text)
        # Where other lines end in a difficulty, "ship x" is a broken one and not a class of two words.
        if not found or (flagged and " " in text and not found[2]):
            raise InputError(
                f"{file.at(parsed.first_line(index))}: {text[:40]!r} is not a class and a difficulty;"
                f" expected {_DOTA.expected}"
            )
        names.append(found[1])
        difficult.append(bool((found[2] or "").strip("0")))
    return DotaLabels(parsed.values, names, parsed.text_of_row, np.array(difficult, bool)[parsed.text_of_row])


def _read_yolo(file: LineFile) -> Part:
    parsed = file.parse(_YOLO)
    for index, text in enumerate(parsed.texts):
        if shape([text]) == "n" and not _WHOLE.fullmatch(text):
            raise InputError(
                f"{file.at(parsed.first_line(index))}: {text!r} is not a class; expected {_YOLO.expected}"
            )
    advice = "; YOLO-OBB corners are fractions of the image"
    check_range(parsed.values, lambda row: file.at(parsed.lines[row]), *_YOLO_RANGE, advice)
    return Part("yolo-obb", parsed.values, normalised=True)


def read_lines(file: LineFile, format: str) -> Part:
    if format == "dota":
        labels = read_dota(file)
        marked = np.array([name == "###" for name in labels.names], bool)[labels.name_of_row]
        return Part(format, labels.quads, int(labels.difficult.sum()), int(marked.sum()))
    if format == "yolo-obb":
        return _read_yolo(file)
    if format == "icdar2015":
        parsed = file.parse(_ICDAR)
        return Part(format, parsed.values, unreadable=parsed.count("###".__eq__))
    fields = next(file.rows())[1]
    named = len(fields) == 14 or shape(fields[:1]) == "t"
    return Part(format, file.parse(_UCAS_NAMED if named else _UCAS).values)


def _are_fractions(fields: list[str], low: float = _YOLO_RANGE[0], high: float = _YOLO_RANGE[1]) -> bool:
    return all(low <= float(field.replace(",", ".")) <= high for field in fields)


def _candidates(fields: list[str], commas: bool) -> tuple[str, ...]:
    """The formats that one line could be in."""
    letters = shape(fields)
    has_class = letters[0] == "t" or _WHOLE.fullmatch(fields[0])
    if re.fullmatch(".n{8,9}", letters) and has_class and _are_fractions(fields[1:9]):
        return ("yolo-obb",)
    if re.fullmatch(".n{10,}", letters) and has_class and _are_fractions(fields[1:]):
        return ()  # YOLO's polygons
    if re.fullmatch(".?n{13}", letters):
        return ("ucas-aod",)
    flagged = len(fields) > 9 and fields[-1].strip() in ("0", "1", "2")
    if letters.startswith("n" * 8 + "t"):
        if fields[-1].strip() == "###":
            return ("icdar2015",)
        if commas:  # a text may end in ",0" too
            return ("dota", "icdar2015") if flagged else ("icdar2015",)
        return ("dota",)
    if letters == "n" * 10 and flagged and not commas and _WHOLE.fullmatch(fields[8]):
        return ("dota",)
    if letters.startswith("n" * 9):  # a number first or last may be a class, a text or a score
        return ("icdar2015", "dota") if commas or len(fields) == 9 else ()
    if letters == "nnnnn" and has_class and _are_fractions(fields[1:], -0.1, 1.1):
        return ()  # YOLO's upright boxes: class cx cy w h
    return ("csv",) if PLAIN_ROW.fullmatch(letters) else ()


def recognise(file: LineFile) -> str | None:
    """The format that the first lines vote for, so that a broken first line is blamed and not the second."""
    votes: Counter[str] = Counter()
    named_flags = True
    for _, fields in islice(file.rows(), 50):
        formats = _candidates(fields, file.separator is not None)
        if formats == ("yolo-obb",) or formats == ("dota",):
            return formats[0]
        named_flags &= formats == ("dota", "icdar2015")
        if len(formats) == 1:
            votes[formats[0]] += 1
            if votes[formats[0]] == 3:
                break
    if votes:
        return max(votes, key=lambda format: (votes[format], format != "csv"))
    return "dota" if named_flags else None


def unrecognised(file: LineFile) -> InputError:
    line, fields = next(file.rows())
    letters = shape(fields)
    if letters == "n" * 5:
        problem = (
            "this looks like an upright YOLO box, with no angle; give --format csv if it is cx cy w h theta"
        )
    elif letters == "n" * 9:
        problem = (
            "of these 9 numbers the class may be the first or the last; give --format dota or icdar2015"
            " if it is the last, or add a header that names x1, y1 … x4, y4"
        )
    elif re.fullmatch(".n{9}", letters):
        problem = "this looks like a detection (image score x1 … y4); if it is a label, add a header"
    elif re.fullmatch(".n{10,}", letters) and _are_fractions(fields[1:]):
        problem = "this looks like a YOLO polygon; a YOLO-OBB line has a class and four corners"
    else:
        problem = (
            f"no known format has {len(fields)} fields with {letters.count('n')} numbers placed like these;"
            " mend the line, or add a header that names cx, cy, w, h, theta or x1, y1 … x4, y4"
        )
    return InputError(f"{file.at(line)}: {problem}")
