"""`speed` and `gate`. Nothing here asserts a speed: slowdowns are planted in the clock or the baseline."""

import json
import shutil
from xml.etree import ElementTree

import pytest
import torch

import rotloss
from rotbench.output.environment import threads
from rotbench.timing import memory
from rotbench.timing.cases import CALLS, GEOMETRY, Case, make_cases
from rotbench.timing.clock import Samples
from rotbench.timing.gate import judge
from rotbench.timing.measure import Setup, measure
from rotbench.timing.saved import Baseline, Recorded, read_baseline
from rotbench.timing.workloads import OURS
from tests.support import ROOT, cli, python

QUICK = Setup(seconds=0.01)
LOSS = "def loss(pred, target):\n    return ((pred - target) ** 2).sum(1)\n"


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
    assert all(timing.agrees and len(timing.samples.seconds) >= 3 for timing in found.timings.values())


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
    assert "Skipped eager for eel tsize=50 gradient 64: needs about" in result.stdout


@pytest.mark.parametrize("spoil", [lambda loss: loss * 1.01, lambda loss: loss if loss.ndim else loss + 1])
def test_a_wrong_result_is_not_timed(spoil, monkeypatch):
    right = rotloss.l1_loss
    monkeypatch.setattr("rotbench.losses.under_test.defaults", lambda name: {})
    monkeypatch.setattr(rotloss, "l1_loss", lambda *boxes, **keywords: spoil(right(*boxes, **keywords)))
    result = cli("speed", "--loss", "l1", "--batch", 64)
    assert result.exit_code == 1
    assert "WRONG" in result.stdout
    assert "×" not in result.stdout


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    (folder / "mine.py").write_text(LOSS)
    words = [
        "-m",
        "rotbench",
        "speed",
        "--device",
        "cpu",
        "--loss",
        "eel",
        "--loss",
        f"{folder}/mine.py:loss",
        "--batch",
        32,
    ]
    run = python(*words, "--tsize", "8,12", "--json", folder / "base.json", "--plot", folder / "plot.svg")
    assert run.returncode == 0, run.stderr
    return folder


@pytest.fixture
def gate(saved, tmp_path, monkeypatch):
    """Runs the gate on an edited copy of the baseline, beside a copy of the user's loss."""
    monkeypatch.setattr(judge, "LOOKS", (0.01, 0.01))
    shutil.copy(saved / "mine.py", tmp_path)

    def run(edit=lambda data: None, *options):
        data = json.loads((saved / "base.json").read_text().replace(str(saved), str(tmp_path)))
        data["threads"] = torch.get_num_threads()
        edit(data)
        (tmp_path / "base.json").write_text(json.dumps(data))
        return cli("gate", tmp_path / "base.json", *options)

    return run


def scale_times(factor):
    def edit(data):
        for entry in data["benchmarks"]:
            entry["stats"]["min"] *= factor

    return edit


def test_pytest_benchmark_reads_our_json(saved):
    run = python("-m", "pytest_benchmark", "compare", saved / "base.json")
    assert "eel tsize=12 gradient 32 [eager]" in run.stdout, run.stderr
    assert "tsize" in (saved / "plot.svg").read_text()


def test_format_1_still_opens():
    assert len(read_baseline(ROOT / "tests" / "data" / "speed_format_1.json").cases) == 2


