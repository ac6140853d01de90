"""MkDocs hook that writes the reference of the commands from their click definitions."""

import html
import inspect
from collections.abc import Iterator
from typing import Any

import click

from rotbench.cli import main

MARKER = "<!-- commands -->"


def on_page_markdown(markdown: str, **_: Any) -> str:
    if MARKER not in markdown:
        return markdown
    program = click.Context(main, info_name="rotbench", **main.context_settings)
    blocks = []
    for name in main.list_commands(program):
        command = main.get_command(program, name)
        blocks += _describe(click.Context(command, program, name, **command.context_settings))
    return markdown.replace(MARKER, "\n\n".join(blocks))


def _describe(context: click.Context) -> Iterator[str]:
    """Yield the Markdown blocks of one command, in the order of its --help."""
    command = context.command
    yield f"## `{context.command_path}`"
    yield f"```text\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield from _paragraphs(command.help)
    for parameter in command.params:
        if record := parameter.get_help_record(context):
            yield f"`{record[0]}`\n:   {_escape(record[1])}"
    yield from _paragraphs(command.epilog)


def _paragraphs(text: str | None) -> Iterator[str]:
    """Yield paragraphs of help. Those that click is told not to wrap become code blocks."""
    for paragraph in inspect.cleandoc(text or "").split("\n\n"):
        first_line, _, rest = paragraph.partition("\n")
        yield f"```text\n{rest}\n```" if first_line.strip() == "\b" else _escape(paragraph)


def _escape(text: str) -> str:
    """Keep plain text from being read as HTML, emphasis, an equation or a link."""
    pieces = " ".join(text.split()).split("`")
    entities = {ord(character): f"&#{ord(character)};" for character in "*_[]$"}
    pieces[::2] = [html.escape(piece, quote=False).translate(entities) for piece in pieces[::2]]
    return "`".join(pieces)
