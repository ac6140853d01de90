"""Modules with MMRotate's signature: they work as they are, and each fault of their weighting is found."""

import pytest
import torch

import rotbench
import rotloss.nn


class Squared(torch.nn.Module):
    def __init__(self, fault="", reduction="mean"):
        super().__init__()
        self.fault, self.reduction = fault, reduction

    def forward(self, pred, target, weight=None, avg_factor=None, reduction_override=None, **kwargs):
        if weight is None:
            weight = torch.ones_like(pred[:, 0])
        if weight.ndim == 2:
            weight = weight.sum(1) if self.fault == "sums columns" else weight.mean(1)
        live = weight > 0
        gap = pred - target
        gap = gap if self.fault in ("multiplies", "masks late") else torch.where(live[:, None], gap, 0)
        values = gap.square().sum(1) * (live if self.fault == "masks only" else weight)
        values = torch.where(live, values, 0) if self.fault == "masks late" else values
        if (reduction_override or self.reduction) == "none":
            return values
        if (reduction_override or self.reduction) == "sum":
            return values.sum()
        if self.fault == "NaN with no positives":
            return values.sum() / (weight.sum() if avg_factor is None else avg_factor * live.any())
        return (
            values.mean()
            if avg_factor is None or self.fault == "no avg_factor"
            else values.sum() / avg_factor
        )


def weights_check(loss, **options):
    report = rotbench.verify(loss, pairs=5, **options)
    assert {check.name for check in report.failed} <= {"weights"}
    return next(check for check in report.checks if check.name == "weights")


def one_term_for_each_number(pred, target, weight=None, avg_factor=None, reduction="mean"):
    weight = torch.ones_like(pred) if weight is None else weight
    terms = torch.where(weight > 0, pred - target, 0).abs() * weight
    if reduction == "mean":
        return terms.sum() / (avg_factor or terms.numel())
    return terms.sum() if reduction == "sum" else terms


@pytest.mark.parametrize(
    "loss", [Squared, Squared(reduction="sum"), one_term_for_each_number, rotloss.nn.KLDLoss()]
)
def test_a_loss_that_reduces_works_as_it_is(loss):
    assert weights_check(loss).status == "pass"


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("masks only", "wrong in the weighted mean"),
        ("no avg_factor", "wrong in the mean with avg_factor"),
        ("sums columns", "weights of shape (N, 5)"),
        ("multiplies", "result is wrong in a call with NaN in rows of weight 0"),
        ("masks late", "gets a gradient in a call with NaN"),
        ("NaN with no positives", "every weight 0"),
    ],
)
def test_a_fault_of_weighting_is_found(fault, finding):
    assert finding in weights_check(Squared(fault), waive="empty batch").failures[0].what


def test_dead_rows_can_be_waived():
    assert weights_check(Squared("multiplies"), waive="dead rows").status == "pass"


def test_a_weight_that_scales_the_loss_is_no_weight_for_each_pair():
    report = rotbench.verify(lambda p, t, weight=2.0: weight * (p - t).abs().sum(1), pairs=5)
    assert report
    assert "weights" not in [check.name for check in report.checks]


def reducing(**reductions):
    def loss(pred, target, reduction="mean"):
        values = (pred - target).square().sum(1)
        return values if reduction == "none" else reductions[reduction](values)

    return loss


@pytest.mark.parametrize(
    ("loss", "finding"),
    [
        (reducing(mean=lambda x: x.mean().detach(), sum=torch.sum), "gradient changes in the mean"),
        (reducing(mean=torch.mean, sum=torch.mean), "result is wrong in the sum"),
    ],
)
def test_the_reductions_of_a_loss_without_weights_are_checked(loss, finding):
    (failure,) = weights_check(loss).failures
    assert finding in failure.what
    assert failure.waiver == "reduction"


def test_a_loss_may_refuse_the_sum():
    assert weights_check(reducing(mean=torch.mean)).status == "pass"
