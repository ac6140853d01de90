"""The folder that holds an experiment: runs that differ only in loss and seed."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rotbench.annotations.folders import reading
from rotbench.detector.recipe import Recipe
from rotbench.detector.storage import digest, file_digest, load_record, save_record
from rotbench.errors import InputError
from rotbench.losses.under_test import LossUnderTest

_SETTINGS, _LOCK = "experiment.json", ".rotbench.lock"
_DRAFT = re.compile(r"\..+\.\d+\.tmp")  # what a kill leaves of an atomic write
# A setting that a later release adds is missing from older folders, which used its default.
_DEFAULTS = {field.name: field.default for field in fields(Recipe) if field.default is not MISSING}


def folder_name(loss: LossUnderTest) -> str:
    if loss.record:
        return re.sub("[:,]", "_", loss.label).replace("/", "_over_")
    # Named after the file's content, so that an edited loss is not given its old results.
    place, _, name = loss.label.rpartition(":")
    file = place if place.endswith(".py") else getattr(sys.modules[place], "__file__", None)
    return f"{name}-{digest(file_digest(Path(file).expanduser()) if file else place)[:8]}"


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def labels(self) -> Path:
        return self.root / "labelTxt"

    @property
    def tiles(self) -> Path:
        return self.root / "tiles"

    @property
    def curves(self) -> Path:
        return self.root / "curves.png"

    def run(self, loss_folder: str, seed: int) -> Path:
        return self.root / loss_folder / f"seed{seed}"

    def owns(self, path: Path) -> bool:
        """A report may be saved at the top of the folder, beside the experiment's own files."""
        path, root = path.resolve(), self.root.resolve()
        if path.parent == root:
            return path.name in (_SETTINGS, _LOCK, self.curves.name, self.labels.name, self.tiles.name)
        return path.is_relative_to(root)

    def check_free(self) -> None:
        """It must be new, empty, or an experiment's."""
        with reading(self.root):
            names = {path.name for path in self.root.iterdir()} if self.root.exists() else set()
        if _SETTINGS not in names and any(name != _LOCK and not _DRAFT.fullmatch(name) for name in names):
            raise InputError(f"{self.root} holds files that rotbench train did not write; give another --out")

    def _agree(self, settings: dict[str, Any]) -> None:
        path = self.root / _SETTINGS
        if not path.exists():
            save_record(path, {"settings": settings})
        earlier = _DEFAULTS | load_record(path).get("settings", {})
        changes = [
            f"{name.replace('_', '-')} {earlier.get(name)}, not {value}"
            for name, value in settings.items()
            if earlier.get(name) != value
        ]
        if changes:
            raise InputError(
                f"{self.root} holds runs with other settings ({'; '.join(changes[:3])}); give another --out"
            )

    @contextmanager
    def claimed(self, settings: dict[str, Any]) -> Iterator[None]:
        lock = FileLock(self.root / _LOCK, timeout=0)
        try:
            self.check_free()
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"another rotbench train is at work in {self.root}") from None
        except OSError as error:
            raise InputError(f"cannot write {self.root}: {error.strerror}") from error
        try:
            self._agree(settings)
            for draft in self.root.glob("*/seed*/.checkpoint.pt.*.tmp"):
                draft.unlink()
            yield
        finally:
            lock.release()
