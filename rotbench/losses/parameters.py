"""A loss's parameters as the command line writes them: `tau=1,sqrt=false`."""

import ast
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from rotbench.errors import InputError

_WORDS = {"true": True, "false": False, "none": None}
_TOKEN = re.compile(r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*"|.""", re.S)  # a quoted string, or one character


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split at a character, except where it is inside brackets or quotes."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        if token in "([{":
            depth += 1
        elif token in ")]}":
            depth = max(depth - 1, 0)
        if token == separator and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def spelled(value: object) -> str:
    """Format a parameter as the command line takes it, without losing digits."""
    if isinstance(value, float) and math.isfinite(value):
        fraction = Fraction(value).limit_denominator(100)
        forms = [f"{value:g}", str(fraction), repr(value)]
        return next(form for form in forms if float(Fraction(form)) == value)
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def spelled_all(parameters: Mapping[str, object]) -> str:
    return ",".join(f"{key}={spelled(value)}" for key, value in parameters.items())


def read_number(text: str) -> float:
    """Read a number or a fraction such as `1/9`, or raise `ValueError`."""
    top, slash, bottom = text.partition("/")
    if slash and not float(bottom):
        raise ValueError(f"{text} divides by zero")
    return float(top) / float(bottom) if slash else float(top)


def _value(text: str, default: object) -> object:
    """Read as its default's type suggests. What does not fit stays text, for the loss itself to refuse."""
    if isinstance(default, bool):
        return (_WORDS | {"1": True, "0": False}).get(text.lower(), text)
    if isinstance(default, str):
        return text.strip("'\"")
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        number = read_number(text)
    except ValueError:
        try:
            return ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError):
            return text
    whole = isinstance(default, int) or (not isinstance(default, float) and text.lstrip("+-").isdecimal())
    return int(number) if whole and number.is_integer() else number


def parse(owner: str, text: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Parse parameters from their text. `owner` is the name of the loss, for error messages."""
    parameters = {}
    for setting in filter(str.strip, split_outside_brackets(text, ",")):
        key, equals, value = map(str.strip, setting.partition("="))
        if not equals:
            names = f"; the names are {', '.join(defaults)}" if defaults else ""
            raise InputError(f"{owner}: write {key!r} as NAME=VALUE{names}")
        if key in parameters:
            raise InputError(f"{owner}: {key} is given twice")
        parameters[key] = _value(value, defaults.get(key))
    return parameters
