"""Describe failures: what is wrong, on which pair, where in the user's code, and what to do about it."""

import math
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rotbench.boxes.families import DEGENERATE, FAMILIES
from rotbench.checks.findings import Finding, Quantity
from rotbench.checks.records import Check
from rotbench.output.tables import Cell, Mark, wrapped

_MOST = 8
_INDENT = " " * 12
# Other fields are copied, and so stay on one line.
_PROSE = ("families", "also in", "wrong in", "fix", "waiver", "note", "cause")


def fields(values: dict[str, Any]) -> str:
    lines = []
    for name, value in values.items():
        for i, line in enumerate(str(value).splitlines() if value else ()):
            start = _INDENT if i else f"  {name:<10}"
            lines.append(
                wrapped(start + line, _INDENT) if name in _PROSE and line[:1] != "[" else start + line
            )
    return "\n".join(lines)


def pair_text(failure: Finding) -> str:
    return fields({"pred": failure.pred, "target": failure.target, "note": failure.hint})


def _extent(failure: Finding) -> list[str]:
    """Describe the number and the size of the errors, as torch.testing does."""
    lines, count = [], sum(failure.families.values())
    if failure.pairs:
        lines.append(f"  Failing pairs: {count:,} / {failure.pairs:,} ({count / failure.pairs:.1%})")
    if failure.greatest is not None:
        kind = "relative" if failure.quantity is Quantity.GRADIENT else "absolute"
        lines.append(
            f"  Greatest {kind} difference: {failure.greatest:.3g} (up to {failure.allowed:.3g} allowed)"
        )
    return lines


def _components(failure: Finding) -> str:
    return ", ".join(
        name if factor is None else f"{name} ({factor + 0:.4g} times the right value)"
        for name, factor in failure.components.items()
    )


def _text(failure: Finding, others: list[str], again: str) -> str:
    def family(name: str, count: int) -> str:
        size = failure.errors.get(name, 0)
        error = "" if not size else f", by up to {size:.2g}" if math.isfinite(size) else ", not finite"
        return f"{name} ({count:,}{error})" if failure.pairs else name

    families = {"families": ", ".join(family(*item) for item in failure.families.items())}
    if not failure.pairs and failure.families.keys() >= set(FAMILIES):
        families = {"families": "all"}
    pair = {"pred": failure.pred, "target": failure.target, "anchor": failure.anchor}
    outcome = {"expected": failure.expected, "got": failure.got, "wrong in": _components(failure)}
    outcome |= {"where": failure.where, "fix": failure.cure}
    if failure.waiver:
        outcome["waiver"] = (
            f"If your training does not need this, pass --waive {shlex.quote(failure.waiver)}."
        )
    rest = {"note": failure.hint, "cause": failure.blame, "also in": "; ".join(others), "rerun": again}
    return "\n".join([*_extent(failure), fields(families | pair | outcome | rest)])


def _cause(check: Check, failure: Finding) -> tuple[Any, ...]:
    """Return what tells this fault from others. Failures at the same line of code are one fault."""
    if failure.is_exception:
        return failure.cause
    if failure.where:
        return check.topic, failure.where
    return check.topic, *(name for name in DEGENERATE if set(failure.families) == {name})


def describe(failed: list[Check], repeat: Callable[[Check], str]) -> list[Cell]:
    """Describe each fault once, although it may fail several checks, backends and dtypes."""
    groups: dict[tuple[Any, ...], list[tuple[Check, Finding]]] = {}
    for check in failed:
        for failure in check.failures:
            groups.setdefault((check.loss, failure.what, *_cause(check, failure)), []).append(
                (check, failure)
            )
    lines: list[Cell] = []
    said: set[str] = set()

    def once(text: str) -> str:
        new = text not in said
        said.add(text)
        return text if new else ""

    shown = list(groups.values())[:_MOST]
    commands = [repeat(group[0][0]) for group in shown]
    for i, ((check, failure), *others) in enumerate(shown):
        lines.append(Mark("\n" + wrapped(f"FAIL {check.loss}, {check.name}: {failure.what}"), "bad"))
        brief = replace(failure, cure=once(failure.cure))
        again = "" if commands[i] in commands[i + 1 :] else commands[i]
        lines.append(_text(brief, [other.name for other, _ in others if other is not check], again))
    if len(groups) > _MOST:
        lines.append(f"\nThis shows {_MOST} of {len(groups)} failures. Pass --json FILE to get all of them.")
    return lines
