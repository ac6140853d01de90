"""Which images are held out, which regions are ignored, and how a folder of an earlier release differs."""

import json
import shutil
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("torchvision")

from rotbench.detector.data.batches import Batches
from rotbench.detector.data.crops import Cropped
from rotbench.detector.data.dataset import read_dataset
from rotbench.detector.data.images import check_images
from rotbench.detector.data.tiled import Tiled
from rotbench.detector.recipe import PAPER
from rotbench.errors import InputError
from rotbench.output.progress import silent
from tests.rotbench.detector.test_detector_train import checkpoint, train

SHIP = "10 10 40 10 40 22 10 22 ship 0\n"
COCO_SHIP = {"category_id": 1, "segmentation": [[10, 10, 40, 10, 40, 22, 10, 22]]}
DONT_CARE = "30 30 60 30 60 60 30 60 DontCare 0\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_images(folder, names, labels=SHIP, images="images", annotations="labelTxt"):
    """Write BMP files, whose bytes do not depend on the version of a compression library."""
    for name in names:
        write(f"{folder}/{annotations}/{name}.txt", labels)
        Path(folder, images).mkdir(exist_ok=True)
        colour = tuple(zlib.crc32(name.encode()).to_bytes(4)[:3])
        Image.new("RGB", (64, 64), colour).save(f"{folder}/{images}/{name}.bmp")


def read(data, val=None):
    return read_dataset(Path(data), val and Path(val), None, 1, silent)


def split(data, val=None):
    dataset = read(data, val)
    return [" ".join(image.path.stem for image, _ in part) for part in (dataset.train, dataset.held_out)]


def roboflow_names(originals):
    return [
        f"img{number}_jpg.rf.{number:016x}{copy:016x}" for number in range(originals) for copy in range(3)
    ]


def test_augmented_copies_and_tiles_stay_with_their_original():
    names = roboflow_names(10)
    names += [f"img{number}_jpg-rf-{'a' * 32}_jpg.rf.{'b' * 32}" for number in range(10)]  # exported twice
    names += [f"img{number}__1__0___0_png.rf.{'c' * 32}" for number in range(10)]
    write_images("data", [*names, *(f"img{number}" for number in range(10))])
    training, held_out = ({name[:4] for name in part.split()} for part in split("data"))
    assert (len(training), len(held_out), training & held_out) == (8, 2, set())


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"train": "a b", "val": "c", "trainval": "a b c", "test": "d e"}, ["a b c", "d e"]),
        ({"Main/train": "a b", "Main/val": "c", "Main/test": "d e"}, ["a b c", "d e"]),
        ({"train": "a b", "val": "c", "trainval": "a b c", "test": "absent"}, ["a b", "c"]),
        ({"main/Train": "images/a.bmp B.BMP d", "main/Val": "d"}, ["a b", "d"]),
        ({"test": "b"}, ["a c d e f", "b"]),
    ],
)
def test_the_lists_in_image_sets_decide_the_split(lists, expected):
    write_images("data", "abcdef", images="JPEGImages", annotations="Annotations")
    for name, text in lists.items():
        write(f"data/ImageSets/{name}.txt", "\ufeff" + text.replace(" ", " \r\n") + "\r\n\r\n")
    assert split("data") == split("data/Annotations") == expected


def test_both_layouts_of_hrsc2016_have_its_split():
    for name, text in {"train": "a\nb", "val": "c", "trainval": "a\nb\nc", "test": "d\ne"}.items():
        write(f"hrsc/ImageSets/{name}.txt", text)
    write_images("hrsc/Train", "abc", images="AllImages", annotations="Annotations")
    write_images("hrsc/Test", "de", images="AllImages", annotations="Annotations")
    assert split("hrsc") == split("hrsc/Train", "hrsc/Test") == ["a b c", "d e"]
    assert split("hrsc/Train") == ["a b", "c"]
    assert "do not divide these images" in read("hrsc/Test").notes[0]
    write_images("hrsc/FullDataSet", "abcdef", images="AllImages", annotations="Annotations")
    for data in ("hrsc", "hrsc/FullDataSet", "hrsc/FullDataSet/Annotations"):
        assert split(data) == split(data, "hrsc/Test") == ["a b c", "d e"]
    assert read("hrsc").notes == [
        "The split is the one in hrsc/ImageSets. The images of test.txt are held out.",
        "Left out: 1 image that none of its lists names.",
    ]


def write_coco(path, names, annotations):
    coco = {
        "images": [{"id": number, "file_name": f"{name}.bmp"} for number, name in enumerate(names)],
        "categories": [{"id": 1, "name": "ship"}],
        "annotations": [each | {"image_id": image} for image in range(len(names)) for each in annotations],
    }
    write(path, json.dumps(coco))


def test_label_files_that_name_their_split_decide_it():
    write_images("data", "abcde", annotations="unused")
    shutil.rmtree("data/unused")
    rows = [{"type": "dataset", "task": "obb", "class_names": {"0": "ship"}}]
    ship = {"width": 64, "height": 64, "annotations": {"obb": [[0, 0.1, 0.1, 0.6, 0.1, 0.6, 0.3, 0.1, 0.3]]}}
    for name, part in zip("abcde", ["train", "val", "train", "test", "train"], strict=True):
        rows.append({"type": "image", "file": f"{name}.bmp", "split": part} | ship)
    write("data/set.ndjson", "\n".join(map(json.dumps, rows)))
    assert split("data/set.ndjson") == ["a c e", "b"]

    write_coco("data/annotations/instances_train.json", "abc", [COCO_SHIP])
    write_coco("data/annotations/instances_test.json", "de", [COCO_SHIP])
    assert split("data") == ["a b c", "d e"]
    write_coco("data/annotations/instances_test.json", "de", [])
    assert sorted(" ".join(split("data")).split()) == ["a", "b", "c"]


