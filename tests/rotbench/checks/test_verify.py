"""`verify` on our own losses: it passes them, and catches a fault planted in any part of a kernel."""

import json
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

import rotbench
from rotbench.boxes.families import family, in_convention
from rotbench.checks.agreement import monotone_spread, rank_correlation
from rotbench.checks.report import document
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.under_test import resolve
from rotbench.output.formats import as_markdown
from rotref import skew_iou
from tests.support import cli, copy_of_the_source, python


def test_the_default_run_passes(tmp_path):
    run = python("-m", "rotbench", "verify", "--device", "cpu", "--json", tmp_path / "out.json")
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(run.stdout.splitlines()) < 80
    saved = json.loads((tmp_path / "out.json").read_text())
    assert {"format_version", "versions", "hardware", "threads", "seed"} <= saved.keys()
    assert [found["loss"] for found in saved["behaviour"]] == list(RECORDS)
    if "triton" in saved["versions"]:
        assert "interpreter" in run.stdout
        assert {check["status"] for check in saved["checks"]} == {"pass"}
        assert {"skew_iou:mode=giou", "geometry"} <= {
            c["loss"] for c in saved["checks"] if c["check"] == "compile"
        }


@pytest.mark.gpu
def test_the_default_run_passes_on_a_gpu():
    assert rotbench.verify(backend="triton", device="cuda")


@pytest.mark.parametrize("name", RECORDS)
def test_other_settings_have_their_declared_traits(name):
    settings = [f"{name}:{setting}" for setting in RECORDS[name].settings] or [name]
    assert rotbench.verify(*settings, backend="cpu", pairs=10, seed=1, tsize=16)


def test_a_row_of_pixels_on_a_kink_and_an_energy_that_dominates():
    assert rotbench.verify("piou:k=1,tsize=9", "eel:lam=10,tsize=20", backend="cpu", pairs=200)


FAULTS = {
    "a flipped gradient sign": (
        "eel",
        "cpu",
        "losses/eel.py",
        "theta = factor * pq",
        "theta = -factor * pq",
        "wrong gradient",
    ),
    "a gradient 1% too large": (
        "gwd",
        "cpu",
        "losses/gwd.py",
        "2 * of_root",
        "2.02 * of_root",
        "wrong gradient",
    ),
    "a dropped term": ("l1", "cpu", "losses/five_parameter.py", "w + h + turn,", "w + turn,", "wrong value"),
    "a missing wrap": (
        "modulated_5p",
        "cpu",
        "losses/five_parameter.py",
        "turn.rest",
        "(pred[4] - target[4])",
        "wrong value",
    ),
    "an ignored anchor": ("l1", "cpu", "losses/pair.py", "if anchor is None:", "if True:", "wrong value"),
    "an unmasked last vector": (
        "kfiou",
        "cpu",
        "cpu/rows.py",
        "lanes.present(count,",
        "lanes.present(block,",
        "the plain sum",
    ),
    "unmasked last pixels": (
        "eel",
        "cpu",
        "losses/grid.py",
        "index < count",
        "index < count + 99",
        "wrong",
    ),
    "an unmasked last block": (
        "l1",
        "triton",
        "gpu/kernels.py",
        "present = rows < count",
        "present = rows < count + 1",
        ".",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    loss, backend, file, right, wrong, finding = FAULTS[fault]
    if backend == "triton":
        pytest.importorskip("triton")
    source = copy_of_the_source(tmp_path) / "kernels" / "rotloss" / file
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    options = ["--loss", loss, "--backend", backend, "--device", "cpu", "--pairs", "20", "--seed", "5"]
    run = python("-m", "rotbench", "verify", *options, root=tmp_path)
    assert run.returncode == 1, run.stdout + run.stderr
    assert re.search(f"FAIL {loss}, {backend} float32: {finding}", run.stdout), run.stdout
    if fault == "a dropped term":
        assert re.search(r"pred +\[.*\n +target +\[.*\n +expected \d.*\n +got +\d", run.stdout)
        repeat = shlex.split(re.search(r"repeat +(.*)", run.stdout)[1])
        again = python("-m", *repeat, root=tmp_path)
        assert again.stdout.partition("FAIL l1")[2] == run.stdout.partition("FAIL l1")[2]


@pytest.mark.parametrize(
    ("name", "lacks"), [("smooth_l1", "smooth rotation rewriting"), ("modulated_5p", "continuous rotation")]
)
def test_a_false_declaration_fails_in_either_direction(name, lacks, monkeypatch):
    monkeypatch.setitem(RECORDS, name, replace(RECORDS[name], lacks=lacks))
    (check,) = rotbench.verify(name, backend="cpu", pairs=5).failed
    assert [failure.what.split()[0].strip(":") for failure in check.failures] in (
        ["continuous"],
        ["not-continuous"],
    )


def test_a_pole_is_shown():
    report = rotbench.verify("smooth_l1:angle=tan", "smooth_l1", backend="cpu", pairs=5)
    assert [found.traits["bounded"] for found in report.behaviour] == [False, True]
    assert "tan has a pole: 1e-09 rad from it, its value is 1e+09" in as_markdown(document(report))


def test_own_boxes_are_the_targets(tmp_path):
    (tmp_path / "boxes.txt").write_text("0 0 9 0 9 4 0 4 ship 0\n5 5 5 5 5 5 5 5 ship 1\n")
    result = cli(
        "verify", "--loss", "kld", "--backend", "cpu", "--boxes", tmp_path, "--json", tmp_path / "out.json"
    )
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "out.json").read_text())["boxes_read"] == 2


def test_one_degenerate_box_among_many_is_always_tried():
    targets = family("ordinary", 5000).target
    targets[1234, 3] = 0
    assert not family("identical", 20, targets=targets).target[:, 3].all()


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("identical", 1, 1),
        ("one ulp apart", 1, 1),
        ("shared edge", 0, 0),
        ("disjoint", 0, 0),
        ("ordinary", 0.1, 0.99),
    ],
)
def test_families_are_what_they_say(kind, low, high):
    pred, target = family(kind, 200)
    iou = skew_iou(pred, target)
    assert low - 1e-9 <= iou.min() <= iou.max() <= high + 1e-9
    assert (pred != target).any(1).all() == (kind != "identical")


@pytest.mark.parametrize(
    ("convention", "start", "length"), [("oc", 0, 0.5), ("le90", -0.5, 1), ("le135", -0.25, 1)]
)
def test_conventions_keep_the_box(convention, start, length):
    box = family("large angle", 200).pred
    written = in_convention(box, convention)[0]
    np.testing.assert_allclose(skew_iou(box, written), 1, atol=1e-9)
    assert start <= written[:, 4].min() / np.pi <= written[:, 4].max() / np.pi <= start + length


def test_agreement_figures():
    x = np.arange(4.0)
    assert rank_correlation(x, np.exp(x)) == pytest.approx(1)
    assert rank_correlation(x, np.array([0, 2, 1, 3])) == pytest.approx(0.8)
    assert monotone_spread(x, np.exp(x)) == 0
    assert monotone_spread(x, np.array([0, 2, 1, 3.0])) == pytest.approx((0.5 / 4) ** 0.5)


def test_labels_name_the_same_loss_again():
    loss = resolve("KLD: sqrt=False, tau=1, alpha=1/3")
    assert loss.label == "kld:tau=1,alpha=1/3,sqrt=false"
    assert resolve(loss.label) == loss
    assert (resolve("eel", 20).label, resolve("eel:tsize=30", 20).label) == ("eel:tsize=20", "eel:tsize=30")
