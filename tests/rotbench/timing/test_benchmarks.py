"""The cases of `rotbench speed`, for `pytest --benchmark-only`."""

import pytest

from rotbench.timing.cases import make_cases
from rotbench.timing.measure import Setup, prepare
from rotbench.timing.workload import OURS


@pytest.mark.benchmark(max_time=0.3)
@pytest.mark.parametrize("case", make_cases(), ids=lambda case: case.name)
def test_speed(case, benchmark):
    providers, problem, _ = prepare(case, Setup())
    assert not problem()
    benchmark.group = f"{case.batch} pairs"
    benchmark.extra_info.update(case._asdict())
    benchmark(providers[OURS])
