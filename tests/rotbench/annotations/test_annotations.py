import json
import math
import subprocess
import sys

import click
import numpy as np
import pytest
from click.testing import CliRunner

from rotbench.annotations import as_dict, folders, profile, read_boxes, reader, table
from rotbench.cli.boxes import boxes_options
from rotbench.cli.output import reports
from rotbench.errors import InputError
from rotbench.output.tables import Document

# An upright box, and one whose sides are those of two 3-4-5 triangles.
QUADS = [[10, 20, 50, 20, 50, 30, 10, 30], [100, 100, 140, 130, 134, 138, 94, 108]]
BOXES = np.array([[30, 25, 40, 10, 0], [117, 119, 50, 10, math.atan2(3, 4)]])
SIZE = (400, 200)
FRACTIONS = (np.array(QUADS) / np.tile(SIZE, 4)).tolist()
DEGREES = (BOXES * [1, 1, 1, 1, 180 / math.pi]).tolist()
UCAS = [[*QUADS[0], 0, 10, 20, 40, 10], [*QUADS[1], -80.5, 95, 101, 44, 36]]
CORNERS = "x1,y1,x2,y2,x3,y3,x4,y4"


def lines(rows, separator=" ", before="", after=""):
    return "".join(before + separator.join(map(str, row)) + after + "\n" for row in rows)


def xml(root, item, names):
    fields = ("".join(f"<{n}>{v}</{n}>" for n, v in zip(names.split(), box, strict=True)) for box in BOXES)
    return f"<{root}>\n" + "".join(item.format(text) + "\n" for text in fields) + f"</{root}>\n"


DOTA = lines(QUADS, after=" ship 0")
YOLO = lines(FRACTIONS, before="3 ")
CSV = lines(BOXES, ",")
HRSC = xml("HRSC_Image", "<HRSC_Object>{}</HRSC_Object>", "mbox_cx mbox_cy mbox_w mbox_h mbox_ang")
ROLABELIMG = xml("annotation", "<object><robndbox>{}</robndbox></object>", "cx cy w h angle")

SPELLINGS = [
    ("dota", "imagesource:Drone\ngsd:0.1\n" + DOTA),
    ("dota", "Harbour labels, May 2020\n\n" + DOTA.replace(" ", " \t") + "\n# done\n"),
    ("dota", "# x1 y1 x2 y2 x3 y3 x4 y4 class difficult\n" + lines(QUADS, after=" storage tank")),
    ("dota", lines(QUADS, after=" 7 0")),
    ("dota", lines(QUADS, ",", after=",ship,0")),
    ("yolo-obb", YOLO),
    ("yolo-obb", lines(FRACTIONS, before="3 ", after=" 0.9")),
    ("yolo-obb", YOLO.replace(".", ",")),
    ("dota", lines(QUADS, after=" 3")),
    ("task1", lines(QUADS, before="P1 0.9 ")),
    ("task1", lines(QUADS, before="17 0.9 ")),
    ("ucas-aod", lines(UCAS, "\t", after="\t")),
    ("ucas-aod", lines(UCAS, "\t", before="car\t")),
    ("icdar2015", lines(QUADS[:1], ",", after=",24") + lines(QUADS[1:], ",", after=',"Fish, $5,0')),
    ("icdar2015", lines(QUADS, ", ", after=", Two words")),
    ("csv", "0,1,2,3,4,5,6,7\n" + lines(QUADS, ",")),
    ("csv", lines(QUADS, ",")),
    ("csv", lines(QUADS, ",", before="#1.png,", after=",ship")),
    ("csv", "sep=;\nCX;CY;W;H;Theta;;\n;;;;;;\n" + lines(BOXES, ";", after=";;").replace(".", ",")),
    ("csv", "# cx cy w h angle_deg\n" + lines(DEGREES)),
    ("csv", ",Angle (°),Height,Width,y_center,x_center\n" + lines(np.fliplr(DEGREES), ",", before="7,")),
    ("csv", "file name\tcx\tcy\tw\th\ttheta\n" + lines(BOXES, "\t", before="my image.png\t")),
    ("csv", f"note,{CORNERS}\n" + lines(QUADS, '","', before='"a, b","', after='"')),
    ("csv", f"class,{CORNERS}\n" + lines(FRACTIONS, ",", before="3,")),
    ("csv", "filename,width,height,cx,cy,bw,bh,theta\n" + lines(BOXES, ",", before="a.png,1024,768,")),
    ("csv", "Width,Height,x,y,Box width,Box height,angle_rad\n" + lines(BOXES, ",", before="1024,768,")),
    ("csv", "img_w,img_h,cx,cy,width,height,Angle (rad)\n" + lines(BOXES, ",", before="1024,768,")),
    ("csv", "Image size,1024,768,,,\nimg,cx,cy,w,h,theta\n" + lines(BOXES, ",", before="a.png,")),
    ("csv", "|cx|cy|w|h|theta|\n|---|:-:|---|---|---|\n" + lines(BOXES, "|", before="|", after="|")),
    ("hrsc2016", HRSC),
    ("rolabelimg", ROLABELIMG),
]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def read(tmp_path, text, format=None, image_size=SIZE):
    return read_boxes(write(tmp_path, {"a.txt": text}) / "a.txt", format, image_size)


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize(("format", "text"), SPELLINGS)
def test_every_spelling_gives_the_same_boxes(tmp_path, format, text, windows):
    text = "\ufeff" + text.replace("\n", "\r\n").rstrip() if windows else text
    for given in (None, format):
        found = read(tmp_path, text, given)
        assert found.formats == {format: 2}
        np.testing.assert_allclose(found.boxes, BOXES, atol=1e-9)


