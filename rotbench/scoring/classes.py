"""Match the classes of results to those of labels, where either side may use numbers or names."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rotbench.annotations import ultralytics
from rotbench.annotations.records import (
    UNNAMED,
    Annotations,
    class_key,
    counted_from,
    is_class_number,
    is_ignore_class,
)
from rotbench.errors import InputError
from rotbench.output.wording import some_of

_ADVICE = "give --classes with the detector's names in order, or its data set's YAML"


class ClassMatch(NamedTuple):
    results: list[str]  # the common name of each class of the results
    labels: list[str]  # the common name of each class of the labels
    note: str
    unused_options: dict[str, str]


def class_names(classes: str | Path | Sequence[str] | None) -> dict[int, str]:
    """Parse the value of --classes."""
    if isinstance(classes, str | Path):
        if os.path.isfile(classes) or Path(classes).suffix.lower() in (".txt", *ultralytics.YAML):  # noqa: PTH113
            return ultralytics.read_class_names(Path(classes))
        classes = str(classes).split(",")
    return dict(enumerate(name.strip() for name in classes or ()))


def _are_numbers(names: list[str]) -> bool:
    return bool(names) and all(map(is_class_number, names))


def _named(numbers: list[str], names: dict[int, str], side: str) -> list[str]:
    if missing := [number for number in numbers if int(number) not in names]:
        raise InputError(
            f"class {some_of(missing)} of the {side} has no name: the names are numbered {min(names)} to"
            f" {max(names)}; {_ADVICE}"
        )
    return [names[int(number)] for number in numbers]


def _class_count(names: dict[int, str], label_names: list[str]) -> int | None:
    """Return how many classes the detector has, as far as the names or the labels show it."""
    if names:
        return max(names) + 1
    if _are_numbers(label_names):
        return max(map(int, label_names)) + 1
    return 1 if len(label_names) == 1 else None


def _ambiguous(results: Annotations) -> InputError:
    return InputError(
        f"the class numbers in {results.path} ({some_of(sorted(results.classes, key=int))}) may count from 0"
        " or from 1; give --first-class 0 or --first-class 1"
    )


def _first_class(results: Annotations, names: dict[int, str], label_names: list[str]) -> int:
    """Return the number of the results' first class: from the writer's keys, or else from the numbers."""
    numbers = sorted(map(int, results.classes))
    if numbers[0] == 0:
        return 0
    if results.first_class is not None:
        return results.first_class
    if "csv" in results.formats and not names and _are_numbers(label_names) and "0" not in label_names:
        return 0  # a table and its labels both count from 1
    count = _class_count(names, label_names)
    if count is None or (numbers[-1] > count and (names or not _are_numbers(label_names))):
        return 0  # the numbers lack names either way, which is reported later
    if numbers[-1] == count:
        return 1
    raise _ambiguous(results)


def _results_classes(
    results: Annotations,
    labels: Annotations,
    label_names: list[str],
    given: dict[int, str],
    by_id: bool,
    first_class: int | None,
) -> tuple[list[str], str]:
    """Turn the results' class numbers into the labels' names or numbers, and return a note on that."""
    numbers = list(map(int, results.classes))
    names = given or dict(enumerate(name for _, name in sorted(labels.categories.items())))
    if by_id and not given and first_class != 0 and labels.categories.keys() >= {*numbers}:
        # RotatedCocoMetric writes the labels' category ids. DOTAMetric has the same keys, but counts from 0.
        result_names = [labels.categories[number] for number in numbers]
        if first_class is None and max(numbers) in names and result_names != [names.get(n) for n in numbers]:
            raise _ambiguous(results)
    else:
        first = _first_class(results, names, label_names) if first_class is None else first_class
        if min(numbers) < first:
            raise InputError(f"{results.path} has a class 0, so --first-class 1 does not fit it")
        result_names = counted_from(results.classes, first)
        if not names:
            return result_names, "The results count their classes from 1." if first else ""
        result_names = _named(
            results.classes, {number + first: name for number, name in names.items()}, "results"
        )
    pairs = [f"{number} {name}" for number, name in sorted(zip(numbers, result_names, strict=True))]
    return result_names, f"The results' class numbers were read as: {some_of(pairs)}."


def match_classes(
    results: Annotations,
    labels: Annotations,
    given: dict[int, str],
    by_id: bool,
    with_files: list[str],
    first_class: int | None,
) -> ClassMatch:
    """Give the classes of both sides the same names.

    `given` are the names from --classes, and `by_id` says that the results use the labels' COCO image ids.
    `with_files` are the classes that have a Task1 file, even an empty one.
    """
    result_names, label_names, note, unused = results.classes, labels.classes, "", {}
    labels_named = bool(given) and _are_numbers(label_names) and not labels.categories
    if labels_named:
        label_names = _named(label_names, given, "labels")
    objects = [name for name in label_names if not is_ignore_class(name)]
    # The classes of Task1 files are names, even if they look like numbers.
    has_numbers = _are_numbers(result_names) and not (
        "task1" in results.formats and {*result_names} <= {*label_names}
    )
    if has_numbers:
        result_names, note = _results_classes(results, labels, objects, given, by_id, first_class)
    elif first_class is not None:
        unused["--first-class"] = "the results' classes are not numbers"
    if given and not (has_numbers or labels_named):
        unused["--classes"] = "no class is a number without a name"
    if len(result_names) == len(objects) == 1:  # the only class needs no name
        if result_names[0] in ("0", UNNAMED) and not _are_numbers(objects):
            result_names = objects
        elif objects[0] in ("0", UNNAMED) and not _are_numbers(result_names):
            label_names = [result_names[0] if name == objects[0] else name for name in label_names]
    if (
        result_names
        and label_names
        and _are_numbers(result_names) != _are_numbers(label_names)
        and not {*result_names} & {*label_names}
    ):
        raise InputError(
            f"the results' classes are {some_of(result_names)},"
            f" and the labels' are {some_of(label_names)}; {_ADVICE}"
        )
    result_names, label_names = list(map(class_key, result_names)), list(map(class_key, label_names))
    if result_names and label_names and {*label_names}.isdisjoint(result_names + with_files):
        raise InputError(
            f"no result file is named after a labelled class: found {result_names[0]!r},"
            f" expected a name such as Task1_{min(label_names)}.txt"
            if with_files
            else f"no class of the results ({some_of(result_names)})"
            f" is one of the labels' ({some_of(label_names)})"
        )
    return ClassMatch(result_names, label_names, note, unused)
