"""Finding the files under a path that may hold labels."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rotbench.errors import InputError

TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
SUFFIXES = (*TEXT_SUFFIXES, ".xml", ".npy")
MAX_BYTES = 2 * 2**30
# These may quote a label line as an example, so their content cannot tell them from labels.
_PROSE = re.compile(r"readme\b|(licen[sc]e|classes)\.\w+$", re.IGNORECASE)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Data sets are often put together from links, so follow them, but enter each folder once."""
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, visited)
        else:
            yield folder / entry.name


def holds(folder: Path, file: Path) -> bool:
    """Whether a reader of `folder` may open `file`, under its own name or through a link."""
    with reading(folder):
        found = (path for path in _walk(folder, set()) if path.suffix.lower() in SUFFIXES)
        return any(path.exists() and path.samefile(file) for path in found)


def find_files(path: Path, suffixes: Collection[str]) -> tuple[list[Path], list[Path]]:
    """The files to read, in name order, and those passed over. A file named alone is always read."""
    with reading(path):
        wanted: list[Path] = []
        others: list[Path] = []
        if path.is_dir():
            for file in _walk(path, set()):
                is_wanted = file.suffix.lower() in suffixes and not _PROSE.match(file.name)
                (wanted if is_wanted else others).append(file)
        else:
            wanted.append(path)
        size = 0
        for file in wanted:
            size += file.stat().st_size
            if not file.is_file():
                raise InputError(f"cannot read {file}: it is not a regular file")
            if size > MAX_BYTES:
                raise InputError(
                    f"{path} holds more than the limit of {MAX_BYTES >> 30} GiB; give a part of it"
                )
    return wanted, others
