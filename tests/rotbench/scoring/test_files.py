"""rotbench score on files: formats, names, units, classes and tiles."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from rotbench.cli import main
from rotbench.scoring import read_task1, score

CASES = Path(__file__).parents[2] / "data/cases/score"


def square(x, y=0):
    return np.array([x, y, x + 10, y, x + 10, y + 10, x, y + 10])


def row(*fields):
    return " ".join(str(value) for field in fields for value in np.ravel(field)) + "\n"


def result(image, category, bbox):
    return json.dumps([{"image_id": image, "category_id": category, "bbox": bbox, "score": 0.9}])


FILES = {
    "labels/007.txt": "gsd:1\n" + row(square(0), "small-car 0") + row(square(20), "ship"),
    "labels/B.txt": row(square(0), "small-car 0"),
    "labels/empty.txt": "",
    "results/Task1_small-car.txt": row("empty", 0.9, square(0)) + row("007", 0.8, square(0)),
    "results/Task1_plane.txt": row("B", 0.7, square(0)),
    "results/Task2_plane.txt": "B 0.7 0 0 10 10\n",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(changes, arguments="results labels --json out.json"):
        for name, text in (FILES | changes).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if text is not None:
                (tmp_path / name).write_bytes(text.encode())
        return CliRunner().invoke(main, ["score", *arguments.split()])

    return run


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "results/Task1_small-car.txt": None,
            "results/task1_Small_Car.TXT": "\ufeffMy results\r\n\r\nEMPTY.png;0,9;0;0;10;0;10;10;0;10\r\n"
            "007.jpg;0,8;0;0;10;0;10;10;0;10",
            "labels/B.txt": row(square(0), "Small car 0"),
        },
    ],
)
def test_command(run, tmp_path, changes):
    result = run(changes)
    assert result.exit_code == 0
    data = json.loads((tmp_path / "out.json").read_text())
    ap = {name: entry["ap50"] for name, entry in data["classes"].items()}
    assert ap == {"plane": None, "ship": 0, "small-car": pytest.approx(3 / 11)}
    assert data["map50"] == pytest.approx(3 / 22)
    assert "counted as 0: ship" in result.output
    assert "left out of mAP: plane" in result.output


def test_one_result_file_scores_one_class(run, tmp_path):
    run({}, "results/Task1_small-car.txt labels --form area --csv out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[1:] == [
        f"{name},2,0,2,0.25,0.25,0.25" for name in ("small-car", "mAP")
    ]


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"labels/007.txt": None}, "results labels", "small-car.txt:2: image '007' has no label file"),
        ({"results/Task1_ship.txt": row("B", square(0))}, "results labels", "ship.txt:1: found 9 fields"),
        ({"results/Task1_ship.txt": "oops\n"}, "results labels", "ship.txt:1: 'oops' is not a box"),
        (
            {"results/Task1_ship.txt": "B 0.9 0 0\n" + row("B", 1, square(0))},
            "results labels",
            "ship.txt:1: ",
        ),
        (
            {"results/Task1_ship.txt": row("B 0.9", ["tensor(1.)"] * 8) + row("B", 1, square(0))},
            "results labels",
            "ship.txt:1: 'tensor(1.)' is not a number",
        ),
        ({"labels/C.txt": "imagesource:Drone\ngsd:0.1\n10"}, "results labels", "C.txt:3: '10' is not a box"),
        ({"labels/C.txt": "10 10 50"}, "results labels", "C.txt:1: found 3 fields"),
        ({"labels/v2/B.txt": ""}, "results labels", "two label files"),
        ({"results/old/Task1_plane.txt": ""}, "results labels", "two result files"),
        ({"x/all.txt": row("B", 1, square(0))}, "x labels", "named after a labelled class"),
        ({"x/B.txt": row(0, square(0) / 100)}, "x labels", "save_conf=True"),
        ({"x.pkl": "never opened"}, "x.pkl labels", "is a pickle"),
        ({"x.json": result("B", 1, [5, 5, 10, 10, 0])}, "x.json labels", "give --classes"),
        (
            {"x.json": result("B", 2, [5, 5, 10, 10, 0])},
            "x.json labels --classes a,b",
            "class 2 of the results",
        ),
        (
            {"x.json": result("B", 1, [5, 5, 10, 10, 0])},
            "x.json labels --classes a,b",
            "no class of the results",
        ),
        ({"x.json": result("B", 1, [5, 5, 10, 10, 60])}, "x.json labels", "not in radians"),
        ({"x.json": result("B", 1, [5, 5, 10, 10])}, "x.json labels", "1 upright bbox"),
        (
            {"x.json": result("B", "ship", [0.5, 0.5, 0.1, 0.1, 0]), "y/B.txt": row(square(50, 50), "ship")},
            "x.json y",
            "look like fractions",
        ),
        (
            {"x/a.json": result("B", "ship", [5, 5, 9, 9, 0]), "x/B.txt": row("ship", square(0) / 50, 1)},
            "x labels",
            "two result files",
        ),
        ({}, "labels results", "the order is RESULTS LABELS"),
        ({}, "results labels --csv labels/B.txt", "would overwrite"),
    ],
)
def test_errors(run, changes, arguments, message):
    result = run(changes, arguments)
    assert result.exit_code == 2
    assert message in result.output
    assert result.output.count("\n") == 1


def report(run, changes, arguments):
    outcome = run(changes, f"{arguments} --form area --json out.json")
    assert outcome.exit_code == 0, outcome.output
    data = json.loads(Path("out.json").read_text())
    return data | {"ap": {name: entry["ap50"] for name, entry in data["classes"].items()}}


def test_fractions_on_both_sides_need_no_size():
    task = read_task1(CASES / "ultralytics/predict", CASES / "ultralytics/labels")
    expected = json.loads((CASES / "ultralytics/expected.json").read_text())
    assert score(task.detections, task.labels).map50 == pytest.approx(expected["map50_11_point"])
    assert score(task.detections, task.labels, "area").map50 == expected["map50_area"]


def test_fractions_against_pixels_are_scaled_or_refused(run):
    files = {f"f/{p.parent.name}/{p.name}": p.read_text() for p in CASES.glob("fractions/*/*.txt")}
    assert "fractions of the image, but the labels are in pixels" in run(files, "f/results f/labels").output
    assert report(run, {}, "f/results f/labels --image-size 640x480")["map50"] == 1
    assert "No detection matches a label" in run({}, "f/results f/labels --image-size 64").output
    Path("f/images").mkdir()
    Image.new("L", (640, 480)).save("f/images/bay.jpg")
    data = report(run, {}, "f/results f/labels --image-size 64")
    assert data["map50"] == 1
    assert data["notes"][0].startswith("--image-size had no effect")


def test_a_zip_scores_as_its_folder(run):
    plain = report(run, {}, "results labels")
    with zipfile.ZipFile("all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in Path("results").iterdir():
            archive.write(path)
        archive.writestr("__MACOSX/results/._Task1_plane.txt", "\0")
    assert report(run, {}, "all.zip labels")["classes"] == plain["classes"]


def test_a_report_may_be_saved_among_the_results_twice(run):
    for _ in range(2):
        assert run({}, "results labels --json results/out.json").exit_code == 0


def test_an_ultralytics_data_set_and_all_that_its_validation_writes(run):
    """Image 7 has a car, and image 8 no label file. The first detection, on image 8, is false."""
    quad = square(20, 10)
    fractions = quad / np.tile([100, 50], 4)
    found = {"category_id": 2, "rbox": [25, 15, 10, 10, 0], "poly": quad.tolist()}
    files = {
        "set/data.yaml": "path: /gone\ntrain: images/train\nval: images/val\n"
        "names:\n  0: no\n  1: small car\n",
        "set/labels/train/1.txt": row(0, fractions),
        "set/labels/val/007.txt": row(1, fractions),
        "predictions.json": json.dumps([found | {"image_id": i, "score": i / 10} for i in (7, 8)]),
        "txt/007.txt": row(1, fractions, 0.7),
        "txt/008.txt": row(1, fractions, 0.8),
        "t/Task1_small-car.txt": row("007", 0.7, quad) + row("008", 0.8, quad),
    }
    for name in ("train/1", "val/007", "val/008"):
        Path(f"set/images/{name}").parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (100, 50)).save(f"set/images/{name}.png")
    for results in ("predictions.json", "txt", "t"):
        for labels in ("set/data.yaml", "set", "set/labels", "set/labels/val"):
            data = report(run, files, f"{results} {labels}")
            assert (data["ap"], data["images"]) == ({"small-car": 0.5}, 2)
    assert "would overwrite" in run({}, "t set/data.yaml --csv set/labels/val/007.txt").output


def test_class_numbers_take_names_from_coco_or_from_the_option(run):
    box = [5, 5, 10, 10, 0]
    coco = {
        "images": [{"id": 4, "file_name": "B.png"}],
        "categories": [{"id": 0, "name": "all"}]
        + [{"id": i, "name": name, "supercategory": "all"} for i, name in ((1, "ship"), (2, "car"))],
        "annotations": [{"image_id": 4, "category_id": 2, "segmentation": [square(0).tolist()]}],
    }
    files = {"coco.json": json.dumps(coco), "ids.json": result(4, 2, box), "order.json": result("B", 1, box)}
    for results in ("ids.json", "order.json"):
        assert report(run, files, f"{results} coco.json")["ap"] == {"car": 1}
    for classes in ("ship,Small_car", "names.txt"):
        data = report(run, {"names.txt": "ship\r\nSmall car\r\n"}, f"order.json labels --classes {classes}")
        assert data["ap"] == {"ship": 0, "small-car": 0.5}
        assert "read as: 1 Small" in data["notes"][0]
    assert report(run, {"only.json": result("B", 0, box)}, "only.json labels/B.txt")["ap"] == {"small-car": 1}


def test_results_on_tiles_are_merged(run):
    """The first ship is found on two tiles, and the second on a tile of the image at half size."""
    halved = square(400, 300) / 2 - np.tile([100, 50], 4)
    files = {
        "whole/P1.txt": row(square(900, 20), "ship") + row(square(400, 300), "ship"),
        "tiles/Task1_ship.txt": row("P1__1024__0___0", 0.9, square(900, 20))
        + row("P1__1024__824___0", 0.8, square(77, 20))
        + row("P1__0.5__100___50", 0.7, halved),
    }
    data = report(run, files, "tiles whole")
    assert (data["map50"], data["detections"]) == (1, 2)
    assert "3 tiles" in data["notes"][0]
    assert report(run, {}, "tiles whole --merge-iou 0.9")["detections"] == 3


def test_tiles_of_several_sizes_at_one_place(run):
    names = {side: f"P1__{side}__0___0" for side in (50, 100)}
    files = {"whole/P1.txt": row(square(20), "ship")}
    files["t/Task1_ship.txt"] = "".join(row(name, 0.9, square(20)) for name in names.values())
    files |= {f"p/labels/{name}.txt": row(0, square(20) / side, 0.9) for side, name in names.items()}
    assert report(run, files, "t whole")["detections"] == 1
    assert "tiles of several sizes" in run({}, "p whole --image-size 100").output
    for side, name in names.items():
        Image.new("L", (side, side)).save(f"p/{name}.jpg")
    data = report(run, {}, "p whole")
    assert (data["map50"], data["detections"]) == (1, 1)


def test_five_numbers_in_fractions_on_both_sides_need_square_images(run):
    files = {
        "x.json": result("B", "ship", [0.5, 0.5, 0.2, 0.1, 1]),
        "y/B.csv": "class,cx,cy,w,h,theta\nship,0.5,0.5,0.2,0.1,1\n",
    }
    for option in ("", "--image-size 640x480"):
        assert "if the images are square" in run(files, f"x.json y {option}").output
    data = report(run, files, "x.json y --image-size 640")
    assert (data["map50"], data["notes"]) == (1, [])
