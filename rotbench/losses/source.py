"""Which line of a stack is the user's."""

import linecache
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

import rotloss

_HARNESS = Path(__file__).parents[1]
_NEVER = (Path(torch.__file__).parent, Path(rotloss.__file__).parent)
_INSTALLED = tuple(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))


def users_line(stack: Iterable[tuple[str, int]]) -> str:
    """`file.py:7: code` for a stack of (file, line), innermost first. Their own files beat a library's."""
    below_the_harness: list[tuple[Path, int]] = []
    for file, line in stack:
        path = Path(file)
        if path.is_relative_to(_HARNESS):
            if below_the_harness or path.parent == Path(__file__).parent:  # where their function is called
                break
        elif not (file.startswith("<frozen") or any(map(path.is_relative_to, _NEVER))):
            below_the_harness.append((path, line))
    own = [place for place in below_the_harness if not any(map(place[0].is_relative_to, _INSTALLED))]
    for path, line in (own or below_the_harness)[:1]:
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return f"{shown}:{line}: {linecache.getline(str(path), line).strip()}".removesuffix(": ")
    return ""
