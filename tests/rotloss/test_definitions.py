"""Each loss is the one that its paper, or the library that people use, defines."""

import inspect
import math

import numpy as np
import pytest
import torch

import rotloss
import rotref
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.under_test import defaults
from tests.pairs import value_and_gradient
from tests.support import every_loss, pairs, recorded

PEERS = recorded("peer_values")
MATCHED = [case for case in PEERS["cases"] if "equals" in case]


def in_degrees(*box):
    return [*box[:4], math.radians(box[4])]


def both(on, name, pred, target, **parameters):
    """The reference's value and the kernel's."""
    kernel = on.loss(name)(on.tensor(pred, torch.float64), on.tensor(target, torch.float64), **parameters)
    return [getattr(rotref, f"{name}_loss")(pred, target, **parameters).item(), kernel.item()]


def test_every_loss_has_a_record_and_a_reference():
    for package in (rotloss, rotref):
        assert {name.removesuffix("_loss") for name in package.__all__ if name.endswith("_loss")} == set(
            RECORDS
        )


@every_loss
def test_reference_has_the_same_parameters(name):
    parameters = inspect.signature(getattr(rotref, f"{name}_loss")).parameters
    own = {
        key: p.default
        for key, p in parameters.items()
        if key not in ("pred", "target", "anchor", "column_weight", "held", "xp")
    }
    assert own == defaults(name)


@every_loss
def test_reference_is_the_same_in_every_namespace(name):
    compat = pytest.importorskip("array_api_compat.torch")
    pred, target = (x.detach() for x in pairs(8, torch.float64))
    loss = getattr(rotref, f"{name}_loss")
    for xp in (torch, compat):
        np.testing.assert_allclose(loss(pred, target, xp=xp), loss(pred.numpy(), target.numpy()), rtol=1e-10)


@pytest.mark.parametrize("case", MATCHED, ids=lambda case: f"{case['name']}{list(case['params'].values())}")
def test_matches_recorded_peers(case, on):
    pred, target, anchor = (on.tensor(PEERS[key], torch.float64) for key in ("pred", "target", "anchor"))
    name, keywords = case["equals"]["loss"], case["equals"]["params"] | {"anchor": anchor}
    rows = case.get("rows", slice(None))
    for value, gradient in (
        value_and_gradient(on.loss(name), pred, target, reduction="none", **keywords),
        value_and_gradient(getattr(rotref, f"{name}_loss"), pred, target, xp=torch, **keywords),
    ):
        np.testing.assert_allclose(value.cpu()[rows], np.array(case["value"])[rows], atol=1e-5, rtol=0)
        np.testing.assert_allclose(gradient.cpu()[rows], np.array(case["grad"])[rows], atol=1e-4, rtol=0)


def test_piou_is_near_its_authors_values(on):
    (case,) = (case for case in PEERS["cases"] if case["name"] == "piou")
    loss = on.loss("piou")(on.tensor(PEERS["pred"]), on.tensor(PEERS["target"]), reduction="none")
    np.testing.assert_allclose((-loss).exp().cpu(), case["value"], atol=0.02, rtol=0)


def test_rsdet_figures_2_and_4(on):
    figure_2 = in_degrees(0, 0, 10, 25, -89), in_degrees(0, 0, 25, 10, -1)
    assert both(on, "modulated_5p", *figure_2, relative=False) == pytest.approx([2, 2])
    assert both(on, "l1", *figure_2, relative=False) == pytest.approx([118, 118])
    figure_4 = in_degrees(0, 0, 100, 25, -100), in_degrees(0, 0, 25, 100, -10)
    assert both(on, "modulated_5p", *figure_4, relative=False) == pytest.approx([0, 0], abs=1e-9)


def test_modulated_8p_forgives_one_shift_but_not_two(on):
    square = [0, 0, 0, 4, 4, 4, 4, 0]
    assert both(on, "modulated_8p", square[2:] + square[:2], square) == [0, 0]
    assert both(on, "smooth_l1_8p", square[2:] + square[:2], square, beta=0, relative=False) == [16, 16]
    assert both(on, "modulated_8p", square[4:] + square[:4], square) == [4, 4]


