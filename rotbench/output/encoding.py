"""Printing to a stream that cannot hold every character, such as a redirected one on Windows."""

import codecs
import io
import sys

_ASCII = str.maketrans(
    {
        "−": "-",
        "–": "-",
        "×": "x",
        "µ": "u",
        "±": "+-",
        "θ": "theta",
        "π": "pi",
        "·": "*",
        "…": "...",
        "≤": "<=",
        "≥": ">=",
    }
)


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_ASCII)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def tolerate_any_encoding() -> None:
    codecs.register_error("rotbench", _in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="rotbench")
