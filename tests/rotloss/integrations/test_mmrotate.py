"""Our losses in MMRotate's real heads, built from the configs that it ships."""

import copy
import pickle
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.nn.functional import pad

import rotloss
from tests.pairs import nearby_pairs, value_and_gradient
from tests.rotloss.integrations.frameworks import prepare_mmrotate
from tests.test_docstrings import modules_with_examples, run_examples

prepare_mmrotate()

import mmdet.registry  # noqa: E402
from mmdet.structures import DetDataSample  # noqa: E402
from mmdet.structures.bbox import HorizontalBoxes  # noqa: E402
from mmengine import Config  # noqa: E402
from mmengine.structures import InstanceData  # noqa: E402
from mmrotate.registry import MODELS  # noqa: E402
from mmrotate.structures import RotatedBoxes  # noqa: E402

from rotloss.integrations.mmrotate import BoxLoss  # noqa: E402

ROOT = Path(__file__).parents[3]
SHIPPED = Path(find_spec("mmrotate").origin).parent / ".mim/configs"
SIZE = 256
IMAGES = [{"img_shape": (SIZE, SIZE), "pad_shape": (SIZE, SIZE), "scale_factor": (1, 1)}] * 2

RETINANET = "rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota.py"
RETINANET_OC = "kfiou/rotated-retinanet-hbox-oc_r50_fpn_kfiou_1x_dota.py"
FCOS = "rotated_fcos/rotated-fcos-le90_r50_fpn_1x_dota.py"
RTMDET = "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py"
ATSS = "rotated_atss/rotated-atss-le90_r50_fpn_1x_dota.py"
DELTA_CALL = {"type": "RotatedRetinaHead", "loss_bbox_type": "kfiou"}


def ours(name, **settings):
    return {"type": "rotloss.BoxLoss", "name": name, **settings}


def labels(version, count=12):
    boxes = nearby_pairs(2 * count, seed=1)[1] * torch.tensor([1, 1, 1.5, 1.5, 1]) + torch.tensor(
        [28, 28, 0, 0, 0]
    )
    images = [RotatedBoxes(part) for part in boxes.view(2, count, 5)]
    for image in images:
        image.regularize_boxes(version)
    return [InstanceData(bboxes=image, labels=torch.zeros(count, dtype=torch.long)) for image in images]


def pyramid(head, channels):
    random = torch.Generator().manual_seed(0)
    sides = (SIZE // stride for stride, _ in head.prior_generator.strides)
    return [torch.randn(2, channels, side, side, generator=random) for side in sides]


def run_head(path, count=12, collapsed=False, **changes):
    """The box loss as the trainer sums it, and the gradient of the head's weights."""
    config = Config.fromfile(SHIPPED / path)
    small = {"in_channels": 32, "feat_channels": 32, "stacked_convs": 1, "train_cfg": config.model.train_cfg}
    torch.manual_seed(0)
    head = MODELS.build(dict(config.model.bbox_head) | small | changes).eval()
    if "fcos" in path and not collapsed:  # its ReLU gives sides of zero, which MMRotate treats otherwise
        torch.nn.init.constant_(head.conv_reg.bias, 2)
    outputs = head(pyramid(head, 32))
    parts = head.loss_by_feat(*outputs, labels(config.angle_version, count), IMAGES)["loss_bbox"]
    loss = sum(part.mean() for part in (parts if isinstance(parts, list) else [parts]))
    loss.backward()
    return loss.detach(), torch.cat([p.grad.flatten() for p in head.parameters() if p.grad is not None])


def assert_same(actual, expected):
    assert expected[0] > 0
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=1e-4 * min(1, expected[0].item()))
    assert (actual[1] - expected[1]).norm() < 1e-3 * expected[1].norm()


