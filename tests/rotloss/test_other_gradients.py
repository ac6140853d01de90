"""The built-in losses give a gradient to every argument that requires one."""

import pytest
import torch
from torch.testing import assert_close

import rotloss
import rotref
from rotloss.conventions import convert
from tests.pairs import nearby_pairs

LOSSES = [(name, {}) for name in rotloss.nn.FUNCTIONS if name not in ("eel", "piou")]
LOSSES += [("smooth_l1", {"angle": "tan"}), ("skew_iou", {"mode": "giou"}), ("kld", {"direction": "mean"})]


def moving_boxes(device="cpu"):
    pred, target = (x.to(device) for x in nearby_pairs(30, dtype=torch.float64))
    return [x.requires_grad_() for x in (pred, target, target + 1)]


def gradients(value, inputs):
    return value, torch.autograd.grad(value, inputs, materialize_grads=True)


@pytest.mark.parametrize(("name", "parameters"), LOSSES)
def test_target_and_anchor_get_the_reference_s_gradient(name, parameters, on):
    pred, target, anchor = boxes = moving_boxes(on.device)
    weight = torch.arange(30, device=on.device) % 3
    got = on.loss(name)(pred, target, anchor=anchor, weight=weight, **parameters)
    expected = getattr(rotref, f"{name}_loss")(pred, target, anchor=anchor, xp=torch, **parameters)
    assert_close(gradients(got, boxes), gradients((expected * weight).mean(), boxes))


@pytest.mark.parametrize("name", ["skew_iou", "mgiou", "modulated_8p"])
def test_corners_of_the_target_alone_get_a_gradient(name):
    pred, target, _ = moving_boxes()
    corners = convert(target, "radians", "corners") + torch.arange(8).sin()  # A rectangle's are at a kink.
    boxes = pred.detach().view(5, 6, 5), corners.view(5, 6, 8)
    got, expected = rotloss.nn.FUNCTIONS[name](*boxes), getattr(rotref, f"{name}_loss")(*boxes, xp=torch)
    assert_close(gradients(got, boxes[1]), gradients(expected.mean(), boxes[1]))


def test_an_empty_batch_gives_the_target_a_gradient():
    pred, target = (x[:0] for x in moving_boxes()[:2])
    assert gradients(rotloss.kld_loss(pred, target), target)[1][0].shape == (0, 5)


@pytest.mark.parametrize("name", ["kld", "l1"])
@pytest.mark.parametrize("shape", [(30,), (30, 5)])
def test_weight_and_avg_factor_get_their_gradients(name, shape):
    pred, target, _ = moving_boxes()
    weight = torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 1
    factor, loss = torch.tensor(3.0, dtype=torch.float64), rotloss.nn.FUNCTIONS[name]
    inputs = weight.requires_grad_(), factor.requires_grad_()

    def call(weight, factor):
        return loss(pred, target, weight=weight, avg_factor=factor)

    assert_close(call(*inputs), call(weight.detach(), factor.detach()))
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)


def test_the_target_gets_its_gradient_inside_a_fused_function():
    def mixed(pred, target):
        return rotloss.iou_smooth_l1_loss(pred, target) + rotloss.gwd_loss(pred, target, anchor=pred)

    boxes = moving_boxes()[:2]
    assert_close(gradients(rotloss.fuse(mixed)(*boxes), boxes), gradients(mixed(*boxes), boxes))
    with pytest.raises(ValueError, match="in piou only pred gets one"):
        rotloss.fuse(lambda pred, target: rotloss.piou_loss(pred, target))(*boxes)
