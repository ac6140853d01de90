"""The XML formats: HRSC2016 and roLabelImg. Both give radians with our sign."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np

from rotbench.annotations.records import NotLabels, Part, check_range
from rotbench.errors import InputError

MAX_XML_BYTES = 256 * 2**20  # the tree takes several times the file's size


class _Schema(NamedTuple):
    format: str
    object: str
    fields: tuple[str, ...]


_BY_ROOT = {
    "HRSC_Image": _Schema("hrsc2016", "HRSC_Object", ("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang")),
    "annotation": _Schema("rolabelimg", "object", ("cx", "cy", "w", "h", "angle")),
}


def _where(path: Path, root: ElementTree.Element, element: ElementTree.Element) -> str:
    """ElementTree keeps no line numbers, so an error parses the file again to find one."""
    lines: list[int] = []
    parser = expat.ParserCreate()
    parser.StartElementHandler = lambda name, attributes: lines.append(parser.CurrentLineNumber)
    parser.Parse(path.read_bytes(), True)
    return f"{path}:{lines[list(root.iter()).index(element)]}"


def _parse(path: Path) -> ElementTree.Element:
    if path.stat().st_size > MAX_XML_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_XML_BYTES >> 20} MiB for one XML file")
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise InputError(
            f"{path}:{error.position[0]}: broken XML: {expat.ErrorString(error.code)}"
        ) from error
    except (LookupError, ValueError) as error:
        raise InputError(f"{path}:1: {error}; save the file as UTF-8") from error
    if root.tag.startswith("{"):
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
    return root


def read_xml(path: Path, format: str | None) -> Part:
    root = _parse(path)
    schema = _BY_ROOT.get(root.tag)
    if schema is None or format not in (None, schema.format):
        raise NotLabels(f"{path} is not {format or 'HRSC2016 or roLabelImg'}: its root is <{root.tag}>")
    part = Part(schema.format, np.empty((0, 5)))
    rows, holders = [], []
    for item in root.iter(schema.object):
        holder = item if schema.format == "hrsc2016" else item.find("robndbox")
        if holder is None:
            if item.find("bndbox") is None:
                raise InputError(f"{_where(path, root, item)}: <object> has neither <robndbox> nor <bndbox>")
            part.skipped_bndbox += 1
            continue
        for name in schema.fields:
            if (field := holder.find(name)) is None:
                raise InputError(f"{_where(path, root, holder)}: <{holder.tag}> has no <{name}>")
            try:
                rows.append(float(field.text or ""))
            except ValueError:
                text = (field.text or "").strip()[:40]
                raise InputError(
                    f"{_where(path, root, field)}: <{name}> holds {text!r}, not a number"
                ) from None
        holders.append(holder)
        part.difficult += item.findtext("difficult", "").strip().lower() not in ("", "0", "false")
    part.values = np.array(rows, np.float64).reshape(-1, 5)
    check_range(part.values, lambda row: _where(path, root, holders[row]))
    return part
