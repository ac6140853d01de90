"""`gate --base`. Planted slowdowns are far larger than any noise, and the rule is tested on given times."""

import json
import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rotbench.timing.cases import Case
from rotbench.timing.gate import paired
from rotbench.timing.gate.verdicts import CodeVerdict, Counts, PairedVerdict
from rotbench.timing.measure import Setup
from rotbench.timing.repository import find_revision
from tests.support import cli, copy_of_the_source, python
from tools import affected

LOSS = "import os, time\ndef loss(pred, target):\n    return (pred - target).square().sum(1)\n"


def beginning(line):
    return LOSS.replace("    return", f"    {line}\n    return")


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *words], capture_output=True, text=True, check=True).stdout


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def commit(files):
    write(files)
    git("add", "--all")
    git("commit", "--allow-empty", "--message", "A change")


@pytest.fixture(autouse=True)
def _in_a_new_repository(tmp_path, monkeypatch):
    (folder := tmp_path / "repository").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setattr(paired, "SECONDS", 0)
    git("init")


def gate(*words, loss="mine.py:loss", compare="time"):
    """Return the result, its words, and the status of each verdict."""
    (report := Path.cwd().parent / "out.json").unlink(missing_ok=True)
    usual = "--base", "HEAD", "--batch", 8, "--device", "cpu", "--threshold", "300%", "--json", report
    result = cli("gate", *usual, "--loss", loss, "--compare", compare, *words)
    data = json.loads(report.read_text()) if report.exists() else {"verdicts": [], "gpu_code": []}
    return result, " ".join(result.output.split()), [x["status"] for x in data["verdicts"] + data["gpu_code"]]


def all_files():
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()
    }


