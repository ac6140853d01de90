"""Faults that show only in another way of calling a loss, as those of a hand-written kernel do."""

import random

import numpy as np
import pytest
import torch

import rotbench
from rotbench.checks.findings import Kind
from rotbench.losses.preserving import preserved
from rotbench.losses.process import ProcessState
from tests.rotbench.faulty import CORRECT, FAULTY, correct


def refuses_strides(pred, target):
    assert target.is_contiguous()
    return correct(pred, target)


def returns_one_zero_when_empty(pred, target):
    return correct(pred, target) if len(pred) else pred.new_zeros(1)


@pytest.mark.parametrize("loss", [*CORRECT.values(), refuses_strides, returns_one_zero_when_empty])
def test_a_correct_loss_passes(loss):
    report = rotbench.verify(loss, pairs=4)
    assert report, repr(report)


@pytest.mark.parametrize(("loss", "words", "waiver"), FAULTY.values(), ids=FAULTY)
def test_a_fault_is_named_once_and_can_be_waived(loss, words, waiver):
    report = rotbench.verify(loss, pairs=4)
    (check,) = report.failed
    text = " ".join(repr(report).split())
    assert (len(check.failures), words in text) == (1, True)
    assert torch.get_default_dtype() is torch.float32
    if waiver:
        assert f"--waive {waiver}" in text.replace("'", "")
        assert rotbench.verify(loss, pairs=4, waive=waiver)


def test_a_cache_that_goes_stale_is_found():
    scales = {}

    def cached(pred, target):
        return correct(pred, target) * scales.setdefault(len(target), target[:, 2].abs() + 1)

    assert "held other boxes" in repr(rotbench.verify(cached, pairs=4))


class Focus(torch.nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("typical", torch.tensor(1.0))

    def forward(self, pred, target):
        Focus.calls += 1
        each = ((pred[:, 2:4] - target[:, 2:4]) / target[:, 2:4]).square().sum(1)
        self.typical.lerp_(each.detach().mean().float(), 0.01)
        return each / self.typical


def test_a_running_mean_that_turns_nan_blames_only_the_pair_that_did_it():
    loss = Focus()
    finite, calls = rotbench.verify(loss, pairs=50).failed
    assert (Focus.calls, loss.typical) == (0, 1)
    assert [failure.kind for failure in calls.failures] == [Kind.UNREPEATABLE]
    (failure,) = finite.failures
    assert list(failure.families) == ["zero-sided"]
    assert not Focus()(torch.tensor([failure.pred]), torch.tensor([failure.target])).isfinite()
    Focus.calls = 0


def test_varying_results_can_be_waived_and_other_faults_still_fail():
    generator = torch.Generator()

    def noisy(pred, target):
        return correct(pred, target) * (1 + torch.rand(len(pred), generator=generator))

    assert "--waive 'varying results'" in repr(rotbench.verify(noisy, pairs=4))
    assert rotbench.verify(noisy, pairs=4, waive="varying results")
    report = rotbench.verify(lambda p, t: noisy(p, t) + 0 * p.max(), pairs=4, waive="varying results")
    assert [failure.waiver for failure in report.failed[0].failures] == ["empty batch"]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: torch.Generator().manual_seed(1), lambda x: float(torch.rand(1, generator=x))),
        *(
            (lambda kind=kind: kind(1), lambda x: x.random())
            for kind in (random.Random, np.random.default_rng, np.random.RandomState)
        ),
    ],
)
def test_the_generator_of_a_loss_is_restored(make, draw):
    generator = make()
    with preserved([lambda: draw(generator)], "cpu"):
        draw(generator)
    assert draw(generator) == draw(make())


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn, "benchmark", True),
        lambda: setattr(torch.backends.cudnn, "deterministic", True),
        lambda: setattr(torch.backends.cudnn, "enabled", False),
    ],
)
def test_a_changed_backend_setting_is_noticed_and_restored(change):
    state = ProcessState("cpu")
    change()
    changes = state.changes()
    state.restore()
    assert (len(changes), state.changes()) == (1, [])
    assert torch.get_float32_matmul_precision() == "highest"  # this raises if the settings disagree


def needs_both(pred, target, weight, avg_factor, reduction="mean"):
    assert reduction != "sum"
    live = weight > 0
    values = correct(pred[live], target[live]) * weight[live]
    return values if reduction == "none" else values.sum() / avg_factor


def needs_column_weights(pred, target, weight=None):
    return torch.where(weight[:, :5] > 0, pred - target, 0).abs().mul(weight).sum(1)


@pytest.mark.parametrize(
    "loss", [needs_both, needs_column_weights, lambda p, t, avg_factor: correct(p, t) / avg_factor]
)
def test_a_loss_that_needs_weight_or_avg_factor_is_given_them(loss):
    report = rotbench.verify(loss, pairs=4)
    assert report, repr(report)
