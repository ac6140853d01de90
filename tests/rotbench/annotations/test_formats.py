"""Each tool's and data set's files: read rightly or refused, and never misread."""

import json
import math
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rotref
from rotbench.annotations import folders, profile, read_boxes, recognise
from rotbench.errors import InputError
from tests.rotbench.annotations.test_annotations import (
    BOXES,
    DOTA,
    FRACTIONS,
    QUADS,
    SIZE,
    UCAS,
    YOLO,
    lines,
    write,
)

CASES = Path(__file__).parents[2] / "data/cases"
PAIRS = np.reshape(QUADS, (2, 4, 2)).tolist()
HEXAGON = [100, 100, 150, 90, 200, 100, 200, 130, 150, 120, 100, 130]


def case(folder):
    (path,) = (path for path in folder.iterdir() if path.name != "expected.json")
    expected = json.loads((folder / "expected.json").read_text())
    return path, expected.get("image_size"), np.array(expected["boxes"], float)


def assert_boxes(found, expected):
    assert len(found.boxes) == len(expected)
    assert rotref.skew_iou(found.boxes, np.array(expected, float)).min() > 0.999


def record(found):
    """The image, class and difficulty of each box."""
    rows = zip(found.image_index, found.class_index, found.difficult, strict=True)
    return [(found.images[image].name, found.classes[kind], bool(hard)) for image, kind, hard in rows]


def read(tmp_path, name, content):
    return read_boxes(
        write(tmp_path, {name: content if isinstance(content, str) else json.dumps(content)}) / name
    )


@pytest.mark.parametrize("folder", sorted(CASES.glob("read/*")), ids=lambda folder: folder.name)
def test_files_that_must_be_read(folder):
    path, size, expected = case(folder)
    found = read_boxes(path, image_size=size)
    assert_boxes(found, expected)
    assert_boxes(read_boxes(folder, *found.formats), expected)


@pytest.mark.parametrize("folder", sorted(CASES.glob("read_or_refuse/*")), ids=lambda folder: folder.name)
def test_other_files_are_not_misread_even_on_a_messages_advice(folder):
    path, size, expected = case(folder)
    if folder.name in ("rsdd", "soda-a", "task1-as-boxes", "vedai", "vedai-combined"):
        assert_boxes(read_boxes(path, image_size=size), expected)
        return
    with pytest.raises(InputError, match=re.escape(path.name)) as refusal:
        read_boxes(path, image_size=size)
    assert "--format" not in str(refusal.value)


@pytest.mark.parametrize(
    ("folder", "format"),
    [("vedai", "ucas-aod"), ("rsdd", "rolabelimg"), ("task1-as-boxes", "yolo-obb"), ("soda-a", "labelme")],
)
def test_a_wrong_format_is_refused(folder, format):
    with pytest.raises(InputError):
        read_boxes(case(CASES / "read_or_refuse" / folder)[0], format)


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("msra-td500", [("IMG_9001", "text", False), ("IMG_9001", "text", True)]),
        ("fddb", [("2031/01/01/big/img_7", "face", False)] * 2),
        ("fair1m", [("9001", "Tugboat", False)] * 2),
        ("cvat-xml", [("yard0.jpg", "crate", False)] * 2),
        ("label-studio", [("/data/upload/1/yard.jpg", "crate", False)] * 2),
        ("ultralytics-json", [("yard.png", "0", False)] * 2),
    ],
)
def test_the_record(folder, expected):
    found = read_boxes(case(CASES / "read" / folder)[0])
    assert record(found) == expected
    assert np.isnan(found.scores).all() == (folder != "ultralytics-json")
    assert found.corners.shape == (2, 8)


def test_a_table_gives_its_images_classes_and_scores(tmp_path):
    header = "Image,Label,Difficult,conf,cx,cy,w,h,theta\n"
    found = read(tmp_path, "a.csv", header + "a.png,ship,0,0.5,5,5,4,2,0\nb.png,car,TRUE,0.25,5,5,4,2,0\n")
    assert record(found) == [("a.png", "ship", False), ("b.png", "car", True)]
    assert found.scores.tolist() == [0.5, 0.25]


def test_ucas_aod_takes_its_class_from_its_folder(tmp_path):
    found = read_boxes(
        write(tmp_path, {f"{name}/P1.txt": lines(UCAS[:1], "\t") for name in ("CAR", "PLANE")})
    )
    assert record(found) == [("CAR/P1", "car", False), ("PLANE/P1", "plane", False)]


