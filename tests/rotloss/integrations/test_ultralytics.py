"""Our losses in real, short Ultralytics training runs."""

import logging
import pickle
import runpy
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import rotloss
from rotloss import autograd
from rotloss.conventions import convert
from rotloss.fusing import kernels
from tests.pairs import nearby_pairs
from tests.rotloss.integrations.frameworks import prepare_ultralytics
from tests.support import cli, python
from tests.test_docstrings import run_examples

HOME = prepare_ultralytics()

from PIL import Image, ImageDraw  # noqa: E402
from ultralytics import YOLO  # noqa: E402
from ultralytics.models.yolo.obb import OBBValidator  # noqa: E402
from ultralytics.utils import LOGGER, SETTINGS  # noqa: E402

from rotloss.integrations.ultralytics import use_exact_iou, use_loss  # noqa: E402

ROOT = Path(__file__).parents[3]
SIZE = 96
ONE_BRANCH, TWO_BRANCHES = (str(ROOT / f"tests/data/ultralytics/{n}-branch-obb.yaml") for n in ("one", "two"))
# The box loss is called once per branch.
MODELS = [pytest.param(ONE_BRANCH, 1, id="yolo11"), pytest.param(TWO_BRANCHES, 2, id="yolo26")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ships")
    (folder / "images").mkdir()
    (folder / "labels").mkdir()
    for seed in range(4):
        boxes = nearby_pairs(3, seed)[1] * torch.tensor([0.2, 0.2, 0.7, 0.7, 1]) + torch.tensor(
            [28, 28, 0, 0, 0]
        )
        quads = convert(boxes, "radians", "corners").tolist()
        image = Image.new("RGB", (SIZE, SIZE))
        for quad in quads:
            ImageDraw.Draw(image).polygon(quad, fill="white")
        image.save(folder / f"images/{seed}.png")
        lines = [" ".join(["0", *(f"{number / SIZE:.5f}" for number in quad)]) for quad in quads]
        (folder / f"labels/{seed}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text(f"path: {folder}\ntrain: images\nval: images\nnames: [ship]\n")
    return str(folder / "data.yaml")


@pytest.fixture
def options(data, tmp_path):
    quick = {"epochs": 1, "imgsz": SIZE, "batch": 4, "workers": 0, "plots": False, "amp": False, "mosaic": 0}
    return {"data": data, "project": str(tmp_path), "device": "cpu", **quick}


@pytest.fixture
def launches(monkeypatch):
    """(formula, whether with a gradient) of each call that reaches a kernel."""
    seen, launcher = [], autograd.launcher

    def spy(backend, shape):
        def launch(variant, *arguments):
            seen.append((variant.plan().name, variant.plan().columns > 0))
            return launcher(backend, shape)(variant, *arguments)

        return launch

    for module in (autograd, kernels):
        monkeypatch.setattr(module, "launcher", spy)
    return seen


def first_step(model, options):
    """Trains, and returns the first step's loss, its terms and its gradient."""
    seen = []

    def watch(trainer):
        step = trainer.optimizer_step

        def record_and_step():
            gradient = torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.grad is not None])
            seen.append((trainer.loss.detach(), dict(trainer.loss_items), gradient))
            step()

        trainer.optimizer_step = record_and_step

    model.add_callback("on_train_start", watch)
    model.train(**options)
    return seen[0]


@pytest.mark.parametrize(("name", "branches"), MODELS)
def test_probiou_reproduces_the_stock_loss(name, branches, options, launches):
    stock, ours = YOLO(name), use_loss(YOLO(name), "probiou")
    expected = first_step(stock, options)
    assert not launches
    actual = first_step(ours, options)
    assert launches == [("probiou", True)] * branches + [("probiou", False)] * branches
    assert expected[1]["box_loss"] > 0
    torch.testing.assert_close(actual[:2], expected[:2], rtol=0, atol=1e-4)
    assert (actual[2] - expected[2]).norm() < 1e-3 * expected[2].norm()
    validation = [model.trainer.read_results_csv()["val/box_loss"][0] for model in (ours, stock)]
    assert validation[0] == pytest.approx(validation[1], abs=1e-4)


