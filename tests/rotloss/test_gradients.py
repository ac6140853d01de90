"""Reverse mode over recorded values: each rule, and the hooks."""

import pytest
import torch
from torch.testing import assert_close

from rotloss.dispatch import run_loss
from rotloss.formula import op
from rotloss.formula.gradients import RULES, gradient, sources
from rotloss.formula.program import ancestry, record
from tests.pairs import value_and_gradient


def every_rule(pred, target, anchor):
    a, b, c, d, e = pred
    chosen = op.where(a < b, op.minimum(c, d), op.maximum(c, e))
    return (
        op.cast(op.wide(a * b) - op.wide(c * c), a.dtype) + op.sqrt(abs(-d)) / e + op.exp2(chosen) * (1 / a)
    )


def hooks(pred, target, anchor):
    a, b, c, d, e = pred
    clipped = op.with_backward(d, [d], lambda upstream: [op.minimum(upstream, 2)])
    return op.with_grads(a * b, [a], [7]) + op.detach(c) * c + 5 * clipped + op.floor(e)


def run(formula, pred, on):
    return value_and_gradient(
        lambda p: run_loss(formula, (), (), p, p.detach(), None, None, "none", None, on.backend), pred
    )


def test_every_rule_against_autograd(on):
    def expected(pred):
        a, b, c, d, e = pred.unbind(-1)
        chosen = torch.where(a < b, c.minimum(d), c.maximum(e))
        return a * b - c * c + d.abs().sqrt() / e + chosen.exp2() / a

    used = ancestry([every_rule(op.inputs(5, "float32"), (), None)], parents=sources)
    assert {value.name for value in used} >= RULES.keys()
    pred = torch.randn(50, 5, generator=torch.Generator().manual_seed(0)).to(on.device)
    assert_close(run(every_rule, pred, on), value_and_gradient(expected, pred), rtol=1e-4, atol=1e-5)


def test_hooks_replace_the_gradient_and_keep_the_value(on):
    value, grads = run(hooks, on.tensor([[2, 3, 4, 5, 6.5]]), on)
    assert value.item() == pytest.approx(6 + 16 + 25 + 6)
    assert grads.tolist() == [[7, 0, 4, 2, 0]]


def test_what_is_written_twice_is_differentiated_once():
    x, a, b = inputs = op.inputs(3, "float32")
    root = op.sqrt(x * a)
    once, twice = root * a + root * b, op.sqrt(x * a) * a + op.sqrt(x * a) * b
    assert record(inputs, gradient(twice, [x])) == record(inputs, gradient(once, [x]))
