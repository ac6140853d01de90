"""`gate`. Nothing here asserts a speed: slowdowns are planted in the clock or the baseline."""

import json
from contextlib import chdir
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from rotbench.losses.process import settings_restored
from rotbench.output.environment import threads
from rotbench.timing import calibration
from rotbench.timing.calibration import Calibrated
from rotbench.timing.cases import Case
from rotbench.timing.clock import Samples
from rotbench.timing.gate import baseline as judge
from rotbench.timing.measure import Setup
from rotbench.timing.saved import Baseline, Recorded, read_baseline
from tests.rotbench import faulty
from tests.support import ROOT, cli, python

DATA = ROOT / "tests" / "data"
# Version 0.1.0 made speed_format_1_own_loss.json from this, too.
LOSS = """
import os, sys, torch
memory = {}

def loss(pred, target):
    turn = torch.remainder(pred[:, 4] - target[:, 4] + torch.pi / 2, torch.pi) - torch.pi / 2
    offset = (pred[:, :4] - target[:, :4]) / target[:, 2:4].sum(1, keepdim=True).clamp(min=1e-6)
    value = (offset.square().sum(1) + turn.square() + 1e-9).sqrt()
    return value * 1e-6
"""


def ending(*lines):
    return LOSS.replace("return value * 1e-6", "\n    ".join([*lines, "return value * 1e-6"]))


def scale_times(factor):
    def edit(data):
        for entry in data["benchmarks"]:
            entry["stats"]["min"] *= factor
            if entry["extra_info"].get("relative_mean"):
                entry["extra_info"]["relative_mean"] *= factor

    return edit


@pytest.fixture(scope="module", autouse=True)
def _quickly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(judge, "LOOKS", (0.01, 0.01))
        patch.setattr(calibration, "cores_are_free", lambda: True)
        patch.setattr("rotbench.timing.measure.Setup", partial(Setup, seconds=0.01))
        yield


def record(folder, source, *words):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        words = "--loss", "mine.py:loss", "--batch", 2048, "--device", "cpu", "--against", "none", *words
        result = cli("speed", *words, "--json", "base.json")
    assert result.exit_code == 0, result.output
    return folder / "base.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return record(tmp_path_factory.mktemp("saved"), LOSS, "--loss", "l1")


@pytest.fixture
def stage(saved, tmp_path, monkeypatch):
    """Puts a loss and a baseline in the working folder. By default no time could be too slow for it."""
    monkeypatch.chdir(tmp_path)

    def put(source=LOSS, edit=None, baseline=saved):
        data = json.loads(baseline.read_text()) | {"threads": torch.get_num_threads()}
        (edit or scale_times(1000))(data)
        Path("base.json").write_text(json.dumps(data))
        Path("mine.py").write_text(source)

    return put


@pytest.fixture
def gate(stage):
    def run(source=LOSS, *options, **staging):
        stage(source, **staging)
        return cli("gate", "base.json", *options)

    return run


def said(result):
    return " ".join(result.stdout.split())


def test_unchanged_code_passes(gate):
    result = gate()
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "PASS: 2 cases.")
    assert max(map(len, result.stdout.splitlines())) <= 100


def test_rearranged_arithmetic_passes(gate):
    source = LOSS.replace("(pred[:, :4] - target[:, :4]) /", "(pred[:, :4] * 3 - target[:, :4] * 3) / 3 /")
    result = gate(source.replace(".sqrt()", ".log().mul(0.5).exp()"))
    assert result.exit_code == 0, result.output


def test_a_slower_case_fails_in_every_report(gate):
    result = gate(LOSS, "--junit", "out.xml", "--markdown", "out.md", edit=scale_times(0.001))
    assert result.exit_code == 1
    failures = ElementTree.parse("out.xml").findall("testsuite/testcase/failure")
    assert [failure.get("type") for failure in failures] == ["slower"] * 2
    assert Path("out.md").read_text().count("in 2 measurements") == 2


