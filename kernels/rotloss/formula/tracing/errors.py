"""Refusals, which name the operation and the line of the user's code."""

import dis
import linecache
import sys
from types import CodeType, FrameType
from typing import NamedTuple

_LIBRARIES = ("torch", "numpy", "rotloss", "contextlib", "functools")

MIXES_PAIRS = "it mixes different pairs. Only a reduction at the end, such as a sum or a mean, may do that"
USES_BATCH_SIZE = (
    "it depends on the number of pairs or on their order. "
    "Treat all pairs alike, with no loop over rows or chunks"
)


class FuseError(ValueError):  # PyTorch's arithmetic operators would swallow a TypeError.
    """The error that is raised if `rotloss.fuse` cannot turn a function into a kernel.

    Its message names the operation, the line of your code, and what to write instead.

    Examples:
        >>> def centred(pred, target):
        ...     return (pred - pred.mean(0) - target).abs().sum(1)  # this mixes the pairs
        >>> rotloss.fuse(centred)(torch.rand(3, 5), torch.rand(3, 5))  # doctest: +IGNORE_EXCEPTION_DETAIL
        Traceback (most recent call last):
        FuseError: cannot fuse ...
    """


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


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def _has_handler(frame: FrameType) -> bool:
    """Return whether the frame's current instruction is in the body of a try statement."""
    code = dis.Bytecode(frame.f_code)
    entries = code.exception_entries  # type: ignore[attr-defined]
    names, offset = {x.offset: x.opname for x in code}, frame.f_lasti
    while entry := next((x for x in entries if x.start <= offset < x.end), None):
        offset = entry.target
        if names[offset] == "PUSH_EXC_INFO" and names[offset + 2] != "WITH_EXCEPT_START":
            return True
    return False


def is_inside_try(outermost: CodeType) -> bool:
    """Return whether any of the user's frames below the call of `outermost` is inside a try statement."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not outermost:
        if not _is_library(frame) and _has_handler(frame):
            return True
        frame = frame.f_back
    return False


def here(operation: str, frame: FrameType | None = None) -> Place:
    """Return the innermost line on the stack that is the user's, starting from `frame`."""
    frame = frame or sys._getframe()
    while frame and _is_library(frame):
        frame = frame.f_back
    return Place(operation, frame.f_code.co_filename, frame.f_lineno) if frame else Place(operation, "", 0)
