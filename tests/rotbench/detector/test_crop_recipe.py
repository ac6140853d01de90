"""The small recipe follows the labels, and its crops keep labels and pixels together."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
import torch
from PIL import Image, ImageDraw

pytest.importorskip("torchvision")

from rotbench.detector.crop_recipe import CROPS_PER_RUN, PIXELS_PER_RUN, crop_recipe
from rotbench.detector.data.crops import Cropped
from rotbench.detector.data.dataset import Dataset, Labelled
from rotbench.detector.data.images import ImageFile
from rotbench.detector.data.samples import Objects
from rotbench.detector.training.muon import Muon
from rotref.corners import box_corners


def labelled(boxes, side, path=None):
    quads = box_corners(np.array(boxes, float)).reshape(-1, 4, 2)
    objects = Objects(quads, np.zeros(len(quads), int), np.zeros(len(quads), bool))
    return Labelled(ImageFile(path, side, side, "", ""), objects)


def ships(images, zoom=1, longest=100):
    rng = np.random.default_rng(0)
    lengths = np.exp(rng.uniform(np.log(12), np.log(longest), (images, 3)))
    train = [
        labelled([[*rng.uniform(0, 400 * zoom, 2), w, w / 3, rng.uniform(0, 3)] for w in each], 400 * zoom)
        for each in lengths * zoom
    ]
    return Dataset(["ship"], train, [], [], [])


def test_enlarged_images_are_scaled_back_to_the_same_recipe():
    usual, large = crop_recipe(ships(300), 1), crop_recipe(ships(300, zoom=5), 1)
    assert large.tile == 5 * usual.tile
    assert replace(large, tile=usual.tile, overlap=usual.overlap) == usual
    assert usual.epochs * 304 == pytest.approx(min(PIXELS_PER_RUN / usual.crop**2, CROPS_PER_RUN), rel=0.02)


@pytest.mark.parametrize("longest", [14, 100, 400])
def test_the_anchors_span_the_objects(longest):
    data = ships(100, longest=longest)
    recipe = crop_recipe(data, 1)
    bounds = np.concatenate([np.ptp(objects.quads, axis=1) for _, objects in data.train])
    sizes = np.sqrt(bounds.prod(1)) * recipe.size / recipe.tile
    steps = np.abs(np.log(sizes[:, None] / np.ravel(recipe.anchor_sizes))).min(1)
    assert steps.max() < np.log(1.5)


def test_neither_small_objects_are_shrunk_away_nor_long_ones_cut_up():
    def recipe(*boxes):
        return crop_recipe(Dataset(["ship"], [labelled(boxes, 3000)], [], [], []), 1)

    mixed = recipe(*[[500, 500, 300, 150, 0]] * 6, *[[900, 900, 24, 12, 0]] * 4)
    assert 12 * mixed.size / mixed.tile > 6
    wires = recipe([500, 500, 400, 1.5, 0])
    assert wires.overlap >= 400
    assert recipe([500, 500, 1e6, 1e6, 0]).tile == 3000


def test_only_a_small_set_is_flipped_and_what_is_given_holds():
    assert crop_recipe(ships(30), 1).augment
    assert not crop_recipe(ships(600), 1).augment
    given = {"tile": 200, "size": 400, "epochs": 3, "augment": True}
    recipe = crop_recipe(ships(30), 1, **given)
    assert recipe.settings.items() >= given.items()
    assert recipe.anchor_sizes[-1][-1] > 1.5 * crop_recipe(ships(30), 1).anchor_sizes[-1][-1]


@pytest.mark.parametrize("augment", [False, True])
def test_labels_follow_the_pixels_of_a_crop_and_empty_tiles_are_used(tmp_path, augment):
    ship = labelled([[90, 110, 90, 30, 0.4]], 600, tmp_path / "sea.png")
    y, x = np.mgrid[:600, :600] + 0.5
    inside = shapely.contains_xy(shapely.Polygon(ship.objects.quads[0]), x, y)
    image = Image.fromarray(inside[..., None] * np.uint8([255, 0, 0]))
    ImageDraw.Draw(image).ellipse((320, 320, 580, 580), "lime")  # land, in a tile with no ship
    image.save(ship.image.path)
    data = Dataset(["ship"], [ship], [], [], [])
    source = Cropped(data, crop_recipe(data, 1, tile=300, overlap=0, size=150, augment=augment), tmp_path)
    samples = [source.training_sample(0, np.random.default_rng(seed)) for seed in range(60)]
    whole = [
        s
        for s in samples
        if len(s.objects.quads) and s.objects.quads.min() > 0 and s.objects.quads.max() < 96
    ]
    assert len(whole) > 20
    for pixels, objects in whole:
        red = np.argwhere(pixels[..., 0] > 127)[:, ::-1] + 0.5
        assert red.mean(0) == pytest.approx(objects.quads[0].mean(0), abs=0.3)
        assert 3 * np.cov(red.T) == pytest.approx(np.cov(objects.quads[0].T, bias=True), rel=0.1, abs=15)
    assert sum(sample.pixels[..., 1].any() for sample in samples) > 3


def test_muon_moves_a_filter_as_far_along_a_weak_direction_as_along_a_strong_one():
    weight, bias = torch.nn.Parameter(torch.zeros(2, 1, 3, 3)), torch.nn.Parameter(torch.zeros(1))
    optimiser = Muon([weight, bias], lr=0.1)
    (weight[0, 0, 0, 1] + weight[1, 0, 2, 0] / 20 + bias).backward()
    optimiser.step()
    assert weight.count_nonzero() == 2
    assert [weight[0, 0, 0, 1].item(), weight[1, 0, 2, 0].item()] == pytest.approx([-0.06] * 2, rel=0.35)
    assert bias.item() == pytest.approx(-0.1)


def test_balancing_aims_more_crops_at_a_rare_class_without_making_the_run_longer(tmp_path):
    data = ships(300)
    data.train[0].objects.classes[:] = 1
    data = replace(data, classes=["ship", "buoy"])
    balanced, unbalanced = (
        Cropped(data, crop_recipe(data, 1, balance=balance), tmp_path) for balance in (True, False)
    )
    assert (len(balanced), balanced.recipe.epochs) == (len(unbalanced), unbalanced.recipe.epochs)
    rng = np.random.default_rng(0)
    share = np.mean([balanced._target(0, rng)[0].image == 0 for _ in range(2000)])
    assert share == pytest.approx(3**0.5 / (3**0.5 + 897**0.5), rel=0.25)
