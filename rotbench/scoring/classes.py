"""Matching the classes of results to those of labels, where either may be numbers or names."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rotbench.annotations import ultralytics
from rotbench.annotations.records import UNNAMED, Annotations, class_key
from rotbench.errors import InputError
from rotbench.output.wording import some_of

_ADVICE = "give --classes with the detector's names in order, or its data set's YAML"


class Classes(NamedTuple):
    found: list[str]  # one for each of the results' classes
    true: list[str]
    note: str = ""


def class_names(classes: str | Path | Sequence[str] | None) -> dict[int, str]:
    """From the value of --classes."""
    if isinstance(classes, str | Path):
        if os.path.isfile(classes) or Path(classes).suffix.lower() in (".txt", *ultralytics.YAML):  # noqa: PTH113
            return ultralytics.read_class_names(Path(classes))
        classes = str(classes).split(",")
    return dict(enumerate(name.strip() for name in classes or ()))


def _are_numbers(names: list[str]) -> bool:
    return bool(names) and all(name.isdecimal() and len(name) < 19 for name in names)


def _named(numbers: list[str], names: dict[int, str], side: str) -> list[str]:
    if missing := [number for number in numbers if int(number) not in names]:
        raise InputError(
            f"class {some_of(missing)} of the {side} has no name: the names are numbered {min(names)} to"
            f" {max(names)}; {_ADVICE}"
        )
    return [names[int(number)] for number in numbers]


def match_classes(
    results: Annotations, labels: Annotations, given: dict[int, str], by_id: bool, with_files: list[str]
) -> Classes:
    """`by_id` if the results use the labels' COCO ids. Otherwise numbers count the classes from 0.

    `with_files` are the classes that have a Task1 file, even an empty one.
    """
    found, true, note = results.classes, labels.classes, ""
    if given and _are_numbers(true) and not labels.categories:
        true = _named(true, given, "labels")
    listed = (
        labels.categories if by_id else dict(enumerate(name for _, name in sorted(labels.categories.items())))
    )
    is_task1 = "task1" in results.formats  # its classes are names, even if they look like numbers
    if (names := given or listed) and _are_numbers(found) and not (is_task1 and {*found} <= {*true}):
        found = _named(found, names, "results")
        pairs = sorted(zip(map(int, results.classes), found, strict=True))
        note = f"The results' class numbers were read as: {some_of([f'{n} {name}' for n, name in pairs])}."
    if len(found) == len(true) == 1:  # the only class needs no name
        if found[0] in ("0", UNNAMED) and not _are_numbers(true):
            found = true
        elif true[0] in ("0", UNNAMED) and not _are_numbers(found):
            true = found
    if found and true and _are_numbers(found) != _are_numbers(true) and not {*found} & {*true}:
        raise InputError(
            f"the results' classes are {some_of(found)}, and the labels' are {some_of(true)}; {_ADVICE}"
        )
    found, true = list(map(class_key, found)), list(map(class_key, true))
    if found and true and {*true}.isdisjoint(found + with_files):
        raise InputError(
            f"no result file is named after a labelled class: found {found[0]!r},"
            f" expected a name such as Task1_{min(true)}.txt"
            if with_files
            else f"no class of the results ({some_of(found)}) is one of the labels' ({some_of(true)})"
        )
    return Classes(found, true, note)