CHANGED = {
    "no angle wrap": (LOSS.replace("torch.remainder(", "(lambda x, _: x)("), "value has changed"),
    "sign of a tiny loss": (LOSS.replace("* 1e-6", "* -1e-6"), "value has changed in the timed call"),
    "one per cent": (ending("value = value * 1.01"), "value has changed"),
    "detached": (LOSS.replace("turn.square()", "turn * turn.detach()"), "gradient has changed"),
    "capped": (ending("value = value.clamp(max=4)"), "has changed"),
    "epsilon": (LOSS.replace("min=1e-6", "min=1e-2"), 'the "tiny" pairs'),
    "last row": (ending("value = value * (torch.arange(len(value)) != 2047)"), "row 2,047"),
    "larger batches": (ending("value = value * (torch.arange(len(value)) < 4096)"), "a batch of 8,200"),
    "shared buffer": (
        ending(
            "memory[0], mine = target, target",
            "value.requires_grad and value.register_hook(lambda grad: grad * (memory[0] is mine))",
        ),
        "two calls before one backward",
    ),
    "steady noise": (ending("value = value + 0.01 * (1e9 * pred[:, 0].detach()).sin()"), "value has changed"),
}
BROKEN = {
    "NaN at a match": (LOSS.replace(" + 1e-9", ""), 'gradient is no longer finite in the "identical" pairs'),
    "NaN": (ending("value = value / 0"), "not finite"),
    "dropout": (ending("value = torch.nn.functional.dropout(value, 0.01)"), "from call to call"),
    "later rows": (ending("value = value * (torch.arange(len(value)) < 1024)"), "its place in the batch"),
    "stale cache": (
        ending("value = value * memory.setdefault(target.data_ptr(), (target, 1 / target[:, 2]))[1]"),
        "earlier call",
    ),
    "overwrites": (ending("target.data.mul_(1.5)"), "overwrites its target"),
    "overwrites rarely": (ending("target.data[:, 2].clamp_(min=1)"), "overwrites its target, in"),
    "reseeds": (ending("torch.manual_seed(0)"), "global random generator"),
    "reseeds NumPy rarely": (
        ending("import numpy", "len(pred) == 1 and numpy.random.seed(0)"),
        "global random generator, in a batch of 1",
    ),
    "exits": (ending("sys.exit()"), "sys.exit()"),
    "exits backwards": (ending("value.register_hook(lambda _: sys.exit(0))"), "SystemExit"),
    "exits on import": (LOSS + "sys.exit(0)", "cannot import"),
    "raises on no pairs": (ending("value.max()"), "in a batch of 0"),
    "wears out": (ending("memory[0] = memory.get(0, 0) + 1", "assert memory[0] < 100"), "AssertionError"),
    "needs a GPU": (ending("raise RuntimeError('0 active drivers')"), "`rotbench gate --base` compares"),
    "renamed": (LOSS.replace("def loss", "def renamed"), "MISSING"),
}


@pytest.mark.parametrize(("source", "reason"), CHANGED.values(), ids=CHANGED)
def test_changed_values_fail(source, reason, gate):
    result = gate(source)
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "FAIL: 1 of 2 cases.")
    assert reason in said(result)
    assert "--accept-values" in said(result)


def test_an_accepted_change_is_shown_and_still_timed(gate):
    result = gate(CHANGED["one per cent"][0], "--accept-values")
    assert result.exit_code == 0
    assert "Accepted for mine.py:loss: its value has changed" in result.stdout
    assert gate(CHANGED["one per cent"][0], "--accept-values", edit=scale_times(0.001)).exit_code == 1


@pytest.mark.parametrize(("source", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_loss_cannot_be_accepted(source, reason, gate):
    result = gate(source, "--accept-values")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "FAIL: 1 of 2 cases.")
    assert reason in said(result)


@pytest.fixture(scope="module")
def of_the_correct_loss(tmp_path_factory):
    source = "from tests.rotbench.faulty import correct as loss"
    return record(tmp_path_factory.mktemp("correct"), source, "--batch", 64)


@pytest.mark.parametrize("name", [*faulty.CORRECT, *faulty.FAULTY])
def test_the_gate_agrees_with_verify(name, gate, of_the_correct_loss):
    is_faulty = name in faulty.FAULTY
    loss = f"FAULTY[{name!r}][0]" if is_faulty else f"CORRECT[{name!r}]"
    result = gate(f"from tests.rotbench.faulty import *\nloss = {loss}", baseline=of_the_correct_loss)
    assert result.exit_code == is_faulty, result.output
    assert (faulty.FAULTY[name][1] if is_faulty else "PASS") in said(result)


def test_one_more_nan_among_many_can_be_accepted(gate, tmp_path):
    before = ending("value = value * (target[:, 2] / target[:, 2])")
    baseline = record(tmp_path / "before", before, "--batch", 64)
    now = before.replace("target[:, 2] / target[:, 2]", "target[:, 2:4].prod(1) / target[:, 2:4].prod(1)")
    assert 'no longer finite in the "zero-sided" pairs' in said(gate(now, baseline=baseline))
    assert gate(now, "--accept-values", baseline=baseline).exit_code == 0


MASKED = """
def loss(pred, target, weight=None, avg_factor=None, reduction="mean"):
    rows = slice(None) if weight is None else weight > 0
    values = (pred[rows] - target[rows]).square().sum(1) * (1 if weight is None else weight[rows])
    return values if reduction == "none" else values.sum() / (avg_factor or max(len(values), 1))
"""


@pytest.fixture(scope="module")
def of_the_masked_loss(tmp_path_factory):
    return record(tmp_path_factory.mktemp("masked"), MASKED, "--batch", 64)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("", "", "PASS"),
        ("avg_factor or ", "", "has changed in the mean with avg_factor"),
        ("weight > 0", "weight >= 0", "a call with NaN in rows of weight 0"),
    ],
)
def test_the_handling_of_weights_is_held_too(old, new, reason, gate, of_the_masked_loss):
    assert reason in said(gate(MASKED.replace(old, new), baseline=of_the_masked_loss))