def test_coco_polygons_of_any_length_and_what_is_no_box(tmp_path):
    halves = [[10, 20, 30, 20, 30, 30, 10, 30, 12, 25], [30, 20, 50, 20, 50, 30, 40, 28]]
    outlines = [halves, [QUADS[1] + QUADS[1][:2]], [[0, 0, 40, 0, 20, 10]], {"counts": "x"}, []]
    item = {"image_id": 1, "category_id": 7, "bbox": [0, 0, 9, 9]}
    annotations = [item | {"segmentation": each, "iscrowd": int(i == 1)} for i, each in enumerate(outlines)]
    images, categories = [{"id": 1, "file_name": "a.png"}], [{"id": 7, "name": "ship"}]
    found = read(tmp_path, "a.json", {"images": images, "annotations": annotations, "categories": categories})
    assert_boxes(found, [*BOXES, [20, 5, 40, 10, 0]])
    assert found.difficult.tolist() == [False, True, False]
    assert found.skipped_objects == {"run-length mask": 1, "upright bbox annotation": 1}


def test_cvat_tracks_polygons_and_other_shapes(tmp_path):
    box = 'xtl="10" ytl="20" xbr="50" ybr="30"'
    points = ";".join(f"{x},{y}" for x, y in PAIRS[1])
    found = read(
        tmp_path,
        "a.xml",
        f"""<annotations><track label="car"><box frame="3" outside="0" {box}/>
        <box frame="4" outside="1" {box}/>
        <polygon frame="5" points="{points}"/><polyline frame="5" points="1,2;3,4"/></track></annotations>""",
    )
    assert_boxes(found, BOXES)
    assert record(found) == [("frame_000003", "car", False), ("frame_000005", "car", False)]
    assert found.skipped_objects == {"polyline shape": 1}


def test_labelme_rectangles_and_other_shapes(tmp_path):
    shapes = [("rectangle", [[50, 30], [10, 20]]), (None, PAIRS[1]), ("circle", [[5, 5], [9, 9]])]
    shapes = [{"label": "a", "shape_type": kind, "points": points} for kind, points in shapes]
    found = read(tmp_path, "a.json", {"shapes": shapes, "imagePath": "a.png"})
    assert_boxes(found, BOXES)
    assert found.skipped_objects == {"circle shape": 1}


def test_both_of_label_studios_exports(tmp_path):
    size = {"original_width": 400, "original_height": 200}
    turned = {"x": 25, "y": 50, "width": 12.5, "height": 5, "rotation": math.degrees(BOXES[1, 4])}
    polygon = {"points": (np.array(PAIRS[0]) / [4, 2]).tolist(), "polygonlabels": ["ship"]}
    values = [("a", polygon), ("b", turned), ("b", turned | {"labels": ["car"]})]
    done = {"result": [size | {"id": id, "value": value} for id, value in values]}
    full = [
        {"id": 1, "data": {"image": "a.png"}, "annotations": [done | {"was_cancelled": True}, done, done]}
    ]
    regions = [size | polygon, size | turned | {"rectanglelabels": ["car"]}]
    least = [{"id": 1, "image": "a.png", "label": regions}] * 2
    for content in (full, least):
        found = read(tmp_path, "a.json", content)
        assert_boxes(found, BOXES)
        assert record(found) == [("a.png", "ship", False), ("a.png", "car", False)]
        assert found.skipped_objects == {"repeated annotation": 1}


@pytest.mark.parametrize(
    ("yaml", "layout"),
    [
        ("path: ../elsewhere\ntrain: images/train\nval: images/val\ntest:\n", "{kind}/{split}"),
        ("train: ../train/images\nval: ../val/images\ntest: ../test/images\n", "{split}/{kind}"),
        ("train: /content/set/train/images\nval: C:\\set\\val\\images\n", "{split}/{kind}"),
        ("path: .\ntrain: cvat.txt\nval: lists/val.txt\n", "{kind}/{split}"),
        ("train: list.txt\nval: [images/train, images/val]\n", "{kind}/{split}"),
    ],
)
def test_an_ultralytics_data_set_takes_each_size_from_its_image(tmp_path, yaml, layout):
    root = tmp_path / "set"
    write(root, {"data.yaml": yaml + "names: [a, b, c, ship]\n", "list.txt": "./images/train/1.jpg\n"})
    write(root, {"cvat.txt": "data/images/train/1.jpg\n", "lists/val.txt": "images/val/1.jpg\n"})
    on_its_side = Image.Exif()
    on_its_side[274] = 6
    for split, size, exif in (("train", SIZE, b""), ("val", (400, 800), on_its_side)):
        write(root, {layout.format(kind="labels", split=split) + "/1.txt": YOLO})
        (folder := root / layout.format(kind="images", split=split)).mkdir(parents=True)
        Image.new("L", size).save(folder / "1.jpg", exif=exif)
    both = [*BOXES, *BOXES * [2, 2, 2, 2, 1]]
    for path, boxes in (
        (root / "data.yaml", both),
        (root, both),
        (root / layout.format(kind="labels", split="train"), BOXES),
    ):
        found = read_boxes(path)
        assert_boxes(found, boxes)
        assert found.classes == ["ship"]
    assert list(profile(read_boxes(root, image_size=(9, 9))).unused_options) == ["--image-size"]


