"""Prepare a report's tables for a paper: choose among them, label them, and remove local paths."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

from rotbench.errors import InputError
from rotbench.output.tables import Cell, Document, Mark, Table, displayed, plain


def _is_chosen(table: Table, number: int, choice: str) -> bool:
    if choice.isdecimal():
        return choice.lstrip("0") == str(number)
    return any(choice.casefold() in spell(table.title).casefold() for spell in (plain, displayed))


def _choose(tables: dict[int, Table], choices: Sequence[str]) -> dict[int, Table]:
    chosen: dict[int, Table] = {}
    for choice in choices:
        matches = {number: table for number, table in tables.items() if _is_chosen(table, number, choice)}
        if not matches:
            listing = "".join(f"\n  {number}  {plain(table.title)}" for number, table in tables.items())
            raise InputError(
                f"--table {choice!r} matches no table, so the LaTeX file was not written. "
                f"Give one of these numbers, or words from a title:{listing}"
            )
        chosen |= matches
    return chosen


def _without_folders(table: Table, paths: Iterable[str]) -> Table:
    """Replace each path by its last part. A `Name` already has a spelling that is meant for publication."""
    longest_first = sorted((path for path in paths if PurePath(path).name), key=len, reverse=True)

    def shortened(text: str) -> str:
        for path in longest_first:
            text = text.replace(path, PurePath(path).name)
        return text

    def cell(original: Cell) -> Cell:
        if isinstance(original, Mark):
            return original._replace(text=shortened(original.text))
        return shortened(original) if isinstance(original, str) else original

    return replace(
        table,
        title=shortened(displayed(table.title)),
        columns=[cell(column) for column in table.columns],
        rows=[[cell(original) for original in row] for row in table.rows],
        note=shortened(table.note),
    )


def for_paper(
    document: Document, choices: Sequence[str] = (), label: str | None = None, paths: Sequence[str] = ()
) -> Document:
    """Return the document that `--latex` writes.

    Args:
        document: A command's whole report.
        choices: The tables to keep, each given by its position (from 1) or by words from its title. If
            there are no choices, the whole report is kept.
        label: The LaTeX label. Several tables get it with the suffixes -1, -2 and so on. By default, a
            table's label is made from the command and the table's position in the whole report.
        paths: The files and folders that the user named. Their locations could identify an author.

    Raises:
        InputError: A choice matches no table.
    """
    tables = dict(enumerate((block for block in document.blocks if isinstance(block, Table)), 1))
    if choices:
        tables = _choose(tables, choices)
    if label is None:
        labels = [f"tab:{document.command}-{number}" for number in tables]
    elif len(tables) == 1:
        labels = [label]
    else:
        labels = [f"{label}-{number}" for number in range(1, len(tables) + 1)]
    prepared = (
        replace(_without_folders(table, paths), label=own_label)
        for table, own_label in zip(tables.values(), labels, strict=True)
    )
    if choices:
        return replace(document, blocks=list(prepared))
    return replace(
        document, blocks=[next(prepared) if isinstance(block, Table) else block for block in document.blocks]
    )