def test_a_slower_loss_fails_and_the_repository_is_untouched(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    commit({"mine.py": "from helper import loss", "helper.py": LOSS})
    write({"helper.py": beginning("time.sleep(0.01)"), "staged.txt": "", "untracked.txt": ""})
    git("add", "staged.txt")
    before = all_files()
    result, words, statuses = gate("--junit", "../out.xml")
    assert (result.exit_code, statuses) == (1, ["slower"])
    assert "times as long as in the base (95% confidence interval" in words
    assert ElementTree.parse("../out.xml").find("testsuite/testcase/failure").get("type") == "slower"
    assert all_files() == before


def test_an_interrupted_run_leaves_no_file_or_process(tmp_path, monkeypatch):
    def interrupt(*processes):
        started.extend(processes)
        raise KeyboardInterrupt

    started = []
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setattr(paired, "move_to_this_core", interrupt)
    commit({"mine.py": LOSS})
    before = all_files()
    assert gate()[0].exit_code == 130
    assert (all_files(), list(scratch.iterdir()), len(started)) == (before, [], 2)
    for process in started:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


def test_values_are_compared_in_the_scenarios_and_can_be_accepted():
    commit({"mine.py": LOSS})
    write({"mine.py": LOSS.replace(".sum(1)", ".sum(1) * (1 + (len(pred) == 3))")})
    result, words, statuses = gate(compare="values")
    assert (result.exit_code, statuses) == (1, ["wrong"])
    assert "its value has changed in a batch of 3" in words
    result, words, _ = gate("--accept-values", compare="values,time,gpu-code")
    assert result.exit_code == 0, words
    assert "Accepted for mine.py:loss" in words


def test_each_version_imports_its_own_package_however_it_is_installed(monkeypatch):
    """The base's loss is not finite, which shows that it is the one that ran."""
    broken = LOSS.replace(".sum(1)", ".sum(1) / 0")
    absolute = (
        f"import sys; sys.path.insert(0, {str(Path.cwd() / 'src')!r})\nfrom own_package.losses import loss"
    )
    commit({"src/own_package/__init__.py": "", "src/own_package/losses.py": broken, "a/mine.py": absolute})
    write({"src/own_package/losses.py": LOSS})
    monkeypatch.chdir("a")
    assert "not finite" in gate(loss=f"{Path.cwd()}/mine.py:loss")[1]
    monkeypatch.syspath_prepend(Path.cwd().parent / "src")
    _, words, statuses = gate(loss="own_package.losses:loss")
    assert (statuses, "not finite" in words) == (["new"], True)


def test_a_submodule_is_exported_at_the_commit_that_the_base_names(tmp_path, monkeypatch):
    git("init", "inner")
    monkeypatch.chdir("inner")
    commit({"mine.py": "before"})
    monkeypatch.chdir("..")
    commit({})
    write({"inner/mine.py": "after"})
    find_revision("HEAD").export(tmp_path / "export")
    assert (tmp_path / "export/inner/mine.py").read_text() == "before"


@pytest.mark.parametrize("before", [{}, {"mine.py": "other = 1"}], ids=["no file", "no function"])
def test_a_loss_that_the_base_lacks_is_new(before):
    commit(before)
    write({"mine.py": LOSS})
    result, _, statuses = gate()
    assert (result.exit_code, statuses) == (0, ["new"])


def test_a_base_that_cannot_be_imported_is_refused_unless_that_is_allowed():
    commit({"mine.py": "import a_dropped_dependency\n" + LOSS})
    write({"mine.py": LOSS})
    result, words, _ = gate()
    assert result.exit_code == 2
    assert "cannot be imported here" in words
    assert "No module named 'a_dropped_dependency'" in words
    assert gate("--allow-missing")[2] == ["new"]


def test_a_crash_costs_only_its_own_case():
    commit({"mine.py": LOSS, "other.py": LOSS})
    write({"mine.py": beginning("os._exit(0)")})
    result, words, statuses = gate("--loss", "other.py:loss")
    assert (result.exit_code, statuses[0], statuses[1] in ("ok", "unclear")) == (1, "wrong", True)
    assert "its process exited with 0" in words


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--base", "no-such-branch"], "names no commit"),
        (["--base", "--output=x"], "names no commit"),
        (["--base", "HEAD", "--loss", "l1"], "is not in the repository"),
        (["--base", "HEAD", "--loss", "absent.py:loss"], "there is no file absent.py"),
        (["--base", "HEAD", "mine.py"], "give either --base"),
        ([], "give either --base"),
        (["mine.py", "--batch", 8], "--batch needs --base"),
    ],
)
def test_bad_usage(words, message):
    commit({"mine.py": LOSS})
    result = cli("gate", *words)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr


