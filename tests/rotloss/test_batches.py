"""Batches of cost matrices and of pairwise IoUs equal their members, computed one at a time."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import rotloss
from rotloss import backends, nn
from rotloss.conventions import convert


def boxes(*shape, width=5, device="cpu"):
    numbers = torch.rand(*shape, width, generator=torch.Generator().manual_seed(sum(shape)))
    return (numbers * 20 + 2).to(device)


def chamfer(pred, target):
    distances = (pred.reshape(-1, 4, 1, 2) - target.reshape(-1, 1, 4, 2)).abs().sum(-1)
    return distances.amin(1).mean(1) + 2 * distances.amin(2).mean(1)


class Distance(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, pred, target):
        return self.gain * (pred[:, :2] - 2 * target[:, :2]).abs().sum(1)


MATRICES = {
    "iou": (rotloss.pairwise_skew_iou, 5),
    "iof": (partial(rotloss.pairwise_skew_iou, mode="iof"), 5),
    "3d": (rotloss.pairwise_skew_iou_3d, 7),
    "kld": (partial(rotloss.cost_matrix, "kld", tau=2.0), 5),
    "fused": (partial(rotloss.cost_matrix, rotloss.fuse(chamfer)), 8),
}


def one_at_a_time(function, a, b):
    return torch.stack([function(x, y) for x, y in zip(a, b, strict=True)])


@pytest.mark.parametrize("name", MATRICES)
def test_a_batch_takes_one_launch(name, on, monkeypatch):
    function, width = MATRICES[name]
    a = boxes(35, 3, width=width, device=on.device).transpose(0, 1)
    b = boxes(3, 6, width=width, device=on.device)[:, 1:]
    expected, launches, launcher = one_at_a_time(function, a.cpu(), b.cpu()), [], backends.launcher
    monkeypatch.setattr(backends, "launcher", lambda *key: launches.append(key) or launcher(*key))
    got = function(a, b, backend=on.backend)
    assert launches == [(on.backend, "pairwise")]
    assert got.is_contiguous()
    assert_close(got.cpu(), expected)


def test_a_batch_of_many_tiles():
    a, b = boxes(3, 300), boxes(3, 1100)
    assert torch.equal(rotloss.pairwise_skew_iou(a, b), one_at_a_time(rotloss.pairwise_skew_iou, a, b))


@pytest.mark.parametrize("name", ["iof", "kld", "fused"])
@pytest.mark.parametrize(("first", "second"), [((2,), (2,)), ((), (3,)), ((2, 1), (3,))])
def test_batch_axes_broadcast_and_have_gradients(name, first, second):
    function, width = MATRICES[name]
    a, b = (boxes(*shape, width=width).requires_grad_() for shape in ((*first, 4), (*second, 3)))
    batch = torch.broadcast_shapes(first, second)
    flat = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
    got, expected = function(a, b), one_at_a_time(function, *flat).unflatten(0, batch)
    got *= 2
    assert_close(got, 2 * expected)
    assert_close(function(a.detach(), b.detach()), expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), (a, b)) for x in (got, 2 * expected)))


@pytest.mark.parametrize("name", ["iou", "kld", "fused"])
@pytest.mark.parametrize("sizes", [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_an_empty_batch_or_set(name, sizes):
    (function, width), (batch, rows, columns) = MATRICES[name], sizes
    a, b = boxes(batch, rows, width=width), boxes(batch, columns, width=width)
    assert function(a, b).shape == sizes
    function(a.requires_grad_(), b).sum().backward()
    assert torch.equal(a.grad, torch.zeros_like(a))


def test_a_compiled_batch():
    module = nn.KLDLoss(tau=2.0)

    def costs(a, b):
        return rotloss.cost_matrix(module, a, b) - rotloss.pairwise_skew_iou(a, b)

    compiled = torch.compile(costs, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, rows in ((2, 4), (3, 7)):
        a, b = boxes(batch, rows).requires_grad_(), boxes(batch, 6)
        results = [(x, torch.autograd.grad(x.square().sum(), a)) for x in (compiled(a, b), costs(a, b))]
        assert_close(*results)


def test_anchors_of_a_batch():
    a, b, anchor = boxes(2, 4), boxes(2, 3), boxes(4)
    function = partial(rotloss.cost_matrix, "l1", anchor=anchor)
    assert_close(function(a, b), one_at_a_time(function, a, b))


def test_cost_matrix_takes_a_module():
    a, b, module = boxes(2, 4), boxes(2, 3), nn.KLDLoss(tau=2.0, reduction="sum")
    assert torch.equal(rotloss.cost_matrix(module, a, b), rotloss.cost_matrix("kld", a, b, tau=2.0))
    assert torch.equal(rotloss.cost_matrix(module, a, b, tau=0.0), rotloss.cost_matrix("kld", a, b))
    distances = torch.cdist(a[..., :2], 2 * b[..., :2], p=1)
    for fused in (rotloss.fuse(Distance()), nn.Loss(rotloss.fuse(Distance()))):
        with torch.no_grad():
            assert_close(rotloss.cost_matrix(fused, a, b), 3 * distances)
        rotloss.cost_matrix(fused, a, b).sum().backward()
        assert_close(fused.gain.grad, distances.sum())


def test_a_fused_cost_gets_corners_in_the_shape_that_was_given():
    a, b = (convert(boxes(2, count), "radians", "corners").unflatten(-1, (4, 2)) for count in (4, 3))
    first_corner = rotloss.fuse(lambda pred, target: (pred[:, 0] - target[:, 3]).abs().sum(1))
    assert_close(rotloss.cost_matrix(first_corner, a, b), torch.cdist(a[:, :, 0], b[:, :, 3], p=1))


class Doubled(nn.KLDLoss):
    def forward(self, pred, target):
        return 2 * super().forward(pred, target)


@pytest.mark.parametrize(
    ("loss", "batch", "message"),
    [
        ("kld", 3, "batch sizes must be equal"),
        (Doubled(), 2, "forward of its own"),
        (Distance(), 2, "rotloss.fuse"),
    ],
)
def test_what_is_refused(loss, batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rotloss.cost_matrix(loss, boxes(2, 4), boxes(batch, 3))
