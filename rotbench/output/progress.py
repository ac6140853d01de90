"""How measuring code says where it is without printing anything itself."""

from collections.abc import Callable

# Called with what is starting, the steps done, and the steps in all.
Progress = Callable[[str, int, int], None]


def silent(label: str, done: int, total: int) -> None:
    """The progress callback for callers who want none."""
