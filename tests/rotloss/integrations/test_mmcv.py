"""mmcv's operators, served by `install()`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image, ImageDraw

import rotref
from rotloss.integrations.mmcv import install
from rotloss.integrations.mmcv.__main__ import main
from tests.pairs import nearby_pairs
from tests.rotloss.integrations.frameworks import require
from tests.rotloss.integrations.mmcv_calls import boxes, calls, recorded

require("mmcv")
install()

import mmcv.ops  # noqa: E402

ROOT = Path(__file__).parents[3]
VALUES = recorded()
IMPORT = "from rotloss.integrations.mmcv import install"
RUN = ("-m", "rotloss.integrations.mmcv")


def python(*arguments, cwd=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, text=True, capture_output=True, timeout=900)


@pytest.fixture(scope="module")
def served():
    found = calls(mmcv.ops)
    assert found.keys() == VALUES.keys()
    return found


@pytest.mark.parametrize("name", VALUES)
def test_it_matches_mmcv_s_own_cpu_operator(served, name):
    torch.testing.assert_close(served[name], VALUES[name], rtol=0, atol=1e-5)


def test_quadrilaterals_that_are_no_rectangles_get_their_true_iou():
    triangle, square = torch.tensor([[[0.0, 0, 8, 0, 4, 4, 0, 8]], [[3, 3, 7, 3, 7, 7, 3, 7]]])
    assert mmcv.ops.box_iou_quadri(triangle, square).item() == pytest.approx(2 / (32 + 16 - 2))


def test_the_differentiable_ious():
    """mmcv has these for CUDA alone, so there is nothing to record."""
    a, b = (x.view(2, 3, 5).requires_grad_() for x in nearby_pairs(6, dtype=torch.float64))
    expected = torch.tensor(1 - rotref.skew_iou_loss(a.detach().numpy(), b.detach().numpy()))
    torch.testing.assert_close(mmcv.ops.diff_iou_rotated_2d(a, b), expected)

    def solid(a, b):
        def lifted(box, z):
            z, depth = torch.full_like(box[..., :1], z), torch.full_like(box[..., :1], 4)
            return torch.cat([box[..., :2], z, box[..., 2:4], depth, box[..., 4:]], -1)

        return mmcv.ops.diff_iou_rotated_3d(lifted(a, 0), lifted(b, 2))

    # Half of the depth is shared.
    torch.testing.assert_close(solid(a, b), expected / (2 + expected))
    for iou in (mmcv.ops.diff_iou_rotated_2d, solid):
        assert torch.autograd.gradcheck(iou, (a, b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_results_keep_the_type_of_the_input(dtype):
    some, features, scores = boxes(0, 4), torch.ones(1, 1, 2, 2, dtype=dtype), torch.arange(4.0)
    assert mmcv.ops.box_iou_rotated(some.to(dtype), some.to(dtype)).dtype == dtype
    assert mmcv.ops.rotated_feature_align(features, some).dtype == dtype
    assert mmcv.ops.RoIAlign(1)(features, torch.tensor([[0.0, 0, 0, 2, 2]])).dtype == dtype
    assert mmcv.ops.RoIAlignRotated(1, 1)(features, torch.tensor([[0.0, 1, 1, 2, 2, 0]])).dtype == dtype
    assert mmcv.ops.DeformConv2d(1, 1, 3, padding=1)(features, features.repeat(1, 18, 1, 1)).dtype == dtype
    assert mmcv.ops.nms(torch.tensor([[0.0, 0, 2, 2]] * 4), scores.to(dtype), 0.5)[1].tolist() == [3]


def test_any_other_operator_raises_by_name():
    features, roi = torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 2, 2, 2, 2, 0]])
    with pytest.raises(NotImplementedError, match="riroi_align_rotated_forward"):
        mmcv.ops.RiRoIAlignRotated(2, 1.0, num_orientations=1)(features, roi)
    with pytest.raises(NotImplementedError, match="convex_iou"):
        mmcv.ops.convex_iou(torch.ones(1, 18), torch.ones(1, 8))
    with pytest.raises(NotImplementedError, match="roi_align with pool_mode='max'"):
        mmcv.ops.RoIAlign(2, pool_mode="max")(features, roi[:, :5])


def test_installing_again_changes_nothing_and_mmcv_can_describe_itself():
    extension = sys.modules["mmcv._ext"]
    assert install()
    assert sys.modules["mmcv._ext"] is extension
    assert "rotloss" in mmcv.utils.collect_env()["MMCV Compiler"]


def test_compiled_operators_stay_unless_they_are_broken(tmp_path):
    working, broken = tmp_path / "working", tmp_path / "broken"
    for folder, source in ((working, ""), (broken, "raise ImportError('undefined symbol: _ZN3c10')")):
        folder.mkdir()
        (folder / "_ext.py").write_text(source)
    code = f"""
