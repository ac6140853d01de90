"""Checks on a loss's own parameters. Each returns the value it was given, or raises with its name."""

from numbers import Integral, Real
from typing import Literal

Reduction = Literal["none", "mean", "sum"]
Backend = Literal["triton", "cpu"]

# Beyond these, products of a parameter with a length could leave float32's range.
LARGEST, SMALLEST = 1e6, 1e-6


def number(name: str, value: float, low: float = 0.0) -> float:
    if type(value) is float and low <= value <= LARGEST:
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low <= value <= LARGEST:
        raise ValueError(f"{name} must be between {low:g} and {LARGEST:g}, not {value!r}")
    return float(value)


def positive(name: str, value: float) -> float:
    return value if type(value) is float and SMALLEST <= value <= LARGEST else number(name, value, SMALLEST)


def grid_size(tsize: int) -> float:
    if type(tsize) is not int and not isinstance(tsize, Integral):
        raise TypeError(f"tsize must be a whole number from 8 to 512, not {tsize!r}")
    if not 8 <= tsize <= 512:
        raise ValueError(f"tsize must be from 8 to 512, not {tsize}")
    return float(tsize)


def flag(name: str, value: bool) -> bool:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value
