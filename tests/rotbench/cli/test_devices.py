"""Choosing a device on a machine whose GPU PyTorch cannot use."""

import warnings

import pytest
import torch

from tests.support import cli

REASON = "The NVIDIA driver on your system is too old (found version 11080)."


@pytest.fixture(autouse=True)
def _with_an_old_driver(monkeypatch):
    def is_available():
        warnings.warn(f"CUDA initialization: {REASON} (Triggered internally at a.cpp:1.)", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.mark.filterwarnings("ignore:CUDA initialization")
@pytest.mark.parametrize(
    "command", ["verify --pairs 2", "speed --batch 8 --against none", "fit --steps 2 --pairs 4", "curves"]
)
def test_a_command_runs_on_the_cpu_and_says_why(command, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def loss(pred, target):\n    return (pred - target).square().sum(1)\n")
    monkeypatch.chdir(tmp_path)
    result = cli(*command.split(), "--loss", "mine.py:loss")
    assert result.exit_code == 0, result.output
    assert (
        f"Running on the CPU, because PyTorch cannot use the GPU: CUDA initialization: {REASON}\n"
        in result.stderr
    )


def test_asking_for_the_gpu_is_bad_usage():
    result = cli("verify", "--device", "cuda")
    assert result.exit_code == 2
    assert REASON in result.stderr
