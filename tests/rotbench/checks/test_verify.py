"""`verify` on our own losses: it passes them, and catches a fault planted in any part of a kernel."""

import json
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch

import rotbench
from rotbench.boxes.families import family
from rotbench.checks import tasks
from rotbench.checks.agreement import monotone_spread, rank_correlation
from rotbench.checks.continuity import BOUNDARIES
from rotbench.checks.kernels import check_kernel
from rotbench.checks.records import Check, Settings, Topic
from rotbench.checks.report import document
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.under_test import resolve
from rotbench.output.formats import as_markdown
from rotloss.conventions import convert
from rotref import skew_iou
from tests.support import cli, copy_of_the_source, python


def test_every_loss_passes_on_every_backend(tmp_path):
    words = ("verify", "--device=cpu", "--pairs=40", "--thorough", "--json", tmp_path / "out.json")
    run = python("-m", "rotbench", *words, OMP_NUM_THREADS="2")  # the longest test should use both cores
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(run.stdout.splitlines()) < 90
    assert run.stdout.startswith("PASS")
    assert max(map(len, run.stdout.splitlines())) <= 100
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


@pytest.mark.parametrize("spec", [spec for name in RECORDS for spec in resolve(name).other_settings])
def test_other_settings_have_their_declared_traits_and_take_anchors(spec):
    # The first test compares these kernels with their references, in both dtypes but without anchors.
    loss, settings = resolve(spec, tsize=16), Settings(pairs=10, seed=1)
    checks = [x for x in tasks.run(tasks.Task(loss, Topic.RUNS), settings) if isinstance(x, Check)]
    checks.append(check_kernel(loss, "cpu", "float64", settings))
    assert [check.failures for check in checks if check.failures] == []


def test_a_row_of_pixels_on_a_kink_and_an_energy_that_dominates():
    assert rotbench.verify("piou:k=1,tsize=9", "eel:lam=10,tsize=20", backend="cpu", pairs=200)


class Sloped(torch.autograd.Function):
    """The identity, whose gradient is changed by a function."""

    @staticmethod
    def forward(ctx, boxes, change):
        ctx.change = change
        return boxes.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def with_gradient(change):
    return lambda f, p, t, **k: f(Sloped.apply(p, lambda g: change(g, p, t)), t, **k)


def restless(gradient, pred, target):
    """What a kink allows, and so what the nudges would excuse."""
    return gradient - 1e-3 * (pred == target).all(-1, keepdim=True) / pred[:, 2:4].amax(1, True).clamp(
        min=1
    ) * pred.new_tensor([0, 0, 1, 0, 0])


def reads_too_far(f, p, t, **k):
    scalar = k.get("reduction") != "none"
    return f(p, t, **k) * (1 + (scalar and len(p) % 8 != 0) / max(len(p), 1))


FAULTS = {
    "a flipped sign": (
        "eel:tsize=16",
        with_gradient(lambda g, *_: g * g.new_tensor([1, 1, 1, 1, -1])),
        "wrong gradient",
    ),
    "a gradient 1% too large": ("gwd", with_gradient(lambda g, *_: 1.01 * g), "wrong gradient"),
    "a gradient at a perfect match": ("l1", with_gradient(restless), "not 0 when the prediction equals"),
    "a dropped term": (
        "l1",
        lambda f, p, t, **k: f(torch.cat([p[:, :4], t[:, 4:]], 1), t, **k),
        "wrong value",
    ),
    "an ignored anchor": ("l1", lambda f, p, t, anchor=None, **k: f(p, t, **k), "wrong value"),
    "an ignored avg_factor": ("kld", lambda f, p, t, avg_factor=None, **k: f(p, t, **k), "avg_factor"),
    "a dead row that is read": (
        "kld",
        lambda f, p, t, **k: f(p, t, **k) + (0 * p.sum() if "weight" in k else 0),
        "NaN in rows",
    ),
    "an unmasked last vector": ("kfiou", reads_too_far, "wrong in the mean"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_in_both_dtypes(fault):
    name, spoil, finding = FAULTS[fault]
    loss = resolve(name)
    spoiled = replace(loss, function=lambda p, t, **k: spoil(loss.function, p, t, **k))
    report = rotbench.verify(spoiled, backend="cpu", pairs=20, seed=5)
    kernels = [check for check in report.failed if check.name.startswith("cpu")]
    assert [finding in check.failures[0].what for check in kernels] == [True, True]
    assert str(report).count(finding) == 1


def test_a_fault_in_the_triton_kernels_alone_is_caught_and_repeated(tmp_path):
    pytest.importorskip("triton")
    with (copy_of_the_source(tmp_path) / "kernels/rotloss/__init__.py").open("a") as source:
        source.write(
            "import functools\n"
            "right = l1_loss\n"
            "l1_loss = functools.wraps(right)(\n"
            "    lambda *a, **k: right(*a, **k) * (1.01 if k.get('backend') == 'triton' else 1))\n"
        )
    run = python("-m", "rotbench", "verify", "--loss", "l1", "--device", "cpu", "--pairs", 5, root=tmp_path)
    assert run.returncode == 1, run.stdout + run.stderr
    assert re.search(r"l1 +pass +pass +FAIL +pass", run.stdout)
    assert "FAIL l1, triton float32: wrong value" in run.stdout
    assert re.search(r"Greatest absolute difference: [\d.e+]+ \(up to [\d.e+-]+ allowed\)", run.stdout)
    assert re.search(r"pred +\[.*\n +target +\[.*\n +expected +\d.*\n +got +\d", run.stdout)
    again = python("-m", *shlex.split(re.search(r"rerun +(.*)", run.stdout)[1]), root=tmp_path)
    assert again.stdout.partition("FAIL l1")[2] == run.stdout.partition("FAIL l1")[2]


def test_allowances_and_nudges_are_shown_on_request_and_always_saved(tmp_path):
    words = ("verify", "--loss", "kld", "--backend", "cpu", "--pairs", 5, "--json", tmp_path / "out.json")
    assert "All checks" in cli(*words, "--verbose").stdout
    plain = cli(*words).stdout
    assert "All checks" not in plain
    assert plain.startswith('PASS: 4 checks passed.\nA trait marked "no" below is a property of that loss')
    assert "Limits: 1e-04 for values, 1e-03 for gradients." in plain
    assert {"worst", "nudged", "value_error"} <= json.loads((tmp_path / "out.json").read_text())["checks"][
        1
    ].keys()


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
    assert "tan is not bounded. At this pair it has a value of 1e+09" in as_markdown(document(report))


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


@pytest.mark.parametrize("convention", ["oc", "le90", "le135"])
def test_the_boundaries_are_those_of_the_library(convention):
    either_side = np.array([[0, 0, 9, 4, BOUNDARIES[convention] + step] for step in (-1e-9, 1e-9)])
    assert np.ptp(convert(either_side, "radians", convention)[:, 4]) > 1.5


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
