"""Our assigners against MMDetection's."""

from importlib.resources import files

import pytest
import torch

from tests.rotloss.integrations.frameworks import prepare_mmrotate
from tests.rotloss.integrations.waits import Waits

prepare_mmrotate()

from mmdet.models.task_modules import AnchorGenerator, MlvlPointGenerator  # noqa: E402
from mmdet.structures.bbox import HorizontalBoxes  # noqa: E402
from mmengine import Config  # noqa: E402
from mmengine.structures import InstanceData  # noqa: E402
from mmrotate.registry import MODELS, TASK_UTILS  # noqa: E402
from mmrotate.structures import RotatedBoxes  # noqa: E402

SIZE, STRIDES, CLASSES = 256, (8, 16, 32), 4
LEVELS = [(SIZE // stride,) * 2 for stride in STRIDES]
RETINANET = {"pos_iou_thr": 0.5, "neg_iou_thr": 0.4, "iou_calculator": {"type": "RBboxOverlaps2D"}}
RTMDET = {"iou_calculator": {"type": "RBboxOverlaps2D"}}


def uniform(seed, low, high, count):
    low, high = torch.tensor(low), torch.tensor(high)
    return low + (high - low) * torch.rand(count, len(low), generator=torch.Generator().manual_seed(seed))


def objects(count, seed=0, extra=()):
    boxes = uniform(seed, [0, 0, 5, 3, -1.6], [SIZE, SIZE, 70, 30, 1.6], count)
    boxes = torch.cat([boxes[: count // 2], torch.tensor(extra).view(-1, 5), boxes[count // 2 :]])
    return InstanceData(bboxes=RotatedBoxes(boxes), labels=torch.arange(len(boxes)) % CLASSES)


def anchors(kind="rbox"):
    """Turned a little at random, so that no rounding decides between anchors of equal IoU."""
    grid = torch.cat(AnchorGenerator(STRIDES, [0.5, 1, 2], [4]).grid_priors(LEVELS, device="cpu"))
    boxes = HorizontalBoxes(grid).convert_to(kind)
    if kind == "rbox":
        boxes.tensor += uniform(9, [-1, -1, -3, -3, -0.2], [1, 1, 3, 3, 0.2], len(grid))
    return InstanceData(priors=boxes)


def predictions(seed=0, scale=1.0):
    priors = torch.cat(MlvlPointGenerator(STRIDES, 0).grid_priors(LEVELS, device="cpu", with_stride=True))
    boxes = uniform(seed, [-6, -6, 8, 5, -1.6], [6, 6, 70, 30, 1.6], len(priors))
    boxes[:, :2] += priors[:, :2]
    boxes[:, 2:4] *= scale
    scores = uniform(seed + 1, [-5] * CLASSES, [2] * CLASSES, len(priors))
    return InstanceData(priors=priors, bboxes=boxes, scores=scores)


def compare(name, settings, *scene):
    ours, stock = (TASK_UTILS.build(settings | {"type": f"{scope}.{name}"}) for scope in ("rotloss", "mmdet"))
    assert type(ours) is not type(stock)
    actual, expected = ours.assign(*scene), stock.assign(*scene)
    assert actual.num_gts == expected.num_gts
    torch.testing.assert_close(actual.gt_inds, expected.gt_inds)
    torch.testing.assert_close(actual.labels, expected.labels)
    torch.testing.assert_close(actual.max_overlaps, expected.max_overlaps, rtol=0, atol=1e-6)
    return expected.gt_inds


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"min_pos_iou": 0.3},
        {"match_low_quality": False},
        {"gt_max_assign_all": False},
        {"neg_iou_thr": (0.1, 0.3)},
        {"pos_iou_thr": 0.0, "neg_iou_thr": 0},
        {"ignore_iof_thr": 0.5},
        {"ignore_iof_thr": 0.5, "ignore_wrt_candidates": False, "gt_max_assign_all": False},
        {"iou_calculator": {"type": "FakeRBboxOverlaps2D"}},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "extra",
    [[], [[99.0, 99, 40, 30, 0.1]] * 2, [[-900.0, 0, 20, 20, 0]], [[-17.0, 50, 5, 4, 1]]],
    ids=["ordinary", "one object twice", "an object off the image", "a speck at the edge"],
)
def test_retinanet(changes, extra):
    ignored = objects(6, 1, [[0.0, 0, 24, 24, 0]])
    assert compare("MaxIoUAssigner", RETINANET | changes, anchors(), objects(60, 0, extra), ignored).max() > 0


@pytest.mark.parametrize("kind", ["rbox", "qbox"])
@pytest.mark.parametrize("every", [True, False])
def test_upright_anchors_of_exactly_equal_iou(kind, every):
    labels = objects(60)
    labels.bboxes = labels.bboxes.convert_to(kind)
    settings = {
        "iou_calculator": {"type": f"{kind[0].upper()}Bbox2HBboxOverlaps2D"},
        "gt_max_assign_all": every,
    }
    assert compare("MaxIoUAssigner", RETINANET | settings, anchors("hbox"), labels).max() > 0


@pytest.mark.parametrize(
    "changes", [{}, {"topk": 3}, {"soft_center_radius": 0.5}, {"iou_weight": 40}, {"iou_weight": 0}], ids=str
)
@pytest.mark.parametrize("scale", [0.0, 0.2, 1.0, 6.0])
@pytest.mark.parametrize("count", [1, 8, 150])
def test_rtmdet(changes, scale, count):
    assert compare("DynamicSoftLabelAssigner", RTMDET | changes, predictions(1, scale), objects(count)).any()


def test_rtmdet_with_objects_far_from_every_prior_that_it_may_use():
    """The two specks hold no prior. Both want the large object's nearest one, which stays with that."""
    boxes = torch.tensor([[252.0, 252, 3, 3, 0], [244, 252, 3, 3, 0], [40, 40, 30, 30, 0.3]])
    labels = InstanceData(bboxes=RotatedBoxes(boxes), labels=torch.arange(3))
    assert compare("DynamicSoftLabelAssigner", RTMDET, predictions(), labels).unique().tolist() == [0, 3]
    assert not compare("DynamicSoftLabelAssigner", RTMDET, predictions(), labels[:2]).any()


@pytest.mark.parametrize(
    ("name", "settings", "make"),
    [
        ("MaxIoUAssigner", RETINANET, anchors),
        ("MaxIoUAssigner", RETINANET | {"pos_iou_thr": 0.0, "gt_max_assign_all": False}, anchors),
        ("MaxIoUAssigner", RETINANET | {"iou_calculator": {"type": "FakeRBboxOverlaps2D"}}, anchors),
        ("DynamicSoftLabelAssigner", RTMDET, predictions),
    ],
)
@pytest.mark.parametrize(("column", "value"), [(0, torch.nan), (2, torch.inf), (4, torch.nan)])
def test_an_object_that_is_not_finite_gets_no_anchor(name, settings, make, column, value):
    labels, assigner = objects(12), TASK_UTILS.build(settings | {"type": f"rotloss.{name}"})
    labels.bboxes.tensor[0, column] = value
    without = assigner.assign(make(), labels[1:]).gt_inds
    assert torch.equal(assigner.assign(make(), labels).gt_inds, without + (without > 0))


def test_an_anchor_of_nan_is_left_out():
    found = anchors()
    found.priors.tensor[7, 0] = torch.nan
    assigner = TASK_UTILS.build(RETINANET | {"type": "rotloss.MaxIoUAssigner"})
    assert assigner.assign(found, objects(12)).gt_inds[7] == -1


def test_rtmdet_under_autocast():
    found = predictions()
    found.scores = found.scores.bfloat16()
    with torch.autocast("cpu"):
        assert compare("DynamicSoftLabelAssigner", RTMDET, found, objects(40)).any()


@pytest.mark.parametrize(("priors", "count"), [(None, 0), (0, 5), (0, 0)])
def test_nothing_to_assign(priors, count):
    assert not compare("MaxIoUAssigner", RETINANET, anchors()[:priors], objects(count)).any()
    assert not compare("DynamicSoftLabelAssigner", RTMDET, predictions()[:priors], objects(count)).any()


@pytest.mark.parametrize(
    ("name", "settings", "make"),
    [("MaxIoUAssigner", RETINANET, anchors), ("DynamicSoftLabelAssigner", RTMDET, predictions)],
)
def test_no_matrix_is_made(name, settings, make):
    found, labels = make(), objects(400)
    labels.bboxes.tensor[:, 2:4] /= 2
    largest = {}
    for scope in ("rotloss", "mmdet"):
        with torch.profiler.profile(record_shapes=True) as profile:
            TASK_UTILS.build(settings | {"type": f"{scope}.{name}"}).assign(found, labels)
        shapes = [shape for event in profile.events() for shape in event.input_shapes]
        largest[scope] = max(torch.Size(shape).numel() for shape in shapes if len(labels) in shape)
    assert largest["rotloss"] < 10 * len(labels) < len(found) * len(labels) <= largest["mmdet"]


@pytest.mark.parametrize("count", [1, 5, 150])
def test_rtmdet_waits_six_times_for_any_number_of_objects(count):
    assigner = TASK_UTILS.build(RTMDET | {"type": "rotloss.DynamicSoftLabelAssigner"})
    scene = predictions(), objects(count)
    with Waits() as waits:
        assigner.assign(*scene)
    assert waits.count == 6


def test_what_they_cannot_reproduce_is_refused():
    upright = {"iou_calculator": {"type": "mmdet.BboxOverlaps2D"}}
    for name, settings in (("MaxIoUAssigner", RETINANET), ("DynamicSoftLabelAssigner", RTMDET)):
        with pytest.raises(ValueError, match=f"use RBboxOverlaps2D.* keep mmdet.{name}"):
            TASK_UTILS.build(settings | upright | {"type": f"rotloss.{name}"})
    with pytest.raises(ValueError, match="perm_repeat_gt_cfg"):
        TASK_UTILS.build(RETINANET | {"type": "rotloss.MaxIoUAssigner", "perm_repeat_gt_cfg": {}})
    plain = InstanceData(bboxes=objects(3).bboxes.tensor, labels=torch.arange(3))
    with pytest.raises(ValueError, match="boxtype2tensor=False"):
        TASK_UTILS.build(RTMDET | {"type": "rotloss.DynamicSoftLabelAssigner"}).assign(predictions(), plain)


@pytest.mark.parametrize(
    ("base", "name"),
    [
        ("rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py", "DynamicSoftLabelAssigner"),
        ("rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota.py", "MaxIoUAssigner"),
    ],
)
def test_one_config_line_swaps_the_assigner(base, name, tmp_path):
    (tmp_path / "config.py").write_text(
        f'_base_ = "mmrotate::{base}"\n_base_.model.train_cfg.assigner.type = "rotloss.{name}"'
    )
    losses, labels = {}, objects(20)
    labels.bboxes.tensor[:, 2:4] += torch.tensor([40, 30])  # no anchor holds a whole object, so none tie
    for path in (tmp_path / "config.py", files("mmrotate") / ".mim/configs" / base):
        model = Config.fromfile(path).model
        torch.manual_seed(0)
        head = MODELS.build(
            model.bbox_head | {"in_channels": 8, "feat_channels": 8, "train_cfg": model.train_cfg}
        )
        maps = [
            torch.randn(1, 8, SIZE // stride, SIZE // stride) for stride, _ in head.prior_generator.strides
        ]
        image = dict.fromkeys(("img_shape", "pad_shape"), (SIZE, SIZE))
        losses[type(head.assigner).__module__.split(".")[0]] = head.loss_by_feat(
            *head.eval()(maps), [labels], [image]
        )
    torch.testing.assert_close(losses["rotloss"], losses["mmdet"])
