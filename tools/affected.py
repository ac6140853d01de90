"""Print the options of `rotbench gate --base` for what has changed: python tools/affected.py COMMIT

A case is affected if a changed module is among those that it imports, directly or not. Values are not
compared between the versions, because the tests compare every kernel with its reference.
"""

import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import grimp

from rotbench.losses.catalogue import RECORDS

ROOT = Path(__file__).parent.parent
# The values of --call, and the modules that define their public functions.
_OPERATIONS = {
    "pairwise": "rotloss.geometry.pairwise",
    "pairwise-quads": "rotloss.geometry.pairwise",
    "nms": "rotloss.geometry.nms",
    "points": "rotloss.assignment",
    "overlaps": "rotloss.assignment",
    "top-k": "rotloss.assignment",
    "fast-nms": "rotloss.assignment",
    "cost-matrix": "rotloss.assignment",
    "score": "rotbench.scoring.precision",
}
_BACKENDS = {"time": "rotloss.cpu", "gpu-code": "rotloss.gpu"}


def changed_modules(base: str) -> set[str]:
    commands = (
        ["diff", "--name-only", "--no-renames", base, "--"],
        ["ls-files", "--others", "--exclude-standard"],
    )
    paths = "".join(subprocess.check_output(["git", *words], cwd=ROOT, text=True) for words in commands)
    return {
        path.removeprefix("kernels/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for path in paths.splitlines()
        if path.endswith(".py") and path.startswith(("kernels/", "rotbench/scoring/"))
    }


def _losses(graph: grimp.ImportGraph) -> Iterator[tuple[str, str]]:
    """Yield each loss and the module that defines it."""
    for module in graph.find_children("rotloss.losses"):
        source = (ROOT / "kernels" / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
        yield from ((name, module) for name in RECORDS if f"def {name}_loss(" in source)


@cache
def _graph() -> grimp.ImportGraph:
    return grimp.build_graph("rotloss", "rotbench", cache_dir=None, exclude_type_checking_imports=True)


def selection(changed: set[str]) -> list[str]:
    """Return the gate's options, or nothing if the changed modules can affect no case."""
    graph, parts = _graph(), set()

    def is_affected(module: str, launchers: Iterable[str]) -> bool:
        """Return whether a change can affect a module.

        Backends are imported by name, so the import graph does not show which ones it uses.
        """
        affected = set()
        for part, backend in _BACKENDS.items():
            roots = {module, "rotloss.scripting", *(f"{backend}.{launcher}" for launcher in launchers)}
            used = roots.union(*map(graph.find_upstream_modules, roots))
            packages = {name.rsplit(".", depth)[0] for name in used for depth in range(1, 4)}
            if changed & (used | packages):
                affected.add(part)
        parts.update(affected)
        return bool(affected)

    losses = sorted(name for name, module in _losses(graph) if is_affected(module, ["elementwise"]))
    launchers = ("elementwise", "pairwise", "nms", "search")
    calls = [call for call, module in _OPERATIONS.items() if is_affected(module, launchers)]
    if losses:
        calls.insert(0, "gradient")
    if "time" not in parts and "score" in calls:  # it has no GPU code
        calls.remove("score")
    if not calls:
        return []
    return [
        f"--compare={','.join(sorted(parts))}",
        f"--call={','.join(calls)}",
        *(f"--loss={x}" for x in losses),
    ]


if __name__ == "__main__":
    print(*selection(changed_modules(sys.argv[1])))