def test_the_gate_passes_and_fails_and_writes_its_reports(gate, tmp_path):
    assert gate(scale_times(1000)).exit_code == 0
    result = gate(scale_times(0.001), "--junit", tmp_path / "out.xml", "--markdown", tmp_path / "out.md")
    assert result.exit_code == 1
    failures = ElementTree.parse(tmp_path / "out.xml").findall("testsuite/testcase/failure")
    assert [failure.get("type") for failure in failures] == ["slower"] * 3
    assert (tmp_path / "out.md").read_text().count("in 2 measurements") == 3


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        (LOSS.replace("** 2", "** 2 * 1.01"), "value has changed"),
        (LOSS.replace("** 2", "* (pred - target).detach()"), "gradient has changed"),
        (LOSS.replace("** 2", "/ 0"), "not finite"),
        (LOSS.replace("sum(1)", "sum(9)"), "IndexError"),
        (LOSS.replace("def loss", "def renamed"), "MISSING"),
    ],
)
def test_a_users_loss_that_is_wrong_or_missing_fails(source, verdict, gate, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    result = gate(scale_times(1000))
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "FAIL: 1 of 3 cases.")
    assert verdict in " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: data.update(threads=999), "999 threads"),
        (lambda data: data["hardware"].update(gpu="Imaginary GPU"), "Imaginary GPU"),
        (lambda data: data.update(format_version=99), "format 99"),
        (lambda data: data.update(command="verify"), "speed --json"),
        (lambda data: data.update(benchmarks=[]), "no timed case"),
        (lambda data: data.update(benchmarks=7), "not a usable"),
        (lambda data: data["benchmarks"][0].pop("stats"), "lacks 'stats'"),
        (lambda data: data["benchmarks"][0]["params"].update(batch=10**12), "whole number"),
        (
            lambda data: data["untimed"].append(
                data["benchmarks"][0]["extra_info"] | {"status": "wrong", "reason": "x"}
            ),
            "already wrong",
        ),
        (scale_times(0), "not a time"),
        (scale_times(float("nan")), "not a time"),
    ],
)
def test_an_unusable_baseline_is_bad_usage(edit, cause, gate):
    result = gate(edit)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert cause in result.stderr


def test_a_truncated_baseline_is_bad_usage_and_is_never_overwritten(saved, tmp_path):
    (path := tmp_path / "cut.json").write_text((saved / "base.json").read_text()[:500])
    assert cli("gate", path).exit_code == 2
    assert "both name" in cli("gate", path, "--json", path).stderr


def test_what_a_baseline_names_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = {"kept_loss.py": LOSS, "boxes.csv": "50,50,40,10,0.3\n"}
    for name, text in inputs.items():
        (tmp_path / name).write_text(text)
    speed = ["speed", "--loss", "kept_loss:loss", "--batch", 16, "--boxes", "boxes.csv", "--against", "none"]
    assert cli(*speed, "--json", "base.json").exit_code == 0
    for name, text in inputs.items():
        for words in ([*speed, "--csv"], ["gate", "base.json", "--csv"], ["gate", "base.json", "--junit"]):
            assert cli(*words, name).exit_code == 2
            assert (tmp_path / name).read_text() == text


@pytest.mark.parametrize("value", ["pred.detach().sum(1)", "torch.ones(len(pred), requires_grad=True)"])
def test_a_loss_with_no_gradient_is_pointed_to_the_forward_call(value, tmp_path):
    (path := tmp_path / "flat.py").write_text(f"import torch\nloss = lambda pred, target: {value}\n")
    problem = measure(Case(f"{path}:loss", "gradient", 16), QUICK, ()).problem
    assert problem == "it has no gradient; time its value alone with --call forward"


@pytest.mark.parametrize(
    ("looks", "free", "status"),
    [
        ([(1.2, 1, 1)], True, "ok"),
        ([(1.5, 1, 1.5)] * 4, True, "slower"),
        ([(2, 2, 2)], True, "ok"),  # the whole machine is slow
        ([(3, 1, 1), (1.5, 1, 1), (1, 1, 1)], True, "ok"),  # a disturbance passes
        ([(1, 1, 2)] * 4, True, "slower"),  # it has stopped using its threads
        ([(1, 1, 2)], False, "ok"),
        ([(0.5, 1, 0.5)], True, "faster"),
    ],
)
def test_verdicts(looks, free, status, monkeypatch):
    """Each look is the time on one thread, the calibration's, and the time on all; each was 1 before."""
    remaining, now = list(looks), []

    def look(*_):
        now[:] = remaining.pop(0)
        return Samples([now[0]], 1), now[1]

    monkeypatch.setattr(judge, "against_calibration", look)
    monkeypatch.setattr(judge, "interleave", lambda *_: {OURS: Samples([now[2]], 1)})
    monkeypatch.setattr(judge, "cores_are_free", lambda: free)
    with threads(2):
        (verdict,) = judge.judge(
            Baseline([Recorded(Case("l1", "gradient", 8), 1, 1, 1, None)], None, 2, 0, {}), QUICK, 0.25
        )
    assert (verdict.status, remaining) == (status, [])
