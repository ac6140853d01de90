"""Refusals, which name the operation and the line of the user's code."""

import linecache
import sys
from types import FrameType
from typing import NamedTuple

_LIBRARIES = ("torch", "numpy", "rotloss", "contextlib", "functools")

MIXES_PAIRS = "it mixes different pairs. Only a reduction at the end, such as a sum or a mean, may do that"
USES_BATCH_SIZE = (
    "it depends on the number of pairs or on their order. "
    "Treat all pairs alike, with no loop over rows or chunks"
)


class FuseError(ValueError):  # PyTorch's arithmetic operators would swallow a TypeError.
    """`rotloss.fuse` cannot turn a function into a kernel."""


class Place(NamedTuple):
    operation: str
    file: str
    line: int

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def refusal(self, reason: str) -> FuseError:
        lines = [f"cannot fuse {self.operation}: {reason}"]
        if self.file:
            lines.append(f"  {self.file}, line {self.line}")
        if self.code:
            lines.append(f"    {self.code}")
        return FuseError("\n".join(lines))


def here(operation: str, frame: FrameType | None = None) -> Place:
    """Return the innermost line on the stack that is the user's, starting from `frame`."""
    frame = frame or sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return Place(operation, frame.f_code.co_filename, frame.f_lineno) if frame else Place(operation, "", 0)
