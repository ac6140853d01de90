"""Writing a file so that a reader sees the old one or the new one, never a part."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from rotbench.errors import InputError, shorten_path

# These lead to an ordinary file if the shell has redirected them, and that must not be replaced.
_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2, "/dev/fd/1": 1, "/dev/fd/2": 2}
_LONGEST_NAME = 255  # bytes


def is_stream(path: Path) -> bool:
    """Return whether a path is a device or a pipe, which is written to and not replaced."""
    return path.exists() and (not path.is_file() or str(path) in _STREAMS)


def check_writable(path: Path) -> None:
    """Raise now the OSError that writing would, so that a long run does not fail at its end."""
    with suppress(FileNotFoundError):
        path.stat()  # a name too long, a loop of links, a file where a folder should be
    if is_stream(path):
        return
    final = path.resolve()
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in final.parts):  # in folders yet to be made
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    folder = next(parent for parent in final.parents if parent.exists())
    if not os.access(folder, os.W_OK):
        raise OSError(errno.EACCES, f"{folder} is not a writable folder")


def _replace(final: Path, data: bytes) -> None:
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.with_name(f".{final.name[:50]}.{os.getpid()}.tmp")
    old = final.stat() if final.exists() else None
    try:
        draft.touch(0o600 if old else 0o666)  # a private report is never readable, even as a draft
        draft.write_bytes(data)
        if old:
            with suppress(OSError, AttributeError):  # only where the system lets us
                os.chown(draft, -1, old.st_gid)
                os.chown(draft, old.st_uid, -1)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file completely or not at all. A file that is replaced keeps its permissions."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        if not is_stream(path):
            _replace(path.resolve(), data)
            return
        known = str(path) in _STREAMS
        with open(_STREAMS[str(path)], "wb", closefd=False) if known else path.open("ab") as stream:
            stream.write(data)
    except OSError as error:
        raise InputError(f"cannot write {shorten_path(path)}: {error.strerror}") from error
