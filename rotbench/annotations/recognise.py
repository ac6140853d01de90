"""Recognise the format of a file, and read the file with it."""

import re
from itertools import chain
from typing import Any

import numpy as np

from rotbench.annotations import columns, lookalikes
from rotbench.annotations.folders import JSON_SUFFIXES, File, pickle_refusal, reading
from rotbench.annotations.formats import ANGLE_UNITS, FORMATS
from rotbench.annotations.json_formats.file import JsonFile
from rotbench.annotations.lines import LineFile
from rotbench.annotations.records import Image, NotLabels, Part, ReadSettings
from rotbench.annotations.shapes import has_xs_first, is_plausible
from rotbench.annotations.xml_formats import XmlFile
from rotbench.errors import InputError

# The limits are lower for JSON and XML, because the parsed tree takes several times the size of the file.
MAX_MIB = {"text": 2048, "NumPy": 2048, "JSON": 1024, "XML": 256}
ONE_IMAGE_FORMATS = ("dota", "yolo-obb")  # each file labels one image, so files can be concatenated
SMALL_BYTES = 2**16
_TOLERATED_BOXES = 3  # a file may hold this many implausible boxes if its folder has already shown the format


class AmbiguousFormat(Exception):
    """The file's content does not determine its format, but the other files in its folder may."""


def _kind(file: File, start: bytes) -> str:
    suffix = file.path.suffix.lower()
    if start.startswith(b"\x93NUMPY") or suffix == ".npy":
        return "NumPy"
    if re.match(rb"\x80[\2-\5]", start):
        raise pickle_refusal(file.path)
    start = start.lstrip(b"\xef\xbb\xbf \t\r\n")
    if start and (suffix == ".xml" or start.startswith(b"<")):
        return "XML"
    return "JSON" if start and (suffix in JSON_SUFFIXES or re.match(rb'\{\s*"|\[\s*\{', start)) else "text"


def _read(name: str, content: Any) -> Part:
    part = FORMATS[name].read(content)
    part.format = name
    return part


def _fitting(kind: str, content: Any) -> list[str]:
    return [name for name, format in FORMATS.items() if format.kind == kind and format.fits(content)]


def _implausible(part: Part) -> int:
    return int(np.count_nonzero(~is_plausible(part.shapes)))


def _read_tree(kind: str, tree: XmlFile | JsonFile, given: str | None) -> Part:
    fitting = _fitting(kind, tree)
    if given:
        # The formats derived from Pascal VOC cannot be told apart in a file with no rotated box.
        if given not in fitting and not (fitting == ["rolabelimg"] and not _read("rolabelimg", tree)):
            seen = f"; it is {fitting[0]}" if fitting else ""
            raise NotLabels(f"{tree.path} does not fit --format {given}{seen}")
        return _read(given if given in fitting else fitting[0], tree)
    if len(fitting) > 1:
        raise InputError(f"{tree.path} mixes the formats {' and '.join(fitting)}")
    if not fitting:
        root = tree.root
        if isinstance(tree, XmlFile):
            item = next(root.iter("object"), root)
            seen = f"its <{item.tag}> holds {', '.join(dict.fromkeys(f'<{child.tag}>' for child in item))}"
        else:
            first = root[0] if isinstance(root, list) else root
            seen = (
                f"its keys are {', '.join(map(repr, first))}" if isinstance(first, dict) else "it has no keys"
            )
        is_labels = isinstance(tree, XmlFile) and root.tag == "annotation"
        raise (InputError if is_labels else NotLabels)(
            f"{tree.path} is in no known {kind} format: {seen[:200]}"
        )
    return _read(fitting[0], tree)


def _claims(file: LineFile, fitting: list[str]) -> tuple[dict[str, Part], InputError | None]:
    """Return the formats that read every line as mostly plausible boxes, and the error of one that fails."""
    claims, refusal = {}, None
    for name in fitting:
        try:
            part = _read(name, file)
        except InputError as error:
            refusal = refusal or error
            continue
        if has_xs_first(part.shapes):
            refusal = InputError(
                f"{file.path} seems to list x1 … x4 and then y1 … y4; add a header that names the columns"
            )
        elif 2 * (wrong := _implausible(part)) <= len(part):
            claims[name] = part
        elif not refusal:
            refusal = InputError(
                f"{file.path} has the layout of {name}, but {wrong:,} of its {len(part):,} rows"
                " are not plausible boxes in that format; if the columns are in another order,"
                " add a header that names them"
            )
    return claims, refusal


