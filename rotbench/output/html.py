"""A document as one web page, which needs no other file and runs no script."""

import base64
import re
from textwrap import dedent
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from rotbench.output.tables import Cell, Document, Heading, Picture, Table, displayed

_PIXELS_PER_INCH = 110  # a little larger than on paper


class _Image(NamedTuple):
    source: str
    width: int  # in CSS pixels
    height: int


def _images(picture: Picture) -> list[_Image]:
    """Render a figure for a wide screen and, if possible, for a narrow one.

    Each is embedded as an image, so that their ids and styles cannot clash.
    """
    # Matplotlib is slow to import, and most pages have no picture.
    from rotbench.output.canvas import render
    from rotbench.output.narrow import narrowed

    return [
        _Image(
            "data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode(),
            *(round(_PIXELS_PER_INCH * side) for side in figure.get_size_inches()),
        )
        for figure in filter(None, [picture.figure, narrowed(picture.figure)])
    ]


def _lines(text: Cell) -> list[str]:
    """Split text into lines. An indented line was wrapped for a terminal, and rejoins the line above it."""
    return re.sub(r"\n +", " ", displayed(text).strip()).splitlines()


def _unbroken(text: str) -> str:
    """Put text on one line, and prevent line breaks inside terms such as 1 − IoU."""
    return re.sub(r" ([−<>]) ", "\xa0\\1\xa0", " ".join(text.split()))


def _note(table: Table) -> list[tuple[str, str]]:
    """Return each line of a table's note, with the column that it explains if it starts with one."""
    columns = {" ".join(displayed(column).split()) for column in table.columns}
    parts = ((line, *line.partition(": ")) for line in _lines(table.note))
    return [(term, rest) if term in columns else ("", line) for line, term, _, rest in parts]


def as_html(document: Document) -> str:
    """Render a document as a web page. Jinja escapes every value, so a user's text stays text."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        dedent=dedent, displayed=displayed, images=_images, lines=_lines, note=_note, unbroken=_unbroken
    )
    environment.tests["a"] = isinstance
    page = environment.get_template("page.html")
    return page.render(document=document, Heading=Heading, Picture=Picture, Table=Table)
