"""The one exception that means "the input is wrong", as opposed to "rotbench is"."""

from collections.abc import Iterable


class InputError(ValueError):
    """A bad name, value or file. The command line prints it on one line and exits with 2."""


def unknown(kind: str, name: object, choices: Iterable[object]) -> InputError:
    return InputError(f"unknown {kind} {name!r}; choose from {', '.join(map(str, choices))}")


def describe_exception(error: BaseException) -> str:
    """An exception from someone else's code, on one line."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message[:300]}" if message else type(error).__name__
