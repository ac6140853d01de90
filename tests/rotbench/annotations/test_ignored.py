"""Regions that the labels say to ignore, as distinct from difficult objects."""

import json

import numpy as np
import pytest

from rotbench.annotations import profile, read_boxes
from rotbench.annotations.reader import read_path
from rotbench.annotations.records import NO_ROTATED_BOX, RULES, ReadSettings
from rotbench.errors import InputError
from tests.rotbench.annotations.test_annotations import BOXES, FRACTIONS, QUADS, SIZE, lines, write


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
    assert profile(found).unreadable == (1 if name == "###" else 0)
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


def scored_labels(path, rules=RULES):
    """Read as `score` and `train` do."""
    return read_path(path, ReadSettings(rules=rules))


def voc(*objects):
    return (
        f"<annotation>{''.join(f'<object><name>ship</name>{each}</object>' for each in objects)}</annotation>"
    )


ROTATED = "<robndbox><cx>30</cx><cy>25</cy><w>40</w><h>10</h><angle>0.5</angle></robndbox>"
UPRIGHT = "<bndbox><xmin>100</xmin><ymin>10</ymin><xmax>140</xmax><ymax>30</ymax></bndbox>"
CVAT = (
    '<annotations><image name="a"><box label="ship" xtl="1" ytl="1" xbr="9" ybr="5"/>'
    '<mask label="ship" left="100" top="10" width="40" height="20"/></image></annotations>'
)


def labelme(kind, points):
    shapes = [("rectangle", [[1, 1], [9, 5]]), (kind, points)]
    shapes = [{"label": "ship", "shape_type": kind, "points": points} for kind, points in shapes]
    return json.dumps({"imagePath": "a.png", "shapes": shapes})


@pytest.mark.parametrize(
    ("files", "region"),
    [
        ({"a.xml": voc(ROTATED, UPRIGHT)}, [120, 20, 40, 20, 0]),
        ({"a.xml": voc(ROTATED), "b.xml": voc(UPRIGHT)}, [120, 20, 40, 20, 0]),
        ({"a.xml": CVAT}, [120, 20, 40, 20, 0]),
        ({"a.json": coco(SHIP, {"bbox": [100, 10, 40, 20]})}, [120, 20, 40, 20, 0]),
        ({"a.json": coco(SHIP, CROWD | {"iscrowd": 0})}, [120, 20, 40, 20, 0]),
        ({"a.json": labelme("mask", [[100, 10], [140, 30]])}, [120, 20, 40, 20, 0]),
        ({"a.json": labelme("circle", [[120, 20], [123, 24]])}, [120, 20, 10, 10, 0]),
    ],
)
def test_an_object_with_no_rotated_box_is_not_background(tmp_path, files, region):
    found = scored_labels(write(tmp_path, files))
    assert found.ignored.tolist() == [False, True]
    assert found.boxes[1].tolist() == region
    assert (found.classes, found.image_index[1]) == (["ship"], len(files) - 1)
    assert found.skipped_objects == {NO_ROTATED_BOX: 1}
    assert len(read_boxes(tmp_path).boxes) == len(scored_labels(tmp_path, rules=1).boxes) == 1


def test_upright_copies_of_rotated_labels_are_skipped(tmp_path):
    found = scored_labels(write(tmp_path, {"Horizontal/a.xml": voc(UPRIGHT), "Oriented/a.xml": voc(ROTATED)}))
    assert found.ignored.tolist() == [False]


@pytest.mark.parametrize("files", [{"a.xml": voc(UPRIGHT)}, {"a.json": coco({"bbox": [1, 2, 3, 4]}, CROWD)}])
def test_labels_with_no_rotated_box_at_all_are_refused(tmp_path, files):
    assert scored_labels(write(tmp_path, files)).why_empty.startswith("only 1 ")
    with pytest.raises(InputError, match="no rotated boxes"):
        read_boxes(tmp_path)


def test_a_crowd_in_pixels_does_not_hide_that_the_polygons_are_fractions(tmp_path):
    write(tmp_path, {"a.json": coco({"segmentation": FRACTIONS[:1]}, CROWD)})
    found = read_boxes(tmp_path, image_size=SIZE)
    np.testing.assert_allclose(found.boxes, [BOXES[0], [120, 20, 40, 20, 0]])


def test_a_table_may_have_a_column_for_ignored_regions(tmp_path):
    found = read_boxes(write(tmp_path, {"a.csv": "cx,cy,w,h,theta,iscrowd\n5,5,4,2,0,0\n5,5,4,2,0,1\n"}))
    assert found.ignored.tolist() == found.difficult.tolist() == [False, True]
    assert not read_boxes(tmp_path, rules=1).difficult.any()
