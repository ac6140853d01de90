"""rotbench train, as a user runs it."""

import json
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
from rotbench.detector import training
from rotbench.detector.scenes import SIDE, Scenes
from tests.torchrun import torchrun

TINY = ("--scenes", "8", "--epochs", "2", "--batch-size", "4")
SMALL = ("--backbone", "small", "--tile", "96", "--epochs", "1")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*arguments, code=0):
    result = CliRunner().invoke(main, ["train", "--device", "cpu", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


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


def checkpoint(out):
    (path,) = Path(out).glob("*/seed0/checkpoint.pt")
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
    arguments = "--data data --test data/val/images --backbone small --tile 84 --size 96 --batch-size 8"
    output = train(*arguments.split(), "--epochs", "3", "--out", "run", "--json", "train.json")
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
    monkeypatch.setattr(training.Run, "train", None)
    assert train(*both) == output


def test_an_interrupted_run_resumes_to_the_same_weights(monkeypatch):
    train(*TINY, "--out", "whole")
    step, steps = training.Run._step, []

    def interrupted_once(run, *arguments):
        steps.append(run.tally.step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        step(run, *arguments)

    monkeypatch.setattr(training.Run, "_step", interrupted_once)
    train(*TINY, "--out", "parts", "--checkpoint-seconds", "0", code=130)
    train(*TINY, "--out", "parts")
    assert steps == [0, 1, 2, 3, 3]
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
    assert "1 image (1 tile, 1 an epoch), 1 held out" in output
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


def test_a_loss_that_diverges_is_reported_beside_the_others(monkeypatch):
    monkeypatch.setattr(training, "MAX_SKIPPED_IN_A_ROW", 2)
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
    with FileLock("run/.rotbench.lock"):
        assert "another rotbench train" in refused(*TINY, "--out", "run")
    path = Path("run/modulated_8p/seed0/checkpoint.pt")
    torch.save(checkpoint("run") | {"format_version": 2}, path)
    assert "later release" in refused(*TINY, "--out", "run")
    path.write_bytes(path.read_bytes()[:1000])
    assert f"{path} is damaged" in refused(*TINY, "--out", "run")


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
