"""Checkpoints and records on disk. Each carries a format version."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

import torch

from rotbench.annotations.folders import reading
from rotbench.errors import InputError
from rotbench.migration import migrate_checkpoint, migrate_run
from rotbench.output.files import write_atomically

FORMAT_VERSION = 1


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with reading(path):
        if path.exists() and not path.is_file():
            raise InputError(f"cannot read {path}: it is not a regular file")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _known(content: Any, path: Path) -> dict[str, Any]:
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by rotbench train")
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, which needs a later release of rotbench")
    return content


def load_tensors(path: Path) -> dict[str, Any]:
    with reading(path), path.open("rb") as file:
        try:
            content = torch.load(file, "cpu", weights_only=True)
        except Exception:  # a damaged archive fails in many ways
            content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged, or is not a dict of tensors saved by PyTorch")
    return content


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
    write_atomically(path, buffer.getvalue())


def load_checkpoint(path: Path) -> dict[str, Any]:
    state = _known(load_tensors(path), path)
    migrate_checkpoint(state)
    return state


def save_record(path: Path, record: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n")


def load_record(path: Path) -> dict[str, Any]:
    with reading(path):
        try:
            content = json.loads(path.read_bytes())
        except ValueError:
            raise InputError(f"{path} is damaged: it is not JSON") from None
    return _known(content, path)


def load_run(folder: Path) -> dict[str, Any]:
    """Return the record of a finished run."""
    record = load_record(folder / "run.json")
    migrate_run(record, lambda: load_checkpoint(folder / "checkpoint.pt"))
    return record
