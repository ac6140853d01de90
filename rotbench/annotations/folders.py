"""Find the files that may hold boxes in a folder or a zip archive."""

import os
import re
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from rotbench.annotations.records import NotLabels
from rotbench.errors import InputError

JSON_SUFFIXES = (".json", ".ndjson", ".geojson")
SUFFIXES = (".txt", ".csv", ".tsv", ".gt", ".xml", ".npy", *JSON_SUFFIXES)
PICKLES = (".pkl", ".pickle", ".pt", ".pth")
MAX_BYTES = 2 * 2**30
MAX_UNPACKED_BYTES = 2**30
MAX_FOLDER_DEPTH = 100
# These files are skipped by name, because they may quote a label line as an example.
_PROSE = re.compile(r"readme\b|(licen[sc]e|classes)\.\w+$", re.IGNORECASE)
_ROTBENCH_REPORT = re.compile(rb'\{\s*"format_version"')


class File(NamedTuple):
    """A file on disk, or a member of a zip archive, whose path then treats the archive as a folder."""

    path: Path
    size: int
    archive: zipfile.ZipFile | None = None
    member: zipfile.ZipInfo | None = None

    def read(self, count: int | None = None) -> bytes:
        with reading(self.path):
            if not (self.archive and self.member):
                with self.path.open("rb") as file:
                    return file.read(count)
            # Only these two compression methods unpack no more than the number of bytes that is asked for.
            if self.member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{self.path} is not packed with deflate; unpack the zip first")
            with _unpacking(self.path), self.archive.open(self.member) as member:
                return member.read(count or self.size)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into an InputError that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error


@contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"cannot unpack {path}: it is encrypted or packed in an unknown way") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"cannot unpack {path}: the zip is damaged ({error})") from error


def pickle_refusal(path: Path) -> NotLabels:
    return NotLabels(
        f"{path} is a pickle, which can run any code and so is never opened; have MMRotate write Task1 files"
        " or JSON (DOTAMetric's format_only and outfile_prefix)"
    )


def walk(folder: Path, visited: set[Path] | None = None, depth: int = 0) -> Iterator[Path]:
    """Yield the files in name order. Links are followed, but each folder is entered only once."""
    visited = set() if visited is None else visited
    if (real := folder.resolve()) in visited:
        return
    if depth > MAX_FOLDER_DEPTH:
        raise InputError(f"{folder} lies deeper than the limit of {MAX_FOLDER_DEPTH} folders")
    visited.add(real)
    with reading(folder):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from walk(folder / entry.name, visited, depth + 1)
            else:
                yield folder / entry.name


def holds(folder: Path, file: Path) -> bool:
    """Return whether reading `folder` may take boxes from `file`, directly or through a link."""
    with reading(folder):
        readable = (path for path in walk(folder) if path.suffix.lower() in (*SUFFIXES, ".yaml", ".yml"))
        is_held = any(path.exists() and path.samefile(file) for path in readable)
        return is_held and not _ROTBENCH_REPORT.match(File(file, 0).read(64))


def _is_wanted(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not _PROSE.match(path.name)


def on_disk(paths: list[Path], root: Path) -> list[File]:
    """Return the paths as `File` records, after checking their type and their total size."""
    files, total = [], 0
    with reading(root):
        for path in paths:
            status = path.stat()
            files.append(File(path, status.st_size))
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"cannot read {path}: it is not a regular file")
            if path.suffix.lower() not in JSON_SUFFIXES:  # labelme's files hold the images too
                total += files[-1].size
            if total > MAX_BYTES:
                raise InputError(
                    f"{root} holds more than the limit of {MAX_BYTES >> 30} GiB; name one of its subfolders"
                )
    return files


def _in_zip(path: Path, stack: ExitStack) -> tuple[list[File], list[Path]]:
    with reading(path), _unpacking(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
    files, others = [], []
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        parts = [part for part in re.split(r"[/\\]", member.filename) if part.strip(".")]
        if member.is_dir() or any(part.startswith(".") for part in parts):
            continue
        inside = path.joinpath(*parts)
        if _is_wanted(inside) and inside.suffix.lower() != ".npy":
            files.append(File(inside, member.file_size, archive, member))
        else:
            others.append(inside)
    if sum(file.size for file in files) > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
    return files, others


def find_files(path: Path, stack: ExitStack) -> tuple[list[File], list[Path]]:
    """Return the files to read, in name order, and the paths that are skipped.

    A zip archive stays open until `stack` is closed.
    """
    if path.suffix.lower() in PICKLES:
        raise pickle_refusal(path)
    if path.is_dir():
        is_wanted = {file: _is_wanted(file) for file in walk(path)}
        return on_disk(list(filter(is_wanted.get, is_wanted)), path), [
            file for file in is_wanted if not is_wanted[file]
        ]
    return _in_zip(path, stack) if path.suffix.lower() == ".zip" else (on_disk([path], path), [])
