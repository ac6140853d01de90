"""Read an Ultralytics data set, whose YAML file lists its splits and names its classes."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from rotbench.annotations import images
from rotbench.annotations.folders import on_disk, reading, walk
from rotbench.annotations.records import NotLabels
from rotbench.errors import InputError

YAML = (".yaml", ".yml")
MAX_BYTES = 2**20  # the size limit of a YAML file or a list of classes
SPLITS = ("train", "val", "test")
_MAX_TAIL = 8  # how many trailing components of a missing absolute path are tried beside the YAML
_SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "test": "test"}


class SplitFiles(NamedTuple):
    labels: list[Path]
    images: list[Path]  # an image with no label file has no objects


class DataSet(NamedTuple):
    path: Path
    names: dict[int, str]
    splits: dict[str, SplitFiles]


def _text(path: Path, limit: int = MAX_BYTES) -> str:
    (file,) = on_disk([path], path)
    if file.size > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return file.read().decode("utf-8-sig", errors="backslashreplace")


def _load(path: Path) -> dict[str, Any]:
    import yaml

    try:  # the base loader builds only text, lists and dicts, so a class called "no" keeps its name
        content = yaml.load(_text(path), yaml.BaseLoader)
    except RecursionError:
        raise NotLabels(f"{path} is nested deeper than the limit of about 300 levels") from None
    except yaml.YAMLError as error:
        raise NotLabels(f"{path} is broken YAML: {' '.join(str(error).split())[:200]}") from None
    if not isinstance(content, dict) or not content.keys() & {"names", "nc"}:
        raise NotLabels(f"{path} is not an Ultralytics data set: it has no names")
    return content


def _names(content: dict[str, Any], path: Path) -> dict[int, str]:
    names = content.get("names", [])
    pairs = names.items() if isinstance(names, dict) else [(str(i), name) for i, name in enumerate(names)]
    if isinstance(names, str) or not all(key.isdecimal() and isinstance(name, str) for key, name in pairs):
        raise InputError(f"{path}: names must be a list, or a name for each class number")
    return {int(key[:18]): name for key, name in pairs}


def read_class_names(path: Path) -> dict[int, str]:
    """Read the names from a data set's YAML, or from a text file with one name per line."""
    if path.suffix.lower() in YAML:
        return _names(_load(path), path)
    return dict(enumerate(filter(None, map(str.strip, _text(path).splitlines()))))


def _data_sets_in(folder: Path) -> dict[Path, dict[str, Any]]:
    contents = {}
    with reading(folder):
        paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in YAML and path.is_file())
    for path in paths:
        try:
            contents[path] = _load(path)
        except NotLabels:
            continue
    return contents


def class_names_near(folder: Path) -> dict[int, str]:
    """Find the class names of a folder of YOLO labels in a classes.txt or a YAML in it or above it."""
    top = images.twin(folder, ["labels"], "labels")
    places = [folder]
    if top:
        depth = top.parts[::-1].index("labels")
        in_split = top.parts[-depth - 2] in _SPLIT_FOLDERS  # Roboflow's train/labels
        places = [top, *top.parents[: depth + 1 + in_split]]
    for place in filter(Path.is_dir, places):
        if (place / "classes.txt").is_file():
            return read_class_names(place / "classes.txt")
        if name_lists := [_names(content, path) for path, content in _data_sets_in(place).items()]:
            return name_lists[0] if all(names == name_lists[0] for names in name_lists) else {}
    return {}


def _label_folder(folder: Path) -> Path:
    return images.twin(folder, ["images"], "labels") or folder


def _places(entry: str, roots: list[Path], home: Path) -> Iterator[Path]:
    """Yield the places that a path may mean, the likeliest first. `home` is the YAML's folder."""
    written = PureWindowsPath(entry)  # which takes either slash
    yield from (root / written.as_posix() for root in roots)
    # The data may have moved from another machine. Roboflow and CVAT write a first folder that is not there.
    if written.root:
        tail = written.parts[1:][-_MAX_TAIL:]
        yield from (home.joinpath(*tail[start:]) for start in range(len(tail) - 1))
    elif written.parts[:1] in (("..",), ("data",)):
        yield home.joinpath(*written.parts[1:])


