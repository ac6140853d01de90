"""Faults that verify's geometry rows must see. test_verify.py shows that they pass without one."""

import pytest
import torch

import rotloss
from rotbench.checks.geometry import check_geometry
from rotbench.checks.records import Settings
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
