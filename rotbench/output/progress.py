"""A callback through which measuring code reports its progress without printing anything itself."""

from collections.abc import Callable

# Called with what is starting, the steps done, and the steps in all.
Progress = Callable[[str, int, int], None]


def silent(label: str, done: int, total: int) -> None:
    """Ignore the progress. This is the default callback."""
