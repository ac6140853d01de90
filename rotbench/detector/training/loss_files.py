"""The source files that decide what a user's loss computes."""

import ast
import sys
from collections.abc import Container, Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType, ModuleType

from rotbench.annotations.folders import reading
from rotbench.losses.objects import users_file


def own_file(place: str) -> Path | None:
    """Return the user's file for `place`, which is a path or the name of an imported module."""
    file = place if place.endswith(".py") else getattr(sys.modules[place], "__file__", None)
    return Path(file).expanduser().resolve() if file else None


def forget_modules(files: Container[Path]) -> None:
    """Make the next import of these files of the user's run them again."""
    for name, module in list(sys.modules.items()):
        if users_file(module) in files:
            del sys.modules[name]


def _imported_by(module: ModuleType, file: Path) -> Iterator[object]:
    """Yield what a module imports, also inside functions, and the modules that define its globals."""
    for value in list(vars(module).values()):
        yield sys.modules.get(value.__module__) if isinstance(value, FunctionType | type) else value
    with reading(file):
        tree = ast.parse(file.read_bytes() if file.suffix == ".py" else "")
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            source = resolve_name("." * node.level + (node.module or ""), module.__package__)
            names = [f"{source}.{alias.name}" for alias in node.names]
        for name in names:
            parts = name.split(".")
            yield from (sys.modules.get(".".join(parts[: i + 1])) for i in range(len(parts)))


def imported_files(file: Path) -> list[Path]:
    """Return the user's own modules that this file imports, directly or indirectly."""
    waiting = [(module, file) for module in list(sys.modules.values()) if users_file(module) == file]
    found = {file}
    while waiting:
        for module in _imported_by(*waiting.pop()):
            if isinstance(module, ModuleType) and (path := users_file(module)) and path not in found:
                found.add(path)
                waiting.append((module, path))
    return sorted(found - {file})
