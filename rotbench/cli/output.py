"""The output that all commands share: progress, printing, and the files that --json and its like write."""

import os
import re
import shlex
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.cli.supervisor import note_step
from rotbench.errors import InputError, shorten_path
from rotbench.output.files import check_writable, is_stream, write_atomically
from rotbench.output.progress import Progress

if TYPE_CHECKING:
    from rotbench.output.tables import Document

_KINDS = {
    "json": "Write the results to this file as JSON.",
    "html": "Write the report to this file as a self-contained web page.",
    "markdown": "Write the report to this file as Markdown.",
    "latex": "Write the tables to this file as LaTeX (booktabs).",
    "csv": "Write the unrounded numbers to this file as CSV.",
}


class OutputPath(click.Path):
    """A file to write. It is checked before the work starts, so that a long run does not fail at its end."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, readable=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if not path.name:
            self.fail("it needs a file name", param, ctx)
        try:
            if path.is_file() and path.resolve().suffix == ".py":  # a user's loss, or what it imports
                self.fail(f"it would overwrite the Python file {path}", param, ctx)
            check_writable(path)
        except OSError as error:
            self.fail(f"cannot write {shorten_path(path)}: {error.strerror}", param, ctx)
        return path


def _paths(ctx: click.Context) -> Iterator[tuple[click.Parameter, Path]]:
    for param in ctx.command.params:
        if isinstance(path := ctx.params.get(param.name or ""), Path):
            yield param, path


def protect(path: Path, name: str, given_as: click.Parameter | None = None) -> None:
    """Stop if an output of the running command would land on this file, or on a file in this folder."""
    ctx = click.get_current_context()
    for param, output in _paths(ctx):
        if param is given_as or not isinstance(param.type, OutputPath):
            continue
        hint = param.get_error_hint(ctx)
        if output.resolve() == path.resolve():
            raise InputError(f"{name} and {hint} both name {output}")
        if path.is_dir() and output.is_file():
            from rotbench.annotations.folders import holds

            if holds(path, output):
                raise InputError(f"{hint} would overwrite {output}, a file in the input {name}")


def report_paths() -> list[Path]:
    """Return the files that the running command's --json, --html, --markdown, --latex and --csv name."""
    params = click.get_current_context().params
    return [path for kind in _KINDS if (path := params[f"{kind}_path"])]


def command_line() -> str:
    """Return the running command, with the options that the user typed."""
    ctx = click.get_current_context()
    words = ["rotbench", ctx.command.name or ""]
    for param in ctx.command.params:
        if ctx.get_parameter_source(param.name or "") is click.core.ParameterSource.COMMANDLINE:
            value = ctx.params[param.name or ""]
            for item in value if param.multiple else [value]:
                words += [param.opts[0]] if item is True else [param.opts[0], _typed(param, item)]
    return shlex.join(words)


def _typed(param: click.Parameter, value: Any) -> str:
    separator = "x" if param.name == "image_size" else ","
    return separator.join(f"{part:.15g}" for part in value) if isinstance(value, tuple) else str(value)


def _named_paths() -> list[str]:
    """Return the files and folders that the running command was given, including those of its losses."""
    from rotbench.losses.loading import split_address, split_display_name

    params = click.get_current_context().params
    paths = [str(value) for value in params.values() if isinstance(value, Path)]
    for loss in filter(None, [*params.get("losses", ()), params.get("like")]):
        if address := split_address(split_display_name(loss)[1]):
            paths.append(address.place)
            paths += filter(os.path.isabs, re.split(r"""[=,|'"]""", address.settings))
    return paths


def save(document: "Document", only: Container[Path] | None = None, is_final: bool = False) -> None:
    """Write the running command's report files. An unfinished report may lack the tables of --table."""
    from rotbench.output.formats import as_csv, as_json, as_markdown
    from rotbench.output.html import as_html
    from rotbench.output.latex import as_latex
    from rotbench.output.paper import for_paper

    params = click.get_current_context().params

    def latex(document: "Document") -> str:
        return as_latex(for_paper(document, params["tables"], params["label"], _named_paths()))

    renderers = {"json": as_json, "html": as_html, "markdown": as_markdown, "csv": as_csv}
    if is_final or not params["tables"]:
        renderers["latex"] = latex  # last, so that a wrong --table does not cost the other files
    for kind, render in renderers.items():
        if (path := params[f"{kind}_path"]) and (only is None or path in only):
            write_atomically(path, render(document))


@contextmanager
def placeholder_report(document: "Document") -> Iterator[None]:
    """Replace an earlier run's reports while the block runs, so that a crash does not leave them behind.

    If the block rejects its input, no run has started, and the earlier reports are restored.
    """
    paths = [path for path in report_paths() if path.is_file() and not is_stream(path)]
    earlier = {path: (path.read_bytes(), path.stat()) for path in paths}
    save(document, only=earlier)
    try:
        yield
    except InputError:
        for path, (content, before) in earlier.items():
            write_atomically(path, content)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        raise


def _check_label(ctx: click.Context, param: click.Parameter, label: str | None) -> str | None:
    if label is not None and not re.fullmatch(r"[\w:.-]+", label, re.ASCII):
        raise click.BadParameter(f"{label!r} may hold only letters, digits and _ : . -, as in tab:ablation")
    return label


_PAPER_OPTIONS = (
    click.option(
        "--table",
        "tables",
        multiple=True,
        metavar="N|WORDS",
        help="Write only this table to the --latex file. Give its position in the report, counted from 1, or "
        "words from its title. Repeat the option for more tables.  [default: all tables]",
    ),
    click.option(
        "--label",
        metavar="LABEL",
        callback=_check_label,
        help="LaTeX label of the table in the --latex file. Several tables get the suffixes -1, -2 and so "
        "on.  [default: tab:COMMAND-N]",
    ),
)


def reports(run: Callable[..., tuple["Document", bool]]) -> Callable[..., None]:
    """Turn a function that returns (document, passed) into a command that prints, saves and exits."""

    @wraps(run)
    def command(**options: Any) -> None:
        from rotbench.output import tables

        for name in ("tables", "label"):
            if options.pop(name) and not options["latex_path"]:
                raise InputError("--table and --label apply to the LaTeX file; add --latex FILE")
        for kind in _KINDS:
            del options[f"{kind}_path"]
        ctx = click.get_current_context()
        for param, given in _paths(ctx):
            protect(given, param.get_error_hint(ctx), param)
        document, passed = run(**options)
        try:  # files first: a closed pipe must not lose them
            save(document, is_final=True)
        finally:
            tables.show(document)
        ctx.exit(0 if passed else 1)

    for option in reversed(_PAPER_OPTIONS):
        option(command)
    for kind, purpose in reversed(_KINDS.items()):
        click.option(f"--{kind}", f"{kind}_path", type=OutputPath(), help=purpose)(command)
    return command


@contextmanager
def progress() -> Iterator[Progress]:
    """Show a bar on a terminal, or a line every few seconds in a log. A thread would disturb the timings."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    last = time.monotonic()
    with bars.Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=None)

        def update(label: str, done: int, total: int) -> None:
            nonlocal last
            note_step(label)
            bar.update(task, description=label, completed=done, total=total, refresh=True)
            if not console.is_terminal and time.monotonic() - last > 5:
                last = time.monotonic()
                click.echo(f"[{done}/{total}] {label}", err=True)

        yield update