def test_modulated_8p_pulls_straight_on_boxes_side_by_side(on):
    """A shifted pairing ties there, at a kink of its own."""
    pred, target = pairs(200, device=on.device, kind="shared edge")
    tilted = (target[:, 4].sin() * target[:, 4].cos()).abs() > 0.1
    _, gradient = value_and_gradient(on.loss("modulated_8p"), pred[tilted], target[tilted], reduction="sum")
    assert gradient[:, 2:].abs().max() < 1e-5


def test_eel_is_equations_1_to_11_pixel_by_pixel(on):
    pred, target, size = [3, 1, 20, 9, 0.4], [0, 0, 24, 7, 0.1], 12
    corners = rotref.box_corners([pred, target]).reshape(8, 2)
    zoom = size / np.ptp(corners, axis=0).max()

    def mask(box, i, j):
        x, y = corners.min(0) + (np.array([i, j]) + 0.5) / zoom - box[:2]
        cos, sin = math.cos(box[4]), math.sin(box[4])
        f = (x * cos + y * sin) ** 2 / (box[2] / 2) ** 2 + (y * cos - x * sin) ** 2 / (box[3] / 2) ** 2
        return 1 - 1 / (1 + math.exp(-10 * (f - 1)))

    C, T = (np.array([mask(box, i, j) for i in range(size) for j in range(size)]) for box in (pred, target))
    c1, c2 = (C * T).sum() / C.sum(), ((1 - C) * T).sum() / (size**2 - C.sum())
    energy = ((C * (T - c1)) ** 2).sum() + (((1 - C) * (T - c2)) ** 2).sum()
    centre = (3 / math.sqrt(168) - 1 / 18) + 4.5 / 168
    assert both(on, "eel", pred, target, tsize=size, lam=0.5) == pytest.approx([centre / 2 + energy / 2] * 2)


def test_sides_one_ulp_apart_are_not_a_match(on):
    pred, target = (
        [0, 0, 26.525474783611624, 86.89989898971447, 0],
        [0, 0, 26.525474783611628, 86.89989898971447, 0],
    )
    expected = (target[2] - pred[2]) / 2 / math.sqrt(pred[2] * pred[3])
    assert both(on, "gwd", pred, target) == pytest.approx([expected] * 2, rel=1e-9, abs=0)


def test_enclosing_rectangle_modes(on):
    pred, target = [6, 0, 2, 2, 0], [0, 0, 2, 4, 0]
    assert both(on, "skew_iou", pred, target, mode="giou") == pytest.approx([1 + 20 / 32] * 2)
    assert both(on, "skew_iou", pred, target, mode="diou") == pytest.approx([1 + 36 / 80] * 2)


def test_identical_flat_boxes_enclose_nothing(on):
    flat = [0, 0, 4, 0, 0.3]
    assert both(on, "skew_iou", flat, flat, mode="giou") == [1, 1]


def test_mgiou_of_boxes_and_of_their_corners(on):
    # Along x the intervals are [5, 7] and [−1, 1], with a GIoU of −1/2; along y it is 1/2.
    assert both(on, "mgiou", [6, 0, 2, 2, 0], [0, 0, 2, 4, 0]) == pytest.approx([0.5] * 2)
    pred, target = [3, 1, 20, 9, 0.4], [0, 0, 24, 7, 2.1]
    corners = rotref.box_corners([pred, target]).tolist()
    assert both(on, "mgiou", *corners) == pytest.approx(both(on, "mgiou", pred, target))


def test_tangent_variant(on):
    assert both(on, "smooth_l1", [0, 0, 4, 2, 1.0], [0, 0, 4, 2, 0.2], angle="tan") == pytest.approx(
        [math.tan(1) - math.tan(0.2) - 1 / 18] * 2
    )
