"""The folder that holds an experiment: runs that differ only in loss and seed."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from rotbench.annotations.folders import reading
from rotbench.detector.loss_files import imported_files, own_file
from rotbench.detector.recipe import Recipe
from rotbench.detector.storage import digest, file_digest, load_record, save_record
from rotbench.errors import InputError
from rotbench.losses.under_test import LossUnderTest

_SETTINGS, _LOCK = "experiment.json", ".rotbench.lock"
_DRAFT = re.compile(r"\..+\.\d+\.tmp")  # what a kill leaves of an atomic write
# A setting that a later release adds is missing from older folders, which used its default.
_DEFAULTS = {field.name: field.default for field in fields(Recipe) if field.default is not MISSING}


class LossFolder(NamedTuple):
    name: str
    # Release 0.1 named it after the loss's own file alone. That folder is taken over if no import is newer.
    earlier_name: str = ""
    imports: Sequence[Path] = ()


def loss_folder(loss: LossUnderTest, learns: bool) -> LossFolder:
    """A user's is named after the content of its files, so that an edited loss gets no old results."""
    if loss.record:
        return LossFolder(re.sub("[:,]", "_", replace(loss, display_name="").spec).replace("/", "_over_"))
    assert loss.address
    place, name, settings = loss.address
    file = own_file(place)
    own, imports = file_digest(file) if file else place, imported_files(file) if file else []
    plain = f"{name}-{digest(own)[:8]}"
    if not (settings or imports or learns):
        return LossFolder(plain)
    parts = [own, settings, sorted(map(file_digest, imports)), learns]
    return LossFolder(f"{name}-{digest(parts)[:8]}", "" if settings or learns else plain, imports)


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

    def take_over(self, folder: LossFolder) -> None:
        earlier, now = self.root / folder.earlier_name, self.root / folder.name
        with reading(self.root):
            saved = [path.stat().st_mtime for path in earlier.glob("seed*/checkpoint.pt")]
            unedited = saved and all(path.stat().st_mtime < min(saved) for path in folder.imports)
            if folder.earlier_name and unedited and not now.exists():
                earlier.rename(now)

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