def png_of_16_bits(colour_type, channels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, colour_type, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + chunk(b"IDAT", zlib.compress(b"\0" + b"\7\xff" * channels))
        + chunk(b"IEND", b"")
    )


def tiff_of_16_bits():
    tags = {256: 1, 257: 1, 258: 16, 259: 1, 262: 2, 273: 8, 277: 3, 278: 1, 279: 6}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return (
        b"II*\0" + struct.pack("<I", 14) + b"\xff\7" * 3 + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


@pytest.mark.parametrize(
    "content",
    [png_of_16_bits(2, 3), png_of_16_bits(6, 4), png_of_16_bits(4, 2), tiff_of_16_bits()],
    ids=["RGB", "RGBA", "grey and alpha", "TIFF"],
)
def test_an_image_of_16_bits_per_channel_is_refused(content):
    write("deep", content)
    with pytest.raises(InputError, match="deep has more than 8 bits per channel"):
        check_images([Path("deep")], 1, silent)
    assert check_images([Path("deep")], 1, silent, rules=1)[0].width == 1


@pytest.mark.parametrize("name", ["RGB.tif", "1.tif", "RGBA.png", "P.png", "RGB.jpg", "RGB.webp"])
def test_an_image_of_8_bits_or_fewer_is_accepted(name):
    Image.new(Path(name).stem, (3, 2)).save(name)
    assert check_images([Path(name)], 1, silent)[0].width == 3


@pytest.mark.parametrize("kind", ["DontCare", "###", "crowd", "difficult"])
@pytest.mark.parametrize("source", [Tiled, Cropped])
def test_regions_reach_the_batch_as_regions_and_difficult_objects_as_objects(kind, source):
    labels = {
        "DontCare": SHIP + DONT_CARE,
        "###": "10,10,40,10,40,22,10,22,EXIT\n30,30,60,30,60,60,30,60,###\n",
        "difficult": SHIP + DONT_CARE.replace("DontCare 0", "ship 1"),
    }
    if kind == "crowd":
        crowd = {"category_id": 1, "iscrowd": 1, "bbox": [30, 30, 30, 30], "segmentation": {"counts": [0]}}
        write_images("data", "ab")
        write_coco("data/coco.json", "ab", [COCO_SHIP, crowd])
        dataset = read("data/coco.json")
    else:
        write_images("data", "ab", labels[kind])
        dataset = read_dataset(Path("data"), None, "icdar2015" if kind == "###" else None, 1, silent)
    assert len(dataset.classes) == 1
    recipe = replace(
        PAPER, tile=64, size=64, overlap=0, crop=512 if source is Cropped else None, augment=False
    )
    tiles = source(dataset, recipe, Path("tiles"))
    batch = Batches(tiles, recipe, 0)[0]
    assert (batch.counts, len(batch.regions[0])) == (([2], 0) if kind == "difficult" else ([1], 1))
    assert set(batch.classes.tolist()) == {0}


def test_a_tile_keeps_a_region_whose_centre_lies_outside_it_and_needs_an_object():
    write_images("data", "ab", "2 2 12 2 12 8 2 8 ship 0\n20 20 64 20 64 64 20 64 DontCare 0\n")
    (tile,) = Tiled(read("data"), replace(PAPER, tile=32, overlap=0), Path("tiles")).tiles
    assert np.array_equal(tile.objects.classes, [0, -1])


# Release 0.2.0 wrote these settings for the data of the next test.
RELEASE_SETTINGS = {
    "data": "folder 4609ab9ec06d98af",
    "backbone": "small",
    "weights": "none",
    "optimiser": "muon",
    "epochs": 1,
    "batch_size": 8,
    "lr": 0.006,
    "tile": 64,
    "overlap": 30,
    "size": 73,
    "augment": False,
    "balance": True,
    "refine": False,
    "head": None,
    "convention": "oc",
    "box_weight": 1.0,
    "crop": 96,
    "anchor_sizes": [[16.0, 21.1], [27.9, 36.8], [48.5, 64.0]],
    "anchor_ratios": [0.4, 1, 2.5],
}
RELEASE_HELD_OUT = [
    "img1_jpg.rf.00000000000000010000000000000000",
    "img2_jpg.rf.00000000000000020000000000000000",
]


def write_data_that_the_rules_change():
    names = roboflow_names(3)
    write_images("data", names, SHIP + DONT_CARE)
    write("data/ImageSets/test.txt", "\n".join(names[:3]))
    return names


def test_a_folder_of_release_0_2_keeps_its_split_and_its_classes():
    names = write_data_that_the_rules_change()
    write("old/experiment.json", json.dumps({"format_version": 1, "settings": RELEASE_SETTINGS}))
    assert "An earlier release began this folder" in train("--data", "data", "--out", "old")
    assert sorted(path.stem for path in Path("old/labelTxt").iterdir()) == RELEASE_HELD_OUT
    assert checkpoint("old")["classes"] == ["dontcare", "ship"]

    arguments = "--data", "data", "--backbone", "small", "--epochs", "1", "--out", "new"
    output = train(*arguments)
    assert "Training ignores 6 regions" in output
    assert sorted(path.stem for path in Path("new/labelTxt").iterdir()) == names[:3]
    assert Path(f"new/labelTxt/{names[0]}.txt").read_text().endswith(" DontCare 1\n")
    assert checkpoint("new")["classes"] == ["ship"]
    assert train(*arguments) == output
