"""The detector's parts. test_detector_train.py runs the command."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

pytest.importorskip("torchvision")

from torchvision import models
from torchvision.ops import box_convert, box_iou

import rotloss
from rotbench.detector.data.batches import Batches, TrainingBatch
from rotbench.detector.data.samples import flipped, rotated
from rotbench.detector.data.scenes import Scenes
from rotbench.detector.data.tiled import balanced
from rotbench.detector.data.tiles import origins
from rotbench.detector.model.coding import as_boxes, as_quads
from rotbench.detector.model.inference import detect
from rotbench.detector.model.network import RSDet, Stage
from rotbench.detector.model.weights import load_weights
from rotbench.detector.recipe import PAPER, SYNTHETIC, choose_recipe
from rotbench.detector.training.assignment import BACKGROUND, IGNORED, assign
from rotbench.detector.training.distributed import Distributed
from rotbench.detector.training.loop import Run, RunSetup
from rotbench.detector.training.loss_state import LossState
from rotbench.detector.training.objective import stage_sums
from rotbench.errors import InputError
from rotbench.losses.under_test import resolve
from rotbench.losses.weighted import Weighted


def test_the_papers_schedule_and_tiles():
    recipe = choose_recipe(real_data=True, processes=1)
    assert recipe == PAPER
    rates = [recipe.lr_at(epoch / 30) for epoch in (0, 7.5, 17.9, 18, 23.9, 24)]
    assert rates == pytest.approx([5e-5, 5e-4, 5e-4, 5e-5, 5e-5, 5e-6])
    assert origins(1200, 500, recipe) == [(0, 0), (450, 0), (600, 0)]
    assert origins(600, 1050, recipe) == [(0, 0), (0, 450)]
    four = choose_recipe(real_data=True, processes=4)
    assert (four.batch_size, four.lr) == (4, 2e-3)


def test_scenes_are_seeded_and_hold_every_kind_without_overlap():
    scenes, again = Scenes(400), Scenes(400, augment=False)
    assert np.array_equal(scenes.held_out_pixels(3), again.held_out_pixels(3))
    assert not np.array_equal(scenes.held_out_pixels(3), again.training_sample(3, None).pixels)
    kinds = {name: [] for name in scenes.classes}
    for index in range(len(scenes.held_out)):
        quads, classes, _ = scenes.held_out_objects(index)
        boxes = as_boxes(torch.from_numpy(quads).flatten(1))
        assert rotloss.pairwise_skew_iou(boxes, boxes).triu(1).max() == 0
        for (_, _, w, h, angle), number in zip(boxes.tolist(), classes, strict=True):
            kinds[scenes.classes[number]].append((max(w / h, h / w), abs(math.sin(2 * angle))))
    assert min(aspect for aspect, _ in kinds["long"]) >= 4
    assert max(aspect for aspect, _ in kinds["square"]) <= 1.05
    assert max(off_axis for _, off_axis in kinds["boundary"]) <= math.sin(math.radians(6))
    assert len(kinds["dense"]) > len(kinds["square"])


@pytest.mark.parametrize("degrees", [-75, 0, 30, 90])
def test_labels_follow_the_pixels_through_augmentation(degrees):
    def mask(quads):
        image = Image.new("RGB", (8 * 96, 8 * 96))
        for quad in quads:
            ImageDraw.Draw(image).polygon((8 * quad).ravel().tolist(), "white")
        return np.asarray(image.reduce(8))

    scene = Scenes(8, augment=False).training_sample(0, None)
    quads = np.array([[[30, 35], [70, 45], [68, 53], [28, 43]]], float)
    objects = scene.objects.where(np.arange(len(scene.objects.classes)) == 0).moved(quads)
    for seed in range(4):
        sample = flipped(rotated(scene._make([mask(quads), objects]), degrees), np.random.default_rng(seed))
        assert np.abs(sample.pixels.astype(int) - mask(sample.objects.quads)).max() < 100


def test_balancing_repeats_the_tiles_of_rare_classes():
    counts = np.array([[15_000, 0, 0], [0, 500, 0], [10, 1500, 0]])
    epoch = balanced(counts)
    assert counts[epoch].sum(axis=0).tolist() == [15_050, 10_000, 0]
    assert epoch.count(0) == 1
    assert sorted(balanced(np.array([[6, 0], [0, 2]]))) == [0, 1, 1, 1]


def test_processes_share_a_batch_and_an_epoch_covers_every_sample():
    scenes, recipe = Scenes(10, augment=False), replace(SYNTHETIC, batch_size=5)
    whole = Batches(scenes, recipe, seed=1)
    assert torch.equal(Batches(scenes, recipe, 1, rank=1, processes=2)[3].pixels, whole[3].pixels[1::2])
    assert len(torch.cat([whole[2].pixels, whole[3].pixels]).unique(dim=0)) == 10
    assert not torch.equal(whole[0].pixels, whole[2].pixels)


@pytest.mark.parametrize(
    ("convention", "low", "high"), [("oc", -90, 0), ("le90", -90, 90), ("le135", -45, 135)]
)
def test_targets_and_anchors_are_written_in_the_convention(convention, low, high):
    recipe = replace(SYNTHETIC, convention=convention)
    targets, model = Batches(Scenes(16), recipe, 0)[0].boxes, RSDet(recipe, 4, 5)
    start, anchors = model.anchors(96)
    degrees = torch.cat([targets, start])[:, 4].rad2deg()
    assert low <= degrees.min() < low + 10
    assert high - 10 < degrees.max() < high
    assert rotloss.skew_iou(start, anchors).min() > 0.9999


def test_assignment_follows_retinanets_rule():
    batch, model = Batches(Scenes(16), SYNTHETIC, 0)[0], RSDet(SYNTHETIC, 4, 5)
    match = assign(model(batch.pixels)[0], batch, refining=False)
    corners = batch.quads.view(-1, 4, 2)
    iou = box_iou(
        torch.cat([corners.amin(1), corners.amax(1)], 1),
        box_convert(model.anchors(96)[1][:, :4], "cxcywh", "xyxy"),
    )
    for own, objects in zip(match, torch.arange(len(iou)).split(batch.counts), strict=True):
        best, index = iou[objects].max(0)
        expected = torch.where(best >= 0.5, objects[index], torch.where(best < 0.4, BACKGROUND, IGNORED))
        for number in objects:
            expected[iou[number].argmax()] = number
        assert torch.equal(own, expected)


@pytest.mark.parametrize("written", [lambda boxes: boxes, as_quads])
def test_refinement_matches_by_rotated_iou_at_the_papers_thresholds(written):
    label = torch.tensor([[50.0, 50, 40, 10, 0.7]])
    start = label.repeat(5, 1)
    start[:, 2] *= torch.tensor([1, 0.61, 0.59, 0.49, 1])
    start[4, 4] = -0.7  # the same upright bounds
    batch = TrainingBatch(None, as_quads(label), label, torch.tensor([0]), [1])
    match = assign(Stage(None, None, written(start)[None], None), batch, refining=True)
    assert match.tolist() == [[0, 0, IGNORED, BACKGROUND, BACKGROUND]]


@pytest.mark.parametrize("refining", [False, True])
def test_an_ignored_region_is_neither_object_nor_background(refining):
    label, crowd, tiny = torch.tensor([[[20.0, 20, 16, 16, 0]], [[40, 40, 80, 80, 0]], [[300, 20, 4, 4, 0]]])
    expected = {
        (20, 20, 16, 16): 0,  # on an object, which counts even inside a region
        (60, 60, 8, 8): IGNORED,  # inside the crowd
        (40, 40, 110, 110): IGNORED,  # around the crowd
        (300, 20, 16, 16): IGNORED,  # the best anchor of a tiny region
        (84, 40, 16, 16): BACKGROUND,  # mostly outside the crowd
        (200, 200, 16, 16): BACKGROUND,
    }
    anchors = torch.tensor([[*box, 0.0] for box in expected]).expand(2, -1, -1)
    regions = [as_quads(torch.cat([crowd, tiny])), torch.zeros(0, 8)]
    batch = TrainingBatch(None, as_quads(label), label, torch.tensor([0]), [1, 0], regions)
    match = assign(Stage(None, None, anchors, anchors), batch, refining)
    assert match.tolist() == [list(expected.values()), [BACKGROUND] * 6]


@pytest.mark.parametrize(("loss", "head"), [("eel", 5), ("modulated_8p", 8)])
@pytest.mark.parametrize("empty", [False, True])
def test_every_parameter_gets_a_gradient_even_with_no_object(loss, head, empty):
    batch = Batches(Scenes(2), replace(SYNTHETIC, batch_size=2), 0)[0]
    if empty:
        batch = TrainingBatch(batch.pixels, batch.quads[:0], batch.boxes[:0], batch.classes[:0], [0, 0])
    model = RSDet(replace(SYNTHETIC, refine=True), 4, head)
    stages = enumerate(model(batch.pixels))
    sums = [stage_sums(stage, batch, resolve(loss), assign(stage, batch, i > 0)) for i, stage in stages]
    assert [bool(box > 0) for _, box, _ in sums] == [not empty] * 2
    sum(sums)[:2].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_tiles_are_merged_in_the_images_own_pixels():
    class FindsTheWhiteSquare:
        device = torch.device("cpu")

        def __call__(self, pixels):
            white = (pixels[0, :, :, 0] > 127).nonzero().flip(1) + 0.5
            box = torch.tensor([*white.mean(0), 40, 40, 0]).view(1, 1, 5)
            return [Stage(torch.full((1, 1, 1), 5.0 if len(white) else -9.0), 0 * box, box, box)]

    pixels = np.zeros((1050, 1500, 3), np.uint8)
    pixels[480:510, 960:990] = 255  # in four tiles
    found = detect(FindsTheWhiteSquare(), pixels, PAPER)
    assert found.quads.tolist() == [pytest.approx([960, 480, 990, 480, 990, 510, 960, 510], abs=0.01)]


def test_nothing_is_found_in_the_black_that_fills_a_tile():
    class FindsTwo:
        device = torch.device("cpu")

        def __call__(self, pixels):
            boxes = torch.tensor([[[100.0, 390, 40, 40, 0], [200, 410, 40, 40, 0]]])
            return [Stage(torch.ones(1, 2, 1), 0 * boxes, boxes, boxes)]

    (quad,) = detect(FindsTwo(), np.zeros((300, 600, 3), np.uint8), PAPER).quads
    assert quad.reshape(4, 2).mean(0).tolist() == [75, 292.5]


def test_a_resnet_starts_from_a_weights_file_and_has_the_papers_anchors(tmp_path):
    state = models.resnet50().state_dict()
    state["bn1.running_mean"] += 3
    torch.save(state, tmp_path / "weights.pt")
    weights = load_weights("resnet50", str(tmp_path / "weights.pt"))
    setup = RunSetup(PAPER, Scenes(1), weights, Distributed(torch.device("cpu")), 0, 0)
    model = Run(
        setup,
        Weighted(resolve("eel")),
        LossState(None, setup.distributed.device),
        0,
        tmp_path / "checkpoint.pt",
    ).model
    body = model.backbone.body
    assert torch.equal(body.layer4[2].conv3.weight, state["layer4.2.conv3.weight"])
    assert (body.bn1.running_mean == 3).all()
    assert not body.conv1.weight.requires_grad
    _, anchors = model.anchors(800)
    assert len(anchors) == 21 * (100**2 + 50**2 + 25**2 + 13**2 + 7**2)
    assert anchors[-1, :2].tolist() == [6 * 128, 6 * 128]
    with pytest.raises(InputError, match="not the state dict of torchvision's resnet101"):
        load_weights("resnet101", str(tmp_path / "weights.pt"))


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", offline)
    with pytest.raises(InputError, match=r"no network.*--weights FILE"):
        load_weights("resnet50", "imagenet")
