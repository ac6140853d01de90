"""Making a child process import one version of a repository's code.

A child runs `enter` before it imports rotloss, so this module must not import it.
"""

import os
import random
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from rotbench.errors import describe_exception

# The working tree's harness and references drive both versions. Of the harness, only scoring is under test.
_HARNESS, _UNDER_TEST = ("rotbench", "rotref"), "rotbench.scoring"
_padding: list[object] = []


class Version(NamedTuple):
    root: Path  # of the working tree
    files: Path  # where this version's files are: the same folder, or an export of a revision

    def holds(self, path: str | Path) -> bool:
        """Return whether a path belongs to the working tree, and not to an environment installed in it."""
        path = Path(path).resolve()
        if not path.is_relative_to(self.root):
            return False
        prefixes = [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
        installed = any(path.is_relative_to(x) for x in prefixes if self.root in x.parents)
        return not installed and "site-packages" not in path.relative_to(self.root).parts

    def locate(self, path: str | Path) -> Path:
        """Return this version's counterpart of a path in the working tree. Other paths stay as they are."""
        path = Path(path).expanduser().resolve()
        return self.files / path.relative_to(self.root) if self.holds(path) else path


class _Redirect:
    """An import hook. A module that Python would load from the working tree is loaded from the export.

    Rewriting `sys.path` is not enough, because editable installs and users' files add paths of their own.
    """

    def __init__(self, version: Version) -> None:
        self._version = version

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] in _HARNESS and name != _UNDER_TEST:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if not (spec and spec.origin and spec.has_location and self._version.holds(spec.origin)):
            return spec
        folder = self._version.locate(spec.origin).parents[1 if spec.submodule_search_locations else 0]
        if moved := PathFinder.find_spec(name, [str(folder)]):
            return moved
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _vary_the_heap() -> None:
    """Move later allocations by random amounts, so that no version keeps a lucky layout of its memory."""
    _padding.extend(bytearray(random.randrange(1, 2 ** random.randrange(4, 17))) for _ in range(256))
    del _padding[:: random.randrange(2, 6)]


def enter(version: Version, folder: Path, paths: list[str], environment: dict[str, str]) -> None:
    """Continue in the parent's working folder, module path and environment, as seen in this version."""
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:] = [*paths, *(path for path in sys.path if path not in paths)]
    _vary_the_heap()
    if version.files == version.root:
        sys.dont_write_bytecode = True  # no __pycache__ may appear in the working tree
        return
    for package in _HARNESS:
        import_module(package)
    sys.path[:] = [str(version.locate(path)) for path in sys.path] + sys.path
    sys.meta_path.insert(0, _Redirect(version))
    version.locate(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(version.locate(folder))


def try_import(module: str) -> str:
    """Import a module, and return the reason if that fails."""
    try:
        import_module(module)
    except Exception as error:
        return describe_exception(error)
    return ""
