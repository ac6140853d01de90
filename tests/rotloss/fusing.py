"""Helpers for the tests of `fuse`."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from rotloss.fusing import kernels
from tests.pairs import value_and_gradient


def agrees(fused, pred, target, backend=None, **keywords):
    """Check a fused function that returns one value per pair against the original."""
    got = value_and_gradient(fused, pred, target, reduction="none", backend=backend, **keywords)
    expected = value_and_gradient(fused.__wrapped__, pred, target, **keywords)
    assert_close(got, (expected[0].view(-1), expected[1]), rtol=1e-4, atol=1e-5, equal_nan=True)


def results_and_gradients(function, *args, learnable=(), **kwargs):
    """Return the results of a call, and the gradient of a mix of them for everything that requires one."""
    results = function(*args, **kwargs)
    inputs = [x for x in tree_leaves((args, kwargs, list(learnable))) if getattr(x, "requires_grad", False)]
    moving = [x for x in tree_leaves(results) if getattr(x, "requires_grad", False)]
    mix = sum(
        (x.flatten() * (i + 1 + torch.arange(x.numel(), device=x.device) % 3)).sum()
        for i, x in enumerate(moving)
    )
    return results, torch.autograd.grad(mix, inputs, retain_graph=True, allow_unused=True) if moving else None


def behaves_alike(fused, *args, fused_only=None, **kwargs):
    """Check that a fused loss returns what the original does, with the same gradients."""
    expected = results_and_gradients(fused.__wrapped__, *args, **kwargs)
    got = results_and_gradients(fused, *args, **kwargs, **(fused_only or {}))
    assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@contextmanager
def counting_kernels():
    """Yield a list that gets an item for each trace of a tape."""
    with mock.patch.object(kernels, "trace", wraps=kernels.trace) as trace:
        yield trace.call_args_list
