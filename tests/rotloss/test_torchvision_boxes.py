"""torchvision's `BoundingBoxes` declare their format, and are never read as another one."""

import pytest
import torch
from torch.testing import assert_close

import rotloss
import rotref
from rotloss.assignment import fast_nms, overlapping_pairs, points_in_boxes
from rotloss.conventions import convert

tv_tensors = pytest.importorskip("torchvision.tv_tensors")

PLAIN, SCORES = torch.tensor([[50.0, 50, 40, 10, 30], [50, 50, 40, 10, 27]]), torch.tensor([0.9, 0.8])


def declared(numbers, format):
    return tv_tensors.BoundingBoxes(numbers, format=format, canvas_size=(99, 99))


def squared(pred, target):
    return (pred - target).square().sum(-1)


OF_TWO_SETS = {
    **rotloss.nn.FUNCTIONS,
    "module": rotloss.nn.KLDLoss(),
    "fused": lambda a, b: rotloss.fuse(squared)(a, b),
    "compiled": lambda a, b: torch.compile(rotloss.kld_loss, backend="eager")(a, b),
    "IoU": rotloss.skew_iou,
    "IoU with gradients": lambda a, b: rotloss.skew_iou(a, b.clone().requires_grad_()),
    "pairwise_skew_iou": rotloss.pairwise_skew_iou,
    "cost_matrix": lambda a, b: rotloss.cost_matrix("kld", a, b),
    "overlapping_pairs": overlapping_pairs,
    "reference": rotref.kld_loss,
    "oracle": rotref.skew_iou,
    "pairwise oracle": rotref.pairwise_skew_iou,
}
OF_ONE_SET = {
    "anchor": lambda boxes: rotloss.l1_loss(PLAIN, PLAIN, anchor=boxes),
    "nms": lambda boxes: rotloss.nms(boxes, SCORES, 0.5),
    "fast_nms": lambda boxes: fast_nms(boxes, SCORES, 0.5),
    "points_in_boxes": lambda boxes: points_in_boxes(boxes, PLAIN[:, :2]),
    "oracle": lambda boxes: rotref.nms(boxes, SCORES, 0.5),
}


@pytest.mark.parametrize("function", OF_TWO_SETS.values(), ids=OF_TWO_SETS)
def test_boxes_in_degrees_are_refused_in_either_place(function):
    for arguments in ((declared(PLAIN, "CXCYWHR"), PLAIN), (PLAIN, declared(PLAIN, "XYWHR"))):
        with pytest.raises(ValueError, match=r"degrees.*conventions\.convert"):
            function(*arguments)


@pytest.mark.parametrize("function", OF_ONE_SET.values(), ids=OF_ONE_SET)
def test_boxes_in_degrees_are_refused(function):
    with pytest.raises(ValueError, match=r"degrees.*conventions\.convert"):
        function(declared(PLAIN, "CXCYWHR"))


@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
def test_convert_takes_the_declared_format_and_no_other(return_type):
    with tv_tensors.set_return_type(return_type):
        boxes = convert(declared(PLAIN, "CXCYWHR"), "cxcywhr", "radians")
        assert rotloss.skew_iou(boxes[0], boxes[1]) == pytest.approx(0.897, abs=1e-3)
    with pytest.raises(ValueError, match="source must be 'xywhr', not 'cxcywhr'"):
        convert(declared(PLAIN, "XYWHR"), "cxcywhr", "radians")


def test_corners_need_no_conversion_and_upright_boxes_must_be_corners():
    corners, upright = convert(PLAIN, "cxcywhr", "corners"), torch.tensor([[1.0, 2, 5, 6], [2, 2, 5, 6]])
    assert_close(
        rotloss.pairwise_skew_iou(declared(corners, "XYXYXYXY"), corners)[0, 1].item(),
        0.897,
        atol=1e-3,
        rtol=0,
    )
    assert_close(overlapping_pairs(declared(upright, "XYXY"), upright), overlapping_pairs(upright, upright))
    with pytest.raises(ValueError, match="must be XYXY"):
        overlapping_pairs(declared(upright, "XYWH"), upright)