def table():
    """The manual's rows, as (MMRotate's config, ours)."""
    rows = re.findall(
        r"^\| `(\w+)\((.*?)\)` \| `(\w+)\((.*?)\)` \|", (ROOT / "docs/how-to/mmrotate.md").read_text(), re.M
    )
    return [(eval(f"dict(type='{a}', {b})"), eval(f"dict(type='rotloss.{c}', {d})")) for a, b, c, d in rows]


def counterpart(config):
    theirs = {key: value for key, value in config.items() if key not in ("loss_weight", "_scope_")}
    (match,) = (mine for row, mine in table() if row == theirs)
    return match | {"loss_weight": config["loss_weight"]}


def losses_in(node):
    if isinstance(node, dict):
        if node.get("type") in ("GDLoss", "GDLoss_v1", "KFLoss", "RotatedIoULoss"):
            yield node
        node = list(node.values())
    for child in node if isinstance(node, list | tuple) else ():
        yield from losses_in(child)


def model_of(path):
    try:
        return Config.fromfile(path).model
    except FileNotFoundError:  # a shipped config names a base that does not exist
        return runpy.run_path(str(path))["model"]


def test_the_manual_maps_every_shipped_setting():
    paths = [
        path for path in SHIPPED.rglob("*.py") if re.search("GDLoss|KFLoss|RotatedIoULoss", path.read_text())
    ]
    configs = [config for path in paths for config in losses_in(model_of(path))]
    pred, target = nearby_pairs(40)
    weight = torch.linspace(0, 1, 40)
    for config in configs:
        arguments = {"weight": weight, "avg_factor": 7}
        if config["type"] == "KFLoss":
            pairs, arguments = (
                (pred / 30, target / 30),
                arguments | {"pred_decode": pred, "targets_decode": target},
            )
        else:
            pairs = pred, target
        actual, expected = (MODELS.build(c)(*pairs, **arguments) for c in (counterpart(config), config))
        torch.testing.assert_close(actual, expected.mean(), rtol=1e-5, atol=0)
    assert {str(counterpart(c) | {"loss_weight": 1}) for c in configs} == {
        str(mine | {"loss_weight": 1}) for _, mine in table()
    }


@pytest.mark.parametrize(
    "path",
    [
        "gwd/rotated-retinanet-hbox-oc_r50_fpn_gwd_1x_dota.py",
        "gwd/rotated-retinanet-rbox-le90_r50_fpn_gwd_1x_dota.py",
        "kld/rotated-retinanet-rbox-le90_r50_fpn_kld-stable_1x_dota.py",
        "kld/rotated-retinanet-rbox-le90_r50_fpn_kld_1x_dota.py",
        "kfiou/rotated-retinanet-hbox-le90_r50_fpn_kfiou_1x_dota.py",
        "kfiou/rotated-retinanet-hbox-le135_r50_fpn_kfiou_1x_dota.py",
        "rotated_fcos/rotated-fcos-le90_r50_fpn_kld_1x_dota.py",
        RETINANET_OC,
        FCOS,
        RTMDET,
        ATSS,
    ],
)
def test_a_shipped_head_keeps_its_loss(path):
    original = Config.fromfile(SHIPPED / path).model.bbox_head.loss_bbox
    assert_same(run_head(path, loss_bbox=counterpart(original)), run_head(path))


@pytest.mark.parametrize("name", ["gwd", "kld"])
@pytest.mark.parametrize("path", [RETINANET, FCOS, RTMDET, ATSS])
def test_gaussian_losses_match_in_every_head(path, name):
    head = {"reg_decoded_bbox": True} if path == RETINANET else {}
    expected = run_head(path, loss_bbox={"type": "GDLoss", "loss_type": name, "loss_weight": 2.5}, **head)
    assert_same(run_head(path, loss_bbox=ours(name, loss_weight=2.5), **head), expected)


@pytest.mark.parametrize("name", rotloss.nn.FUNCTIONS)
@pytest.mark.parametrize("path", [RETINANET, FCOS, RTMDET])
def test_every_loss_trains_in_every_head(path, name):
    loss, gradient = run_head(path, loss_bbox=ours(name), **(DELTA_CALL if path == RETINANET else {}))
    assert 0 < loss < float("inf")
    assert 0 < gradient.norm() < float("inf")


