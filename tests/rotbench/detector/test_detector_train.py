"""rotbench train, as a user runs it."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

pytest.importorskip("torchvision")

from filelock import FileLock

from rotbench.cli import main
from rotbench.detector.data.dataset import read_dataset
from rotbench.detector.data.scenes import SIDE, Scenes
from rotbench.detector.layout import Layout
from rotbench.detector.report import folder_document
from rotbench.detector.storage import digest, file_digest, save_record
from rotbench.detector.training import loop, tally
from rotbench.detector.training.loss_files import forget_modules
from rotbench.errors import InputError
from rotbench.output.progress import silent
from tests.torchrun import torchrun

TINY = ("--scenes", "8", "--epochs", "2", "--batch-size", "4")
SMALL = ("--backbone", "small", "--tile", "96", "--epochs", "1")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*arguments, code=0):
    result = CliRunner().invoke(main, ["train", "--device", "cpu", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return re.sub(r"(?m)^\[\d+/\d+\] .*\n", "", result.output)  # a slow run prints its progress too


def refused(*arguments):
    """The error, which must be one line and leave every file as it was."""
    before = files()
    output = train(*arguments, code=2)
    assert output.startswith("Error: ")
    assert output.count("\n") == 1
    assert files() == before
    return output


def files():
    return {
        path: (path.stat().st_mtime_ns, path.stat().st_size)
        for path in Path().rglob("*")
        if path.is_file() and path.suffix not in (".lock", ".pyc")
    }


def read(path):
    return json.loads(Path(path).read_text())


def checkpoint(out, seed=0):
    (path,) = Path(out).glob(f"*/seed{seed}/checkpoint.pt")
    return torch.load(path, weights_only=True)


def dota_folder(folder, images, across=2, first=0):
    """Each image is a mosaic of scenes."""
    scenes = Scenes(1)
    for part in ("images", "labelTxt"):
        Path(folder, part).mkdir(parents=True)
    for number in range(first, first + images):
        pixels, lines = (
            np.zeros((across * SIDE, across * SIDE, 3), np.uint8),
            ["imagesource:none", "gsd:null"],
        )
        for cell, (y, x) in enumerate(SIDE * np.array(list(np.ndindex(across, across))), number * across**2):
            pixels[y : y + SIDE, x : x + SIDE] = scenes.held_out_pixels(cell)
            for quad, kind, _ in zip(*scenes.held_out_objects(cell), strict=True):
                corners = " ".join(f"{value:.1f}" for value in (quad + np.array([x, y])).ravel())
                lines.append(f"{corners} {scenes.classes[kind]} 0")
        Image.fromarray(pixels).save(f"{folder}/images/P{number}.png", compress_level=0)
        Path(f"{folder}/labelTxt/P{number}.txt").write_text("\n".join(lines))


def test_it_learns_a_dota_folder_and_score_reads_what_it_writes():
    dota_folder("data/train", 24, across=3)
    dota_folder("data/val", 3, across=3, first=24)
    arguments = "--data data --test data/val/images --backbone small "
    output = train(*arguments.split(), "--epochs", "48", "--out", "run", "--json", "train.json")
    (run,) = read("train.json")["runs"]
    assert run["head"] == 8
    assert run["map50"] > 0.5
    folder = Path("run", run["folder"])
    scored = CliRunner().invoke(
        main, ["score", f"{folder}/Task1", "data/val/labelTxt", "--json", "score.json"]
    )
    assert scored.stdout in output
    assert read("score.json")["map50_95"] == run["map50_95"]
    (submission,) = folder.glob("Task1_test_*")
    assert (submission / "Task1_long.txt").read_text() == (folder / "Task1/Task1_long.txt").read_text() != ""
    for picture in ("run/curves.png", folder / "detections.png"):
        assert np.asarray(Image.open(picture)).std() > 10


def test_one_table_for_several_losses_and_seeds_and_nothing_is_done_twice(monkeypatch):
    train(*TINY, "--loss", "eel", "--out", "run")
    first = Path("run/eel/seed0/checkpoint.pt").read_bytes()
    both = (*TINY, "--loss", "eel", "--loss", "smooth_l1", "--seeds", "2", "--out", "run")
    output = train(*both, "--json", "run/table.json")
    assert Path("run/eel/seed0/checkpoint.pt").read_bytes() == first
    assert Path("run/eel/seed1/checkpoint.pt").read_bytes() != first
    assert "not DOTA figures" in output
    assert "eel > smooth_l1" in output
    runs = {(run["loss"], run["seed"], run["step"]) for run in read("run/table.json")["runs"]}
    assert runs == {(loss, seed, 4) for loss in ("eel", "smooth_l1") for seed in (0, 1)}
    monkeypatch.setattr(loop.Run, "train", None)
    assert train(*both) == output


def test_every_loss_is_compared_with_the_first_and_only_the_papers_losses_get_their_gains():
    losses = ("smooth_l1", "modulated_5p", "l1", "smooth_l1:angle=tan")
    output = train(*TINY, *(f"--loss={loss}" for loss in losses), "--json", "run.json")
    saved = read("run.json")
    assert [(claim["better"], claim["worse"], claim["gain"]) for claim in saved["claims"]] == [
        ("modulated_5p", "smooth_l1", 2.35)
    ]
    assert [(pair["better"], pair["worse"]) for pair in saved["over_first"]] == [
        ("l1", "smooth_l1"),
        ("smooth_l1:angle=tan", "smooth_l1"),
    ]
    assert "smooth_l1:angle=tan > smooth_l1" in output.partition("Other gains over the first loss")[2]


def test_each_loss_has_its_own_weight_and_a_folder_is_read_without_training():
    Path("mine.py").write_text(
        "import rotloss\n\ndef f(p, t):\n    return rotloss.gwd_loss(p, t, reduction='none')\n"
    )
    losses = ("Wide=gwd@5", "gwd", "eel:tsize=20", "mine.py:f@5")
    train(*TINY, *(f"--loss={loss}" for loss in losses), "--out", "run", "--json", "run.json")
    train(*TINY, "--loss", "gwd", "--box-weight", "5", "--out", "shared")
    weights = {path.parts[1]: torch.load(path)["model"] for path in Path("run").glob("*/seed0/checkpoint.pt")}
    torch.testing.assert_close(weights["gwd@5"], checkpoint("shared")["model"], rtol=0, atol=0)
    assert not torch.equal(*(weights[name]["head.regress.layers.0.bias"] for name in ("gwd", "gwd@5")))
    saved = read("run.json")
    assert [(claim["better"], claim["worse"]) for claim in saved["claims"]] == [
        ("eel:tsize=20", "Wide@5"),
        ("eel:tsize=20", "gwd"),
    ]
    assert [pair["worse"] for pair in saved["comparisons"]] == ["Wide@5", "gwd", "eel:tsize=20"]
    by_loss = {run["loss"]: run["map50_95"] for run in saved["runs"]}
    assert [by_loss[saved["leaders"][place]] for place in ("worse", "better")] == sorted(by_loss.values())[
        -2:
    ]
    Path("run/kld/seed0").mkdir(parents=True)
    before, document = files(), folder_document(Path("run"))
    assert files() == before
    assert {run["loss"]: run["map50"] for run in document.data["runs"]} == {
        run["loss"]: run["map50"] for run in saved["runs"]
    }
    assert "Not finished, and left out: kld/seed0." in document.blocks
    ablation = train(*TINY, "--loss", "gwd@1|5", "--out", "run").partition("Ablation of weight in gwd")[2]
    for weight, loss in (("1", "gwd"), ("5", "Wide@5")):  # both were trained above
        assert re.search(rf"(?m)^{weight} .* {100 * by_loss[loss]:.2f}$", ablation)


def test_commands_share_a_folder_and_each_run_is_done_once(monkeypatch):
    Path("run/eel/seed0").mkdir(parents=True)
    monkeypatch.setattr(Layout, "check_free", lambda layout: None)
    other, begun, original = FileLock("run/eel/seed0/.rotbench.lock"), [], loop.Run.train

    def train_while_the_other_ends(run, progress):
        begun.append(run.seed)
        other.release()
        original(run, progress)

    monkeypatch.setattr(loop.Run, "train", train_while_the_other_ends)
    other.acquire()
    train(*TINY, "--loss", "eel", "--seeds", "2", "--out", "run", "--json", "out.json")
    assert begun == [1, 0]
    assert [run["seed"] for run in read("out.json")["runs"]] == [0, 1]


def test_a_held_out_image_is_not_trained_on_but_a_stored_folder_keeps_its_images_and_settings():
    dota_folder("data/train", 3, across=1)
    dota_folder("data/val", 1, across=1, first=2)
    Image.open("data/val/images/P2.png").save("data/val/images/P2.bmp")  # other bytes, the same pixels
    Path("data/val/images/P2.png").unlink()
    output = train("--data", "data", *SMALL)
    assert "2 images" in output
    assert (
        "1 held-out image is among the training images, in 1 file.\nLeft out of training: P2.png." in output
    )
    assert "every training image" in refused("--data", "data/val", "--val", "data/val", *SMALL)

    whole = read_dataset(Path("data"), None, None, 0, silent)
    recipe = {"backbone": "small", "weights": "none", "optimiser": "adamw", "epochs": 2, "batch_size": 1}
    recipe |= {"lr": 0.004, "tile": 96, "overlap": 24, "size": 128, "augment": True, "balance": False}
    recipe |= {"refine": False, "head": None, "convention": "le90", "box_weight": 2.0}
    as_release_0_1_wrote_it = {"data": f"folder {whole.fingerprint()[:16]}"} | recipe
    save_record(Path("old/experiment.json"), {"settings": as_release_0_1_wrote_it})
    output = train("--data", "data", "--backbone", "small", "--out", "old")
    assert "train on them all the same" in output
    assert (checkpoint("old")["recipe"], checkpoint("old")["tally"]["step"]) == (recipe, 6)
    assert checkpoint("old")["model"]["head.regress.layers.4.weight"].shape == (6 * 8, 48, 3, 3)


def interrupt_at_step_3(monkeypatch):
    """Once. Returns the list of the steps that are begun."""
    step, steps = loop.Run._step, []

    def interrupted_once(run, *arguments):
        steps.append(run.tally.step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        step(run, *arguments)

    monkeypatch.setattr(loop.Run, "_step", interrupted_once)
    return steps


@pytest.mark.parametrize("settings", [TINY, ("--data", "data", "--backbone", "small", "--epochs", "8")])
def test_an_interrupted_run_resumes_to_the_same_weights(monkeypatch, settings):
    dota_folder("data", 2)
    train(*settings, "--out", "whole")
    steps = interrupt_at_step_3(monkeypatch)
    train(*settings, "--out", "parts", "--checkpoint-seconds", "0", code=130)
    as_release_0_1_wrote_it = {
        key: value for key, value in checkpoint("parts").items() if key != "loss_state"
    }
    torch.save(as_release_0_1_wrote_it, "parts/modulated_8p/seed0/checkpoint.pt")
    train(*settings, "--out", "parts")
    assert steps == [0, 1, 2, 3, *range(3, 9 if "--data" in settings else 4)]  # the ninth is on wide crops
    whole, parts = checkpoint("whole"), checkpoint("parts")
    assert whole["format_version"] == 1
    assert torch.equal(whole["curve"], parts["curve"])
    torch.testing.assert_close(whole["model"], parts["model"], rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_a_resnet_with_refinement_trains_alike_on_two_processes_and_on_one():
    dota_folder("data", 2, across=1)
    # Group norm, unlike batch norm, gives the same on half a batch.
    settings = "--weights none --refine --tile 96 --size 64 --epochs 2 --batch-size 2 --no-balance"
    arguments = ["--data", "data", *settings.split()]
    output = train(*arguments, "--out", "one")
    assert "1 image (1 tile, 1 per epoch), 1 held out" in output
    assert "resnet50+refine" in output
    assert torchrun("rotbench", "train", "--device", "cpu", "--out", "two", *arguments).count("Losses") == 1
    assert read("two/modulated_8p/seed0/run.json")["environment"]["processes"] == 2
    one, two = checkpoint("one"), checkpoint("two")
    torch.testing.assert_close(one["curve"], two["curve"], rtol=1e-3, atol=0)
    torch.testing.assert_close(one["model"], two["model"])


def test_a_users_loss_trains_and_an_edit_starts_a_new_run():
    Path("mine.py").write_text("def corners(pred, target):\n    return (pred - target).abs()[:, 7]\n")
    arguments = (*TINY, "--loss", "mine.py:corners", "--out", "run")
    assert "mine.py:corners failed on two (2, 5) tensors: IndexError" in refused(*arguments)
    train(*arguments, "--head", "8")
    assert (checkpoint("run")["curve"][:, 1] > 0).all()
    Path("mine.py").write_text(Path("mine.py").read_text().replace("7", "6"))
    train(*arguments, "--head", "8")
    assert len(list(Path("run").glob("corners-*/seed0/run.json"))) == 2


def test_an_edit_to_an_imported_module_or_a_new_parameter_starts_a_new_run():
    Path("parts_of_mine.py").write_text("POWER = 1\n")
    Path("mine.py").write_text(
        "def f(pred, target, alpha=1):\n    from parts_of_mine import POWER\n"
        "    return alpha * (pred - target).abs().sum(1) ** POWER\n"
    )

    def runs(*losses):
        train(*TINY, "--out", "run", *(f"--loss={loss}" for loss in losses))
        return sorted(path.name for path in Path("run").glob("f-*"))

    (first,) = runs("mine.py:f")
    # As release 0.1 named it.
    Path("run", first).rename(f"run/f-{digest(file_digest(Path('mine.py')))[:8]}")
    assert runs("Mine=mine.py:f") == [first]
    assert len(runs("mine.py:f:alpha=2", "mine.py:f")) == 2
    Path("parts_of_mine.py").write_text("POWER = 2.0\n")
    assert len(runs("mine.py:f", "l1")) == 3
    for path in Path("run").glob("*/seed0/checkpoint.pt"):
        path.unlink()
    found = folder_document(Path("run")).data
    losses = {"earlier mine.py:f", "earlier mine.py:f:alpha=2", "mine.py:f", "l1"}
    assert {run["loss"] for run in found["runs"]} == losses
    assert {found["leaders"]["better"], found["leaders"]["worse"]} == {"mine.py:f", "l1"}


def test_an_update_of_a_package_that_the_loss_imports_starts_a_new_run(monkeypatch):
    Path("mine.py").write_text(
        "import click, torch\ndef f(pred, target):\n    return (pred - target).abs().sum(1)\n"
    )

    def runs():
        train(*TINY, "--out", "run", "--loss", "mine.py:f@2")
        return sorted(Path("run").glob("f-*"))

    (first,) = runs()
    assert read(first / "seed0/run.json")["packages"].keys() == {"click"}
    first.rename(f"run/f-{digest(file_digest(Path('mine.py')))[:8]}@2")  # as release 0.2 named it
    assert runs() == [first]
    monkeypatch.setattr("rotbench.detector.training.loss_packages.version", lambda package: "1000")
    assert len(runs()) == 2
    losses = {run["loss"] for run in folder_document(Path("run")).data["runs"]}
    assert losses == {"earlier mine.py:f@2", "mine.py:f@2"}


LEARNING = """
import random
import numpy
import torch
SHIFT, SELDOM = torch.nn.Parameter(torch.randn(())), torch.nn.Parameter(torch.zeros(()))
OWN = numpy.random.default_rng(0), random.Random(0)

