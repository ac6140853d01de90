"""A weight with a number for each column of the prediction."""

import math

import pytest
import torch
from torch.nn.functional import smooth_l1_loss
from torch.testing import assert_close

import rotloss
import rotref
from rotloss.conventions import convert
from tests.pairs import value_and_gradient
from tests.support import pairs, recorded

COLUMN_LOSSES = [("l1", 5), ("smooth_l1", 5), ("smooth_l1_8p", 8)]


def scene(width, device="cpu"):
    """Return boxes or corners, and weights of which some rows are all zero and one row sums to zero."""
    pred, target = (boxes.detach() for boxes in pairs(device=device))
    if width == 8:
        pred, target = (convert(boxes, "radians", "corners") for boxes in (pred, target))
    weight = torch.randint(0, 4, (37, width), generator=torch.Generator().manual_seed(0)) / 2
    weight[::5], weight[1] = 0, torch.tensor([1, -1] + [0] * (width - 2))
    return pred, target, weight.to(device)


@pytest.mark.parametrize(("name", "width"), COLUMN_LOSSES)
def test_each_column_has_its_own_weight(name, width, on):
    pred, target, weight = scene(width, on.device)

    def reference(pred, target):
        return getattr(rotref, f"{name}_loss")(pred, target, column_weight=weight.double(), xp=torch)

    expected = value_and_gradient(reference, pred.double(), target.double())
    pred[::5] = math.nan
    got = value_and_gradient(on.loss(name), pred, target, weight=weight, reduction="none")
    assert_close(got, expected, rtol=1e-4, atol=1e-5, check_dtype=False)
    assert not got[1][weight == 0].any()


def test_it_is_mmdetections_weighted_sum(on):
    pred, target, weight = scene(8, on.device)
    expected = (smooth_l1_loss(pred, target, beta=2, reduction="none") * weight).sum() / 7
    got = on.loss("smooth_l1_8p")(pred, target, weight=weight, avg_factor=7, beta=2, relative=False)
    assert_close(got, expected, rtol=1e-5, atol=0)


def test_the_eight_parameter_loss_of_boxes_takes_the_mean_weight():
    pred, target, weight = scene(5)
    got, expected = (
        rotloss.smooth_l1_8p_loss(pred, target, weight=each) for each in (weight, weight.mean(1))
    )
    assert_close(got, expected)


def test_hard_pairs_stay_finite_and_a_weight_of_nan_shows(on):
    hard = recorded("hard_pairs")
    pred, target = (on.tensor([pair[key] for pair in hard]) for key in ("pred", "target"))
    weight = on.tensor([[0, 1, 0, 1, 0]] * len(hard))
    weight[0] = on.tensor([0, 0, 0, 0, math.nan])
    for result in value_and_gradient(on.loss("smooth_l1"), pred, target, weight=weight, reduction="none"):
        assert result[0].isnan().all()
        assert result[1:].isfinite().all()


def test_column_weights_inside_a_fused_function():
    def without_angle(pred, target):
        weight = torch.ones_like(target) * target.new_tensor([1, 2, 1, 3, 0])
        return rotloss.smooth_l1_loss(pred, target, weight=weight, reduction="none")

    pred, target, _ = scene(5)
    got = value_and_gradient(rotloss.fuse(without_angle), pred, target, reduction="none")
    assert_close(got, value_and_gradient(without_angle, pred, target))
    assert not got[1][:, 4].any()