@pytest.mark.parametrize("name", ["gwd", "kld", "eel"])
def test_the_collapsed_boxes_of_an_untrained_fcos(name):
    loss, gradient = run_head(FCOS, collapsed=True, loss_bbox=ours(name))
    assert loss.isfinite()
    assert gradient.isfinite().all()


@pytest.mark.parametrize("path", [RETINANET, FCOS, RTMDET])
def test_images_without_objects(path):
    loss, gradient = run_head(path, 0, loss_bbox=ours("eel"), **(DELTA_CALL if path == RETINANET else {}))
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("name", ["eel", "kfiou", "l1", "modulated_5p", "smooth_l1"])
@pytest.mark.parametrize(("reduction", "shape"), [("mean", (30,)), ("none", (30,)), ("mean", (30, 5))])
def test_deltas_give_the_centre_term_in_the_anchor_s_units(name, reduction, shape):
    coder = MODELS.build(Config.fromfile(SHIPPED / RETINANET_OC).model.bbox_head).bbox_coder
    anchor = nearby_pairs(30)[1]
    deltas, target_deltas = 0.2 * torch.randn(2, 30, 5, generator=torch.Generator().manual_seed(0))
    target = coder.decode(anchor, target_deltas).tensor
    weight = torch.arange(float(torch.Size(shape).numel())).view(shape) % 3

    def adapted(deltas):
        decoded = {"pred_decode": coder.decode(anchor, deltas).tensor, "targets_decode": target}
        return MODELS.build(ours(name))(deltas, target_deltas, weight, 9, reduction, **decoded)

    def direct(deltas):
        call = {"anchor": anchor, "weight": weight, "avg_factor": 9}
        return rotloss.nn.Loss(name, reduction=reduction)(coder.decode(anchor, deltas).tensor, target, **call)

    # Decoding rounds centres near 200 to float32, which the deltas are spared.
    torch.testing.assert_close(
        *(value_and_gradient(f, deltas) for f in (adapted, direct)), rtol=1e-4, atol=1e-4
    )


def test_a_fused_loss_in_a_config():
    fused = ours("examples.fused_loss:gaussian_loss", alpha=0.5)
    value, gradient = run_head(RTMDET, loss_bbox=fused)
    assert value > 0
    assert gradient.isfinite().all()


def test_upright_boxes_are_explained():
    with pytest.raises(ValueError, match="use_hbbox_loss=False"):
        run_head("rotated_fcos/rotated-fcos-hbox-le90_r50_fpn_1x_dota.py", loss_bbox=ours("kld"))


def test_deltas_in_place_of_boxes_are_refused():
    with pytest.raises(ValueError, match="reg_decoded_bbox=True"):
        run_head(RETINANET, loss_bbox=ours("kld"))


def test_boxes_in_place_of_deltas_are_refused():
    with pytest.raises(ValueError, match="reg_decoded_bbox=False"):
        run_head(RETINANET, loss_bbox=ours("eel"), reg_decoded_bbox=True, **DELTA_CALL)


def test_the_check_waits_for_live_rows_and_then_stops():
    loss, deltas = MODELS.build(ours("kld")), torch.tensor([[0.1, 0.1, -0.2, 0.3, 0.0]] * 40)
    assert loss(deltas, deltas, torch.zeros(40, 5)) == 0
    loss(deltas[:1].abs(), deltas[:1].abs())  # one row can pass for a box
    with pytest.raises(ValueError, match="reg_decoded_bbox"):
        loss(deltas, deltas, torch.ones(40, 5))
    pred, target = nearby_pairs(40)
    loss(pred, target)
    with torch.profiler.profile() as profile:
        loss(pred, target, torch.ones(40, 5), 3)
    assert not {"aten::item", "aten::nonzero"} & {event.name for event in profile.events()}