class Interrupted(Exception):
    pass


def interrupt(trainer):
    raise Interrupted


def interrupted(model, options):
    """The checkpoint after the first of two epochs."""
    model.add_callback("on_model_save", interrupt)
    with pytest.raises(Interrupted):
        model.train(**options | {"epochs": 2})
    return model.trainer.last


@pytest.mark.parametrize("load", [YOLO, lambda last: use_loss(YOLO(last))], ids=["no_call", "use_loss"])
@pytest.mark.parametrize(("name", "branches"), MODELS)
def test_resuming(name, branches, load, options, launches):
    last = interrupted(use_loss(YOLO(name), "eel", tsize=20, exact_iou=True), options)
    with zipfile.ZipFile(last) as checkpoint:  # it loads where this package is not installed
        assert b"rotloss." not in checkpoint.read(
            next(n for n in checkpoint.namelist() if n.endswith(".pkl"))
        )

    launches.clear()
    resumed = load(last)
    resumed.train(resume=True)
    assert resumed.trainer.start_epoch == 1
    assert launches == [("eel", True)] * branches + [("eel", False)] * branches
    assert resumed.model.rotloss == {"name": "eel", "settings": {"tsize": 20}, "exact_iou": True}
    assert "update_metrics" in vars(resumed.trainer.validator)  # it matches by exact IoU
    if branches == 2:  # the schedule that weighs the branches went on from the first epoch
        assert resumed.trainer.model.criterion.updates == 2


def test_a_loss_named_on_resuming_replaces_the_recorded_one(options, launches):
    last = interrupted(use_loss(YOLO(ONE_BRANCH), "eel"), options)
    launches.clear()
    use_loss(YOLO(last), "kld").train(resume=True)
    assert launches == [("kld", True), ("kld", False)]


@rotloss.fuse
def squared(pred, target, gain=1.0):
    return gain * (pred - target).square().sum(-1)


def test_a_fused_loss_trains_and_resumes(options, launches, monkeypatch):
    last = interrupted(use_loss(YOLO(ONE_BRANCH), squared, gain=1e-3), options)
    with monkeypatch.context() as patched:
        patched.delitem(rotloss.fusion.BY_ADDRESS, squared.address)
        with pytest.raises(ValueError, match=r"fused loss .*squared"):
            YOLO(last).train(resume=True)
    resumed = YOLO(last)
    resumed.train(resume=True)
    assert launches == [("squared", True), ("squared", False)] * 2
    assert resumed.model.rotloss["settings"] == {"gain": 1e-3}


def test_the_stock_trainer_refuses_to_resume_but_predicts(options):
    last = interrupted(use_loss(YOLO(ONE_BRANCH), "kld"), options | {"box": 3.5})
    program = f"""
import sys, torch
sys.modules["rotloss"] = None
from ultralytics import YOLO
print("found", len(YOLO({str(last)!r}).predict(torch.zeros(1, 3, 32, 32))))
YOLO({str(last)!r}).train(resume=True)
"""
    run = python("-c", program)
    assert "found 1" in run.stdout
    assert "this run uses the loss kld" in run.stderr.splitlines()[-1]

    assert cli("yolo", "train", "resume", f"model={last}").exit_code == 0
    finished = torch.load(last, weights_only=False)
    assert finished["train_args"]["box"] == 3.5
    assert finished["train_results"]["epoch"] == [1, 2]
    assert finished["model"].rotloss["name"] == "kld"


def test_a_run_of_the_first_release_resumes(options, launches):
    """Its gain is a plain number."""
    last = interrupted(use_loss(YOLO(ONE_BRANCH), "kld"), options)
    checkpoint = torch.load(last, weights_only=False)
    checkpoint["train_args"]["box"] = 7.5
    torch.save(checkpoint, last)
    YOLO(last).train(resume=True)
    assert launches == [("kld", True), ("kld", False)] * 2


