"""`speed`. Nothing here asserts a speed."""

import csv
import re
from functools import partial, wraps
from pathlib import Path

import pytest
import torch

import rotloss
from rotbench.checks import memory
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.under_test import resolve
from rotbench.output.environment import threads
from rotbench.timing import calibration, plain
from rotbench.timing.cases import CALLS, Case, make_cases
from rotbench.timing.clock import Samples
from rotbench.timing.gate.baseline import check_comparable
from rotbench.timing.measure import SERIAL, Measurement, Setup, look_again, measure
from rotbench.timing.saved import read_baseline
from rotbench.timing.scenes import GEOMETRY
from rotbench.timing.workload import OURS
from tests.support import cli, pairs, python

QUICK = Setup(seconds=0.01)
LOSS = "def loss(pred, target):\n    return ((pred - target) ** 2).sum(1)\n"


@pytest.fixture(autouse=True)
def _quickly_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rotbench.timing.measure.Setup", partial(Setup, seconds=0.01))
    monkeypatch.setattr(calibration, "cores_are_free", lambda: True)


def test_lists_multiply_only_what_they_apply_to():
    cases = make_cases(["eel:k=5", "l1", "piou:tsize=20"], batches=[4], tsizes=[16, 32])
    assert [(case.loss, case.tsize) for case in cases] == [
        ("eel:k=5", 16),
        ("eel:k=5", 32),
        ("l1", None),
        ("piou", 20),
    ]


@pytest.mark.parametrize("call", [*CALLS, *GEOMETRY])
def test_every_baseline_does_the_same_work(call):
    found = measure(make_cases(["kfiou"], [call], [300])[0], QUICK, ("eager", "numpy", "floor"))
    assert not found.problem
    assert not found.skipped
    assert ("eager" in found.timings) == (call in CALLS)
    assert all(timing.agrees and len(timing.samples.by_round) >= 3 for timing in found.timings.values())


@pytest.mark.gpu
def test_a_gpu_also_times_the_kernel_alone():
    found = measure(Case("kld", "gradient", 65_536), Setup("cuda", seconds=0.05), ("eager",))
    assert {OURS, "eager", "kernel", "copy"} <= found.timings.keys()


def test_peak_memory_sees_tensors_and_arrays():
    assert memory.peak_bytes(lambda: (torch.ones(2**20) + 1).sum(), "cpu") == pytest.approx(2**23, rel=0.01)
    assert memory.peak_bytes(lambda: torch.ones(1).numpy().repeat(2**20), "cpu") == pytest.approx(
        2**22, rel=0.01
    )


def test_a_baseline_that_would_not_fit_is_shown_as_skipped(monkeypatch):
    monkeypatch.setattr(memory, "budget", lambda device: 2**20)
    result = cli("speed", "--loss", "eel", "--batch", 64, "--device", "cpu")
    assert result.exit_code == 0
    assert "Skipped eager PyTorch for eel tsize=50 gradient 64: needs about" in result.stdout


@pytest.mark.parametrize("spoil", [lambda loss: loss * 1.01, lambda loss: loss if loss.ndim else loss + 1])
def test_a_wrong_result_is_not_timed(spoil, monkeypatch):
    right = rotloss.l1_loss
    monkeypatch.setattr(
        rotloss, "l1_loss", wraps(right)(lambda *boxes, **keywords: spoil(right(*boxes, **keywords)))
    )
    result = cli("speed", "--loss", "l1", "--batch", 64)
    assert result.exit_code == 1
    assert "WRONG" in result.stdout
    assert "×" not in result.stdout


@pytest.mark.parametrize("value", ["pred.detach().sum(1)", "torch.ones(len(pred), requires_grad=True)"])
def test_a_loss_with_no_gradient_is_pointed_to_the_forward_call(value, tmp_path):
    (path := tmp_path / "flat.py").write_text(f"import torch\nloss = lambda pred, target: {value}\n")
    problem = measure(Case(f"{path}:loss", "gradient", 16), QUICK, ()).problem
    assert problem == "it has no gradient; time its value alone with --call forward"


def speed(source, *words, loss="mine.py:loss"):
    """Runs it on a user's file, and returns its result and the rows of its CSV by provider."""
    Path("mine.py").write_text("import sys, numpy, torch, rotloss\n" + source)
    result = cli("speed", "--loss", loss, "--batch", 64, "--device", "cpu", "--csv", "out.csv", *words)
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    return result, {row["provider"]: row for row in rows}


WEIGHTED = """
calls = []
def loss(pred, target, weight=None, avg_factor=None, reduction="mean"):
    calls.append((None if weight is None else tuple(weight.shape), avg_factor))
    values = (pred - target).square().sum(1) * (1 if weight is None else weight)
    return values if reduction == "none" else values.sum() / (avg_factor or len(values))
"""


@pytest.mark.parametrize(("call", "avg_factor"), [("weighted", pytest.approx(35, abs=1)), ("sparse", 1)])
def test_weights_are_passed_to_a_loss_that_takes_them(call, avg_factor):
    result, _ = speed(WEIGHTED, "--call", call)
    assert result.exit_code == 0, result.output
    assert resolve("mine.py:loss").function.__globals__["calls"][-1] == ((64,), avg_factor)


IN_NUMPY = "def reference(pred, target):\n    return numpy.square(pred - target).sum(axis=1)\n"


