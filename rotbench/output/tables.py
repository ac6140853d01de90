"""Results as plain tables, and how a terminal shows them."""

import io
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WIDTH = 100  # columns, of every table


class Mark(NamedTuple):
    """Text that a terminal colours."""

    text: str
    tone: Literal["good", "bad", "quiet"]


class Name(NamedTuple):
    """Text that is written otherwise for publication, such as `kld` and KLD."""

    text: str
    display: str


class Score(NamedTuple):
    """A figure that is compared with others in its table. The best is set in bold."""

    text: str
    merit: float  # larger is better; round it as `text` is, so that figures which look equal are tied
    remark: str = ""  # follows in parentheses, and is never bold
    best: bool = False  # the table sets this


Cell = str | Mark | Name | Score


@dataclass
class Table:
    title: str | Name
    columns: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    labels: int = 1  # this many leading columns are aligned left, the others right
    compare: Literal["column", "row", "table"] = "column"  # where each Score's rivals are
    label: str = ""  # its label in LaTeX; by default, the command and the table's number

    def __post_init__(self) -> None:
        """Mark the best scores. Where all are tied, none is marked."""

        def group(row: int, column: int) -> int:
            return {"column": column, "row": row, "table": 0}[self.compare]

        merits: dict[int, set[float]] = {}
        for i, row in enumerate(self.rows):
            for j, cell in enumerate(row):
                if isinstance(cell, Score):
                    merits.setdefault(group(i, j), set()).add(cell.merit)
        best = {key: max(rivals) for key, rivals in merits.items() if len(rivals) > 1}
        self.rows = [
            [
                cell._replace(best=cell.merit == best.get(group(i, j))) if isinstance(cell, Score) else cell
                for j, cell in enumerate(row)
            ]
            for i, row in enumerate(self.rows)
        ]


@dataclass
class Heading:
    """The start of a section."""

    text: str


@dataclass
class Picture:
    """A figure in a document. Only the web page shows it."""

    name: str  # the stem of its file
    title: str
    figure: "Figure"
    note: str = ""


Block = Table | Picture | Heading | Cell


@dataclass
class Document:
    """The whole report of one command."""

    command: str
    blocks: list[Block]  # for people
    records: list[dict[str, Any]] = field(default_factory=list)  # unrounded and flat: the CSV
    data: dict[str, Any] = field(default_factory=dict)  # the JSON's top level
    title: str = ""  # of a page; by default, the command


_STYLES = {"good": "green", "bad": "bold red", "quiet": "dim"}


def plain(cell: Cell) -> str:
    """Return a cell's text without control characters, which must not reach the terminal."""
    text = cell if isinstance(cell, str) else cell.text
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text + remark_of(cell))


def remark_of(cell: Cell) -> str:
    """Return what follows a score's figure, with its leading space."""
    return f" ({cell.remark})" if isinstance(cell, Score) and cell.remark else ""


def displayed(cell: Cell) -> str:
    """Return a cell's text as a paper or a web page shows it."""
    return plain(cell.display if isinstance(cell, Name) else cell)


def _styled(cell: Cell) -> Text:
    if isinstance(cell, Score):
        return Text.assemble((plain(cell.text), "bold" if cell.best else ""), (plain(remark_of(cell)), "dim"))
    return Text(plain(cell), style=_STYLES[cell.tone] if isinstance(cell, Mark) else "")


def wrapped(text: str, indent: str = "  ") -> str:
    """Wrap prose to the width of a table, without breaking paths and names."""
    return textwrap.fill(
        text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _print(document: Document, console: Console) -> None:
    for block in document.blocks:
        if isinstance(block, Heading):
            console.print(Text.assemble("\n", (plain(block.text), "bold underline")))
        elif isinstance(block, Picture):
            console.print(_styled(Mark(f"{block.title}: a picture, which --html shows.", "quiet")))
        elif isinstance(block, Cell):
            console.print(_styled(block), soft_wrap=True)
        if not isinstance(block, Table):
            continue
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for i, column in enumerate(block.columns):
            table.add_column(
                _styled(column), justify="left" if i < block.labels else "right", overflow="fold"
            )
        for row in block.rows:
            table.add_row(*map(_styled, row))
        with console.capture() as capture:
            console.print(Text("\n" + plain(block.title), style="bold"), table)
            if block.note:
                console.print(_styled(Mark(block.note, "quiet")))
        console.file.write(re.sub(r" +\n", "\n", capture.get()))
    console.file.flush()


def show(document: Document) -> None:
    console = Console(highlight=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    _print(document, console)


def as_text(document: Document) -> str:
    """Return the text that `show` prints, without colour."""
    text = io.StringIO()
    _print(document, Console(file=text, width=WIDTH, highlight=False, color_system=None, force_jupyter=False))
    return text.getvalue().rstrip()
