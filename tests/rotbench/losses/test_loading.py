"""A user's loss, as they wrote it: parameters, names, signatures, and no trace left on it."""

import copy
import json

import pytest
import torch

import rotbench
from rotbench.errors import InputError
from rotbench.losses.under_test import resolve, resolve_all
from tests.support import cli, pairs

SOURCE = """
import torch
def fn(pred, target, alpha=1.0, Mode="Plain", on=True, sizes=(1, 1), count=2, limit=None):
    return alpha * (pred - target).abs().sum(-1)
def needy(pred, target, beta):
    return beta * (pred - target).abs().sum(-1)
class Module(torch.nn.Module):
    def __init__(self, alpha, reduction="mean"):
        super().__init__()
        self.alpha, self.reduction = alpha, reduction
    def forward(self, pred, target):
        return self.alpha * torch.nn.functional.l1_loss(pred, target, reduction=self.reduction)
"""


@pytest.fixture(autouse=True)
def in_a_folder_with_losses(tmp_path, monkeypatch):
    (tmp_path / "lr=0.1").mkdir()
    for path in ("mine.py", "lr=0.1/mine.py"):
        (tmp_path / path).write_text(SOURCE)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "spec",
    ["mine.py:fn:alpha=2", "mine.py:needy:beta=4/2", "mine.py:Module:alpha=2", "lr=0.1/mine.py:fn:alpha=2"],
)
def test_parameters_reach_a_function_or_a_constructor(spec):
    pred, target = pairs()
    loss = resolve(spec)
    torch.testing.assert_close(loss(pred, target), 2 * (pred - target).abs().sum(1))
    assert loss.label == loss.spec == spec


def test_values_are_read_as_their_defaults_suggest():
    found = resolve("mine.py:fn:alpha=2, Mode=Log,on=False,sizes=(2, 0.5),count=3.0,limit=7").parameters
    assert repr(found) == repr(
        {"alpha": 2.0, "Mode": "Log", "on": False, "sizes": (2, 0.5), "count": 3, "limit": 7}
    )


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("mine.py:fn:alpa=2", "'alpa'; choose from alpha"),
        ("mine.py:fn:alpha=two", "must be a number"),
        ("mine.py:fn:on=maybe", "true or false"),
        ("mine.py:fn:alpha", "NAME=VALUE"),
        ("mine.py:alpha=2", "name the function"),
        ("mine.py:needy", ":beta=VALUE"),
        ("mine.py:Module", "mine.py:Module:NAME=VALUE"),
    ],
)
def test_a_mistake_is_named(spec, words):
    with pytest.raises(InputError, match=words):
        resolve(spec)


def test_a_display_name_is_shown_and_loads_the_same_loss(tmp_path):
    specs = {"My loss": "My loss=mine.py:fn:alpha=2", "stable": "stable=kld:tau=1"}
    assert {loss.label: loss.spec for loss in resolve_all(specs.values())} == specs
    losses = (f"--loss={spec}" for spec in specs.values())
    assert cli("verify", *losses, "--backend", "cpu", "--pairs", 5, "--json", "out.json").exit_code == 0
    checks = json.loads((tmp_path / "out.json").read_text())["checks"]
    assert {check["loss"] for check in checks} == specs.keys()


class Learning(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.unused = (torch.nn.Parameter(torch.ones(())) for _ in range(2))
        self.register_buffer("running", torch.zeros(()))
        self.reduction, self.calls, self.history = "mean", 0, []

    def forward(self, pred, target):
        values = (self.gain * (pred - target).square().sum(1)).sqrt()
        self.running += values.detach().mean()
        self.calls += 1
        self.history.append(len(pred))
        return values.mean() if self.reduction == "mean" else values


@pytest.mark.parametrize("wrapped", [False, True])
def test_checking_leaves_a_module_as_it_was(wrapped):
    module = Learning()
    module.reduction = "none" if wrapped else "mean"
    module.gain.grad = torch.tensor(3.0)
    before, generator = copy.deepcopy(module), torch.get_rng_state()
    report = rotbench.verify(
        (lambda p, t: module(p, t) + 0 * torch.rand(())) if wrapped else module, pairs=5, waive="global state"
    )
    assert [check.name for check in report.failed] == ["finite"]
    assert (module.gain.grad, module.unused.grad, module.calls, module.history) == (3, None, 0, [])
    assert (module.reduction, module.state_dict()) == (before.reduction, before.state_dict())
    assert torch.equal(generator, torch.get_rng_state())


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.arange(1.0, 6))

    def forward(self, pred, target):
        return ((pred - target) * self.scales).square().sum(1)


@pytest.mark.gpu
def test_a_module_is_moved_to_the_gpu_and_back():
    module = Scaled()
    assert rotbench.verify(module, device="cuda", pairs=5)
    assert module.scales.is_cpu
    assert cli("speed", "--loss", f"{__name__}:Scaled", "--device", "cuda", "--batch", 8).exit_code == 0
