"""Results as plain tables, and their rendering as terminal text, Markdown, CSV and JSON."""

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

FORMAT_VERSION = 1


class Mark(NamedTuple):
    """Text that a terminal colours."""

    text: str
    tone: Literal["good", "bad", "quiet"]


Cell = str | Mark


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    labels: int = 1  # this many leading columns are aligned left, the others right


@dataclass
class Document:
    """All that one command has to say."""

    command: str
    blocks: list[Table | Cell]  # for people: the terminal and Markdown
    records: list[dict[str, Any]] = field(default_factory=list)  # unrounded and flat: the CSV
    data: dict[str, Any] = field(default_factory=dict)  # the JSON's top level


_STYLES = {"good": "green", "bad": "bold red", "quiet": "dim"}


def _plain(cell: Cell) -> str:
    """Control characters in a user's text must not reach the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", cell.text if isinstance(cell, Mark) else cell)


def _styled(cell: Cell) -> Text:
    return Text(_plain(cell), style=_STYLES[cell.tone] if isinstance(cell, Mark) else "")


def show(document: Document) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    for block in document.blocks:
        if not isinstance(block, Table):
            console.print(_styled(block), soft_wrap=True)
            continue
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for i, column in enumerate(block.columns):
            table.add_column(
                _styled(column), justify="left" if i < block.labels else "right", overflow="fold"
            )
        for row in block.rows:
            table.add_row(*map(_styled, row))
        console.print(Text("\n" + _plain(block.title), style="bold"), table)
        if block.note:
            console.print(_styled(Mark(block.note, "quiet")))


def _escaped(cell: Cell) -> str:
    text = re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)|^#", r"\\\g<0>", _plain(cell))
    return f"**{text}**" if isinstance(cell, Mark) and cell.tone == "bad" else text


def markdown_table(table: Table) -> str:
    def line(cells: Sequence[Cell]) -> str:
        return "| " + " | ".join(_escaped(cell).replace("\n", " ") for cell in cells) + " |"

    rule = ["---" if i < table.labels else "---:" for i in range(len(table.columns))]
    return "\n".join([line(table.columns), line(rule), *map(line, table.rows)])


def as_markdown(document: Document) -> str:
    parts = [f"# rotbench {document.command}"]
    for block in document.blocks:
        if isinstance(block, Table):
            parts += [f"## {_escaped(block.title)}", markdown_table(block), _escaped(block.note)]
        else:
            parts.append(_escaped(block).strip().replace("\n", "\\\n"))
    return "\n\n".join(filter(None, parts)) + "\n"


def as_csv(document: Document) -> str:
    def inert(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    columns = list(dict.fromkeys(key for record in document.records for key in record))
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(inert, columns))
    writer.writerows([inert(record.get(key)) for key in columns] for record in document.records)
    return out.getvalue()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(document: Document) -> str:
    top = {"format_version": FORMAT_VERSION, "command": document.command, **document.data}
    return json.dumps(_strict(top), indent=1, ensure_ascii=False) + "\n"
