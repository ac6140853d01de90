"""`accelerate` gives the results of Ultralytics' own assigner and NMS."""

import pickle
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from tests.rotloss.integrations.test_ultralytics import (  # noqa: F401
    MODELS,
    ONE_BRANCH,
    SIZE,
    data,
    first_step,
    options,
)
from tests.rotloss.integrations.waits import Waits

# isort: split
from ultralytics import YOLO
from ultralytics.utils import nms, tal

from rotloss.integrations.ultralytics import accelerate, assigner, use_loss
from rotloss.integrations.ultralytics import nms as our_nms

SIDE, CLASSES = 256, 4


def random(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.rand(shape, generator=generator)


def stock_assigner(topk=10, topk2=None):
    return tal.RotatedTaskAlignedAssigner(topk, CLASSES, alpha=0.5, topk2=topk2)


def crowd(whole_numbers=False, dtype=torch.float32):
    """Three images, one of them empty. Upright labels in whole numbers have anchors on their edges."""
    rand, strides = random(0), torch.tensor([8, 16, 32])
    points, stride = tal.make_anchors(SIDE / strides[:, None].expand(3, 2), strides)
    points = points * stride
    objects = torch.cat([30 + 200 * rand(3, 60, 2), 3 + 60 * rand(3, 60, 2), 3 * rand(3, 60, 1)], 2)
    if whole_numbers:
        objects = torch.cat([(objects[..., :4] / 4).ceil() * 4, objects[..., 4:].floor() * torch.pi / 4], 2)
        objects[:, 1] = objects[:, 0]  # labelled twice
    present = (torch.arange(60) < torch.tensor([[60], [0], [25]]))[..., None].float()
    noise = rand(3, len(points), 5)
    boxes = torch.cat([points + 8 * noise[..., :2], 15 + 40 * noise[..., 2:4], 3 * noise[..., 4:]], 2)
    scores, labels = (0.01 + rand(3, len(points), CLASSES)).to(dtype), (CLASSES * rand(3, 60, 1)).floor()
    return scores, boxes, points, labels * present, objects * present, present


@pytest.mark.parametrize("top", [(10, None), (7, 1)])
@pytest.mark.parametrize(("whole_numbers", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_assignments_are_the_stock_ones(top, whole_numbers, dtype):
    stock, scene = stock_assigner(*top), crowd(whole_numbers, dtype)
    with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
        got, expected = assigner.assign(stock, *scene), stock(*scene)
    assert expected[3].sum() > 60
    assert_close(got, expected, rtol=1e-6, atol=1e-9)


def test_a_batch_without_objects():
    stock, scene = stock_assigner(), crowd()
    for objects in ([x[:, :0] for x in scene[3:]], [x * 0 for x in scene[3:]]):
        assert_close(assigner.assign(stock, *scene[:3], *objects), stock(*scene[:3], *objects))


@pytest.mark.parametrize("label", [CLASSES, -CLASSES - 1])
def test_a_class_out_of_range_raises(label):
    stock, scene = stock_assigner(), crowd()
    scene[3][0, 5] = label
    for assign in (stock, partial(assigner.assign, stock)):
        with pytest.raises(IndexError, match="out of bounds"):
            assign(*scene)


def test_a_negative_class_is_read_as_the_stock_assigner_reads_it():
    stock, scene = stock_assigner(), crowd()
    scene[3][0, :20] = -1
    assert_close(assigner.assign(stock, *scene), stock(*scene), rtol=1e-6, atol=1e-9)


def test_a_prediction_of_nan_is_not_hidden():
    scores, boxes, *rest = crowd()
    boxes[0, 500:520] = torch.nan
    assert assigner.assign(stock_assigner(), scores, boxes, *rest)[2].isnan().any()


def raw_detections(dtype=torch.float32):
    rand = random(1)
    objects = torch.cat([500 * rand(3, 2, 40), 8 + 50 * rand(3, 2, 40), 3 * rand(3, 1, 40)], 1)
    boxes = objects.repeat(1, 1, 10) + rand(3, 5, 400) * torch.tensor([[8], [8], [6], [6], [0.4]])
    scores = rand(3, CLASSES, 400) ** 4 * torch.tensor([1, 0, 1])[:, None, None]
    return torch.cat([boxes[:, :4], scores, boxes[:, 4:]], 1).to(dtype)


def postprocessors(**settings):
    """The stock one and ours."""
    settings = {
        "conf_thres": 0.05,
        "iou_thres": 0.7,
        "nc": CLASSES,
        "rotated": True,
        "max_time_img": 60,
    } | settings
    runner = SimpleNamespace(device="cpu", postprocess=lambda raw: nms.non_max_suppression(raw, **settings))
    stock = runner.postprocess
    our_nms.accelerate_nms(runner)
    return stock, runner.postprocess


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"multi_label": True}, torch.float32),
        ({"multi_label": True, "agnostic": True, "iou_thres": 0.2}, torch.float32),
        ({"classes": [1, 3], "max_det": 20}, torch.float32),
        ({"max_nms": 100}, torch.float32),
        ({"conf_thres": 1}, torch.float32),
        ({"classes": [9]}, torch.float32),
        ({"multi_label": True}, torch.float16),
    ],
)
def test_kept_detections_are_the_stock_ones(settings, dtype):
    stock, ours = postprocessors(**settings)
    assert_close(ours([raw_detections(dtype), None]), stock(raw_detections(dtype)), rtol=0, atol=0)
    assert ours is not stock


