"""What all commands share on the way out: progress, printing, and --json, --markdown and --csv."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rotbench.errors import InputError
from rotbench.files import write_atomically
from rotbench.progress import Progress

if TYPE_CHECKING:
    from rotbench.report import Document


class OutputPath(click.Path):
    """A file to be written. It is checked at once, so that a long run does not fail at its end."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, readable=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if not path.name:
            self.fail("it needs a file name", param, ctx)
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not path.exists() and not (folder.is_dir() and os.access(folder, os.W_OK)):
            self.fail(f"cannot write {path}: {folder} is not a writable folder", param, ctx)
        return path


def _refuse_overwrites(ctx: click.Context) -> None:
    """No output may land on another output or on an input."""
    seen: dict[Path, click.Parameter] = {}
    for param in ctx.command.params:
        given = ctx.params.get(param.name or "")
        sources = (
            [Path(loss.rpartition(":")[0]) for loss in given or () if ".py:" in loss]
            if param.name == "losses"
            else []
        )
        for path in [given] if isinstance(given, Path) else sources:
            other = seen.setdefault(path.resolve(), param)
            if other is not param and any(isinstance(p.type, OutputPath) for p in (param, other)):
                raise InputError(
                    f"{other.get_error_hint(ctx)} and {param.get_error_hint(ctx)} both name {path}"
                )
    outputs = [path for path, param in seen.items() if isinstance(param.type, OutputPath) and path.is_file()]
    for output, folder in product(outputs, filter(Path.is_dir, seen)):
        from rotbench.annotations.folders import holds

        if holds(folder, output):
            raise InputError(
                f"{seen[output].get_error_hint(ctx)} would overwrite {output},"
                f" a file in the input {seen[folder].get_error_hint(ctx)}"
            )


def reports(run: Callable[..., tuple["Document", bool]]) -> Callable[..., None]:
    """Turn a function that returns (document, passed) into a command that prints, saves and exits."""

    @click.option("--json", "json_path", type=OutputPath(), help="Write the results as JSON.")
    @click.option("--markdown", "markdown_path", type=OutputPath(), help="Write the tables as Markdown.")
    @click.option("--csv", "csv_path", type=OutputPath(), help="Write the numbers as CSV.")
    @wraps(run)
    def command(
        json_path: Path | None, markdown_path: Path | None, csv_path: Path | None, **options: Any
    ) -> None:
        from rotbench import report

        ctx = click.get_current_context()
        _refuse_overwrites(ctx)
        document, passed = run(**options)
        formats = (
            (json_path, report.as_json),
            (markdown_path, report.as_markdown),
            (csv_path, report.as_csv),
        )
        try:  # files first: a closed pipe must not lose them
            for path, render in formats:
                if path:
                    write_atomically(path, render(document))
        finally:
            report.show(document)
        ctx.exit(0 if passed else 1)

    return command


@contextmanager
def progress() -> Iterator[Progress]:
    """A bar on a terminal, or a line every few seconds in a log. It has no thread, to spare the timings."""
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
            bar.update(task, description=label, completed=done, total=total, refresh=True)
            if not console.is_terminal and time.monotonic() - last > 5:
                last = time.monotonic()
                click.echo(f"[{done}/{total}] {label}", err=True)

        yield update
