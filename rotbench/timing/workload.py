"""A case that is ready to run: several functions that do the same work, and checks of their results."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rotbench.timing.clock import Work

OURS = "rotloss"  # the provider under test, also where that is a user's loss


class Workload(NamedTuple):
    providers: dict[str, Work]  # OURS, and its baselines
    problem: Callable[[], str]  # what is wrong with the result under test, or nothing
    agrees: Callable[[Any, Any], bool]  # whether that result and a baseline's are the same
