import json

import numpy as np
import pytest
import shapely
from click.testing import CliRunner

from rotbench.cli import main
from rotbench.errors import InputError
from rotbench.scoring import THRESHOLDS, Detections, Labels, matching, score
from rotref.corners import box_corners


def square(x, width=10):
    return [x, 0, x + width, 0, x + width, 10, x, 10]


def one_class(found, true, difficult=None, form="11-point"):
    """The detections are given by falling score."""
    n, m = len(found), len(true)
    return score(
        Detections([0] * n, [0] * n, found, -np.arange(n)), Labels([0] * m, [0] * m, true, difficult), form
    )


def plain_ap(detections, labels, name, threshold, form):
    """The rules as a loop over every pair, and the whole curve."""

    def polygon(quad):
        shape = shapely.Polygon(quad.reshape(4, 2))
        return shape if shape.is_valid else shape.convex_hull

    true, taken, outcomes = np.array([polygon(quad) for quad in labels.boxes]), set(), []
    for i in sorted(np.flatnonzero(detections.classes == name), key=lambda i: -detections.scores[i]):
        found = polygon(detections.boxes[i])
        rivals = np.flatnonzero((labels.classes == name) & (labels.images == detections.images[i]))
        shared = shapely.area(shapely.intersection(found, true[rivals]))
        iou = shared / (found.area + shapely.area(true[rivals]) - shared)
        if iou.max(initial=0) <= threshold:
            outcomes.append(False)
        elif not labels.difficult[best := rivals[iou.argmax()]]:
            outcomes.append(best not in taken)
            taken.add(best)
    hits = np.cumsum(outcomes)
    recall = hits / np.sum((labels.classes == name) & ~labels.difficult)
    precision = hits / np.arange(1, len(hits) + 1)
    if form == "area":
        return sum(step * precision[i:].max() for i, step in enumerate(np.diff(recall, prepend=0)))
    return np.mean([precision[recall >= level].max(initial=0) for level in np.arange(0, 1.1, 0.1)])


@pytest.mark.parametrize("form", ["11-point", "area"])
def test_crowded_scenes_against_a_plain_loop(form, monkeypatch):
    monkeypatch.setattr(matching, "_MAX_PAIRS", 500)  # several batches
    rng = np.random.default_rng(1)
    quads = box_corners(rng.uniform([0, 0, 20, 10, 0], [25, 25, 40, 20, 1], (90, 5))) + rng.normal(
        0, 1, (90, 8)
    )
    quads[:8] = quads[:8, [0, 1, 4, 5, 2, 3, 6, 7]]  # self-crossing
    quads[8:16, :2] = 0.6 * quads[8:16, :2] + 0.4 * quads[8:16, 4:6] + 2  # some of these are concave
    labels = Labels(rng.integers(0, 3, 90), rng.integers(0, 2, 90), quads, rng.random(90) < 0.2)
    source = rng.integers(0, 90, 240)
    boxes = quads[source] + rng.normal(0, 1, (240, 8)) * rng.uniform(0, 4, (240, 1))
    images = labels.images[source] + (rng.random(240) < 0.1)
    detections = Detections(images, labels.classes[source], boxes, rng.random(240))
    scores = score(detections, labels, form)
    for name in (0, 1):
        for threshold in (0.5, 0.75, 0.9):
            expected = plain_ap(detections, labels, name, threshold, form)
            assert 0 < expected < 1
            assert scores.classes[name].ap[threshold] == pytest.approx(expected, abs=1e-12)


def test_a_duplicate_is_false_and_a_difficult_match_is_neither():
    found, true = [square(x) for x in (40, 0, 0, 40, 20)], [square(x) for x in (0, 20, 40)]
    assert one_class(found, true, [0, 0, 2], "area").map50 == pytest.approx((1 + 2 / 3) / 2)
    assert one_class(found, true, [0, 0, 2]).map50 == pytest.approx((6 + 5 * 2 / 3) / 11)


def test_the_iou_must_exceed_the_threshold():
    scores = one_class([square(0, 7.5)], [square(0)])
    assert list(scores.mean_ap.values()) == [float(threshold < 0.75) for threshold in THRESHOLDS]
    assert scores.map50_95 == 0.5


def test_three_shared_edges_at_any_angle():
    """Plain Shapely finds no overlap in about one of these pairs in 500."""
    true = np.random.default_rng(2).uniform([0, 0, 10, 10, -3], [0, 0, 90, 90, 3], (5000, 5))
    found = true * [1, 1, 0.75, 1, 1]
    found[:, :2] += true[:, 2:3] / 8 * np.stack([np.cos(true[:, 4]), np.sin(true[:, 4])], axis=1)
    ids = np.arange(len(true))
    scores = score(Detections(ids, 0 * ids, found, ids), Labels(ids, 0 * ids, true), "area")
    assert (scores.mean_ap[0.7], scores.map75) == (1, 0)


def test_empty_and_degenerate_input():
    assert one_class([], [square(0)]).map50 == 0
    assert (
        one_class([square(0, 0), [0] * 8, square(0)], [square(0), square(0, 0)], form="area").map50 == 1 / 6
    )
    with pytest.raises(InputError, match="nothing to find"):
        one_class([square(0)], [square(0)], [1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[1, 2, 3, 4]]}, "detections.boxes has shape"),
        ({"scores": [np.nan]}, r"detections.scores\[0\]"),
        ({"images": [0, 1]}, "detections.images has shape"),
        ({"classes": ["0"]}, "all numbers or all names"),
    ],
)
def test_bad_arrays(change, message):
    with pytest.raises(InputError, match=message):
        score(Detections([0], [0], [square(0)], [1])._replace(**change), Labels([0], [0], [square(0)]))


def row(*fields):
    return " ".join(str(value) for field in fields for value in np.ravel(field)) + "\n"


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
        ({}, "labels results", "the order is RESULTS LABELS"),
        ({}, "results labels --csv labels/B.txt", "would overwrite"),
    ],
)
def test_errors(run, changes, arguments, message):
    result = run(changes, arguments)
    assert result.exit_code == 2
    assert message in result.output
    assert result.output.count("\n") == 1
