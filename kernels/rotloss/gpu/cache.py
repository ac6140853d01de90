"""Recovering from an empty or truncated file in Triton's disk cache, which Triton itself never replaces."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import triton

T = TypeVar("T")


def despite_a_damaged_cache(work: Callable[[], T], kernel: Any) -> T:
    """If compiling or loading a kernel fails, try once with an empty cache. Any other fault raises again."""
    try:
        return work()
    except Exception:
        usual = Path(triton.knobs.cache.dir)
    kernel.device_caches.clear()
    with tempfile.TemporaryDirectory() as fresh, triton.knobs.cache.scope():
        triton.knobs.cache.dir = fresh
        result = work()
        for entry in Path(fresh).iterdir():  # the damaged entry is among those of the same names
            shutil.rmtree(usual / entry.name, ignore_errors=True)
    return result
