"""Refusals, which name the operation and the line of the user's code."""

import linecache
import sys
from types import FrameType
from typing import NamedTuple

_LIBRARIES = ("torch", "numpy", "rotloss", "contextlib", "functools")


class FuseError(ValueError):  # PyTorch's arithmetic operators would swallow a TypeError
    """`rotloss.fuse` cannot turn a function into a kernel."""


class Place(NamedTuple):
    operation: str
    file: str
    line: int

    def refusal(self, reason: str) -> FuseError:
        code = linecache.getline(self.file, self.line).strip()
        where = f"\n  {self.file}, line {self.line}" * bool(self.file) + f"\n    {code}" * bool(code)
        return FuseError(f"cannot fuse {self.operation}: {reason}{where}")


def here(operation: str) -> Place:
    """The innermost line on the stack that is the user's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return Place(operation, frame.f_code.co_filename, frame.f_lineno) if frame else Place(operation, "", 0)
