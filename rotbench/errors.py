"""The one exception that means "the input is wrong", as opposed to "rotbench is"."""

from collections.abc import Iterable


class InputError(ValueError):
    """A bad name, value or file. The command line prints it on one line and exits with 2."""


def unknown(kind: str, name: object, choices: Iterable[object]) -> InputError:
    return InputError(f"unknown {kind} {name!r}; choose from {', '.join(map(str, choices))}")


def describe_exception(error: BaseException) -> str:
    """Describe an exception from other code in one line."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message[:300]}" if message else type(error).__name__


def shorten_path(path: object) -> str:
    """Shorten a very long path for use in a message."""
    text = str(path)
    return text if len(text) <= 200 else f"{text[:40]}...{text[-20:]}"


def needs_gpu_driver(message: str) -> bool:
    """Return whether this is the error of launching a Triton kernel on a machine with no GPU."""
    return "active drivers" in message or "TRITON_INTERPRET" in message