def _read_text(file: LineFile, settings: ReadSettings, usual: str | None) -> Part:
    """Read a text file by its header, or else by its name, or else by the layout of its rows."""
    fitting = _fitting("text", file)
    # Above rows that clearly fit a label format, a line that lists the fields is a title and not a header.
    plain = file.separator is None and bool(set(fitting) - {"csv"})
    header = columns.find_header(file)
    if header and not (plain and "dota" in fitting and header.columns == list(range(8))):
        return _read("csv", file)
    for name in fitting:
        if (pattern := FORMATS[name].file_name) and re.match(pattern, file.path.name, re.IGNORECASE):
            return _read(name, file)
    if not plain:
        columns.refuse_unknown_header(file)
    if settings.rules == 1 and lookalikes.has_five_numbers(file):  # release 0.1.0 took them as radians
        return _read("csv", file)
    return _by_layout(file, fitting, settings, usual)


def _by_layout(file: LineFile, fitting: list[str], settings: ReadSettings, usual: str | None) -> Part:
    """Read a text file in the only format that fits it.

    If none or several fit, use the format of the other files in its folder. Failing that, accept several
    formats if they all give the same boxes.
    """
    claims, refusal = _claims(file, fitting)
    is_txt = file.path.suffix.lower() == ".txt"
    # In a folder of labels, a .txt file of bare numbers is probably a label file with a missing field.
    if len(claims) == 1 and not (is_txt and "csv" in claims):
        return claims.popitem()[1]
    if usual is None:
        raise AmbiguousFormat
    if usual and (is_txt or usual in fitting):
        part = _read(usual, file)
        if _implausible(part) <= max(_TOLERATED_BOXES, len(part) / 2):
            return part
    parts = list(claims.values())
    if parts and all(np.array_equal(part.shapes, parts[0].shapes) for part in parts):
        return claims.get(settings.prefer, parts[0])
    where = file.at(next(file.rows())[0])
    if claims:
        raise InputError(
            f"{where}: this fits two formats that read it differently; give --format {' or '.join(claims)}"
        )
    raise refusal or InputError(f"{where}: {lookalikes.describe(file)}")


def read_file(file: File, settings: ReadSettings, usual: str | None) -> Part:
    """Read one file in any format.

    `usual` is the most common text format in the file's folder. It is "" if there is none, and None if the
    other files have not been read yet.
    """
    small = file.size <= SMALL_BYTES
    data = file.read(None if small else 64)
    kind, given = _kind(file, data[:64]), settings.format
    if settings.rules == 1 and file.path.suffix.lower() in (".ndjson", ".geojson"):
        raise NotLabels(f"{file.path} was not read by the release that made this record")
    if given in ANGLE_UNITS:
        given = "npy" if kind == "NumPy" else "csv"
    if given and FORMATS[given].kind != kind:
        raise NotLabels(f"{file.path} is {kind}, which --format {settings.format} does not fit")
    if file.size > MAX_MIB[kind] * 2**20:
        raise InputError(f"{file.path} is larger than the limit of {MAX_MIB[kind]:,} MiB for one {kind} file")
    if kind == "NumPy":
        with reading(file.path):
            return _read("npy", file.path)
    data = data if small else file.read()
    if kind != "text":
        tree = (XmlFile if kind == "XML" else JsonFile)(file.path, data, settings)
        return _read_tree(kind, tree, given)
    lines = LineFile(file.path, data)
    if lines.empty:
        return Part(file.path, np.empty((0, 8)))
    return _read(given, lines) if given else _read_text(lines, settings, usual)


def read_as_one(files: list[File], settings: ReadSettings) -> Part | None:
    """Read small DOTA or YOLO files of one folder as one file, since the overhead per file dominates.

    Return None if anything is unusual. The caller then reads them singly, so that errors name the right line.
    """
    lines = [file.read().splitlines() for file in files]
    try:
        joined = LineFile(files[0].path, b"\n".join(chain.from_iterable(lines)))
        if joined.empty or next(joined.content())[0] <= joined.start:
            return None
        part = _read(settings.format, joined) if settings.format else _read_text(joined, settings, None)
    except (InputError, AmbiguousFormat):
        return None
    if part.format not in ONE_IMAGE_FORMATS:
        return None
    part.image_of_box = np.searchsorted(np.cumsum(list(map(len, lines))), np.asarray(part.lines))
    part.images, part.files = [Image(file.path.stem, file.path) for file in files], len(files)
    boxes, wrong, in_pixels = (
        np.bincount(part.image_of_box, weights)
        for weights in (None, ~is_plausible(part.shapes), part.shapes.max(axis=1) > 2)
    )
    one_unit = part.in_fractions or in_pixels[boxes > 0].all()
    return part if one_unit and (wrong <= np.maximum(_TOLERATED_BOXES, boxes / 2)).all() else None
