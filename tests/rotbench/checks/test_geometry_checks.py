"""Faults that verify's geometry rows must see. test_verify.py shows that they pass without one."""

import pytest
import torch

import rotloss
from rotbench.checks.geometry import check_geometry
from rotbench.checks.operations import check_operations
from rotbench.checks.records import Check, Settings, Topic
from rotbench.timing.cases import Case
from rotbench.timing.measure import Setup, prepare
from rotbench.timing.scenes import GEOMETRY
from rotloss import assignment
from rotloss.conventions import convert


def rectangles(quads):
    return convert(convert(quads, "corners", "radians"), "radians", "corners")


FAULTS = {
    "corners read as rectangles": (
        "quadrilaterals",
        "pairwise_skew_iou",
        lambda real, a, b, **k: real(rectangles(a), rectangles(b), **k),
        "pairwise_skew_iou: wrong value",
    ),
    "over the wrong area": (
        "IoF",
        "skew_iou",
        lambda real, a, b, **k: real(b, a, **k),
        "skew_iou: wrong value",
    ),
    "identical cubes score 0": (
        "3D",
        "skew_iou_3d",
        lambda real, a, b, **k: real(a, b, **k) * (a != b).any(1),
        "skew_iou_3d: wrong value",
    ),
    "no gradient for the second depth": (
        "3D",
        "skew_iou_3d",
        lambda real, a, b, **k: real(a, torch.where(torch.arange(7) == 5, b.detach(), b), **k),
        "skew_iou_3d(target, pred): wrong gradient",
    ),
    "a gradient at a perfect match": (
        "geometry",
        "skew_iou",
        lambda real, a, b, **k: real(a, b, **k) + 1e-3 * (a - a.detach())[:, 2] * (a == b).all(1),
        "skew_iou: its gradient is not 0 for identical shapes",
    ),
}


@pytest.mark.parametrize(("row", "name", "faulty", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_seen(row, name, faulty, message, monkeypatch):
    real = getattr(rotloss, name)
    monkeypatch.setattr(rotloss, name, lambda *boxes, **keywords: faulty(real, *boxes, **keywords))
    check = check_geometry(row, "cpu", "float32", Settings(pairs=50))
    assert message in [failure.what for failure in check.failures]


# What is done to each function's result, the row of verify that has it, and a call of speed that times it.
SPOILED = {
    "nms": (rotloss, lambda kept: kept[1:], "geometry", "nms"),
    "fast_nms": (assignment, lambda kept: kept.flip(0), "assignment", "fast-nms"),
    "points_in_boxes": (assignment, lambda pairs: (pairs[0], pairs[1] + 1), "assignment", "points"),
    "overlapping_pairs": (assignment, lambda found: (*found[:2], found[2] * 1.01), "assignment", "overlaps"),
    "best_in_groups": (assignment, lambda best: (best[0] - 0.5, best[1]), "assignment", "top-k"),
    "cost_matrix": (rotloss, lambda matrix: matrix * 1.01, "assignment", "cost-matrix"),
}


@pytest.mark.parametrize("name", SPOILED)
def test_verify_and_speed_both_see_a_wrong_operation(name, monkeypatch):
    module, spoil, row, call = SPOILED[name]
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *inputs, **keywords: spoil(real(*inputs, **keywords)))
    check = check_operations(Check(row, Topic.KERNEL, "cpu", "float64"), Settings())
    assert {failure.function.split()[0] for failure in check.failures} == {name}
    assert "where the reference gives" in prepare(Case(GEOMETRY[call].scenes[0], call, 20), Setup()).problem()