def test_the_call_signature():
    pred, target = nearby_pairs(6)
    weight = torch.arange(6.0)
    loss = MODELS.build({"type": "rotloss.GWDLoss", "reduction": "sum", "loss_weight": 2})
    theirs = MODELS.build({"type": "GDLoss", "loss_type": "gwd", "reduction": "sum", "loss_weight": 2})
    for call in [(), (weight,), (weight, 3, "mean"), (weight[:, None].repeat(1, 5), 3, "none")]:
        torch.testing.assert_close(loss(pred, target, *call), theirs(pred, target, *call))
    torch.testing.assert_close(loss(pred, target, normalize=False), theirs(pred, target, normalize=False))
    for other in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert other(pred, target) == loss(pred, target)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert compiled(pred, target, weight) == loss(pred, target, weight)
    assert type(mmdet.registry.MODELS.build({"type": "rotloss.GWDLoss"})) is type(loss)


def test_a_key_left_by_a_base_config_is_explained():
    with pytest.raises(TypeError, match=r"'loss_type'.*_delete_=True"):
        MODELS.build({"type": "rotloss.KLDLoss", "loss_type": "gwd"})
    with pytest.raises(ValueError, match="loss_weight"):
        MODELS.build({"type": "rotloss.KLDLoss", "loss_weight": -1})


def test_a_config_needs_no_import():
    code = (
        "from tests.rotloss.integrations.frameworks import prepare_mmrotate; prepare_mmrotate();"
        "from mmrotate.registry import MODELS; print(MODELS.build({'type': 'rotloss.EELLoss'}))"
    )
    assert "tsize=50" in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)


