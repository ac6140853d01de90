"""Faults that show only in another way of calling a loss, as those of a hand-written kernel do."""

import pytest
import torch

import rotbench
from rotbench.checks.findings import Kind
from tests.rotbench.faulty import CORRECT, FAULTY, correct


def refuses_strides(pred, target):
    assert target.is_contiguous()
    return correct(pred, target)


@pytest.mark.parametrize("loss", [*CORRECT.values(), refuses_strides], ids=[*CORRECT, "refuses strides"])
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


def needs_both(pred, target, weight, avg_factor, reduction="mean"):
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
