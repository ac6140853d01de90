"""The eight-parameter head."""

import pytest
import torch
from torch.nn.functional import pad

import rotloss
from tests.pairs import nearby_pairs
from tests.rotloss.integrations.frameworks import prepare_mmrotate

prepare_mmrotate()

from mmdet.structures.bbox import HorizontalBoxes  # noqa: E402
from mmengine import ConfigDict  # noqa: E402
from mmrotate.registry import MODELS  # noqa: E402
from mmrotate.structures import QuadriBoxes, RotatedBoxes  # noqa: E402

OBJECTS = RotatedBoxes(nearby_pairs(12)[1])
CORNERS = rotloss.order_corners(OBJECTS.convert_to("qbox").tensor)
PROPOSALS = HorizontalBoxes(OBJECTS.convert_to("hbox").tensor + torch.tensor([-2, 1, 3, 2]))
ROIS = pad(PROPOSALS.tensor, (1, 0))
LABELS = torch.arange(12) % 3  # Class 2 is the background.


def build_head(**settings):
    small = {"in_channels": 2, "fc_out_channels": 4, "num_classes": 2, "reg_class_agnostic": True}
    return MODELS.build({"type": "rotloss.EightParameterBBoxHead"} | small | settings)


def box_loss(head, offsets, labels=LABELS):
    weights = (labels < 2).float()[:, None].expand(-1, 8)
    targets = head.bbox_coder.encode(PROPOSALS, OBJECTS) * weights
    return head.loss(None, offsets, ROIS, labels, None, targets, weights)["loss_bbox"]


def test_offsets_of_zero_are_the_proposal_and_any_order_of_the_corners_has_one_encoding():
    coder = build_head().bbox_coder
    assert not coder.encode(PROPOSALS, PROPOSALS).any()
    offsets = coder.encode(PROPOSALS, OBJECTS)
    torch.testing.assert_close(coder.decode(PROPOSALS, offsets).tensor, CORNERS)
    reordered = QuadriBoxes(CORNERS.view(-1, 4, 2)[:, [2, 1, 0, 3]].flatten(1))
    assert torch.equal(coder.encode(PROPOSALS, reordered), offsets)


@pytest.mark.parametrize("agnostic", [True, False])
def test_the_loss_is_the_least_l1_distance_over_three_pairings_in_units_of_the_proposal(agnostic):
    head = build_head(reg_class_agnostic=agnostic)
    by_class = 0.4 * torch.randn(12, 2, 8, generator=torch.Generator().manual_seed(0))
    own = by_class[:, 0] if agnostic else by_class[range(12), LABELS % 2]
    pred, target = head.bbox_coder.decode(PROPOSALS, own).vertices, CORNERS.view(-1, 4, 2)
    sides = PROPOSALS.cxcywh[:, None, 2:]
    distances = torch.stack(
        [((pred.roll(shift, 1) - target) / sides).abs().sum((1, 2)) for shift in (0, 1, -1)]
    )
    assert distances.argmin(0)[LABELS < 2].any()  # Some rows need a shifted pairing.
    actual = box_loss(head, own if agnostic else by_class.flatten(1))
    torch.testing.assert_close(actual, distances.amin(0)[LABELS < 2].sum() / 12)


def test_the_baseline_loss_does_not_shift_the_corners():
    head = build_head(loss_bbox={"type": "rotloss.SmoothL18pLoss", "beta": 0})
    expected = head.bbox_coder.encode(PROPOSALS, OBJECTS)[LABELS < 2].abs().sum() / 12
    torch.testing.assert_close(box_loss(head, torch.zeros(12, 8)), expected)


def test_background_alone_gives_a_zero_that_is_attached_to_the_graph():
    offsets = torch.ones(12, 8, requires_grad=True)
    loss = box_loss(build_head(), offsets, torch.full((12,), 2))
    loss.backward()
    assert loss == 0
    assert not offsets.grad.any()


def test_a_label_without_area_has_finite_offsets():
    line = QuadriBoxes(torch.tensor([[5.0, 1, 5, 9, 5, 9, 5, 1]]))
    assert build_head().bbox_coder.encode(line.convert_to("hbox"), line).isfinite().all()


@pytest.mark.parametrize(("box_type", "width"), [("qbox", 8), ("rbox", 5)])
@pytest.mark.parametrize(("count", "threshold", "kept"), [(12, 0.05, 12), (12, 1.0, 0), (0, 0.05, 0)])
def test_prediction_suppresses_duplicates_and_rescales(box_type, width, count, threshold, kept):
    head = build_head(predict_box_type=box_type)
    twice = torch.arange(count).repeat(2)
    logits = torch.tensor([0.0, -9, -3]) - torch.arange(2 * count)[:, None] * torch.tensor([0.1, 0, 0])
    offsets = head.bbox_coder.encode(PROPOSALS, OBJECTS)[twice]
    settings = ConfigDict(
        score_thr=threshold, max_per_img=99, nms={"type": "nms_rotated", "iou_threshold": 0.9}
    )
    image = {"img_shape": (256, 256), "scale_factor": (2, 2)}
    (found,) = head.predict_by_feat([ROIS[twice]], [logits], [offsets], [image], settings, rescale=True)
    assert found.bboxes.shape == (kept, width)
    assert (rotloss.skew_iou(found.bboxes, CORNERS[:kept] / 2) > 0.999).all()


def test_settings_of_a_five_parameter_head_are_refused():
    with pytest.raises(TypeError, match=r"no bbox_coder.*_delete_=True"):
        build_head(bbox_coder={"type": "DeltaXYWHTHBBoxCoder"})
    with pytest.raises(TypeError, match="needs a rotloss loss"):
        build_head(loss_bbox={"type": "mmdet.SmoothL1Loss"})
