"""Regions that the labels say to ignore, as distinct from difficult objects."""

import json

import pytest

from rotbench.annotations import profile, read_boxes
from tests.rotbench.annotations.test_annotations import QUADS, lines, write


def coco(*annotations):
    images, categories = [{"id": 1, "file_name": "a.png"}], [{"id": 1, "name": "ship"}]
    annotations = [{"image_id": 1, "category_id": 1} | each for each in annotations]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


SHIP = {"segmentation": [QUADS[0]]}
CROWD = {"iscrowd": 1, "segmentation": {"counts": [0, 9], "size": [3, 3]}, "bbox": [100, 10, 40, 20]}


@pytest.mark.parametrize(
    "name", ["DontCare", "don't care", "dont_care", "###", "__ignore__", "ignored-regions"]
)
def test_a_class_may_mark_ignored_regions(tmp_path, name):
    text = "".join(lines(QUADS[:1], after=f" {end}") for end in ("ship 0", "ship 1", f"{name} 0"))
    found = read_boxes(write(tmp_path, {"a.txt": text}), "dota")
    assert found.difficult.tolist() == [False, True, True]
    assert found.ignored.tolist() == [False, False, True]
    assert (profile(found).difficult, profile(found).ignored) == (1, 1)
    assert read_boxes(tmp_path, "dota", rules=1).difficult.tolist() == [False, True, False]


def test_coco_crowds_are_ignored_and_a_mask_gives_its_bbox(tmp_path):
    flags = ({}, {"difficult": 1}, {"iscrowd": 1}, {"ignore": True})
    write(tmp_path, {"a.json": coco(*(SHIP | flag for flag in flags), CROWD)})
    found = read_boxes(tmp_path)
    assert found.difficult.tolist() == [False, True, True, True, True]
    assert found.ignored.tolist() == [False, False, True, True, True]
    assert found.boxes[-1].tolist() == [120, 20, 40, 20, 0]

    earlier = read_boxes(tmp_path, rules=1)
    assert earlier.difficult.tolist() == [False, True, True, True]
    assert not earlier.ignored.any()
