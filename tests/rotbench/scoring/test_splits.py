"""Results are scored against their own split of the labels."""

import json

import pytest

from rotbench.errors import InputError
from rotbench.scoring import read_task1, score
from tests.rotbench.annotations.test_annotations import write
from tests.rotbench.scoring.test_files import row, square

# The image c has no detection, and must still count.
SPLITS = {"train": "a", "val": "bc", "test": "d"}
SHIP = row(square(0), "ship 0")


def coco(names):
    images = [{"id": number, "file_name": f"{name}.png"} for number, name in enumerate(names)]
    ships = [
        {"image_id": image["id"], "category_id": 1, "segmentation": [square(0).tolist()]} for image in images
    ]
    return json.dumps({"images": images, "annotations": ships, "categories": [{"id": 1, "name": "ship"}]})


def ndjson():
    records = [{"type": "dataset", "task": "obb", "class_names": {"0": "ship"}}]
    image = {"width": 100, "height": 100, "annotations": {"obb": [[0, *(square(0) / 100)]]}}
    records += [image | {"file": f"{name}.png", "split": split} for split in SPLITS for name in SPLITS[split]]
    return "\n".join(map(json.dumps, records))


def yolo(splits):
    files = {
        f"labels/{split}/{name}.txt": row(0, square(0) / 100) for split in splits for name in splits[split]
    }
    return files | {
        "data.yaml": "names: [ship]\n" + "".join(f"{split}: images/{split}\n" for split in splits)
    }


LISTS = {
    f"ImageSets/Main/{split}.txt": "\n".join(names) for split, names in (SPLITS | {"trainval": "abc"}).items()
}
LAYOUTS = {
    "folders": ({f"{split}/labelTxt/{name}.txt": SHIP for split in SPLITS for name in SPLITS[split]}, ""),
    "COCO files": ({f"instances_{split}2017.json": coco(names) for split, names in SPLITS.items()}, ""),
    "ImageSets": (LISTS | {f"labelTxt/{name}.txt": SHIP for name in "abcd"}, ""),
    "ImageSets above": (LISTS | {f"labelTxt/{name}.txt": SHIP for name in "abcd"}, "labelTxt"),
    "NDJSON": ({"set.ndjson": ndjson()}, "set.ndjson"),
    "Ultralytics": (yolo(SPLITS), "data.yaml"),
}


def recall(tmp_path, files, labels, found, **options):
    write(tmp_path / "set", files)
    write(tmp_path, {"Task1_ship.txt": "".join(row(name, 0.9, square(0)) for name in found)})
    task = read_task1(
        tmp_path / "Task1_ship.txt", tmp_path / "set" / labels, image_size=(100, 100), **options
    )
    return score(task.detections, task.labels, "area").map50


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_split_that_holds_the_results_is_used(tmp_path, layout):
    assert recall(tmp_path, *LAYOUTS[layout], "b") == 1 / 2
    assert recall(tmp_path, *LAYOUTS[layout], "d") == 1
    assert recall(tmp_path, *LAYOUTS[layout], "b", split="all") == 1 / 4
    with pytest.raises(InputError, match="image 'b' has no label file"):
        recall(tmp_path, *LAYOUTS[layout], "b", split="test")
    with pytest.raises(InputError, match="has no split 'dev'"):
        recall(tmp_path, *LAYOUTS[layout], "b", split="dev")


def test_results_on_several_splits_are_scored_on_all_labels(tmp_path):
    assert recall(tmp_path, *LAYOUTS["folders"], "ad") == 2 / 4


def test_splits_that_repeat_the_names_of_images_need_the_option(tmp_path):
    files = yolo({"train": "x", "val": "12", "test": "1"})
    with pytest.raises(InputError, match="give --split val or --split test"):
        recall(tmp_path, files, "data.yaml", "1")
    assert recall(tmp_path, files, "data.yaml", "1", split="test") == 1
    assert recall(tmp_path, files, "data.yaml", "12") == 1


def test_coco_files_that_repeat_the_ids_of_images_need_the_option(tmp_path):
    write(tmp_path / "set", LAYOUTS["COCO files"][0])
    found = [{"image_id": 0, "category_id": 1, "bbox": [5, 5, 10, 10, 0], "score": 0.9}]
    write(tmp_path, {"results.json": json.dumps(found)})
    with pytest.raises(InputError, match="--split val"):
        read_task1(tmp_path / "results.json", tmp_path / "set")
    assert read_task1(tmp_path / "results.json", tmp_path / "set", split="val").images == 2
