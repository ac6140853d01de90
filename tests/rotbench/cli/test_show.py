"""`rotbench show` prints the kernel that runs."""

import re
import runpy

import pytest
import torch

import rotloss
from tests.support import ROOT, cli

calls, offline = (pytest.importorskip(f"rotloss.gpu.{name}") for name in ("calls", "offline"))


def instructions(call):
    ptx = offline.compile_call(call, "sm_90").asm["ptx"]
    return re.search(r"\.entry (\w+)", ptx)[1], re.findall(r"^\t([a-z][\w.]+) ", ptx, re.MULTILINE)


def test_the_listing_compiles_to_the_kernel_that_runs(tmp_path):
    (path := tmp_path / "listing.py").write_text(cli("show", "kld:sqrt=false").output)
    with calls.recording() as recorded:
        rotloss.kld_loss(torch.ones(1, 5, requires_grad=True), torch.ones(1, 5), sqrt=False, backend="triton")
    (call,) = recorded
    function = runpy.run_path(str(path))["kld"]
    defaults = [parameter.default for parameter in function.params if parameter.is_constexpr]
    shown = call._replace(kernel=calls.BoundKernel(function, "float32", *defaults))
    name, expected = instructions(call)
    assert (name, len(expected) > 300) == ("kld", True)
    assert instructions(shown) == (name, expected)


def test_stages_are_labelled_under_the_name_of_the_loss():
    text = cli("show", "eel").output
    stages = re.findall(r"^# Stage (\w+): .+\n@triton.jit\ndef eel_(\w+)", text, re.MULTILINE)
    assert [stage.lower() for stage, _ in stages] == [name for _, name in stages]
    assert {"SETUP", "SAMPLE", "FINISH"} <= dict(stages).keys()
    assert "\ndef eel(" in text
    assert "\ndef gaussian_loss(" in cli("show", f"{ROOT}/examples/fused_loss.py:gaussian_loss").output


def test_a_function_without_a_kernel(tmp_path):
    (tmp_path / "mine.py").write_text("def loss(pred, target):\n    return (pred - target).abs().sum(-1)\n")
    result = cli("show", f"{tmp_path}/mine.py:loss")
    assert (result.exit_code, "@rotloss.fuse" in result.output) == (2, True)
