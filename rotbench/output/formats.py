"""A document as Markdown, CSV and JSON."""

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from rotbench.output.tables import Cell, Document, Heading, Mark, Picture, Score, Table, plain, remark_of

FORMAT_VERSION = 1


def _escaped(cell: Cell) -> str:
    if isinstance(cell, Score) and cell.best:
        return f"**{_escaped(cell.text)}**{_escaped(remark_of(cell))}"
    text = re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)|^#", r"\\\g<0>", plain(cell))
    return f"**{text}**" if isinstance(cell, Mark) and cell.tone == "bad" else text


def markdown_table(table: Table) -> str:
    def line(cells: Sequence[Cell]) -> str:
        return "| " + " | ".join(_escaped(cell).replace("\n", " ") for cell in cells) + " |"

    rule = ["---" if i < table.labels else "---:" for i in range(len(table.columns))]
    return "\n".join([line(table.columns), line(rule), *map(line, table.rows)])


def as_markdown(document: Document) -> str:
    parts, level = [f"# rotbench {document.command}"], "##"
    for block in document.blocks:
        if isinstance(block, Heading):
            parts.append(f"## {_escaped(block.text)}")
            level = "###"
        elif isinstance(block, Table):
            parts += [f"{level} {_escaped(block.title)}", markdown_table(block), _escaped(block.note)]
        elif isinstance(block, Picture):
            parts.append(f"{_escaped(block.title)}: a picture, which --html shows.")
        else:
            parts.append(_escaped(block).strip().replace("\n", "\\\n"))
    return "\n\n".join(filter(None, parts)) + "\n"


def as_csv(document: Document) -> str:
    def inert(value: object) -> object:
        """Escape text that starts like a formula, which a spreadsheet would otherwise run."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    columns = list(dict.fromkeys(key for record in document.records for key in record))
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(inert, columns))
    writer.writerows([inert(record.get(key)) for key in columns] for record in document.records)
    return out.getvalue()


def _strict(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(document: Document) -> str:
    top = {"format_version": FORMAT_VERSION, "command": document.command, **document.data}
    return json.dumps(_strict(top), indent=1, ensure_ascii=False) + "\n"
