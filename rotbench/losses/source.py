"""Find the user's line in a stack."""

import linecache
import sysconfig
from collections.abc import Iterable
from itertools import dropwhile, takewhile
from pathlib import Path

import torch

import rotloss

_HARNESS = Path(__file__).parents[1]
_NEVER = (Path(torch.__file__).parent, Path(rotloss.__file__).parent)
_INSTALLED = tuple(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))


def _under(path: Path, folders: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _in_harness(place: tuple[Path, int]) -> bool:
    return place[0].is_relative_to(_HARNESS)


def shown_line(path: Path, line: int) -> str:
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{shown}:{line}: {linecache.getline(str(path), line).strip()}".removesuffix(": ")


def users_line(stack: Iterable[tuple[str, int]]) -> str:
    """Return `file.py:7: code` for a stack, innermost first. The user's files are preferred to libraries."""
    places = dropwhile(_in_harness, ((Path(file), line) for file, line in stack))
    called = takewhile(lambda place: not _in_harness(place), places)
    theirs = [x for x in called if not (x[0].name.startswith("<frozen") or _under(x[0], _NEVER))]
    for path, line in sorted(theirs, key=lambda place: _under(place[0], _INSTALLED))[:1]:
        return shown_line(path, line)
    return ""
