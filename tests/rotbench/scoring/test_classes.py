"""Whether the class numbers of results count from 0 or from 1."""

import json

import pytest

from rotbench.errors import InputError
from rotbench.scoring import read_task1, score
from tests.rotbench.annotations.test_annotations import write
from tests.rotbench.scoring.test_files import row, square

NAMES = ["car", "ship", "plane"]


def record(writer, kind, number):
    """Return a perfect detection of the object of class `kind`, which the writer calls `number`."""
    quad, box = square(20 * kind).tolist(), [20 * kind + 5, 5, 10, 10, 0]
    keys = {
        "yolov5_obb": {"bbox": [20 * kind, 0, 10, 10], "poly": quad, "file_name": "7"},
        "ultralytics": {"rbox": box, "poly": quad, "file_name": "7.png"},
        "older ultralytics": {"rbox": box, "poly": quad},
        "DOTAMetric": {"bbox": box, "image_id": "7"},
        "RotatedCocoMetric": {"bbox": box},
        "polygons": {"segmentation": [quad]},
    }
    return {"image_id": 7, "category_id": number, "score": 0.9} | keys[writer]


def write_results(folder, writer, kinds, first):
    if writer == "table":
        rows = "".join(row(7, kind + first, 0.9, square(20 * kind)) for kind in kinds)
        text = "image class score x1 y1 x2 y2 x3 y3 x4 y4\n" + rows
        return write(folder, {"results.csv": text}) / "results.csv"
    text = json.dumps([record(writer, kind, kind + first) for kind in kinds])
    return write(folder, {"results.json": text}) / "results.json"


@pytest.fixture(params=["numbers", "names"])
def found_classes(request, tmp_path):
    """Return a function that scores results, and gives the classes whose object was found."""
    named = request.param == "names"
    labels = "".join(row(square(20 * kind), NAMES[kind] if named else kind, 0) for kind in range(3))
    write(tmp_path, {"labels/7.txt": labels})

    def run(writer, kinds, first, **options):
        results = write_results(tmp_path, writer, kinds, first)
        task = read_task1(
            results, tmp_path / "labels", format="dota", classes=NAMES if named else None, **options
        )
        classes = score(task.detections, task.labels).classes
        return [kind for kind in range(3) if classes[NAMES[kind] if named else str(kind)].ap[0.5] == 1]

    return run


@pytest.mark.parametrize("kinds", [[0, 1, 2], [0, 1], [1, 2], [1]])
@pytest.mark.parametrize(("writer", "first"), [("yolov5_obb", 1), ("ultralytics", 1), ("DOTAMetric", 0)])
def test_the_keys_tell_the_writer(found_classes, writer, first, kinds):
    assert found_classes(writer, kinds, first) == kinds


UNKNOWN_WRITERS = ["older ultralytics", "RotatedCocoMetric", "polygons", "table"]


@pytest.mark.parametrize(("kinds", "first"), [([0, 1], 0), ([0, 1, 2], 1), ([2], 1)])
@pytest.mark.parametrize("writer", UNKNOWN_WRITERS)
def test_numbers_that_fit_one_way_of_counting(found_classes, writer, kinds, first):
    assert found_classes(writer, kinds, first) == kinds


@pytest.mark.parametrize(("kinds", "first"), [([1, 2], 0), ([0, 1], 1)])
@pytest.mark.parametrize("writer", UNKNOWN_WRITERS)
def test_numbers_that_fit_both_ways_need_the_option(found_classes, writer, kinds, first):
    with pytest.raises(InputError, match="give --first-class 0 or --first-class 1"):
        found_classes(writer, kinds, first)
    assert found_classes(writer, kinds, first, first_class=first) == kinds


def test_the_option_overrides_the_keys_but_not_the_numbers(found_classes):
    assert found_classes("DOTAMetric", [0, 1], 1, first_class=1) == [0, 1]
    with pytest.raises(InputError, match="has a class 0"):
        found_classes("DOTAMetric", [0, 1], 0, first_class=1)


def test_a_table_and_its_labels_may_both_count_from_one(tmp_path):
    write(tmp_path, {"7.txt": row(square(0), 1, 0) + row(square(20), 2, 0)})
    task = read_task1(write_results(tmp_path, "table", [0, 1], 1), tmp_path / "7.txt", format="dota")
    assert score(task.detections, task.labels).map50 == 1


@pytest.mark.parametrize(("first", "options"), [(1, {}), (0, {}), (1, {"classes": NAMES})])
def test_results_with_coco_image_ids_may_use_its_category_ids_or_count_from_zero(tmp_path, first, options):
    labels = {
        "images": [{"id": 7, "file_name": "a.png"}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(NAMES, 1)],
        "annotations": [record("polygons", kind, kind + 1) for kind in range(3)],
    }
    write(tmp_path, {"coco.json": json.dumps(labels)})
    results = write_results(tmp_path, "RotatedCocoMetric", [0, 1, 2], first)
    task = read_task1(results, tmp_path / "coco.json", **options)
    assert score(task.detections, task.labels).map50 == 1

    results = write_results(tmp_path, "RotatedCocoMetric", [1], first)
    with pytest.raises(InputError, match="--first-class"):
        read_task1(results, tmp_path / "coco.json", **options)
    task = read_task1(results, tmp_path / "coco.json", first_class=first, **options)
    assert score(task.detections, task.labels).classes["ship"].ap[0.5] == 1
