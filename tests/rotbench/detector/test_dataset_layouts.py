"""Data sets as their tools and authors lay them out."""

import json

import pytest
from PIL import Image

from rotbench.detector.data.dataset import read_dataset
from tests.rotbench.annotations.test_annotations import DOTA, QUADS, write


def coco(name):
    box = {"image_id": 1, "category_id": 1, "segmentation": QUADS[:1]}
    return json.dumps({"images": [{"id": 1, "file_name": name}], "annotations": [box]})


@pytest.mark.parametrize(
    ("labels", "images", "data", "val"),
    [
        (
            {"annotations/instances_Train.json": coco("1.png"), "annotations/Validation.json": coco("1.png")},
            ("images/Train/1.png", "images/Validation/1.png"),
            ".",
            None,
        ),
        (
            {"trainlabelr/1.txt": DOTA, "vallabelr/1.txt": DOTA},
            ("trainimgr/1.png", "valimgr/1.png", "trainimg/1.png"),
            "trainlabelr",
            "vallabelr",
        ),
        (
            {"a/labelXml/1.txt": DOTA, "b/labelXml/1.txt": DOTA},
            ("a/images/1.png", "b/images/1.png"),
            "a/labelXml",
            "b/labelXml",
        ),
    ],
    ids=["cvat", "dronevehicle", "fair1m"],
)
def test_each_split_finds_its_own_images(tmp_path, labels, images, data, val):
    write(tmp_path, labels | dict.fromkeys(images, ""))
    for name in images:
        Image.new("L", (200, 200)).save(tmp_path / name)
    found = read_dataset(tmp_path / data, val and tmp_path / val, None, 1, lambda *_: None)
    assert [each.image.path for each in found.train + found.held_out] == [tmp_path / n for n in images[:2]]