@pytest.mark.parametrize(
    ("reference", "baseline"), [(LOSS.replace("loss", "reference"), "eager"), (IN_NUMPY, "numpy")]
)
def test_a_loss_is_timed_beside_its_reference(reference, baseline):
    result, rows = speed(LOSS + reference, "--like", "mine.py:reference")
    assert (result.exit_code, rows[baseline]["status"]) == (0, "ok")
    assert "The baselines of mine.py:loss run mine.py:reference." in " ".join(result.stdout.split())


def test_a_loss_that_is_unlike_its_reference_is_not_timed():
    result, rows = speed(LOSS.replace("** 2", "** 2 * 1.01") + IN_NUMPY, "--like", "mine.py:reference")
    assert (result.exit_code, list(rows)) == (1, [OURS])
    assert "wrong value at pred" in result.stdout


def test_a_fused_loss_is_timed_beside_its_source():
    result, rows = speed("@rotloss.fuse\n" + LOSS)
    assert (result.exit_code, rows["eager"]["status"]) == (0, "ok")


def test_a_users_loss_is_compared_with_the_others_within_100_columns():
    result, _ = speed(LOSS, "--loss", "l1", loss="Mine=mine.py:loss")
    lines = result.stdout.splitlines()
    first = next(i for i, line in enumerate(lines) if line.startswith("Mine "))
    assert re.fullmatch(
        r"  vs l1 .* (\S+× (faster|slower) \(\S+–\S+\)|no clear difference)", lines[first + 1]
    )
    assert max(map(len, lines)) <= 100


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("sys.exit()", "sys.exit"),
        ("target[:, 2].clamp_(min=30)", "overwrites its target"),
        ("pred.data.round_()", "overwrites its pred"),
    ],
)
def test_a_loss_that_misbehaves_is_not_timed(body, reason):
    result, rows = speed(LOSS.replace("    return", f"    {body}\n    return"))
    assert result.exit_code == 1
    assert reason in rows[OURS]["reason"]


def test_a_random_loss_is_timed_with_a_warning():
    result, rows = speed(LOSS.replace("** 2", "* torch.rand(5)"), "--json", "base.json")
    assert (result.exit_code, rows[OURS]["status"]) == (0, "ok")
    assert "The gate will fail mine.py:loss: its result changes from call to call" in result.stdout


def test_a_busy_machine_is_timed_on_one_thread_and_its_baseline_still_gates(monkeypatch):
    monkeypatch.setattr(calibration, "machine_is_busy", lambda: True)
    with threads(2):
        result = cli("speed", "--loss=l1", "--batch=8", "--device=cpu", "--against=none", "--json=base.json")
        assert "PyTorch and rotloss ran on one thread" in result.stdout
        assert (read_baseline(Path("base.json")).threads, torch.get_num_threads()) == (1, 2)
        assert check_comparable(read_baseline(Path("base.json")), "cpu") == 1


def test_a_triton_kernel_is_skipped_without_a_gpu():
    result, rows = speed("def loss(pred, target):\n    raise RuntimeError('0 active drivers ([])')\n")
    assert (result.exit_code, rows[OURS]["status"]) == (0, "skipped")
    assert "its Triton kernel needs a GPU" in rows[OURS]["reason"]


@pytest.mark.parametrize("name", [name for name in RECORDS if plain.formula_of(resolve(name))])
def test_a_plain_formula_is_the_same_loss(name):
    loss, (pred, target) = resolve(name), pairs(200, torch.float64)
    got, expected = plain.formula_of(loss)(pred, target, torch), loss.reference(pred, target, xp=torch)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(values.sum(), pred)[0] for values in (got, expected)))


def test_other_parameters_are_timed_against_the_reference():
    assert plain.formula_of(resolve("kld:tau=1")) is None


def test_the_calibration_shares_no_state_with_the_loss():
    with torch.profiler.profile() as profile:
        found = calibration.calibrated(lambda: None, 0.01, "cpu")
    assert found.best > 0
    assert not [event for event in profile.events() if "sigmoid" in event.name]


def test_pytest_benchmark_reads_our_json():
    words = ["--loss", "eel", "--batch", 32, "--tsize", "8,12", "--json", "base.json", "--plot", "plot.svg"]
    words += ["--latex", "speed.tex"]
    assert cli("speed", *words).exit_code == 0
    run = python("-m", "pytest_benchmark", "compare", Path("base.json").absolute())
    assert "eel tsize=12 gradient 32 [eager]" in run.stdout, run.stderr
    assert "tsize" in Path("plot.svg").read_text()
    assert ">EEL<" in Path("plot.svg").read_text()
    assert "EEL tsize=12 & 32 &" in Path("speed.tex").read_text()


def test_a_baseline_keeps_the_quieter_of_two_looks(monkeypatch):
    def look(seconds):
        return calibration.Calibrated(Samples([seconds], 1), seconds, seconds)

    monkeypatch.setattr("rotbench.timing.measure.calibrated", lambda *_: look(1.1))
    slow, quiet = (Measurement(Case("l1", "gradient", 8), calibration=look(first)) for first in (1.7, 1))
    look_again([slow, quiet], QUICK)
    assert (slow.calibration.best, slow.timings[SERIAL].samples.best) == (1.1, 1.1)
    assert (quiet.calibration.best, quiet.timings[SERIAL].samples.best) == (1, 1)


def test_a_loss_that_fails_when_it_is_timed_again_gets_no_baseline():
    Path("mine.py").write_text("def loss(pred, target):\n    raise ValueError('late')\n")
    first = calibration.Calibrated(Samples([1], 1), 1, 1)
    found = Measurement(Case("mine.py:loss", "gradient", 8), calibration=first)
    look_again([found], QUICK)
    assert "late" in found.problem
    assert not found.timings
