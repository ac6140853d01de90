"""The cases of `rotbench speed`, for `pytest --benchmark-only`."""

import pytest

from rotbench.testing import benchmark_loss
from rotbench.timing.cases import make_cases


@pytest.mark.benchmark(max_time=0.3)
@pytest.mark.parametrize("case", make_cases(), ids=lambda case: case.name)
def test_speed(case, benchmark):
    benchmark.group = f"{case.batch} pairs"
    benchmark_loss(benchmark, case.loss, case.batch)
