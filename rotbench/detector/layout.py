"""The folder that holds an experiment: runs that differ only in loss and seed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from rotbench.annotations.folders import reading
from rotbench.annotations.records import RULES
from rotbench.detector.recipe import Recipe
from rotbench.detector.storage import digest, file_digest, load_record, save_record
from rotbench.detector.training.loss_files import imported_files, own_file
from rotbench.detector.training.loss_packages import package_versions
from rotbench.errors import InputError
from rotbench.losses.loss import Loss
from rotbench.losses.weighted import with_weight
from rotbench.migration import migrate_experiment, rename_loss_folders

_SETTINGS, _LOCK = "experiment.json", ".rotbench.lock"
_DRAFT = re.compile(r"\..+\.\d+\.tmp")  # what a kill leaves of an atomic write


@dataclass(frozen=True)
class Shared:
    """The data and the settings that all runs in a folder share."""

    data: str  # "4096 scenes", or "folder" and a digest
    recipe: Recipe
    in_words: str = ""  # the data, for a report
    notes: list[str] = field(default_factory=list)
    rules: int = RULES  # the version of the rules for reading and splitting the data

    @property
    def settings(self) -> dict[str, Any]:
        return {"data": self.data} | self.recipe.settings

    @property
    def scenes(self) -> int | None:
        return int(found[1]) if (found := re.fullmatch(r"(\d+) scenes", self.data)) else None

    def check_agrees(self, settings: dict[str, Any], root: Path | None) -> None:
        changes = [
            f"{name.replace('_', '-')} {self.settings.get(name)}, not {value}"
            for name, value in settings.items()
            if self.settings.get(name) != value
        ]
        if changes:
            raise InputError(
                f"{root} holds runs with other settings ({'; '.join(changes[:3])}); give another --out"
            )


class LossFolder(NamedTuple):
    name: str
    shorter_names: Mapping[str, Sequence[Path]] = {}  # see `rename_loss_folders`
    sources: Mapping[Path, str] = {}  # the digests of the user's files
    packages: Mapping[str, str | None] = {}  # the versions of the packages that they import


def loss_folder(loss: Loss, learns: bool) -> LossFolder:
    """Name a user's loss after its files and packages, so that a changed loss gets no old results."""
    if not loss.users_code:
        return LossFolder(re.sub("[:,]", "_", replace(loss, display_name="").spec).replace("/", "_over_"))
    assert loss.address
    place, name, settings = loss.address
    file = own_file(place)
    own, imports = file_digest(file) if file else place, imported_files(file) if file else []
    plain = f"{name}-{digest(own)[:8]}"
    sources = {path: file_digest(path) for path in filter(None, [file, *imports])}
    parts = [own, settings, sorted(sources[path] for path in imports), learns]
    current = f"{name}-{digest(parts)[:8]}" if settings or imports or learns else plain
    shorter: dict[str, Sequence[Path]] = {}
    if packages := package_versions(place, sources):
        shorter[current] = ()
        current = f"{name}-{digest([*parts, packages])[:8]}"
    if imports and not (settings or learns):
        shorter[plain] = imports
    return LossFolder(current, shorter, sources, packages)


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
    def curves(self) -> list[Path]:
        return [self.root / "curves.png", self.root / "curves.pdf"]

    def run(self, loss_folder: str, weight: float, seed: int) -> Path:
        return self.root / with_weight(loss_folder, weight) / f"seed{seed}"

    def take_over(self, folder: LossFolder) -> None:
        """Rename the folders that an earlier release made for this loss."""
        with reading(self.root):
            rename_loss_folders(self.root, folder.name, folder.shorter_names)

    def owns(self, path: Path) -> bool:
        """Return whether a path belongs to the runs. A report may be saved at the top level of the folder."""
        path, root = path.resolve(), self.root.resolve()
        if path.parent == root:
            return path.name in (
                _SETTINGS,
                _LOCK,
                *(own.name for own in (*self.curves, self.labels, self.tiles)),
            )
        return path.is_relative_to(root)

    def check_free(self) -> None:
        """Refuse a folder unless it is new, is empty, or holds an experiment."""
        with reading(self.root):
            names = {path.name for path in self.root.iterdir()} if self.root.exists() else set()
        if _SETTINGS not in names and any(name != _LOCK and not _DRAFT.fullmatch(name) for name in names):
            raise InputError(f"{self.root} holds files that rotbench train did not write; give another --out")

    def stored(self) -> Shared | None:
        path = self.root / _SETTINGS
        with reading(self.root):
            if not path.exists():
                return None
        record = load_record(path)
        migrate_experiment(record)
        try:
            settings = dict(record["settings"])
            data = settings.pop("data")
            return Shared(data, Recipe(**settings), record["in_words"], record["notes"], int(record["rules"]))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} is damaged: it does not hold the settings of a run") from None

    @contextmanager
    def opened(self, shared: Shared) -> Iterator[None]:
        """Lock the folder while the files that the runs share are written. Other commands wait."""
        self.check_free()
        with locked(self.root, wait=True):
            if stored := self.stored():
                stored.check_agrees(shared.settings, self.root)
            else:
                record = {"settings": shared.settings, "in_words": shared.in_words, "notes": shared.notes}
                save_record(self.root / _SETTINGS, record | {"rules": shared.rules})
            yield


@contextmanager
def locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Lock a folder for the block. Yield False if another command holds the lock."""
    from filelock import FileLock, Timeout  # of the train extra, which reading a folder does not need

    lock = FileLock(folder / _LOCK, timeout=-1 if wait else 0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            lock.acquire()
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from error
    try:
        for draft in folder.glob(".checkpoint.pt.*.tmp") if lock.is_locked else ():
            draft.unlink()
        yield lock.is_locked
    finally:
        lock.release()
