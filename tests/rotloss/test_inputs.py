"""Arrays, (N, 4, 2) corners and inputs that broadcast give the results of the standard form."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rotloss
import rotref
from rotloss import assignment, nn
from rotloss.conventions import convert
from tests.pairs import nearby_pairs

PRED, TARGET = (boxes.detach().float() for boxes in nearby_pairs(6))
CORNERS = tuple(convert(boxes, "radians", "corners") for boxes in (PRED, TARGET))
SCORES, GROUPS = torch.tensor([0.3, 0.9, 0.1, 0.9, 0.5, 0.2]), torch.tensor([0, 1, 1, 0, 1, 1])
SOLIDS = tuple(boxes[:, [0, 1, 4, 2, 3, 2, 4]] for boxes in (PRED, TARGET))

CALLS = {
    "skew_iou": (rotloss.skew_iou, CORNERS),
    "pairwise_skew_iou": (rotloss.pairwise_skew_iou, (PRED, CORNERS[1])),
    "skew_iou_3d": (rotloss.skew_iou_3d, SOLIDS),
    "pairwise_skew_iou_3d": (rotloss.pairwise_skew_iou_3d, SOLIDS),
    "nms": (rotloss.nms, (CORNERS[0], SCORES, 0.0, GROUPS)),
    "fast_nms": (assignment.fast_nms, (CORNERS[0], SCORES, 0.0, GROUPS)),
    "overlapping_pairs": (assignment.overlapping_pairs, (CORNERS[0], TARGET)),
    "points_in_boxes": (assignment.points_in_boxes, (CORNERS[0], TARGET[:, :2])),
    "rank_in_groups": (assignment.rank_in_groups, (SCORES, GROUPS)),
    "best_in_groups": (assignment.best_in_groups, (SCORES, GROUPS, 2)),
    "cost_matrix": (rotloss.cost_matrix, ("modulated_8p", *CORNERS)),
    "convert": (convert, (CORNERS[0], "corners", "le90")),
}


def with_each_tensor(change, arguments):
    return [change(value) if isinstance(value, torch.Tensor) else value for value in arguments]


def as_points(tensor):
    return tensor.unflatten(-1, (4, 2)) if tensor.shape[-1] == 8 else tensor


@pytest.mark.parametrize("name", CALLS)
def test_arrays_give_arrays_and_corners_may_be_points(name):
    function, arguments = CALLS[name]
    expected = function(*arguments)
    assert_close(function(*with_each_tensor(as_points, arguments)), expected, rtol=0, atol=0)
    got = function(*with_each_tensor(lambda tensor: as_points(tensor).numpy(), arguments))
    for array, tensor in zip(*((x if isinstance(x, tuple) else [x]) for x in (got, expected)), strict=True):
        assert type(array) is np.ndarray
        np.testing.assert_array_equal(array, tensor.numpy(), strict=True)


LAYOUTS = {
    "reversed": lambda array: array[::-1].copy()[::-1],
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "Fortran order": np.asfortranarray,
    "unaligned": lambda array: np.frombuffer(b" " + array.tobytes(), array.dtype, offset=1).reshape(
        array.shape
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_may_have_any_layout(layout):
    boxes, scores = (LAYOUTS[layout](tensor.numpy()) for tensor in (PRED, SCORES))
    assert rotloss.skew_iou(boxes, b=TARGET.numpy()).tolist() == rotloss.skew_iou(PRED, TARGET).tolist()
    assert rotloss.nms(boxes, scores, 0.0).tolist() == rotloss.nms(PRED, SCORES, 0.0).tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64, np.float16, np.float64])
def test_arrays_of_pixel_coordinates(dtype):
    quads = np.array([[[0, 0], [4, 0], [4, 2], [0, 2]], [[0, 0], [2, 0], [2, 2], [0, 2]]], dtype)
    matrix = rotloss.pairwise_skew_iou(quads, quads)
    assert matrix.tolist() == [[1, 0.5], [0.5, 1]]
    assert matrix.dtype == (np.float64 if dtype is np.float64 else np.float32)
    assert rotloss.nms(quads, np.array([0, 7], dtype), 0.4).tolist() == [1]
    assert rotloss.nms(quads[:0], np.zeros(0, dtype), 0.4).tolist() == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int32])
@pytest.mark.parametrize("function", [rotloss.nms, assignment.fast_nms])
def test_suppression_of_the_columns_of_detections(function, dtype):
    """Each row holds a box, its score and its class, as a detector returns them."""
    rows = torch.tensor(
        [[9, 9, 8, 4, 0, 1, 70], [9, 9, 8, 5, 0, 3, -2], [10, 9, 8, 4, 0, 2, 70]], dtype=dtype
    )
    rows.requires_grad_(dtype.is_floating_point)
    assert function(rows[:, :5], rows[:, 5], 0.5).tolist() == [1]
    for groups in (rows[:, 6], rows[:, 6] > 0):
        assert function(rows[:, :5], rows[:, 5], 0.5, groups).tolist() == [1, 2]


def test_an_array_beside_a_tensor_gives_a_tensor(on):
    pred = PRED.to(on.device, copy=True).requires_grad_()
    values = rotloss.skew_iou(pred, TARGET.numpy(), backend=on.backend)
    assert values.requires_grad
    assert_close(values.detach().cpu(), rotloss.skew_iou(PRED, TARGET))


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        (np.array([["1"] * 5]), "skew_iou takes arrays of real numbers"),
        (np.ones((1, 5), complex), "not of complex128"),
        (np.ma.masked_less(np.ones((1, 5)), 0), "masked array"),
        (np.ones((1, 3, 2)), r"a must have shape \(\.\.\., 5\) or \(\.\.\., 8\) or \(\.\.\., 4, 2\)"),
    ],
)
def test_arrays_that_are_refused(boxes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rotloss.skew_iou(boxes, np.ones((1, 5)))


def results(function, *tensors):
    """Return the value, and the gradients of all arguments."""
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    value = function(*leaves)
    return value, torch.autograd.grad(value.square().sum(), leaves)


def inside_fuse(loss):
    return rotloss.fuse(lambda pred, target: loss(pred, target, reduction="none"))


@pytest.mark.parametrize(
    "loss", [rotloss.smooth_l1_8p_loss, nn.SkewIoULoss(), inside_fuse(rotloss.modulated_8p_loss)]
)
def test_a_loss_takes_corners_as_points(loss):
    pred, target = CORNERS[0].clone().requires_grad_(), CORNERS[1]
    values = loss(as_points(pred), as_points(target)), loss(pred, target)
    assert_close(*((value, torch.autograd.grad(value, pred)) for value in values))


@pytest.mark.parametrize("name", ["skew_iou", "pairwise_skew_iou", "skew_iou_loss", "modulated_8p_loss"])
def test_the_references_take_corners_as_points(name):
    flat, points = ([change(corners).numpy() for corners in CORNERS] for change in (torch.clone, as_points))
    np.testing.assert_array_equal(getattr(rotref, name)(*points), getattr(rotref, name)(*flat))


def test_corners_as_points_have_weights_of_their_shape():
    def loss(change, pred, target, weight):
        return rotloss.smooth_l1_8p_loss(change(pred), change(target), weight=change(weight))

    arguments = (*CORNERS, torch.arange(48.0).reshape(6, 8))
    assert_close(*(results(partial(loss, change), *arguments) for change in (as_points, torch.clone)))


@pytest.mark.parametrize("shape", [(5,), (1, 5), (3, 5), (2, 1, 5), (1, 1, 5)])
def test_target_and_anchor_broadcast(shape, on):
    pred = PRED.reshape(2, 3, 5).to(on.device)
    target = TARGET[: math.prod(shape[:-1])].reshape(shape).to(on.device)

    def loss(change, pred, target, anchor):
        return on.loss("l1")(pred, change(target), anchor=change(anchor), reduction="none")

    changes = (torch.clone, lambda boxes: boxes.expand(2, 3, 5).contiguous())
    assert_close(*(results(partial(loss, change), pred, target, target + 1) for change in changes))


@rotloss.fuse
def centre_distance(pred, target, anchor):
    return ((pred[:, :2] - target[:, :2]) / anchor[:, 2:4]).square().sum(1)


@pytest.mark.parametrize(
    ("pairs", "shape"), [((5,), (5,)), ((6,), (5,)), ((6,), (1, 5)), ((2, 3), (3, 5)), ((2, 3), (2, 1, 5))]
)
def test_a_fused_loss_broadcasts_target_and_anchor(pairs, shape):
    pred = PRED[: math.prod(pairs)].reshape(*pairs, 5)
    target, weight = TARGET[: math.prod(shape[:-1])].reshape(shape), pred[..., 2]

    def fused(pred, target, anchor):
        return centre_distance(pred, target, anchor=anchor, weight=weight[..., None], reduction="none")

    def plain(pred, target, anchor):
        return weight * ((pred[..., :2] - target[..., :2]) / anchor[..., 2:4]).square().sum(-1)

    assert_close(*(results(loss, pred, target, target + 1) for loss in (fused, plain)))


@pytest.mark.parametrize("count", [4, 6])
def test_a_fused_loss_broadcasts_points(count):
    pred, target = as_points(CORNERS[0][:count]), as_points(CORNERS[1][0])
    loss = rotloss.fuse(lambda pred, target: (pred[:, 1] - target[:, 2]).abs().sum(1))
    assert_close(loss(pred, target, reduction="none"), (pred[:, 1] - target[2]).abs().sum(1))


def test_a_fused_loss_tells_labels_from_one_box():
    loss = rotloss.fuse(lambda pred, target: pred[:, 0] * target)
    assert_close(loss(PRED[:5], GROUPS[:5], reduction="none"), PRED[:5, 0] * GROUPS[:5])
    assert_close(loss(PRED, SCORES, reduction="none"), PRED[:, 0] * SCORES)


def test_an_iou_broadcasts_its_second_box():
    expected = results(lambda a, b: rotloss.skew_iou(a, b.expand(6, 5)), PRED, TARGET[0])
    compiled = torch.compile(rotloss.skew_iou, fullgraph=True, backend="aot_eager")
    for function in (rotloss.skew_iou, compiled):
        assert_close(results(function, PRED, TARGET[0]), expected)


def test_a_built_in_loss_broadcasts_inside_a_fused_function():
    anchor = TARGET[0].clone()

    def two_stages(pred, target):
        stages = torch.stack([pred, pred + 1], 1)
        return rotloss.l1_loss(stages, target[:, None], anchor=anchor, reduction="none").sum(1)

    assert_close(rotloss.fuse(two_stages)(PRED, TARGET, reduction="none"), two_stages(PRED, TARGET))


@pytest.mark.parametrize("name", ["kld", "l1"])
def test_a_weight_may_be_a_column(name, on):
    pred, target, weight = (tensor.to(on.device) for tensor in (PRED, TARGET, SCORES * GROUPS))

    def loss(index, pred, weight):
        return on.loss(name)(pred, target, weight=weight[index], avg_factor=2)

    column, flat = partial(loss, (..., None)), partial(loss, ...)
    assert_close(results(column, pred, weight), results(flat, pred, weight), rtol=0, atol=0)
    assert column(pred, weight) == flat(pred, weight)


def test_compiled_shapes():
    def loss(pred, target, weight):
        return rotloss.smooth_l1_8p_loss(as_points(pred), as_points(target[0]), weight=weight[:, None])

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (6, 3):
        pred, target, weight = (tensor[:count] for tensor in (*CORNERS, SCORES))
        assert_close(*(results(partial(f, weight=weight), pred, target) for f in (compiled, loss)))


@pytest.mark.parametrize(
    "loss", [rotloss.kld_loss, rotloss.skew_iou, rotloss.fuse(lambda a, b: (a - b).sum(-1))]
)
@pytest.mark.parametrize(
    ("first", "second"),
    [((6, 1, 5), (6, 5)), ((6, 5), (6, 1, 5)), ((1, 5), (6, 5)), ((6, 5), (1, 6, 5)), ((6, 5), (3, 5))],
)
def test_nothing_may_enlarge_the_prediction(loss, first, second):
    with pytest.raises((ValueError, rotloss.FuseError), match=r"has shape|N×N"):
        loss(torch.ones(first), torch.ones(second))


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1, 6), (6, 2), (6, 1, 1), (6, 4, 2)])
def test_weights_that_are_refused(shape):
    with pytest.raises(ValueError, match=r"weight must have shape \(6,\), \(6, 1\) or \(6, 5\)"):
        rotloss.kld_loss(PRED, TARGET, weight=torch.ones(shape))
