"""Read the lists of images in a data set's ImageSets folder, which define its official splits."""

import os
from pathlib import Path

from rotbench.annotations.folders import on_disk, reading
from rotbench.errors import InputError

_LISTS = ("trainval", "train", "val", "test")


def _child(folder: Path, name: str) -> Path | None:
    """Return the entry of `folder` that has this name in any letter case."""
    if (folder / name).exists():
        return folder / name
    if not (folder.is_dir() and os.access(folder, os.R_OK)):
        return None
    with reading(folder):
        return next((path for path in sorted(folder.iterdir()) if path.name.lower() == name.lower()), None)


def find_image_sets(root: Path) -> dict[str, Path]:
    """Return the lists of images in `ImageSets` or `ImageSets/Main`, by the name of their split.

    The folder may lie up to two levels above `root`, as it does for HRSC2016/FullDataSet/Annotations.
    """
    root = Path(os.path.normpath(root.absolute()))
    for parent in (root, *root.parents[:2]):
        if folder := _child(parent, "ImageSets"):
            for place in filter(None, [_child(folder, "Main"), folder]):
                if lists := {name: path for name in _LISTS if (path := _child(place, f"{name}.txt"))}:
                    return lists
    return {}


def listed_names(path: Path) -> list[str]:
    (file,) = on_disk([path], path)
    data = file.read()
    if b"\0" in data:
        raise InputError(f"{path} has NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    lines = data.decode("utf-8-sig", errors="replace").splitlines()
    return [name for line in lines if (name := line.strip())]