MODULE = """
import torch

class Loss(torch.nn.Module):
    reduction = "mean"

    def forward(self, pred, target, weight=None, avg_factor=None, reduction_override=None):
        torch.rand(1)  # it did so in the baseline too
        values, how = (pred - target).square().sum(1), reduction_override or self.reduction
        return values if how == "none" else getattr(values, how)()

loss = Loss()
"""


def test_a_module_is_held_to_its_own_reduction(gate, tmp_path):
    baseline = record(tmp_path / "before", MODULE, "--batch", 64)
    assert gate(MODULE, baseline=baseline).exit_code == 0
    for other in ("sum", "none"):
        (folder := tmp_path / other).mkdir()  # a file is imported once
        with chdir(folder):
            result = gate(MODULE.replace('"mean"', repr(other)), baseline=baseline)
        assert result.exit_code == 1
        assert "mean has changed in a call that leaves the reduction to the loss" in said(result)


def test_a_loss_that_looks_at_its_whole_batch_passes(gate, tmp_path):
    source = ending("value = value / value.detach().mean()")
    assert gate(source, baseline=record(tmp_path / "before", source, "--batch", 5000)).exit_code == 0


@pytest.fixture
def _only_the_timed_call(monkeypatch):
    monkeypatch.setattr("rotbench.timing.fingerprint._other_calls", lambda *_: ())


@pytest.mark.usefixtures("_only_the_timed_call")
def test_rows_that_repeat_the_recorded_pairs_are_compared(gate, tmp_path):
    baseline = record(tmp_path / "before", LOSS, "--batch", 10_000)
    source = ending("value = value * (torch.arange(len(value)) != 9000)")
    assert "row 9,000" in said(gate(source, baseline=baseline))


def test_a_slowdown_names_what_the_file_turned_on(gate):
    with settings_restored():
        source = LOSS + "torch.backends.cuda.matmul.fp32_precision = 'ieee'"
        result = gate(source, edit=scale_times(0.001))
    assert "Importing a loss has changed the precision of matrix products" in said(result)


def test_a_crash_leaves_no_report_of_a_pass(stage, tmp_path):
    stage(ending("os._exit(0)"))
    Path("out.md").write_text("PASS")
    program = f"import os; os.chdir({str(tmp_path)!r}); from rotbench.cli import main; main()"
    run = python("-c", program, "gate", "base.json", "--markdown", "out.md", "--junit", "out.xml")
    assert run.returncode == 1
    assert "mine.py:loss" in run.stderr
    assert "FAIL" in Path("out.md").read_text()
    assert ElementTree.parse("out.xml").find("testsuite/testcase/failure").get("type") == "unfinished"


@pytest.mark.parametrize("before", ["", BROKEN["NaN"][0]], ids=["added", "repaired"])
@pytest.mark.parametrize("status", ["new", "missing", "wrong"])
def test_a_loss_that_the_base_lacks(before, status, gate, tmp_path):
    now = {"new": LOSS, "missing": "", "wrong": BROKEN["NaN"][0]}[status]
    result = gate(now, "--json", "out.json", baseline=record(tmp_path / "before", before, "--allow-missing"))
    assert [verdict["status"] for verdict in json.loads(Path("out.json").read_text())["verdicts"]] == [status]
    assert result.exit_code == (status != "new")


def test_format_1_still_opens():
    assert len(read_baseline(DATA / "speed_format_1.json").cases) == 2


@pytest.mark.parametrize(
    "change", ["none", "sign of a tiny loss", "steady noise", "dropout", "later rows", "overwrites"]
)
def test_a_baseline_of_the_first_release_still_gates(change, gate):
    source = (CHANGED | BROKEN).get(change, [LOSS])[0]
    result = gate(source, baseline=DATA / "speed_format_1_own_loss.json")
    assert result.exit_code == (change != "none"), result.output


