"""The targets of `fit`, by kind, and the upright anchors from which their boxes start."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rotbench.annotations.report import NEAR_SQUARE_ASPECT
from rotbench.annotations.shapes import is_degenerate
from rotbench.boxes.families import Boxes, apart, boxes, generator
from rotbench.errors import InputError
from rotloss.conventions import convert

CASES = ("ordinary", "boundary", "square", "thin", "disjoint")
DEGENERATE = "degenerate"  # a user's boxes with a side of about 0, or less: run, but left out of every IoU

# The share of each case among 1,337 labelled boxes of DOTA, mostly vehicles and ships. "disjoint" describes
# an anchor and not a label, and assigners match anchors that overlap their object, so it has no share.
AERIAL_SHARES = {"ordinary": 0.56, "boundary": 0.26, "square": 0.17, "thin": 0.01}

THIN_ASPECT, BOUNDARY = 10, math.radians(5)


class Problems(NamedTuple):
    anchor: Boxes
    target: Boxes
    case: NDArray[np.str_]


def classify(target: Boxes) -> NDArray[np.str_]:
    """Return the case of each target.

    A boundary target is nearly upright, but its angle is at least a quarter turn from its anchor's 0.
    """
    short, long = np.sort(target[:, 2:4], axis=1).T
    turns = np.round(target[:, 4] / (math.pi / 2))
    boundary = (turns != 0) & (abs(target[:, 4] - turns * (math.pi / 2)) <= BOUNDARY)
    return np.select(
        [
            is_degenerate(np.asarray(target, float)),
            long <= NEAR_SQUARE_ASPECT * short,
            long >= THIN_ASPECT * short,
            boundary,
        ],
        list(np.array([DEGENERATE, "square", "thin", "boundary"])),
        "ordinary",
    )


def case_shares(targets: Boxes | None = None) -> dict[str, float]:
    """Return how often each case occurs among the targets that are not degenerate, or in aerial labels."""
    if targets is None:
        return AERIAL_SHARES
    kinds = classify(targets)
    kinds = kinds[kinds != DEGENERATE]
    return {case: float(np.mean(kinds == case)) for case in CASES if case in kinds}


def _built_in(rng: Generator, case: str, count: int) -> Boxes:
    aspect = {"square": (1, 1), "thin": (THIN_ASPECT, 50)}.get(case, (1.5, 6))
    target = convert(boxes(rng, count, aspect), "radians", "le90")
    if case == "boundary":
        target[:, 4] = np.sign(target[:, 4]) * (math.pi / 2 - rng.uniform(0, BOUNDARY, count))
    elif case == "ordinary":
        target[:, 4] *= 1 - BOUNDARY / (math.pi / 2)
    return target


def _sampled(rng: Generator, targets: Boxes, count: int) -> Boxes:
    target = targets[rng.choice(len(targets), min(count, len(targets)), replace=False)]
    # In map coordinates float32 cannot place a box, and every loss would be blamed for it.
    target[abs(target[:, :2]).max(1) > 1e4 * abs(target[:, 2:4]).max(1), :2] = 0
    return target


def _anchors(rng: Generator, target: Boxes) -> Boxes:
    """Return roughly the upright rectangle around each target, as a detector's assigner would match."""
    cos, sin, sides = abs(np.cos(target[:, 4:])), abs(np.sin(target[:, 4:])), abs(target[:, 2:4])
    around = sides * cos + sides[:, ::-1] * sin
    longest = around.max(1, keepdims=True)
    around = np.maximum(around, np.where(longest > 0, longest / 1000, 1))
    centre = target[:, :2] + rng.uniform(-0.15, 0.15, around.shape) * around
    return np.column_stack([centre, around * np.exp(rng.uniform(-0.3, 0.3, around.shape)), 0 * cos])


def problems(count: int, seed: int = 0, targets: Boxes | None = None) -> Problems:
    """Make `count` problems of each case. With the user's `targets`, a case may have fewer."""
    pools = {}
    if targets is not None:
        kinds = classify(targets)
        pools = {case: targets[kinds == case] for case in (*CASES, DEGENERATE)}
        pools["disjoint"] = targets[kinds != DEGENERATE]
        if not len(pools["disjoint"]):
            raise InputError(
                "every box is degenerate (a side of about 0, or less), so there is nothing to fit"
            )
    parts = []
    for case in pools or CASES:
        rng = generator(seed, f"fit {case}")
        target = _sampled(rng, pools[case], count) if pools else _built_in(rng, case, count)
        anchor = _anchors(rng, target)
        if case == "disjoint":
            anchor = apart(rng, anchor, target, (1.01, 2)).pred
        parts.append((anchor, target, np.full(len(target), case)))
    return Problems(*map(np.concatenate, zip(*parts, strict=True)))