def test_the_anchors_of_kept_detections():
    got, expected = (run(raw_detections())[1] for run in postprocessors(return_idxs=True))
    assert [x.flatten().tolist() for x in got] == [x.flatten().tolist() for x in expected]


def waits(work, monkeypatch):
    """Through the GPU's launcher, whose kernels are listed and not run: it then finds no pairs."""
    calls = pytest.importorskip("rotloss.gpu.calls")
    with monkeypatch.context() as patched, calls.recording(), Waits() as counter:
        tolist = torch.Tensor.tolist
        patched.setattr("rotloss.backends.choose", lambda *_: "triton")
        patched.setattr("rotloss.tensors.is_traced", lambda: False)  # an operator would hide its waits
        patched.setattr(torch.Tensor, "tolist", lambda x: (x.sum().item(), tolist(x))[1])
        work()
    return counter.count


def test_it_waits_for_a_gpu_no_more_often(monkeypatch):
    stock, scene = stock_assigner(7, 1), crowd()
    assert waits(lambda: assigner.assign(stock, *scene), monkeypatch) == 1
    assert waits(lambda: stock(*scene), monkeypatch) >= 1
    for multi_label in (False, True):
        runs, raw = postprocessors(multi_label=multi_label), raw_detections()[:1]
        theirs, ours = (waits(lambda run=run, raw=raw: run(raw), monkeypatch) for run in runs)
        assert 0 < ours <= theirs


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


@pytest.mark.parametrize(("name", "branches"), MODELS)
def test_training_is_unchanged(name, branches, options, monkeypatch):  # noqa: F811
    calls = counted(monkeypatch, assigner, "points_in_rectangles")
    models = [use_loss(YOLO(name), "kld") if branches == 2 else YOLO(name) for _ in range(2)]
    expected = first_step(models[0], options)
    assert not calls
    # DDP's workers get the callbacks so.
    models[1].callbacks = pickle.loads(pickle.dumps(accelerate(models[1]).callbacks))
    assert_close(first_step(models[1], options), expected, rtol=1e-5, atol=1e-6)
    assert len(calls) == 4 * branches  # the model and its average: a check and a batch each


def test_validation_and_prediction_are_unchanged(data, tmp_path, monkeypatch):  # noqa: F811
    calls, stock = counted(monkeypatch, our_nms, "suppressed"), YOLO(ONE_BRANCH)
    ours, image = accelerate(deepcopy(stock)), random(0)(1, 3, SIZE, SIZE)

    def run(model):
        found = model.predict(image, conf=1e-5)[0].obb.data
        return found, model.val(data=data, imgsz=SIZE, conf=1e-5, plots=False, project=tmp_path).results_dict

    got, served = run(ours), len(calls)
    assert_close(got, run(stock), rtol=0, atol=0)
    assert 0 < len(got[0]) < 189
    assert served == len(calls) == 2 * 3  # twice for the check; the other model is left alone


def test_another_assigner_is_left_in_place(monkeypatch):
    monkeypatch.setattr(
        tal.RotatedTaskAlignedAssigner,
        "select_candidates_in_gts",
        lambda _, points, boxes, mask: mask.expand(-1, -1, len(points)).bool(),
    )
    stock = stock_assigner()
    with pytest.warns(RuntimeWarning, match="leaves the label assignment of Ultralytics"):
        assigner.accelerate_assigner(stock, torch.device("cpu"))
    assert "forward" not in vars(stock)


def test_another_nms_is_left_in_place(monkeypatch):
    monkeypatch.setattr(
        nms.TorchNMS, "fast_nms", lambda boxes, scores, *_, **__: scores.argsort(descending=True)
    )
    with pytest.warns(RuntimeWarning, match="leaves the NMS of Ultralytics"):
        stock, ours = postprocessors()
    assert ours is stock