@pytest.mark.parametrize(("old", "new"), [("", ""), ("weight > 0", "weight >= 0"), ("avg_factor or ", "")])
def test_a_baseline_of_the_second_release_still_gates(old, new, gate):
    """Version 0.2.0 recorded it from MASKED. Most of its families were then removed, to keep it small."""
    result = gate(MASKED.replace(old, new), baseline=DATA / "speed_0_2_0_own_loss.json")
    assert result.exit_code == bool(old), result.output


def first_recording(data):
    return data["benchmarks"][0]["extra_info"]["fingerprint"][0]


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
        (lambda data: first_recording(data).update(rows="AAAA"), "not a usable"),
        (lambda data: first_recording(data).update(batch=3), "2048 rows"),
        (scale_times(0), "not a time"),
        (scale_times(float("nan")), "not a time"),
    ],
)
def test_an_unusable_baseline_is_bad_usage(edit, cause, gate):
    result = gate(edit=edit)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert cause in result.stderr


def test_a_truncated_baseline_is_bad_usage_and_is_never_overwritten(saved, tmp_path):
    (path := tmp_path / "cut.json").write_text(saved.read_text()[:500])
    assert cli("gate", path).exit_code == 2
    assert "both name" in cli("gate", path, "--json", path).stderr


@pytest.mark.usefixtures("_only_the_timed_call")
def test_what_a_baseline_names_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = {"kept_loss.py": LOSS, "boxes.csv": "cx,cy,w,h,radians\n50,50,40,10,0.3\n"}
    for name, text in inputs.items():
        (tmp_path / name).write_text(text)
    speed = ["speed", "--loss", "kept_loss:loss", "--batch", 16, "--boxes", "boxes.csv", "--against", "none"]
    assert cli(*speed, "--json", "base.json").exit_code == 0
    for name, text in inputs.items():
        for words in ([*speed, "--csv"], ["gate", "base.json", "--csv"], ["gate", "base.json", "--junit"]):
            assert cli(*words, name).exit_code == 2
            assert (tmp_path / name).read_text() == text


@pytest.mark.parametrize(
    ("looks", "free", "status"),
    [
        ([(1.2, 1, 1, 1)], True, "ok"),
        ([(1.5, 1, 1.5, 1.5)] * 4, True, "slower"),
        ([(2, 2, 2, 2)], True, "ok"),  # the whole machine is slow
        ([(3, 1, 1, 3), (1.5, 1, 1, 3), (1, 1, 1, 1)], True, "ok"),  # a disturbance passes
        ([(1, 1, 2, 1)] * 4, True, "slower"),  # it has stopped using its threads
        ([(1, 1, 2, 1)], False, "ok"),
        ([(1, 1, 1.8, 1, 1.8)], True, "ok"),  # two of the machine's cores are halves of one
        ([(1, 1, 2, 1), (1, 1, 2, 1, 2)] * 2, True, "slower"),  # now and then, which hides nothing
        ([(1, 1, 2, 1), *[(1, 1, 2, 1, 2)] * 3], True, "ok"),  # one measurement is too few
        ([(0.88, 0.6, 1, 0.88)], True, "ok"),  # the baseline met a slow spell, which eel hardly feels
        ([(0.6, 0.6, 0.6, 0.6)], True, "ok"),  # the whole machine is fast
        ([(1.2, 1.7, 1.2, 1.2)], True, "ok"),  # a slow spell makes no loss faster
        ([(1, 0.6, 1, 1)] * 4, True, "slower"),  # that does not excuse everything
        ([(1, 1, 1, 2)] * 4, True, "slower"),  # some calls stall
        ([(0.5, 1, 0.5, 0.5)], True, "faster"),
    ],
)
def test_verdicts(looks, free, status, monkeypatch):
    """A look's times: the best on one thread, the calibration's, the best on all, the mean on one.

    A fifth is that of the fixed loop on all threads, if it is not 1.
    """
    remaining, now = list(looks), []

    def look(*_):
        now[:] = remaining.pop(0)
        return Calibrated(Samples([now[0]], 1), now[1], now[3] / now[1])

    def interleave(works, _):
        loop = now[4] if "work" in works and now[4:] else 1
        return {"work": Samples([now[2]], 1), "loop": Samples([loop], 1)}

    monkeypatch.setattr(judge, "LOOKS", (1, 1, 1, 1))
    monkeypatch.setattr(judge, "calibrated", look)
    monkeypatch.setattr(calibration, "interleave", interleave)
    monkeypatch.setattr(calibration, "cores_are_free", lambda: free)
    baseline = Baseline([Recorded(Case("l1", "gradient", 8), 1, 1, 1, 1)], None, 2, 0, {})
    with threads(2):
        (verdict,) = judge.judge(baseline, Setup(), 0.25)
    assert (verdict.status, remaining) == (status, [])
