"""Recovering from damaged files in Triton's disk cache, which Triton neither notices nor replaces."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import triton
from triton.runtime.cache import get_cache_manager

T = TypeVar("T")
_CHECKSUM = "rotloss.sha256"


def compile_checked(source: Any, target: Any, warps: int) -> Any:
    """Compile a kernel or read it from the cache. Raise if its machine code is not what was compiled."""
    compiled = triton.compile(source, target=target, options={"num_warps": warps})
    entry, checksum = get_cache_manager(compiled.hash), hashlib.sha256(compiled.kernel).digest()
    if (path := entry.get_file(_CHECKSUM)) is None:
        with suppress(OSError):  # The cache may be read-only.
            entry.put(checksum, _CHECKSUM)
    elif Path(path).read_bytes() != checksum:
        raise OSError(f"the kernel in {Path(path).parent} is damaged")
    return compiled


def despite_a_damaged_cache(build: Callable[[], T]) -> T:
    """Call `build`, which compiles or loads something and must not launch it.

    If it fails, it is tried once with an empty cache. This also serves a read-only cache that lacks a kernel.
    A fault that has nothing to do with the cache is raised again, and the cache is then left as it is.
    """
    try:
        return build()
    except Exception:
        usual = Path(triton.knobs.cache.dir)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as fresh, triton.knobs.cache.scope():
        triton.knobs.cache.dir = fresh
        result = build()
        for entry in Path(fresh).iterdir():  # The damaged entry has one of these names.
            shutil.rmtree(usual / entry.name, ignore_errors=True)
    return result
