"""Checking a loss from a test suite."""

from collections.abc import Callable
from typing import Any

from rotbench.checks.report import Report
from rotbench.checks.run import verify


def assert_loss(loss: str | Callable[..., Any], **options: Any) -> Report:
    """Raise an AssertionError with the whole report, unless `rotbench.verify(loss, **options)` passes."""
    __tracebackhide__ = True  # pytest then points at the caller
    report = verify(loss, **options)
    if not report:
        raise AssertionError(str(report))
    return report
