"""Writing a file so that a reader sees the old one or the new one, never a part."""

import os
from pathlib import Path

from rotbench.errors import InputError

# These lead to an ordinary file if the shell has redirected them, and that must not be replaced.
_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2, "/dev/fd/1": 1, "/dev/fd/2": 2}


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        if path.exists() and (not path.is_file() or str(path) in _STREAMS):  # there is nothing to replace
            with (
                open(_STREAMS[str(path)], "wb", closefd=False)
                if str(path) in _STREAMS
                else path.open("ab") as stream
            ):
                stream.write(data)
            return
        final = path.resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = final.with_name(f".{final.name}.{os.getpid()}.tmp")
        try:
            draft.write_bytes(data)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
