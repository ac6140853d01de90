"""`benchmark_loss`, and the files that `speed` shares with pytest-benchmark."""

import json
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from pytest_benchmark.session import PerformanceRegression

from rotbench.testing import benchmark_loss
from rotbench.timing.measure import Setup
from rotbench.timing.repository import commit_info
from tests.rotbench.timing.test_gate_base import LOSS, commit, git
from tests.support import cli

TEST = """
from rotbench.testing import benchmark_loss
from benchmarked import loss

def test_built_in(benchmark):
    benchmark_loss(benchmark, "eel:tsize=8", batch=16)

def test_own(benchmark):
    benchmark_loss(benchmark, loss, batch=16)
"""


class NoMachineInfo:
    def pytest_benchmark_generate_machine_info(self):
        return {}


def test_compare_fail_sees_a_baseline_from_speed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would turn benchmarks off
    monkeypatch.setattr("rotbench.timing.measure._note_users_loss", Mock())
    monkeypatch.setattr("rotbench.timing.measure.Setup", partial(Setup, seconds=0.01))
    git("init")
    commit({"benchmarked.py": LOSS, "test_timed.py": TEST})
    words = (
        "--loss=eel",
        "--loss=benchmarked.py:loss",
        "--tsize=8",
        "--batch=16",
        "--device=cpu",
        "--against=none",
    )
    assert cli("speed", *words, "--json=speed.json").exit_code == 0
    data = json.loads(Path("speed.json").read_text())
    assert (data["commit_info"]["id"], data["commit_info"]["dirty"]) == (
        git("rev-parse", "HEAD").strip(),
        False,
    )
    for entry in data["benchmarks"]:
        entry["stats"]["min"] /= 1000
    Path("speed.json").write_text(json.dumps(data))
    options = [f"--benchmark-compare={tmp_path / 'speed.json'}", "--benchmark-compare-fail=min:50%"]
    with pytest.raises(PerformanceRegression):
        pytest.main(["test_timed.py", *options, "--benchmark-max-time=0.01", "-q"], [NoMachineInfo()])
    assert "".join(capsys.readouterr()).count("has failed PercentageRegressionCheck") == 2


def test_a_wrong_loss_is_not_benchmarked():
    benchmark = Mock()
    with pytest.raises(AssertionError, match="not finite"):
        benchmark_loss(benchmark, lambda pred, target: pred.sum(1) / 0, batch=4)
    benchmark.assert_not_called()


def test_a_folder_outside_git_is_unversioned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert commit_info()["id"] == "unversioned"
