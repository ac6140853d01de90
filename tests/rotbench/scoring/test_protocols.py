"""The rules in which the protocols differ, and ignored regions. test_integrations.py runs the real tools."""

import json
from dataclasses import replace

import pytest

from rotbench.errors import InputError
from rotbench.scoring import PROTOCOLS, Detections, Labels, read_task1, score
from tests.rotbench.annotations.test_annotations import write
from tests.rotbench.annotations.test_ignored import CROWD, coco
from tests.rotbench.scoring.test_files import report, row, run  # noqa: F401
from tests.rotbench.scoring.test_scoring import square


def ap50(found, true, protocol, difficult=None, ignored=None, classes=None):
    """The detections are ships, and are given by falling score."""
    detections = Detections([0] * len(found), ["ship"] * len(found), found, range(len(found), 0, -1))
    labels = Labels([0] * len(true), classes or ["ship"] * len(true), true, difficult, ignored)
    return score(detections, labels, "area", protocol=protocol).classes["ship"].ap[0.5]


def by_protocol(found, true, **flags):
    return [ap50(found, true, protocol, **flags) for protocol in ("dota", "mmrotate", "coco")]


def test_only_dota_excuses_difficult_objects():
    assert by_protocol([square(0)], [square(0), square(50)], difficult=[0, 1]) == [1, 0.5, 0.5]


def test_only_dota_needs_an_iou_above_the_threshold():
    assert by_protocol([square(0, 20)], [square(0)]) == [0, 1, 1]


def test_only_mmrotate_turns_labels_into_rectangles():
    diamond = [0, 5, 10, 0, 20, 5, 10, 4.9]
    assert by_protocol([[0, 0, 20, 0, 20, 5, 0, 5]], [diamond]) == [0, 1, 0]


def test_only_coco_lets_a_detection_take_its_second_best_label():
    assert by_protocol([square(0), square(0)], [square(0), square(1)]) == [0.5, 0.5, 1]


@pytest.mark.parametrize("name", ["ship", "DontCare"])
def test_ignored_regions(name):
    true, flags = [square(0), square(50, 100)], {"ignored": [0, 1], "classes": ["ship", name]}
    assert by_protocol([square(50, 100), square(0)], true, **flags) == [1, 1, 1]
    # Only COCO excuses a detection that is much smaller than the region.
    assert by_protocol([square(60), square(80), square(0)], true, **flags) == pytest.approx([1 / 3, 1 / 3, 1])


def test_a_region_of_another_real_class_excuses_nothing():
    flags = {"ignored": [0, 1], "classes": ["ship", "car"]}
    assert by_protocol([square(50), square(0)], [square(0), square(50)], **flags) == [0.5] * 3


def test_a_label_under_a_dont_care_region_is_still_found():
    flags = {"ignored": [1, 0], "classes": ["DontCare", "ship"]}
    assert by_protocol([square(0)], [square(0), square(1)], **flags) == [1, 1, 1]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_detections(protocol):
    assert ap50([], [square(0), square(50)], protocol, ignored=[0, 1], classes=["ship", "###"]) == 0


def test_the_101_point_form_and_the_limit_on_detections():
    true = Labels([0] * 4, [0] * 4, [square(20 * i) for i in range(4)])
    found = Detections([0, 0], [0, 0], [square(0), square(20)], [0.9, 0.8])
    assert score(found, true, "101-point").map50 == pytest.approx(51 / 101)
    assert score(found, true, protocol=replace(PROTOCOLS["coco"], max_detections=1)).map50 == pytest.approx(
        26 / 101
    )
    with pytest.raises(InputError, match="unknown protocol 'voc'"):
        score(found, true, protocol="voc")


def test_a_detection_on_a_crowd_mask_is_not_false(tmp_path):
    results = row("a", 0.9, [100, 10, 140, 10, 140, 30, 100, 30]) + row("a", 0.8, square(0))
    write(tmp_path, {"Task1_ship.txt": results, "a.json": coco({"segmentation": [square(0)]}, CROWD)})
    task = read_task1(tmp_path / "Task1_ship.txt", tmp_path / "a.json")
    assert score(task.detections, task.labels).map50 == 1


@pytest.mark.parametrize("results", ["r", "r/Task1_ship.txt"])
def test_a_class_number_that_is_named_dont_care(run, results):  # noqa: F811
    files = {
        "l/a.txt": row(square(0), 0, 0) + row(square(50), 1, 0),
        "r/Task1_ship.txt": row("a", 0.9, square(50)) + row("a", 0.8, square(0)),
    }
    data = report(run, files, f"{results} l --format dota --classes ship,DontCare")
    assert (data["map50"], data["labels"], data["difficult"]) == (1, 1, 1)


def test_options_override_the_protocol(run, tmp_path):  # noqa: F811
    files = {"l/a.txt": row(square(0), "ship 0") + row(square(50), "ship 1")}
    files["r/Task1_ship.txt"] = row("a", 0.9, square(0)) + row("a", 0.8, square(90))
    assert report(run, files, "r l")["map50"] == 1
    assert report(run, {}, "r l --difficult count")["map50"] == 0.5
    assert report(run, {}, "r l --protocol mmrotate --difficult ignore")["map50"] == 1
    output = run({}, "r l --protocol COCO --max-detections 1 --json out.json").output
    assert "101-point, coco protocol" in output
    assert "which left out 1" in output
    assert json.loads((tmp_path / "out.json").read_text())["protocol"]["max_detections"] == 1