def test_tuning_uses_the_loss(options, launches, tmp_path):
    use_loss(YOLO(ONE_BRANCH), "kld").tune(iterations=1, **options)
    assert launches == [("kld", True), ("kld", False)]
    assert YOLO(tmp_path / "tune/weights/best.pt").model.rotloss["name"] == "kld"


def test_a_distilled_model_keeps_its_record(options, trained, launches):
    student = use_loss(YOLO(TWO_BRANCHES), "kld")
    resumed = YOLO(interrupted(student, options | {"distill_model": str(trained[0].best)}))
    resumed.train(resume=True)
    assert launches.count(("kld", True)) == 4
    assert YOLO(resumed.trainer.best).model.rotloss == {"name": "kld", "settings": {}, "exact_iou": False}


def test_a_reloaded_model_validates_as_recorded_and_says_so(options, caplog, monkeypatch):
    model = use_exact_iou(YOLO(ONE_BRANCH))
    model.train(**options)
    monkeypatch.setattr(LOGGER, "propagate", True)
    for reloaded, metric in [
        (YOLO(model.trainer.best), "by exact IoU, as the checkpoint records"),
        (use_exact_iou(YOLO(model.trainer.best), False), "by ProbIoU"),
    ]:
        exact = []
        reloaded.add_callback("on_val_end", lambda v, exact=exact: exact.append("update_metrics" in vars(v)))
        with caplog.at_level(logging.INFO, LOGGER.name):
            reloaded.val(**{key: options[key] for key in ("data", "project", "plots")})
        assert metric in caplog.text
        assert exact == ["exact" in metric]


