"""MkDocs hook that turns `$...$` and `$$...$$` into MathML, which browsers draw without a script."""

import html
import re

from latex2mathml.converter import convert

# The Arithmatex extension finds the equations in pages and docstrings, and marks them like this.
_EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.S)


def on_page_content(content: str, **_: object) -> str:
    return _EQUATION.sub(_mathml, content)


def _mathml(equation: re.Match[str]) -> str:
    return convert(html.unescape(equation[2]), display="block" if equation[1] == "div" else "inline")
