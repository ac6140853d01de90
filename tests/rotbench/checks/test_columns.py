"""verify holds the losses that weight each column to their references."""

import pytest

from rotbench.checks.kernels import check_kernel
from rotbench.checks.records import Settings
from rotbench.losses.under_test import resolve
from rotloss.losses import eight_parameter, five_parameter


@pytest.mark.parametrize(("name", "module"), [("l1", five_parameter), ("smooth_l1_8p", eight_parameter)])
def test_a_kernel_that_takes_the_mean_of_the_columns_fails(name, module, monkeypatch):
    assert not check_kernel(resolve(name), "cpu", "float32", Settings(pairs=5)).failures
    formula = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: formula(*arguments))  # it has no terms
    assert check_kernel(resolve(name), "cpu", "float32", Settings(pairs=5)).failures