def test_the_command_line(options, launches, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    file = tmp_path / "my_box_loss.py"
    file.write_text("def gap(pred, target, gain=1.0):\n    return gain * (pred - target).abs().sum(-1)\n")
    words = ["train", f"model={ONE_BRANCH}", *(f"{key}={value}" for key, value in options.items())]
    assert cli("yolo", "--loss", f"{file}:gap:gain=0.5", "--exact-iou", *words).exit_code == 0
    assert launches == [("gap", True), ("gap", False)]
    record = {"name": "my_box_loss:gap", "settings": {"gain": 0.5}, "exact_iou": True}
    assert YOLO(tmp_path / "train/weights/best.pt").model.rotloss == record
    for bad, message in [
        (["--loss", "kl", *words], "unknown loss 'kl'"),
        (["train", "model=yolo11n.yaml"], "must be an OBB model"),
        (["train"], "name an OBB model"),
        ([*words, "epoks=2"], "not a valid YOLO argument"),
    ]:
        result = cli("yolo", *bad)
        assert result.exit_code == 2
        assert message in result.output


def test_a_stock_run_resumes_with_the_stock_loss(options, launches):
    resumed = YOLO(interrupted(YOLO(ONE_BRANCH), options))
    resumed.train(resume=True)
    assert resumed.trainer.start_epoch == 1
    assert not launches


def test_a_new_run_from_recorded_weights_has_the_stock_loss_and_says_so(
    options, launches, caplog, monkeypatch
):
    monkeypatch.setattr(LOGGER, "propagate", True)
    with caplog.at_level(logging.INFO, LOGGER.name):
        last = interrupted(use_loss(YOLO(ONE_BRANCH), "eel"), options)
        assert "the box loss is Ultralytics' own" not in caplog.text
        launches.clear()
        YOLO(last).train(**options)
    assert not launches
    assert "the box loss is Ultralytics' own, although these weights were trained with eel" in caplog.text


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    """A trainer that has run, and one of its batches."""
    model = YOLO(TWO_BRANCHES)
    model.train(
        data=data, epochs=1, imgsz=SIZE, workers=0, plots=False, project=tmp_path_factory.mktemp("run")
    )
    return model.trainer, model.trainer.preprocess_batch(next(iter(model.trainer.train_loader)))


def swap(trainer, name, **settings):
    """As a DDP worker would, from a pickled callback."""
    callback = use_loss(YOLO(TWO_BRANCHES), name, **settings).callbacks["on_train_start"][0]
    pickle.loads(pickle.dumps(callback))(trainer)
    return trainer.model.train()


@pytest.mark.parametrize("name", rotloss.nn.FUNCTIONS)
def test_every_loss_trains_under_autocast(name, trained, launches):
    trainer, batch = trained
    model = swap(trainer, name)
    with torch.autocast("cpu"):
        loss = model(batch)[0][0]
    gradients = torch.autograd.grad(loss, list(model.model[-1].cv2.parameters()))
    assert len(launches) == 2
    assert 0 < loss < float("inf")
    assert 0 < torch.cat([gradient.flatten() for gradient in gradients]).norm() < float("inf")


def test_lengths_are_in_pixels(trained):
    box_loss = swap(trained[0], "l1", relative=False).criterion.one2many.bbox_loss
    target = torch.tensor([[[3.0, 3, 4, 2, 0.5]] * 3])
    pred, stride = target + torch.tensor([1, 0, 0, 0, 0]), torch.tensor([[8.0], [16], [32]])
    foreground, scores = torch.tensor([[True, False, True]]), torch.full((1, 3, 1), 0.5)
    arguments = (
        torch.ones(1, 3, 4),
        pred,
        torch.ones(3, 2),
        target,
        scores,
        2,
        foreground,
        torch.ones(2),
        stride,
    )
    assert box_loss(*arguments)[0] == pytest.approx(0.5 * (8 + 32) / 2)


@pytest.mark.parametrize("exact", [False, True])
def test_validation_matches_by_exact_iou(exact, data, tmp_path):
    class Shifted(OBBValidator):
        """Detects every label, moved along its length so that IoU is 0.429, and ProbIoU above 0.5."""

        def update_metrics(self, preds, batch):
            preds = []
            for i in range(len(batch["img"])):
                label = self._prepare_batch(i, batch)
                boxes = label["bboxes"].clone()
                boxes[:, :2] += 0.4 * boxes[:, 2:3] * torch.cat([boxes[:, 4:].cos(), boxes[:, 4:].sin()], 1)
                preds.append({"bboxes": boxes[:1], "cls": label["cls"][:1], "conf": torch.ones(1)})
            super().update_metrics(preds, batch)

    model = use_exact_iou(use_exact_iou(YOLO(ONE_BRANCH)), exact)
    metrics = model.val(Shifted, data=data, imgsz=SIZE, workers=0, project=tmp_path, plots=True)
    assert (metrics.box.map50 > 0) == (not exact)
    assert metrics.confusion_matrix.matrix[0, 0] == (0 if exact else 4)


def test_bad_arguments():
    model = YOLO(ONE_BRANCH)
    for arguments, settings, error, message in [
        ((model, "ell"), {}, ValueError, "name must be one of"),
        ((model, "eel"), {"tsize": 1}, ValueError, "tsize"),
        ((model, "eel"), {"reduction": "sum"}, TypeError, "reduction"),
        ((model, "eel"), {"exact_iou": "yes"}, TypeError, "exact_iou"),
        ((model,), {}, ValueError, "name is needed"),
        ((model.model, "eel"), {}, TypeError, "model must be"),
        ((YOLO("yolo11n.yaml"), "eel"), {}, ValueError, "OBB"),
    ]:
        with pytest.raises(error, match=message):
            use_loss(*arguments, **settings)


def test_the_example(data, tmp_path, monkeypatch, launches):
    monkeypatch.chdir(tmp_path)
    # Under pytest it would write into its own installation.
    monkeypatch.setattr("ultralytics.cfg.TESTS_RUNNING", False)
    monkeypatch.setitem(SETTINGS, "runs_dir", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["", data, "1", str(SIZE)])
    example = runpy.run_path(str(ROOT / "examples/ultralytics_training.py"), run_name="__main__")
    assert ("skew_iou", True) in launches
    assert example["model"].trainer.best.is_relative_to(tmp_path)


def test_the_examples_in_the_docstrings_run():
    run_examples("rotloss.integrations.ultralytics")
