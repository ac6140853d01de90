"""The installed packages whose code may decide what a user's loss computes."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from pathlib import Path

from rotbench.annotations.folders import reading
from rotbench.detector.training.loss_watch import FRAMEWORKS, OUTPUTS


def _imported_names(file: Path) -> Iterator[str]:
    with reading(file):
        tree = ast.parse(file.read_bytes() if file.suffix == ".py" else "")
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def installed_version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None


def package_versions(place: str, files: Iterable[Path]) -> dict[str, str | None]:
    """Return the versions of the package that holds the loss, and of those that its files import.

    `place` is the loss's file or module. Frameworks such as PyTorch and tools for output are left out.
    """
    modules = [name for file in files for name in _imported_names(file)]
    if not place.endswith(".py"):
        modules.append(place)
    names = {module.partition(".")[0] for module in modules if not f"{module}.".startswith(OUTPUTS)}
    if not (names := names - FRAMEWORKS):
        return {}
    packages = packages_distributions()
    return {package: installed_version(package) for name in names for package in packages.get(name, ())}
