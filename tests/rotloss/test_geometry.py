"""The IoU of rectangles, and order_corners."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rotloss
import rotref
from rotbench.boxes.families import FAMILIES, boxes, family, generator, jittered, rewritten
from tests.support import pairs, recorded


def crowd(count, seed=0):
    rng = generator(seed, "crowd")
    objects = boxes(rng, max(1, count // 6)) * [0.4, 0.4, 1, 1, 1]
    return jittered(rng, np.resize(objects, (count, 5))).astype(np.float32), rng.random(count).round(2)


def test_hard_pairs_in_float32(on):
    pred, target, iou = (
        on.tensor([pair[key] for pair in recorded("hard_pairs")]) for key in ("pred", "target", "iou")
    )
    for a, b in ((pred, target), (target, pred)):
        assert_close(rotloss.skew_iou(a, b, backend=on.backend), iou, atol=1e-6, rtol=0)
        assert_close(rotloss.pairwise_skew_iou(a, b, backend=on.backend).diagonal(), iou, atol=1e-6, rtol=0)


def test_every_family_in_float32_even_at_aspect_100000(on):
    pred, target = np.concatenate(
        [family(kind, 300, 1, np.float32, most_aspect=1e5) for kind in FAMILIES], axis=1
    )
    got = rotloss.skew_iou(on.tensor(pred), on.tensor(target), backend=on.backend).cpu()
    np.testing.assert_allclose(got, rotref.skew_iou(pred, target), atol=1e-5, rtol=0)
    assert 0 <= got.min() <= got.max() <= 1


def test_disjoint_boxes_have_exactly_no_overlap(on):
    assert not rotloss.skew_iou(*pairs(500, device=on.device, kind="disjoint"), backend=on.backend).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["linear", "square", "log", "giou", "diou"])
def test_a_perfect_match_has_no_gradient(mode, dtype, on):
    target = np.vstack(
        [[925, 260, 67, 35, 0.3], *(family(k, 100).target for k in ("identical", "thin", "square"))]
    )
    target = on.tensor(target, dtype)
    for turns in (0, 1, -1, 2):
        pred = on.tensor(rewritten(target.double().cpu().numpy(), turns), dtype).requires_grad_()
        value = on.loss("skew_iou")(pred, target, mode=mode, reduction="none")
        assert not torch.autograd.grad(value.sum(), pred)[0].any()
        assert value.abs().max() <= (2e-4 if turns else 0)  # a quarter turn is rounded


def test_a_square_matches_itself_at_any_quarter_turn(on):
    target = on.tensor(family("square", 100).target)
    pred = (target + on.tensor([0, 0, 0, 0, math.pi / 2])).requires_grad_()
    assert not torch.autograd.grad(on.loss("skew_iou")(pred, target), pred)[0].any()


def test_skew_iou_is_differentiable_in_both(on):
    a, b = pairs(20, torch.float64, on.device)
    b.requires_grad_()
    got = torch.autograd.grad(rotloss.skew_iou(a, b, backend=on.backend).square().sum(), (a, b))
    assert_close(got, torch.autograd.grad((1 - rotref.skew_iou_loss(a, b, xp=torch)).square().sum(), (a, b)))


@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (3, 0), (1, 1), (37, 3), (2, 1100), (140, 50)])
def test_pairwise_of_any_size(rows, columns, on):
    a, b = crowd(rows)[0], crowd(columns)[0][::-1].copy()
    got = rotloss.pairwise_skew_iou(on.tensor(a), on.tensor(b).t().contiguous().t(), backend=on.backend)
    assert got.shape == (rows, columns)
    np.testing.assert_allclose(got.cpu(), rotref.pairwise_skew_iou(a, b), atol=1e-6, rtol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_pairwise_shows_a_bad_box_however_far_away(bad, on):
    a, b = (x.detach() for x in pairs(20, device=on.device, kind="disjoint"))
    a[3, 0], b[5, 4] = bad, bad
    expected = torch.zeros(20, 20, dtype=torch.bool, device=on.device)
    expected[3], expected[:, 5] = True, True
    assert_close(
        rotloss.pairwise_skew_iou(a, b + 1e5 * on.tensor([1, 1, 0, 0, 0]), backend=on.backend).isnan(),
        expected,
    )


def test_pairwise_passes_gradients_on(on):
    a, b = (on.tensor(x, torch.float64).requires_grad_() for x in np.split(crowd(12)[0], 2))
    got = torch.autograd.grad(rotloss.pairwise_skew_iou(a, b, backend=on.backend).sum(), (a, b))
    expected = 1 - rotref.skew_iou_loss(*torch.broadcast_tensors(a[:, None], b), xp=torch)
    assert_close(got, torch.autograd.grad(expected.sum(), (a, b)))


@pytest.mark.parametrize(
    "ordered",
    [
        [(0, 0), (0, 4), (4, 4), (4, 0)],
        [(0, 2), (3, 5), (6, 3), (2, 0)],
        [(0, 0), (5, 6), (2, 1), (6, -3)],  # a dent
        [(0, 0), (1, 2), (2, 4), (5, 0)],  # triangles, with a corner on the way out or back
        [(0, 0), (2, 4), (6, 0), (3, 0)],
        [(0, 0), (0, 0), (2, 4), (5, 0)],
        [(0, 0), (1, 1), (2, 2), (3, 3)],
    ],
)
def test_corner_order_does_not_depend_on_the_listing(ordered, on):
    listings = list(itertools.permutations(ordered))
    expected = np.array([ordered] * 24)
    np.testing.assert_array_equal(rotref.order_corners(listings), expected)
    np.testing.assert_array_equal(
        rotloss.order_corners(on.tensor(listings), backend=on.backend).cpu(), expected
    )


def test_a_boxs_corners_are_already_in_order():
    corners = rotref.box_corners(np.vstack([family("large angle", 200).pred, [2, 2, 4, 4, 0]]))
    np.testing.assert_array_equal(rotref.order_corners(corners), corners)
    for turns in range(-4, 5):
        np.testing.assert_allclose(
            rotref.box_corners([2, 2, 4, 4, turns * math.pi / 2]), corners[-1], atol=1e-12
        )


def test_gradients_follow_ordered_corners(on):
    quads = on.tensor([[[4, 4, 0, 0, 4, 0, 0, 4]]]).requires_grad_()
    rotloss.order_corners(quads, backend=on.backend).backward(on.tensor([[[1, 1, 2, 2, 3, 3, 4, 4]]]))
    assert quads.grad.tolist() == [[[3, 3, 1, 1, 4, 4, 2, 2]]]
