"""Faults that show only in another way of calling a loss, as a hand-written kernel's do."""

import pytest
import torch

import rotbench


def squared(pred, target):
    return ((pred - target) ** 2).sum(1)


def as_if_contiguous(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())


def by_hand(shared=None, read=lambda upstream: upstream):
    class Squared(torch.autograd.Function):
        @staticmethod
        def forward(ctx, pred, target):
            ctx.kept = {} if shared is None else shared
            ctx.kept["slope"] = 2 * (pred - target)
            return squared(pred, target)

        @staticmethod
        def backward(ctx, upstream):
            return ctx.kept["slope"] * read(upstream)[:, None], None

    return lambda pred, target: Squared.apply(pred, target)


def clamps_its_target(pred, target):
    target[:, 2:4].clamp_(min=1e-7)
    return squared(pred, target)


def refuses_strides(pred, target):
    assert target.is_contiguous()
    return squared(pred, target)


def past_a_block(filling):
    return lambda p, t: squared(p, t) * torch.where(torch.arange(len(p)) < 1024, 1, filling)


def purity(loss):
    return next(check for check in rotbench.verify(loss, pairs=4).checks if check.name == "pair by pair")


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (past_a_block(0.0), "within rows 1,000 to 1,039"),
        (past_a_block(torch.nan), "within rows 1,000 to 1,039"),
        (lambda p, t: squared(p, as_if_contiguous(t)), "the boxes are not contiguous"),
        (by_hand(read=as_if_contiguous), "a gradient that is not contiguous"),
        (by_hand(shared={}), "gradient is changed by a later call"),
        (clamps_its_target, "overwrites its target"),
    ],
)
def test_each_fault_is_named(loss, words):
    (failure,) = purity(loss).failures
    assert words in failure.what


@pytest.mark.parametrize("loss", [by_hand(), refuses_strides])
def test_no_false_alarm(loss):
    assert purity(loss).status == "pass"
