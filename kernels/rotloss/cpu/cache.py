"""The disk cache of compiled CPU kernels.

Each file holds a checksum followed by object code. A file whose checksum does not match is treated as
missing, so a damaged file is never run, and the next compilation replaces it.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = 32


def folders() -> list[Path]:
    """Return the cache folders. All of them are read, and the first writable one is written."""
    if chosen := os.environ.get("ROTLOSS_CACHE_DIR"):
        return [Path(chosen)]
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "rotloss")]
    # Unlike Path.home(), expanduser does not raise for a user who has no home folder.
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    candidates = [Path(__file__).parent / "__pycache__", Path(user_cache, "rotloss")]
    return [folder for folder in candidates if folder.is_absolute()]


def _checksum(name: str, code: bytes) -> bytes:
    """Return the checksum of a file.

    It covers the name, so that a file which was renamed or swapped is rejected too.
    """
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    """Return the object code that was stored under a name, or None if there is no intact copy."""
    for folder in folders():
        with suppress(OSError):
            content = (folder / f"{name}.kernel").read_bytes()
            checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _checksum(name, code):
                return code
    return None


def write(name: str, code: bytes) -> None:
    """Store object code in the first writable folder. Nothing is stored if there is none."""
    for folder in folders():
        partial = folder / f"{name}.{os.urandom(8).hex()}.tmp"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_checksum(name, code) + code)
            partial.replace(folder / f"{name}.kernel")
            return
        except OSError:
            with suppress(OSError):
                partial.unlink()