def _locate(entry: str, root: str, home: Path) -> Path | None:
    """Find a split's path. `root` may be relative to Ultralytics' datasets folder, or out of date."""
    roots = [home / root, home, Path(root), home / "datasets" / root, home.parent / "datasets" / root]
    places = list(_places(entry, roots, home))
    if entry.startswith("../") and not root:  # Roboflow's ../train/images is beside the YAML
        places.reverse()
    return next((place for place in places if place.exists() or _label_folder(place).is_dir()), None)


def _label_file(image: Path) -> Path:
    return _label_folder(image.parent) / f"{image.stem}.txt"


def _listed_split(listing: Path, home: Path) -> SplitFiles:
    """Read a split from a text file with one image's path per line."""
    files = []
    for line in filter(None, map(str.strip, _text(listing, 256 * MAX_BYTES).splitlines())):
        places = _places(line, [listing.parent, home, Path()], home)
        existing = (place for place in places if place.exists() or _label_file(place).exists())
        files.append(next(existing, listing.parent / line))
    return SplitFiles(list(filter(Path.exists, map(_label_file, files))), files)


def _split(place: Path) -> SplitFiles:
    """Return the images in the folder `place`, and the label files that belong to them."""
    folder = _label_folder(place)
    labels = [file for file in walk(folder) if file.suffix.lower() == ".txt"] if folder.is_dir() else []
    files = [file for file in walk(place) if file.suffix.lower() in images.SUFFIXES] if place.is_dir() else []
    return SplitFiles([label for label in labels if label.name != "classes.txt"], files)


def _data_set(path: Path, content: dict[str, Any]) -> DataSet:
    if "kpt_shape" in content:
        raise InputError(f"{path} is a data set of key points and upright boxes, which have no angle")
    splits, root = {}, content.get("path", "")
    for name in SPLITS:
        given = content.get(name) or (content.get("validation") if name == "val" else None) or []
        entries = [
            entry for entry in (given if isinstance(given, list) else [given]) if entry not in ("null", "~")
        ]
        if not all(isinstance(text, str) and "\0" not in text for text in (root, *entries)):
            raise InputError(f"{path}: path and {name} must be paths")
        with reading(path):
            places = {entry: _locate(entry, root, path.parent) for entry in entries}
            pieces = [
                _listed_split(place, path.parent) if place.is_file() else _split(place)
                for place in filter(None, places.values())
            ]
        if len(pieces) < len(places) and name != "test":  # YAML files often name a missing test split
            missing = next(entry for entry, place in places.items() if not place)
            raise NotLabels(f"{path}: cannot find {missing!r}, its {name} split, under {path.parent / root}")
        if pieces:
            splits[name] = SplitFiles(
                [p for each in pieces for p in each.labels], [p for each in pieces for p in each.images]
            )
    if not splits:
        raise NotLabels(f"{path} names no train, val or test split")
    if not any(split.labels for split in splits.values()):
        raise NotLabels(
            f"{path}: its splits have no label files (those of images/a.jpg are labels/a.txt);"
            " if they are kept in another way, name the folder and not the YAML"
        )
    return DataSet(path, _names(content, path), splits)


def find_data_set(path: Path) -> DataSet | None:
    """Return the data set if `path` is its YAML file, or a folder that holds the YAML and the splits."""
    if not path.is_dir():
        return _data_set(path, _load(path)) if path.suffix.lower() in YAML else None
    contents = _data_sets_in(path)
    try:
        data_set = _data_set(*contents.popitem()) if len(contents) == 1 else None
    except NotLabels:
        return None
    labels = [label for split in data_set.splits.values() for label in split.labels[:1]] if data_set else []
    inside = all(label.resolve().is_relative_to(path.resolve()) for label in labels)
    return data_set if labels and inside else None


def data_set_by_folders(path: Path) -> DataSet | None:
    """Find a data set with no YAML: `path` holds labels/val or val/labels, or is the folder labels."""
    splits = {}
    for name, split in _SPLIT_FOLDERS.items():
        for folder in (path / "labels" / name, path / name / "labels", path / name):
            if folder.is_dir() and "labels" in folder.absolute().parts[-2:]:
                splits[split] = _split(images.twin(folder, ["labels"], "images") or folder)
                names = class_names_near(folder)
    return DataSet(path, names, splits) if splits else None