COCO = '{"images": [{"id": 1, "file_name": "a"}], "annotations": [{"image_id": 1, "category_id": 1, %s}]}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", COCO % '"segmentation": [[1, 2, 3, 4, 5]]', "box 1: 5 numbers are not a list of points"),
        ("a.json", COCO % '"segmentation": [[1, 2, 3, 4, 5, "x"]]', "box 1: a value has the wrong type"),
        ("a.json", COCO % '"segmentation": [[1, 2, 3, 4, 5, NaN]]', "box 1: nan is not a number"),
        ("a.json", (COCO % '"bbox": [1, 2, 3, 4]').replace('"id": 1', '"id": 2'), "image 1 or its category"),
        ("a.json", (COCO % '"bbox": [1, 2, 3, 4]')[:-9], ":1: broken JSON"),
        ("a.json", '{"shapes": [{"label": "a"}], "imagePath": ""}', "'points' is missing"),
        (
            "a.json",
            '[{"image_id": 1, "rbox": [1, 2, 3, 4, 0], "poly": [50, 50, 9, 9, 9, 9, 9, 9]}]',
            "different",
        ),
        ("a.json", "[" * 10**6, "deeper than the limit"),
        ("a.xml", "<annotation>" + "<a>" * 10**6, "deeper than the limit"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation/>', "entities"),
        (
            "a.xml",
            "<annotation><object><robndbox><a/></robndbox></object></annotation>",
            "no known XML format",
        ),
        ("a.yaml", "names: " + "[" * 10**4, "deeper than the limit"),
        ("a.yaml", "names: [a]\ntrain: images\n", "cannot find 'images'"),
        ("a.yaml", "names: [a]\ntrain: .\n", "no label files"),
        ("a.yaml", "names: [a]\ntrain: .\nkpt_shape: [2, 2]\n", "key points"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation/>'.encode("utf-16"), "entities"),
        ("a.json", COCO % '"segmentation": [[1, 2, 3, 4]], "bbox": [1, 2, 3, 4]', "1 upright bbox"),
        (
            "a.json",
            COCO % f'"segmentation": {[value / 400 for value in HEXAGON]}',
            "over four points as fractions",
        ),
        ("gt_img_1.txt", lines([QUADS[0], HEXAGON], ",", after=",###"), ":2: a polygon of over four"),
        ("a.txt", lines([quad[::2] + quad[1::2] for quad in QUADS], after=" ship 0"), "x1 … x4 and then"),
        ("a.txt", "10 20 50 60 0.9\n", "xmax ymax and a class or score"),
        ("a.txt", "P1 0.9 30 20 50 60\n", "no angle"),
        ("a.txt", "0 0.5 0.5 0.2 0.1 0.9\n", "upright YOLO result"),
        ("a.yaml", "#" * 2**21, "larger than the limit"),
        ("a.txt", "img_1\n3\n9 5 0 50 50 1\n", "a count, and that many ellipses"),
        ("a.pkl", pickle.dumps([1]), "is a pickle"),
        ("a.dat", pickle.dumps([1]), "is a pickle"),
        ("a.zip", "PK", "damaged"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_files_get_a_message(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_boxes(write(tmp_path, {name: content}) / name)


@pytest.mark.parametrize(
    ("points", "box"), [(HEXAGON, [150, 110, 100, 40, 0]), (HEXAGON[:6], [150, 95, 100, 10, 0])]
)
def test_all_of_a_polygons_numbered_points_are_read(tmp_path, points, box):
    tags = [f"{axis}{i + 1}" for i in range(len(points) // 2) for axis in "xy"]
    polygon = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, points, strict=True))
    text = f"<annotation><object><polygon>{polygon}</polygon></object></annotation>"
    assert_boxes(read(tmp_path, "a.xml", text), [box])


def test_fair1m_results_have_scores(tmp_path):
    points = "".join(f"<point>{x}, {y}</point>" for x, y in PAIRS[0])
    result = "<possibleresult><name>A220</name><probability>0.9</probability></possibleresult>"
    text = f"<annotation><object>{result}<points>{points}</points></object></annotation>"
    assert read(tmp_path, "a.xml", text).scores.tolist() == [0.9]


@pytest.mark.parametrize(
    ("flag", "difficult"),
    [('"iscrowd": "0"', False), ('"difficult": "1"', True), ('"attributes": {"difficult": true}', True)],
)
def test_coco_in_fractions_and_its_flags(tmp_path, flag, difficult):
    text = COCO.replace('"a"', '"a", "width": 400, "height": 200')
    found = read(tmp_path, "a.json", text % f'{flag}, "segmentation": {FRACTIONS[1:]}')
    assert_boxes(found, BOXES[1:])
    assert found.difficult.tolist() == [difficult]


@pytest.mark.parametrize(
    "url", ["/data/local-files/?d={}.png", "/data/local-files/?d=set%2F{}.png", "https://host/{}.png?key=a/b"]
)
def test_label_studio_with_other_data_and_with_labels_apart_from_shapes(tmp_path, url):
    shape = {"x": 2.5, "y": 10, "width": 10, "height": 5, "original_width": 400, "original_height": 200}
    regions = {"bbox": [shape], "label": [shape | {"labels": ["word"]}]}
    tasks = [{"batch": "May", "scan": url.format(name), "id": 1} | regions for name in "ab"]
    found = read(tmp_path, "a.json", tasks)
    assert_boxes(found, BOXES[[0, 0]])
    assert [(Path(image).name, kind) for image, kind, _ in record(found)] == [
        ("a.png", "word"),
        ("b.png", "word"),
    ]


def test_icdar_texts_that_are_numbers_with_commas(tmp_path):
    texts = ("1,000", "10,000,000", "1,000,USD", "Sale")
    text = "".join(lines(QUADS[:1], ",", after=f",{text}") for text in texts)
    assert read(tmp_path, "a.txt", text).formats == {"icdar2015": 4}


def test_a_long_icdar_file_with_no_texts(tmp_path):
    path = write(tmp_path, {"a.txt": lines(QUADS * 100, ",")})
    assert len(read_boxes(path, "icdar2015").boxes) == 200


def test_predictions_take_their_sizes_from_the_saved_pictures(tmp_path):
    write(tmp_path, {"labels/a.txt": YOLO})
    Image.new("L", SIZE).save(tmp_path / "a.jpg")
    assert_boxes(read_boxes(tmp_path / "labels"), BOXES)


def test_logs_and_settings_in_a_folder_are_passed_over(tmp_path):
    others = {"log.json": '{"step": 1}\n{"step": 2}\n', "config.json": "{}", "args.yaml": "a: [", "a.pkl": ""}
    found = read_boxes(write(tmp_path, others | {"a.txt": DOTA}))
    assert {path.name for path in found.skipped_files} == set(others)


def test_sizes_past_a_limit_are_refused_unread(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("../a.txt", DOTA * 100)
    assert len(read_boxes(tmp_path / "a.zip").boxes) == 200
    monkeypatch.setattr(folders, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read_boxes(tmp_path / "a.zip")
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(recognise.MAX_MIB["JSON"] * 2**20 + 1)
    with pytest.raises(InputError, match="larger than the limit of 1,024 MiB"):
        read_boxes(tmp_path / "a.json")


HALVES = [[[10, 20], [25, 20], [25, 30], [10, 30]], [[35, 20], [50, 20], [50, 30], [35, 30]]]
PARTS = [("ship", 1, HALVES[0]), ("car", 1, PAIRS[1]), ("ship", 1, HALVES[1]), ("car", None, PAIRS[1])]


def labelme_parts():
    shapes = [{"label": label, "group_id": group, "points": points} for label, group, points in PARTS]
    return "a.json", json.dumps({"imagePath": "a.png", "shapes": shapes})


def cvat_parts():
    polygons = (
        f'<polygon label="{label}" group_id="{group or 0}" points="{lines(points, ",", after=";")[:-2]}"/>'
        for label, group, points in PARTS
    )
    return "a.xml", f'<annotations><image name="a">{"".join(polygons)}</image></annotations>'


@pytest.mark.parametrize("make", [labelme_parts, cvat_parts])
def test_shapes_with_one_label_and_one_group_are_one_object(tmp_path, make):
    found = read(tmp_path, *make())
    assert_boxes(found, BOXES[[0, 1, 1]])
    assert [kind for _, kind, _ in record(found)] == ["ship", "car", "car"]
    assert len(read_boxes(tmp_path, rules=1).boxes) == 4


@pytest.mark.parametrize("copies", [1, 150])
@pytest.mark.parametrize("closed", [(0, 1), (0,), (1,)])
def test_yolo_lines_may_repeat_their_first_corner(tmp_path, closed, copies):
    rows = [row + row[:2] if number in closed else row for number, row in enumerate(FRACTIONS)]
    found = read_boxes(write(tmp_path, {"a.txt": lines(rows, before="3 ") * copies}), image_size=SIZE)
    assert_boxes(found, np.tile(BOXES, (copies, 1)))
    assert (found.formats, found.classes) == ({"yolo-obb": 2 * copies}, ["3"])
    assert np.isnan(found.scores).all()


@pytest.mark.parametrize("last", [0.5, -1.1, 45])
def test_a_yolo_centre_with_an_angle_is_not_called_upright(tmp_path, last):
    with pytest.raises(InputError, match="class cx cy w h angle") as refusal:
        read(tmp_path, "a.txt", f"0 0.5 0.5 0.2 0.1 {last}\n")
    assert "no angle" not in str(refusal.value)
    assert ("upright" in str(refusal.value)) == (last == 0.5)


def test_hit_uav(tmp_path):
    content = {
        "images": [{"id": 5, "filename": "a.jpg", "altitude": "80"}],
        "categories": [{"id": 0, "name": "Person"}, {"id": 4, "name": "DontCare"}],
        "annotations": [
            {"image_id": 5, "category_id": kind, "difficult": False, "bbox": box}
            for kind, box in zip((0, 4), BOXES.tolist(), strict=True)
        ],
    }
    found = read(tmp_path, "val.json", content)
    np.testing.assert_array_equal(found.boxes, BOXES)
    assert record(found) == [("a.jpg", "Person", False), ("a.jpg", "DontCare", True)]


NDJSON = [
    {"type": "dataset", "task": "obb", "class_names": {"0": "car", "1": "ship"}},
    {"file": "a.jpg", "width": 400, "height": 200, "annotations": {"obb": [[1, *row] for row in FRACTIONS]}},
    {"file": "empty.jpg", "width": 9, "height": 9},
]


def ndjson(records):
    return "".join(json.dumps(each) + "\n" for each in records)


@pytest.mark.parametrize("text", [ndjson(NDJSON), "\ufeff" + ndjson(NDJSON).replace("\n", "\r\n\r\n")])
def test_ultralytics_ndjson(tmp_path, text):
    found = read(tmp_path, "a.ndjson", text)
    assert_boxes(found, BOXES)
    assert record(found) == [("a.jpg", "ship", False)] * 2
    assert len(found.images) == 2
    write(tmp_path, {"b.txt": DOTA})
    assert read_boxes(tmp_path, rules=1).formats == {"dota": 2}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.ndjson", ndjson(NDJSON).replace('"obb",', '"detect",'), "NDJSON data set for the task 'detect'"),
        ("a.ndjson", ndjson(NDJSON)[:-5], ":3: broken JSON"),
        ("a.ndjson", ndjson(NDJSON).replace("[1, ", "[2, "), "class 2 is not in class_names"),
        ("a.ndjson", ndjson(NDJSON).replace("[1, ", "[1, 0.5, "), "not a class and four corners"),
        ("a.ndjson", ndjson(NDJSON).replace("0.025", "25"), "fractions of the image"),
        ("a.json", ndjson(NDJSON), "give it the suffix .ndjson"),
    ],
    ids=range(6),
)
def test_bad_ndjson(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text)


def test_geojson_is_read_only_if_it_is_declared_to_be_in_pixels(tmp_path):
    features = [
        ({"Class": 3.0}, {"type": "MultiPolygon", "coordinates": [[half + half[:1]] for half in HALVES]}),
        (
            {"classification": {"name": "car"}, "image": "b.png", "score": 0.5},
            {"type": "Polygon", "coordinates": [[[x, y, 0] for x, y in PAIRS[1] + PAIRS[1][:1]]]},
        ),
        (None, {"type": "Point", "coordinates": [1, 2]}),
    ]
    features = [{"properties": properties, "geometry": geometry} for properties, geometry in features]
    with pytest.raises(InputError, match=r"is GeoJSON.* --format geojson"):
        read(tmp_path, "a.geojson", {"type": "FeatureCollection", "features": features})
    found = read_boxes(tmp_path, "geojson")
    assert_boxes(found, BOXES)
    assert record(found) == [("a", "3", False), ("b.png", "car", False)]
    assert (found.scores[1], found.skipped_objects) == (0.5, {"Point feature": 1})
