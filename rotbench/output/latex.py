"""A document's tables as LaTeX, which compiles by itself or inside a paper."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count

from pylatexenc.latexencode import unicode_to_latex

from rotbench.output.tables import Cell, Document, Mark, Score, Table, displayed

# Every class defines the table environment, so without it this is the main file.
_OPENING = r"""% \input this file in a paper that has \usepackage{booktabs,graphicx}, or run pdflatex on it.
\ifdefined\endtable\else
  \documentclass{article}\usepackage{booktabs,graphicx}\textwidth=6.5in\oddsidemargin=0pt
  \begin{document}\def\rotbenchend{\end{document}}
\fi"""
_CLOSING = r"\csname rotbenchend\endcsname"

_MOST_LINES = 34  # of a table's body on one page; longtable would fail in a paper with two columns
_MOST_FLOATS = 16  # LaTeX can hold back only so many
_ONE_COLUMN = 52  # characters that fit in a column of such a paper
_LONGEST_LINE = 36  # characters, in a cell

# pylatexenc spells more than these, but with commands that need further packages.
_KNOWN = re.compile(r"(?![¸«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų])[ -~\xa0-žΑ-ΡΣ-ώ–—‘’“”†‡•…′€™←→↑↓−∞≈≠≤≥]")
_SPELLINGS = {
    # Braces stop a row from starting with an argument of \\.
    **{letter: f"{{{letter}}}" for letter in "[]*"},
    # The default font has other signs in these places.
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "|": r"\textbar{}",
    # These would come from a font that small installations have only as a bitmap.
    "×": r"$\times$",
    "µ": r"$\mu$",
    "·": r"$\cdot$",
    "°": r"$^\circ$",
}


@cache
def _letter(letter: str) -> str:
    if not _KNOWN.match(letter):
        return f"{{[}}U+{ord(letter):04X}{{]}}"
    return _SPELLINGS.get(letter) or re.sub(r"^\\ensuremath{(.*)}$", r"$\1$", unicode_to_latex(letter))


def escaped(text: str) -> str:
    """Escape one line of text. A letter that pdflatex cannot set without a package becomes its code point."""
    letters = unicodedata.normalize("NFC", " ".join(text.split()))
    return re.sub(r"([-',])(?=\1)", r"\1{}", "".join(map(_letter, letters)))  # no ligatures, such as --


def _lines(cell: Cell, width: int = _LONGEST_LINE) -> list[str]:
    lines = displayed(cell).splitlines()
    return [part for line in lines for part in textwrap.wrap(line, width, break_on_hyphens=False)] or [""]


def _heading(cell: Cell, widest: int) -> list[str]:
    """Wrap a heading into about two lines, if it would otherwise widen its column."""
    text = displayed(cell)
    longest_word = max(map(len, text.split()), default=0)
    return _lines(cell, min(max(widest, longest_word, 10, 2 * len(text) // 3), _LONGEST_LINE))


def _stacked(lines: list[str], side: str, anchor: str) -> str:
    if len(lines) == 1:
        return escaped(lines[0])
    rows = r"\\".join(map(escaped, lines))
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{rows}\end{{tabular}}"


def _is_indented(cell: Cell) -> bool:
    return displayed(cell).startswith("  ")


def _spread(cell: Cell) -> str:
    lines = _lines(cell.text if isinstance(cell, Score) else cell)
    return lines[0].partition(" ± ")[2] if len(lines) == 1 else ""


def _room_for_spread(column: Sequence[Cell]) -> str:
    """Return the longest text after a ± in a column, if these texts differ in length."""
    spreads = sorted(filter(None, map(_spread, column)), key=len)
    return spreads[-1] if spreads and len(spreads[0]) < len(spreads[-1]) else ""


def _score(cell: Score, side: str, room: str, remark_room: str) -> str:
    """Format a score. Its remark is padded to a common width, so that the figures stay aligned."""
    text = _cell(cell.text, side, room)
    if cell.best:
        text = rf"{{\fontseries{{b}}\selectfont {text}}}"  # as wide as the regular series, unlike \textbf
    if cell.remark:
        remark, padding = escaped(cell.remark), escaped(remark_room)
        text += rf" {{\scriptsize\rlap{{({remark})}}\hphantom{{({padding})}}}}"
    return text


def _longest_remark(column: Sequence[Cell]) -> str:
    return max((cell.remark for cell in column if isinstance(cell, Score)), key=len, default="")


def _cell(cell: Cell, side: str, room: str, remark_room: str = "") -> str:
    if isinstance(cell, Score):
        return _score(cell, side, room, remark_room)
    lines = _lines(cell)
    if side == "r":
        lines = [re.sub(r"(?<![^ (\[])-(?=\d)", "−", line) for line in lines]
    text = _stacked(lines, side, "t")
    if side == "r" and room and (spread := escaped(_spread(cell))):  # one ± under another
        text = rf"{escaped(lines[0].partition(' ± ')[0])} $\pm$ \rlap{{{spread}}}\hphantom{{{escaped(room)}}}"
    if isinstance(cell, Mark) and cell.tone == "bad":
        text = rf"\textit{{{text}}}"  # in a paper, bold would mean the best
    return (r"\quad " if _is_indented(cell) else "") + text


def _pages(rows: Sequence[Sequence[Cell]], reserved: int) -> list[list[Sequence[Cell]]]:
    """Split rows into pages.

    An indented row stays with the row above it if there is room. The notes take `reserved` lines of the first
    page.
    """
    pages: list[list[Sequence[Cell]]] = [[]]
    used = reserved
    for row in rows:
        height = max(len(_lines(cell)) for cell in row)
        if pages[-1] and used + height > _MOST_LINES + 6 * _is_indented(row[0]):
            pages.append([])
            used = 0
        pages[-1].append(row)
        used += height
    return pages


def _floats(table: Table, label: str) -> Iterator[str]:
    sides = ["l" if i < table.labels else "r" for i in range(len(table.columns))]
    columns = [[row[i] for row in table.rows if i < len(row)] for i in range(len(sides))]
    widths = [max((len(line) for cell in column for line in _lines(cell)), default=0) for column in columns]
    rooms, remark_rooms = list(map(_room_for_spread, columns)), list(map(_longest_remark, columns))
    headings = list(map(_heading, table.columns, widths))
    width = sum(2 + max(widest, *map(len, lines)) for widest, lines in zip(widths, headings, strict=True))
    kind = "table*" if width > _ONE_COLUMN else "table"
    title, notes = displayed(table.title).removesuffix("."), displayed(table.note).splitlines()
    # A note of one line belongs in the caption, and a list of them under the table.
    caption, notes = (f"{title}. {notes[0]}", []) if len(notes) == 1 else (f"{title}.", notes)
    footnotes = [r"\par\smallskip\footnotesize\raggedright", *(escaped(note) + r"\par" for note in notes)]
    for page, rows in enumerate(_pages(table.rows, reserved=len(notes))):
        first = page == 0
        lines = [
            rf"\begin{{{kind}}}[htbp]",
            r"\centering\small" + (r"\setlength{\tabcolsep}{4pt}" if width > 2 * _ONE_COLUMN else ""),
            rf"\caption{{{escaped(caption if first else f'{title}, continued.')}}}"
            + (rf"\label{{{label}}}" if first else ""),
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(sides)}}}",
            r"\toprule",
            " & ".join(map(_stacked, headings, sides, "b" * len(sides))) + r" \\",
            r"\midrule",
            *(" & ".join(map(_cell, row, sides, rooms, remark_rooms)) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}}",
            *(footnotes if notes and first else []),
            rf"\end{{{kind}}}",
        ]
        yield "\n".join(lines)


def as_latex(document: Document) -> str:
    """Render a document's tables as LaTeX. Other text, such as the hardware, is kept as comments."""
    parts, tables, floats = [_OPENING], count(1), count(1)
    for block in document.blocks:
        if isinstance(block, Table):
            default_label = f"tab:{document.command}-{next(tables)}"
            for part in _floats(block, block.label or default_label):
                parts.append(part + ("\n\\clearpage" if next(floats) % _MOST_FLOATS == 0 else ""))
        elif isinstance(block, Cell):
            parts.append("\n".join(f"% {line}" for line in displayed(block).strip().splitlines()))
    return "\n\n".join(filter(None, [*parts, _CLOSING])) + "\n"