class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = torch.nn.Parameter(torch.rand(()) / 1000)
        self.lazy, self.own = torch.nn.LazyLinear(1), torch.Generator()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, pred, target):
        self.calls += 1
        noise = random.random() + torch.rand(len(pred)) + self.calls
        noise += sum(own.random() for own in OWN) + torch.rand((), generator=self.own)
        error = (pred - target + SHIFT).abs().sum(1) + self.lazy(pred - target).abs()[:, 0]
        return error * noise / self.log_scale.exp() + self.log_scale + (SELDOM if len(pred) > 2 else 0)

MODULE = Loss()

def function(pred, target):
    return MODULE(pred, target)
"""


@pytest.mark.parametrize("name", ["Loss", "function"])
def test_a_loss_learns_its_parameters_and_resumes_with_its_random_numbers(monkeypatch, name):
    Path("mine.py").write_text(LEARNING)
    arguments = (*TINY, "--loss", f"mine.py:{name}", "--checkpoint-seconds", "0")

    def in_a_new_process(*more, code=0):
        for name in [name for name in sys.modules if name.startswith("rotbench_user_mine")]:
            monkeypatch.delitem(sys.modules, name)
        train(*arguments, *more, code=code)

    in_a_new_process("--out", "whole", "--seeds", "2")
    in_a_new_process("--out", "second", "--seed", "1")
    interrupt_at_step_3(monkeypatch)
    in_a_new_process("--out", "parts", code=130)
    in_a_new_process("--out", "parts")
    *learned, calls = checkpoint("whole")["loss_state"]
    assert (len(learned), calls) == (5, 4)
    assert checkpoint("whole")["loss_unsaved"] == []
    assert all(value.abs().max() > 0.005 for value in learned)
    for seed, other in ((0, "parts"), (1, "second")):
        for key in ("model", "loss_state"):
            torch.testing.assert_close(
                checkpoint("whole", seed)[key], checkpoint(other, seed)[key], rtol=0, atol=0
            )


def test_state_that_cannot_be_saved_restarts_the_run_and_does_not_reach_the_next_seed(monkeypatch):
    Path("mine.py").write_text(
        "import itertools\nSTEPS = itertools.count(1)\n"
        "def f(pred, target):\n    return (pred - target).abs().sum(1) / next(STEPS)\n"
    )

    def in_a_new_process(*more, code=0):
        forget_modules([Path("mine.py").resolve()])
        return train(*TINY, "--loss", "mine.py:f", "--checkpoint-seconds", "0", *more, code=code)

    assert "started again" not in in_a_new_process("--out", "whole", "--seeds", "2")
    steps = interrupt_at_step_3(monkeypatch)
    in_a_new_process("--out", "parts", "--seed", "1", code=130)
    output = in_a_new_process("--out", "parts", "--seed", "1")
    assert "seed 1 started again from step 0: a checkpoint cannot hold the state in STEPS." in output
    assert torch.equal(checkpoint("whole", 1)["curve"], checkpoint("parts", 1)["curve"])
    in_a_new_process("--out", "parts", "--seed", "1")
    assert steps == [0, 1, 2, 3, 0, 1, 2, 3]


def test_state_in_an_installed_package_stops_the_command_before_the_next_seed(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/counting_loss.py").write_text(
        "STEPS = [0]\ndef f(pred, target):\n    STEPS[0] += 1\n"
        "    return (pred - target).abs().sum(1) / STEPS[0]\n"
    )
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    arguments = *TINY, "--loss", "counting_loss:f", "--seeds", "2", "--out", "run"
    assert "in an installed package (STEPS)" in train(*arguments, code=2)
    del sys.modules["counting_loss"]
    train(*arguments)
    assert len(list(Path("run").glob("*/seed*/run.json"))) == 2


def test_the_same_data_in_other_formats_is_the_same_run():
    """A folder of runs takes only data with the same images, corners and classes."""
    dota_folder("dota/train", 1, across=1)
    dota_folder("dota/val", 1, across=1, first=1)
    names = sorted(Scenes(1).classes)
    for part in ("train", "val"):
        (image,) = Path("dota", part, "images").iterdir()
        Image.open(image).crop((0, 0, 128, 64)).save(image)  # so that fractions are exact, and x and y differ
        rows = [
            line.split()
            for line in Path("dota", part, "labelTxt", f"{image.stem}.txt").read_text().split("\n")[2:]
        ]
        rows = [(np.array(row[:8], float), row[8]) for row in rows]
        yolo = [
            f"{names.index(name)} {' '.join(map(str, quad / np.tile([128, 64], 4)))}\n" for quad, name in rows
        ]
        shapes = [{"label": name, "points": quad.reshape(4, 2).tolist()} for quad, name in rows]
        coco = {
            "images": [{"id": 1, "file_name": image.name}],
            "categories": [{"id": i, "name": name} for i, name in enumerate(names)],
            "annotations": [
                {"image_id": 1, "category_id": names.index(name), "segmentation": [quad.tolist()]}
                for quad, name in rows
            ],
        }
        texts = {
            f"yolo/labels/{part}/{image.stem}.txt": "".join(yolo),
            f"labelme/{part}/{image.stem}.json": json.dumps({"shapes": shapes, "imagePath": image.name}),
            f"coco/annotations/{part}.json": json.dumps(coco),
        }
        for name, text in texts.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        for folder in (f"yolo/images/{part}", f"labelme/{part}", "coco/images"):
            shutil.copytree(image.parent, folder, dirs_exist_ok=True)
    Path("yolo/classes.txt").write_text("\n".join(names))
    output = train("--data", "dota", *SMALL, "--out", "run")
    for data in ("yolo", "labelme", "coco", "coco/annotations/train.json --val coco/annotations/val.json"):
        assert train("--data", *data.split(), *SMALL, "--out", "run") == output
    Path("yolo/data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {names}")
    assert train("--data", "yolo/data.yaml", *SMALL, "--out", "run") == output


def test_a_loss_that_diverges_is_reported_beside_the_others(monkeypatch):
    monkeypatch.setattr(tally, "MAX_SKIPPED_IN_A_ROW", 2)
    Path("mine.py").write_text("def nan(pred, target):\n    return (-pred[:, 2]).sqrt()\n")
    output = train(*TINY, "--loss", "mine.py:nan", "--loss", "eel", "--json", "out.json", code=1)
    assert "mine.py:nan, seed 0 was stopped at step 2" in output
    assert [(run["diverged"], run["step"]) for run in read("out.json")["runs"]] == [(True, 2), (False, 4)]


def test_out_never_takes_over_other_files():
    Path("mine").mkdir()
    Path("mine/curves.png").write_text("mine")
    assert "did not write" in refused(*TINY, "--out", "mine")
    train(*TINY, "--out", "run")
    assert "(lr 0.004, not 0.1)" in refused(*TINY, "--out", "run", "--lr", "0.1")
    assert "among the files" in refused(*TINY, "--out", "run", "--json", "run/experiment.json")
    path = Path("run/modulated_8p/seed0/checkpoint.pt")
    torch.save(checkpoint("run") | {"format_version": 2}, path)
    assert "later release" in refused(*TINY, "--out", "run")
    path.write_bytes(path.read_bytes()[:1000])
    assert f"{path} is damaged" in refused(*TINY, "--out", "run")
    save_record(path.with_name("run.json"), {"loss": "l1", "seed": 0, "head": 5})
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        folder_document(Path("run"))


def test_a_run_follows_its_data_when_it_moves_but_not_when_it_changes():
    dota_folder("data", 2, across=1)
    output = train("--data", "data", *SMALL, "--out", "run")
    shutil.move("data", "moved")
    assert train("--data", "moved", *SMALL, "--out", "run") == output
    Image.open("moved/images/P0.png").convert("L").save("moved/images/P0.png")
    assert "other settings (data " in refused("--data", "moved", *SMALL, "--out", "run")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("images/P1.png", lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        ("images/P1.png", lambda path: path.write_text("<html>"), "cannot read the image"),
        ("images/P1.png", lambda path: Image.new("I;16", (96, 96)).save(path), "8 bits"),
        ("images/P1.png", Path.unlink, "has no image"),
        ("images/P1.jpg", lambda path: Image.new("RGB", (9, 9)).save(path), "two images"),
        ("labelTxt/P1.txt", Path.unlink, "has no P1.txt"),
        ("labelTxt/P1.txt", lambda path: path.write_text("1 2 3 4 5 6 7 x ship 0"), "P1.txt:1: 'x'"),
        ("labelTxt/P1.txt", lambda path: path.write_text("Not Found"), "is not a box"),
        ("labelTxt/P1.txt", lambda path: path.write_text("0 0 9 0 9 9 0 9 ../up 0"), "file's name"),
    ],
)
def test_a_bad_file_stops_the_run_at_its_start(name, damage, message):
    dota_folder("data", 3, across=1)
    damage(Path("data", name))
    error = refused("--data", "data", *SMALL)
    assert message in error
    assert "P1." in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--loss nope", "unknown loss"),
        ("--loss eel@5,5", "as in kld:tau=1@5.5"),
        ("--loss a=eel --loss b=eel", "a and b are the same loss"),
        ("--loss eel@0", "must be above 0"),
        ("--loss a=eel --loss a=kld", "two losses are named a"),
        ("--loss eel --head 8", "takes boxes"),
        ("--loss mine.py:flat", "gives no gradient"),
        ("--tile 512", "needs --data"),
        ("--data .", "not in DOTA's layout"),
        ("--data . --weights none --overlap 599", "three quarters"),
        ("--lr nan", "finite"),
        ("--weights imagenet", "no pretrained weights"),
        ("--backbone resnet50 --weights missing.pt", "cannot read missing.pt"),
        ("--backbone resnet50 --weights mine.py", "mine.py is damaged"),
        ("--out mine.py/run", "cannot write mine.py/run"),
    ],
)
def test_bad_options_get_one_line(arguments, message):
    Path("mine.py").write_text("def flat(pred, target):\n    return pred.detach()[:, 0]\n")
    assert message in refused(*arguments.split())


def test_resnet18_starts_from_a_safetensors_file_and_trains_on_crops():
    from safetensors.torch import save_file
    from torchvision.models import resnet18

    dota_folder("data", 2)
    weights = resnet18().state_dict()
    save_file(weights, "blob")  # a download cache drops the suffix
    settings = ("--data", "data", "--epochs", "1", "--batch-size", "2", "--weights", "blob")
    assert "crops of" in train(*settings, "--backbone", "resnet18", "--refine", "--out", "run")
    trained = checkpoint("run")["model"]
    assert torch.equal(trained["backbone.body.conv1.weight"], weights["conv1.weight"])
    change = trained["backbone.body.layer3.0.conv1.weight"] - weights["layer3.0.conv1.weight"]
    assert 0 < change.abs().max() < 0.01

    assert "it fits --backbone resnet18" in refused(*settings, "--backbone", "resnet50")
    Path("blob").write_bytes(Path("blob").read_bytes()[:100_000])
    assert "damaged safetensors file" in refused(*settings, "--backbone", "resnet18")