def narrow(settings):
    """Give a detector an eighth of its channels and few proposals, so that it runs quickly."""
    if isinstance(settings, dict):
        if settings.get("depth") == 50:
            settings.update(stem_channels=8, base_channels=8)
        for key, value in settings.items():
            if key in ("in_channels", "out_channels", "feat_channels", "fc_out_channels"):
                settings[key] = [x // 8 for x in value] if isinstance(value, list) else value // 8
            elif key in ("num", "nms_pre", "max_per_img"):
                settings[key] = 64
        settings = list(settings.values())
    for part in settings if isinstance(settings, list) else ():
        narrow(part)


def run_detector(config, box_type="rbox"):
    """One step of the whole detector and a prediction, from images. Returns it with its box losses."""
    torch.manual_seed(0)
    if "ResNet" in config.model.backbone.type:
        narrow(config.model)
    config.model.test_cfg.get("rcnn", config.model.test_cfg).score_thr = 0
    detector = MODELS.build(config.model)
    images = torch.randn(2, 3, SIZE, SIZE) / 100
    samples = [DetDataSample(metainfo=IMAGES[0], gt_instances=gt) for gt in labels(config.angle_version)]
    for sample in samples:
        sample.gt_instances.bboxes = sample.gt_instances.bboxes.convert_to(box_type)
    losses = detector.loss(images, samples)
    detector.parse_losses(losses)[0].backward()
    assert all(p.grad.isfinite().all() for p in detector.parameters() if p.grad is not None)
    with torch.no_grad():
        found = detector.eval().predict(images[:1], samples[:1])[0].pred_instances
    assert len(found)
    assert found.bboxes.isfinite().all()
    box_losses = [
        detector.parse_losses({key: parts})[0] for key, parts in losses.items() if "loss_bbox" in key
    ]
    assert all(0 < loss < float("inf") for loss in box_losses)
    return detector, box_losses


def our_losses(detector):
    return [module.loss for module in detector.modules() if isinstance(module, BoxLoss)]


@pytest.mark.parametrize(("detector", "stages"), [("retinanet", 1), ("r3det", 2)])
@pytest.mark.parametrize(
    ("data", "lam", "epochs", "classes"), [("dota", 1 / 1000, 12, 15), ("hrsc", 1 / 2000, 72, 1)]
)
def test_the_paper_s_configs(detector, stages, data, lam, epochs, classes):
    config = Config.fromfile(ROOT / f"configs/eel_{detector}_{data}.py")
    assert config.train_dataloader.dataset.type == f"{data.upper()}Dataset"
    assert (config.train_cfg.max_epochs, config.train_dataloader.batch_size) == (epochs, 2)
    assert re.findall(r"num_classes=(\d+)", config.pretty_text) == [str(classes)] * stages
    model, losses = run_detector(config)
    assert [(loss.name, loss.k, loss.lam) for loss in our_losses(model)] == [("eel", 10, lam)] * stages
    assert len(losses) == stages
    if detector == "r3det":  # this layer reaches the loss only through the feature alignment
        assert model.bbox_head_refine[0].feat_refine_module.conv_1_1.weight.grad.any()


def test_rsdet_s_two_stage_config():
    config = Config.fromfile(ROOT / "configs/modulated_5p_faster_rcnn_dota.py")
    detector, _ = run_detector(config)
    assert [loss.name for loss in our_losses(detector)] == ["modulated_5p"]

    # Its head gives the paper's loss, with the proposal as the anchor.
    head, (anchor, target) = detector.roi_head.bbox_head, nearby_pairs(20)
    proposals = HorizontalBoxes(anchor[:, :4], in_mode="cxcywh")
    rois, deltas = pad(proposals.tensor, (1, 0)), 0.2 * torch.randn(20, 5)
    wanted = head.bbox_coder.encode(proposals, RotatedBoxes(target))
    actual = head.loss(None, deltas, rois, torch.zeros(20).long(), None, wanted, torch.ones(20, 5))
    pred = head.bbox_coder.decode(proposals, deltas).tensor
    expected = rotloss.modulated_5p_loss(pred, target, anchor=anchor)
    torch.testing.assert_close(actual["loss_bbox"], expected)


def test_rsdet_s_eight_parameter_config():
    config = Config.fromfile(ROOT / "configs/modulated_8p_faster_rcnn_dota.py")
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        steps = [step.type for step in loader.dataset.pipeline]
        assert "ConvertBoxType" not in steps
        assert {"mmdet.LoadAnnotations", "mmdet.Resize", "mmdet.PackDetInputs"} <= set(steps)
    assert config.val_evaluator.predict_box_type == config.test_evaluator.predict_box_type == "qbox"
    detector, _ = run_detector(config, "qbox")
    assert [loss.name for loss in our_losses(detector)] == ["modulated_8p"]
    assert detector.roi_head.bbox_head.fc_reg.weight.grad.any(1).tolist() == [True] * 8


@pytest.mark.parametrize(
    ("path", "layer"),
    [
        ("oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py", "roi_head.bbox_head.shared_fcs.0"),
        ("roi_trans/roi-trans-le90_r50_fpn_1x_dota.py", "roi_head.bbox_head.1.shared_fcs.0"),
        ("s2anet/s2anet-le135_r50_fpn_1x_dota.py", "bbox_head_refine.0.feat_refine_module.deform_conv"),
    ],
)
def test_detectors_on_the_served_operators(path, layer):
    """The layer's gradient is zero unless the operator gives it features."""
    detector, _ = run_detector(Config.fromfile(SHIPPED / path))
    assert detector.get_submodule(layer).weight.grad.any()


def test_the_example():
    example = ROOT / "examples/mmrotate_rtmdet_kld.py"
    assert example.read_text() in (ROOT / "docs/how-to/mmrotate.md").read_text()
    (loss,) = our_losses(run_detector(Config.fromfile(example))[0])
    assert (loss.name, loss.sqrt) == ("kld", False)


@pytest.mark.parametrize("name", [x for x in modules_with_examples(integrations=True) if "mmrotate" in x])
def test_the_examples_in_the_docstrings_run(name):
    run_examples(name)