import mmcv, sys
{IMPORT}
for folder in sys.argv[1:]:
    mmcv.__path__.insert(0, folder)
    print(install(), hasattr(sys.modules.pop("mmcv._ext"), "nms"))
"""
    done = python("-c", code, working, broken)
    assert done.stdout == "False False\nTrue True\n"
    assert "undefined symbol" in done.stderr


def test_installing_after_mmrotate_is_refused():
    late = python("-c", f"import mmrotate.structures; {IMPORT}; install()")
    assert "call it before mmrotate or mmdet is imported" in late.stderr


def test_a_script_keeps_its_arguments_and_exit_code(tmp_path):
    (tmp_path / "sibling.py").write_text("from mmcv.ops import nms")
    (tmp_path / "script.py").write_text("import sys, sibling; print(sys.argv[1:]); sys.exit(3)")
    done = python(*RUN, tmp_path / "script.py", "--help", "--", "a b")
    assert (done.returncode, done.stdout) == (3, "['--help', '--', 'a b']\n")


def test_a_missing_script_is_named(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mmcv", "tools/tarin.py"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "there is no file tools/tarin.py" in capsys.readouterr().err


def test_mmrotate_s_train_script_trains_and_validates(tmp_path):
    """Validation computes its IoU in spawned processes."""
    for folder in ("images", "annfiles"):
        (tmp_path / "trainval" / folder).mkdir(parents=True)
    corners = [20, 30, 80, 10, 95, 55, 35, 75]
    image = Image.fromarray(numpy.zeros((128, 128, 3), numpy.uint8))
    ImageDraw.Draw(image).polygon(corners, "white")
    for name in "ab":
        image.save(tmp_path / f"trainval/images/{name}.png")
        (tmp_path / f"trainval/annfiles/{name}.txt").write_text(" ".join(map(str, corners)) + " plane 0\n")
    # The metric has no setting for its four processes, each of which takes seconds to import MMRotate.
    (tmp_path / "one_process.py").write_text(
        "from functools import partial\n"
        "from mmrotate.evaluation.metrics import dota_metric\n"
        "dota_metric.eval_rbbox_map = partial(dota_metric.eval_rbbox_map, nproc=1)\n"
    )
    options = [
        "model.backbone.init_cfg=None",
        "model.backbone.depth=18",
        "model.backbone.stem_channels=8",
        "model.backbone.base_channels=8",
        "model.neck.in_channels=[8,16,32,64]",
        "model.bbox_head_init.stacked_convs=1",
        "model.bbox_head_refine.0.stacked_convs=1",
        "model.test_cfg.score_thr=0",
        "train_cfg.max_epochs=1",
        "train_cfg.val_interval=1",
        "default_hooks.checkpoint.save_optimizer=False",
    ]
    for loader, resize in (("train_dataloader", 3), ("val_dataloader", 1)):
        options += [
            f"{loader}.dataset.data_root={tmp_path}",
            f"{loader}.dataset.pipeline.{resize}.scale=(128,128)",
        ]
    config = tmp_path / "eel_r3det_dota.py"
    config.write_text(
        (ROOT / "configs" / config.name).read_text() + "custom_imports = {'imports': 'one_process'}"
    )
    done = python(*RUN, "tools/train.py", config, "--cfg-options", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.search(r"\| plane +\| 2 +\| [1-9]", done.stdout)  # it has detections to match
    assert "dota/mAP" in done.stdout
    assert (tmp_path / "work_dirs/eel_r3det_dota/epoch_1.pth").exists()