@pytest.mark.parametrize("stored", [BOXES, np.array(QUADS), np.array(QUADS, np.float32).reshape(2, 4, 2)])
def test_npy(tmp_path, stored):
    np.save(tmp_path / "a.npy", stored)
    np.testing.assert_allclose(read_boxes(tmp_path / "a.npy").boxes, BOXES, atol=1e-9)


@pytest.mark.parametrize(
    ("stored", "message"),
    [(np.ones((3, 6)), r"shape \(3, 6\)"), (np.array([{}]), "not a .npy file of"), (BOXES * np.nan, "row 0")],
)
def test_bad_npy(tmp_path, stored, message):
    np.save(tmp_path / "a.npy", stored)
    with pytest.raises(InputError, match=message):
        read_boxes(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DOTA + "1 2 3 4 5 6 7 ship 0\n", ":3: 'ship' is not a number"),
        (DOTA + "1 2 3 4 5 6 7 8 9 ship 0\n", ":3: '9 ship 0' is not a class"),
        (DOTA + "\n1 2 3 4 5 6 7 nan ship 0\n", ":4: nan is not a number"),
        (DOTA + "1 2 3 4 5 6 7 8 ship x\n", ":3: 'ship x' is not a class"),
        ("1 2 3\n" + DOTA, ":1: found 3 fields"),
        ("1 2 3 4 5 ship\n" + DOTA, ":1: found 6 fields"),
        (lines([FRACTIONS[0]]) + YOLO, ":1: found 8 fields"),
        (YOLO + lines(QUADS, before="3 "), ":3: 10 is not .* fractions of the image"),
        ("0 0.5 0.5 0.2 0.1\n", ":1: .* upright YOLO"),
        ("0.0e+00 5.0e-01 5.0e-01 2.0e-01 1.0e-01\n", ":1: .* upright YOLO"),
        ("0 0.5 0.5 0.2 0.1\n1 0.5 0.5 1.002 8e-05\n", ":1: .* upright YOLO"),
        (lines(FRACTIONS, before="3 ", after=" 0.1 0.2 0.3 0.4"), ":1: .* YOLO polygon"),
        ("width,height,cx,cy,obj_w,obj_h,angle\n9,9,1,2,3,4,0\n", ":1: .* may be 'width' or 'obj_w'"),
        ("width,height,cx,cy,dim_w,dim_h,angle\n9,9,1,2,3,4,0\n", ":1: .* may be 'width' or 'dim_w'"),
        ("img,cx,cy,w,h,theta\na,NA,NA,NA,NA,NA\nb,1,2,3,4,0\n", ":2: 'NA' is not a number"),
        ("img,cx,cy,w,h,theta\n,px,px,px,px,deg\nb,1,2,3,4,5\n", ":2: 'px' is not a number"),
        ("a.png,10,10,,,1,2,3,4\n" + lines(QUADS, ",", before="b.png,"), ":1: '' is not a number"),
        ("a.png,NA,NA,30,10,1,2,3,4\n" + lines(QUADS, ",", before="b.png,"), ":1: 'NA' is not a number"),
        ("ship 0.1 0.2\n" + lines(FRACTIONS, before="ship "), ":1: found 3 fields"),
        (lines(QUADS, before="3 "), ":1: .* the first or the last"),
        (lines(DEGREES, ","), ":1: five numbers with no header .* give --format degrees$"),
        (CSV, ":1: five numbers with no header .* give --format radians or --format degrees"),
        ("cx,cy,w,h,theta\n" + lines(DEGREES, ","), ":3: the angle 36.8699 .* --format degrees"),
        (lines(QUADS, after=" -80 500 600 3 4"), ":1: the last five numbers do not describe"),
        ("10 50 52 11 200 201 230 900 ship 0\n" * 4, " has the layout of dota, but 4 of its 4"),
        (DOTA * 150 + "1 2 3 4 5 6 7 inf ship 0\n", ":301: inf is not a number"),
        (DOTA * 150 + "\n1 2 3 4 5 6 7 inf ship 0\n", ":302: inf is not a number"),
        (ROLABELIMG.replace(">0.0<", ">45<"), ":2: <robndbox> has the angle 45"),
        ("xmin,ymin,xmax,ymax,class\n1,2,30,40,1\n", ":1: the header"),
        ("cx,cy,w,h,theta,w\n1,2,3,4,0,5\n", ":1: two columns are named 'w'"),
        ("x1,y1,x2,y2,x3,y3,x4,y4,x5,y5\n0,0,9,0,12,5,9,9,0,9\n", ":1: the header names over four points"),
        ("cx,cy,w,h,theta,class\n1,2,3,4,0,1\n1,2,3,0,1\n", ":3: found 5 fields"),
        ("cx;cy;w;h;theta\n1,200;2;3;4;0\n", ":2: '1,200' is ambiguous"),
        ("id,cx,cy,w,h,theta\na,1,2,3,4,0\nTotal,1,2,3,4,0\n", ":3: a row of totals"),
        ("cx,cy,w,h,theta\n" + CSV + "#DIV/0!,2,3,4,0\n", ":4: '#DIV/0!' is not a number"),
        (ROLABELIMG.replace("117.0", "x"), ":3: <cx> holds 'x'"),
        (HRSC.replace("<mbox_w>50.0</mbox_w>", ""), ":3: <HRSC_Object> has no <mbox_w>"),
        (HRSC[:-5], ":4: broken XML"),
        (DOTA.encode("utf-16"), " has NUL bytes"),
        ("1 " * 60_000, ":1: longer than the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_file_and_line(tmp_path, text, message):
    with pytest.raises(InputError, match=r"a\.txt" + message):
        read(tmp_path, text)


def test_format_settles_what_is_ambiguous(tmp_path):
    np.testing.assert_allclose(read(tmp_path, lines(DEGREES), "degrees").boxes, BOXES)
    np.testing.assert_allclose(read(tmp_path, lines(DEGREES), "radians").boxes, DEGREES)
    np.testing.assert_allclose(read(tmp_path, lines(QUADS, after=" 3"), "DOTA").boxes, BOXES, atol=1e-9)
    with pytest.raises(InputError, match="is not a class"):
        read(tmp_path, YOLO, "dota")
    with pytest.raises(InputError, match="unknown format 'kitti'"):
        read(tmp_path, DOTA, "kitti")
    with pytest.raises(InputError, match="--image-size"):
        read(tmp_path, YOLO, image_size=None)


@pytest.mark.parametrize(("format", "text"), [s for s in SPELLINGS if s[0] not in ("hrsc2016", "rolabelimg")])
def test_a_long_file_is_read_as_a_short_one(tmp_path, format, text):
    """From 200 rows on, Arrow parses them."""
    *above, first, second = [line for line in text.strip("\n").split("\n") if line not in ("", "# done")]
    short = read(tmp_path, text)
    found = read(tmp_path, "\n".join(above + [first, second] * 150))
    assert (found.formats, found.classes) == ({format: 300}, short.classes)
    np.testing.assert_allclose(found.boxes, np.tile(BOXES, (150, 1)), atol=1e-9)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (DOTA, "gsd:1\r" + DOTA.replace("\n", "\r\n\r\n")),
        (DOTA, ""),
        (DOTA, "ship\nplane\n"),
        (DOTA, lines(FRACTIONS, after=" ship 1")),
        (DOTA, lines(QUADS * 3, before="9001 0.9 ").replace("30\n", "1\n").replace("108\n", "1\n")),
        (DOTA, DOTA + "1 2 3\n"),
        (YOLO, "\ufeff" + YOLO.replace("3 ", "4 ", 1).strip()),
        (YOLO, DOTA),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("place", ["00", "11"])
def test_many_files_read_as_one_give_what_each_gives_alone(tmp_path, monkeypatch, usual, odd, place):
    write(tmp_path, {f"{i:02}.txt": usual * 4 for i in range(30)} | {f"{place}.txt": odd})

    def outcome():
        try:
            found = read_boxes(tmp_path, image_size=SIZE)
        except InputError as error:
            return str(error)
        names = (
            [found.classes[i] for i in found.class_index],
            [found.images[i].name for i in found.image_index],
        )
        return found.corners.tolist(), names, found.difficult.tolist(), found.formats, found.files

    together = outcome()
    monkeypatch.setattr(reader, "_SHORTEST_RUN", 100)
    assert together == outcome()


def test_a_baseline_needs_no_format_for_five_numbers(tmp_path):
    write(tmp_path, {"a.csv": "0,1,2,3,4\n" + CSV, "b.txt": DOTA})
    with pytest.raises(InputError, match="--format radians"):
        read_boxes(tmp_path)
    np.testing.assert_allclose(read_boxes(tmp_path, rules=1).boxes, np.tile(BOXES, (2, 1)), atol=1e-9)


def test_an_option_with_no_effect_is_named(tmp_path):
    assert "--image-size had no effect" in table(profile(read(tmp_path, CSV, "radians"))).note
    assert "--format degrees had no effect" in table(profile(read(tmp_path, lines(QUADS), "degrees"))).note
    assert "no effect" not in table(profile(read(tmp_path, YOLO))).note


def test_a_few_degenerate_boxes_are_kept_where_the_folder_shows_the_format(tmp_path):
    found = read_boxes(write(tmp_path, {"a.txt": "5 5 5 5 9 9 9 9 ship 0\n", "b.txt": DOTA}))
    assert (len(found.boxes), profile(found).degenerate) == (3, 1)


def test_a_folder_is_counted_and_its_other_files_are_reported(tmp_path):
    others = {
        "LICENSE": "Free",
        "README.txt": "For example:\n" + DOTA,
        "a/names.txt": "ship\nplane\n",
        "a/p.png": b"\x89PNG\0",
        "metrics.csv": "epoch,a,b,c,d\n1,2,3,4,5\n",
    }
    labels = {
        "a/b/1.TXT": DOTA + "5 5 5 5 9 9 9 9 ship 2\n",
        "a/empty.txt": "",
        "c/gt_1.txt": lines(QUADS[:1], ",", after=",2015"),  # only its neighbour tells what it is
        "c/gt_2.txt": lines(QUADS[1:], ",", after=",###"),
        "d.xml": ROLABELIMG.replace("\n", "<object><bndbox/></object>", 1),
    }
    write(tmp_path, others | labels | {"a/._1.txt": b"\0\5"})
    (tmp_path / "a/loop").symlink_to(tmp_path)
    found = read_boxes(tmp_path)
    assert found.formats == {"dota": 3, "icdar2015": 2, "rolabelimg": 2}
    seen = profile(found)
    counts = seen.files, seen.difficult, seen.ignored, seen.unreadable, seen.degenerate, seen.skipped_bndbox
    assert counts == (5, 1, 1, 1, 1, 1)
    assert set(found.skipped_files) == {tmp_path / name for name in others}
    np.testing.assert_allclose(np.delete(found.boxes, 2, axis=0), np.tile(BOXES, (3, 1)), atol=1e-9)


@pytest.mark.parametrize("name", ["license-plate-1_jpg.rf.ab.txt", "Licence 2.txt", "classes-3.txt"])
def test_an_image_may_be_named_like_prose(tmp_path, name):
    found = read_boxes(write(tmp_path, {name: DOTA, "LICENSE.txt": DOTA, "README.roboflow.txt": DOTA}))
    assert (len(found.boxes), len(found.skipped_files)) == (2, 2)


@pytest.mark.parametrize("short", [lines(FRACTIONS[:1]), "3 0.1 0.2 x 0.4 0.5 x 0.7 0.8\n", "3 0.1 0.2\n"])
def test_a_broken_file_among_labels_is_an_error(tmp_path, short):
    with pytest.raises(InputError, match=r"a\.txt:1: "):
        read_boxes(write(tmp_path, {"a.txt": short, "b.txt": YOLO}), image_size=SIZE)


def test_no_boxes_and_too_many(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no rotated boxes"):
        read_boxes(write(tmp_path, {"a.txt": "gsd:1\n"}))
    monkeypatch.setattr(folders, "MAX_BYTES", 20)
    with pytest.raises(InputError, match="more than the limit"):
        read(tmp_path, DOTA)


def test_profile(tmp_path):
    rows = [
        [0, 0, 10, 10.5, 0.5],
        [0, 0, 40, 20, 1.56],
        [0, 0, 30, 90, -3.14],
        [0, 0, 40, 160, 1],
        [0, 0, 9, 0, 0],
    ]
    found = profile(read(tmp_path, lines(rows, ","), "radians"))
    assert (found.near_square, found.near_boundary, found.degenerate) == (0.25, 0.5, 1)
    assert (found.short_side["p50"], found.aspect["p50"]) == (25, 2.5)
    assert json.loads(json.dumps(as_dict(found)))["boxes_read"] == 5
    assert "1 degenerate" in table(found).note
    assert table(profile(read(tmp_path, lines(rows[-1:], ","), "csv", None))).note == "Kept: 1 degenerate."


@click.command()
@reports
@boxes_options
def command(annotations):
    return Document("test", [str(annotations and annotations.boxes[0].round().tolist())]), True


def test_options(tmp_path):
    folder = str(write(tmp_path / "labels", {"deep/a.txt": YOLO}))

    def run(*arguments):
        result = CliRunner().invoke(command, arguments)
        return result.output + str(result.exception)

    assert run().startswith("None")
    assert "[30.0, 25.0, 40.0, 10.0, 0.0]" in run("--boxes", folder, "--image-size", "400x200")
    assert "[30.0, 50.0, 40.0, 20.0, 0.0]" in run("--boxes", folder, "--image-size", "400")
    assert "not a size" in run("--boxes", folder, "--image-size", "0x5")
    assert "--format needs --boxes" in run("--format", "dota")
    assert "--image-size needs --boxes" in run("--image-size", "640")
    assert "would overwrite" in run("--boxes", folder, "--image-size", "9", "--csv", f"{folder}/deep/a.txt")
    assert (tmp_path / "labels/deep/a.txt").read_text() == YOLO


def test_the_commands_import_nothing_heavy():
    code = "import sys, rotbench.cli.boxes, rotbench.cli.score; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_only_reading_a_file_needs_the_parsers():
    code = (
        "import sys, rotbench.annotations, rotbench.checks.run, rotbench.cli.speed;"
        "sys.exit(bool(sys.modules.keys() & {'pyarrow', 'msgspec', 'yaml'}))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("column", ["angle", "Rotation", "rot", "r"])
def test_an_angle_column_needs_a_unit_whatever_its_values(tmp_path, column):
    text = f"cx,cy,w,h,{column}\n100,50,200,20,3\n100,90,200,20,-0.5\n"
    for format in (None, "csv"):
        with pytest.raises(InputError, match=r"a\.txt:1: .* may hold degrees or radians"):
            read(tmp_path, text, format)
    np.testing.assert_allclose(read(tmp_path, text, "degrees").boxes[:, 4], np.radians([3, -0.5]))
    assert read(tmp_path, text, "radians").boxes[:, 4].tolist() == [3, -0.5]
    assert read_boxes(tmp_path, rules=1).boxes[:, 4].tolist() == [3, -0.5]
    assert read(tmp_path, text.replace(f"h,{column}", "h,theta")).boxes[:, 4].tolist() == [3, -0.5]


@pytest.mark.filterwarnings("ignore")  # NumPy and Python warn about some headers before they fail on them
def test_a_damaged_npy_header_is_read_or_refused(tmp_path):
    np.save(path := tmp_path / "a.npy", BOXES)
    intact, refused = path.read_bytes(), 0
    for place in range(6, 72):
        for byte in b"\0(['-9":
            path.write_bytes(intact[:place] + bytes([byte]) + intact[place + 1 :])
            try:
                read_boxes(path)
            except InputError:
                refused += 1
    assert refused > 300
