"""Explain why a text file fits no format. The advice must never lead to boxes being read wrongly."""

import numpy as np

from rotbench.annotations.columns import is_visdrone
from rotbench.annotations.lines import LineFile, is_whole, number
from rotbench.annotations.text_formats import boxes_at, class_may_be_first, in_fractions

_UPRIGHT = "which has no angle, and only rotated boxes are read"
_HEADER = "add a header that names cx, cy, w, h, theta (clockwise) or x1, y1 … x4, y4"
_IF_ROTATED = f"if it is a rotated box, {_HEADER}"


def has_five_numbers(file: LineFile) -> bool:
    return file.mostly("t*n{5}t*")


def _five_numbers(file: LineFile) -> str:
    rows = [row[at : at + 5] for row, letters in file.head if (at := letters.find("nnnnn")) >= 0]
    a, b, c, d, e = np.nan_to_num([list(map(number, row)) for row in rows]).T
    if all(is_whole(row[0]) and in_fractions(row[1:]) for row in rows):
        return f"this looks like an upright YOLO box (class cx cy w h), {_UPRIGHT}"
    if ((c > a) & (d > b) & (e >= 0)).all():
        return f"this may be xmin ymin xmax ymax and a class or score, {_UPRIGHT}; {_IF_ROTATED}"
    if ((d > b) & (e > c) & (e > 7)).all():
        return f"this may be a class or score and xmin ymin xmax ymax, {_UPRIGHT}; {_IF_ROTATED}"
    if (np.minimum(c, d) < 0).any() or file.path.stem.endswith("_grasps"):
        return f"these five numbers are not cx cy w h theta, and may be a grasp (x y angle w h); {_HEADER}"
    unit = "degrees" if (np.abs(e) > 6.3).any() else "radians or --format degrees"
    return (
        "five numbers with no header cannot show what they mean; if they are cx cy w h theta,"
        f" with theta clockwise, give --format {unit}"
    )


def _six_numbers(file: LineFile) -> str:
    last = [number(row[-1]) for row, letters in file.head if letters == "n" * 6]
    may_be_scores = all(0 <= value <= 1 for value in last)
    other = ", or an upright YOLO result (class cx cy w h score)" if may_be_scores else ""
    return (
        f"this looks like class cx cy w h angle in fractions of the image{other}; tools disagree on the"
        " angle's unit and on how w and h are scaled, so write rotated boxes as class x1 y1 … x4 y4"
    )


def describe(file: LineFile) -> str:
    """Return what the file appears to hold, and what the user can do about it."""
    if has_five_numbers(file):
        return _five_numbers(file)
    if is_visdrone(file):
        return f"this looks like VisDrone's left, top, w, h, score, class, …, {_UPRIGHT}"
    if class_may_be_first(file):
        last = "give --format dota if it is the last, or " if boxes_at(file, 0) == boxes_at(file, 1) else ""
        return (
            f"of these 9 numbers the class may be the first or the last; {last}"
            "add a header that names x1, y1 … x4, y4"
        )
    if file.mostly("n{6}", lambda row: is_whole(row[0]) and in_fractions(row[1:5])):
        return _six_numbers(file)
    if file.mostly(".n{10,}", lambda row: is_whole(row[0]) and in_fractions(row[1:-1])):
        return "this looks like a YOLO polygon, pose or track; a YOLO-OBB line is class x1 y1 … x4 y4 [score]"
    fields, letters = file.head[0]
    return (
        f"no known format has {len(fields)} fields with {letters.count('n')} numbers like these;"
        f" correct the line, or {_HEADER}"
    )