def test_a_shallow_clone_and_no_repository_are_named(tmp_path, monkeypatch):
    commit({"mine.py": ""})
    commit({"mine.py": LOSS})
    git("clone", "--depth=1", Path.cwd().as_uri(), tmp_path / "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    assert "git fetch --unshallow" in cli("gate", "--base", "HEAD~1").stderr
    monkeypatch.chdir(tmp_path)
    assert "needs a git repository" in cli("gate", "--base", "HEAD").stderr


def test_the_base_runs_its_own_kernels_and_scoring():
    folder = copy_of_the_source(Path.cwd())
    files = {
        "kernels/rotloss/cpu/elementwise.py": "old_compiler",
        "rotbench/scoring/precision.py": "old_scorer",
    }
    now = {name: Path(name).read_text() for name in files}
    commit({name: f"import {module}" for name, module in files.items()} | {".gitignore": "__pycache__"})
    write(now)
    words = (
        "--loss=l1",
        "--call=gradient,score",
        "--batch=20",
        "--compare=time",
        "--allow-missing",
        "--device=cpu",
    )
    run = python("-m", "rotbench", "gate", "--base=HEAD", *words, root=folder)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(module in run.stdout for module in files.values())


def test_on_a_gpu_only_one_process_lives_at_a_time(monkeypatch):
    class Counting:
        def __enter__(self):
            alive.append(self)
            counts.append(len(alive))

        def __exit__(self, *_):
            alive.pop()

    alive, counts = [], []
    commit({})
    run = paired._Run(find_revision("HEAD"), Path(), paired.Request(setup=Setup("cuda")), lambda *_: None)
    monkeypatch.setattr(run, "worker", lambda side: Counting())
    monkeypatch.setattr(run, "_time_case", lambda case, workers: dict.fromkeys(workers, 1.0))
    run.time([verdict := PairedVerdict(Case("l1", "gradient", 8))])
    assert (verdict.status, counts) == ("ok", [1] * 6)


KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(gap, out, count, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gap + cells, cells < count)
    tl.store(out + cells, x * x, cells < count)

def loss(pred, target):
    gap = (pred - target).detach()
    out = torch.empty_like(gap)
    kernel[(triton.cdiv(gap.numel(), 32),)](gap, out, gap.numel(), 32, num_warps=1)
    return out.sum(1)
"""


def test_a_triton_kernel_is_interpreted_and_counted_without_a_gpu():
    pytest.importorskip("triton")
    commit({"mine.py": KERNEL})
    write({"mine.py": KERNEL.replace("32", "64")})
    result, words, statuses = gate("--call", "forward", compare="time,gpu-code")
    assert (result.exit_code, statuses) == (0, ["ok", "changed"]), words
    assert "its Triton kernel needs a GPU" in words
    (code,) = json.loads(Path("../out.json").read_text())["gpu_code"]
    assert code["instructions"] > code["baseline_instructions"] > 0


def test_a_new_spill_fails():
    pytest.importorskip("triton")
    commit({"mine.py": KERNEL})
    spilling = KERNEL.replace("32", "1024").replace("num_warps=1", "num_warps=1, maxnreg=24")
    write({"mine.py": spilling.replace("x * x", "x / tl.sum(x)")})
    result, words, statuses = gate("--call", "forward", compare="gpu-code")
    assert (result.exit_code, statuses) == (1, ["spills"]), words


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [((9, 8, 0), (9, 8, 0), "ok"), ((9, 8, 16), (99, 80, 16), "changed"), ((9, 8, 16), (5, 4, 24), "spills")],
)
def test_only_more_spilling_fails(before, after, status):
    (verdict := CodeVerdict(Case("l1", "gradient", 8))).decide(Counts(*before), Counts(*after))
    assert (verdict.status, verdict.failed) == (status, status == "spills")


@pytest.mark.parametrize(
    ("ratios", "status"),
    [
        ([1.0, 1.01, 0.99], "ok"),
        ([0.5, 0.51, 0.5], "faster"),
        ([1.2, 1.21, 1.19, 1.2, 1.2], "slower"),
        ([1.5, 1.0, 1.01, 0.99, 1.0], "ok"),  # one process has an unlucky layout
        ([1.2, 0.6, 1.21, 1.19, 1.2], "slower"),  # and that hides no slowdown
        ([1.3, 1.3, 1.3, *[1.0, 1.15] * 8, 1.0], "unclear"),  # three are not enough to fail
        ([1.09, 1.11] * 10, "unclear"),
    ],
)
def test_pairs_of_processes_are_added_until_the_interval_is_decisive(ratios, status):
    verdict = PairedVerdict(Case("l1", "gradient", 8))
    for number, ratio in enumerate(ratios, 1):
        assert verdict.status == "unfinished"
        verdict.base_seconds.append(number)  # the machine slows down, which the pairs cancel
        verdict.seconds.append(number * ratio)
        verdict.decide(0.1)
    assert (verdict.status, verdict.failed) == (status, status == "slower")


def test_ci_gates_what_a_change_can_affect():
    def chosen(module):
        return " ".join(affected.selection({module}))

    assert chosen("rotloss.integrations.mmrotate") == ""
    assert chosen("rotloss.losses.bcd").endswith(" --loss=bcd")
    assert chosen("rotloss.losses.bcd").count("--loss") == 1
    assert chosen("rotloss.gpu.nms").startswith("--compare=gpu-code --call=pairwise")
    assert chosen("rotloss.cpu.emit").count("--loss") == len(affected.RECORDS)
    assert chosen("rotbench.scoring.matching").endswith("--call=score")
