"""The statistics of paired times, and the rounds that collect them."""

from functools import partial

import numpy as np
import pytest

from rotbench.timing import report
from rotbench.timing.clock import Samples, alternate
from rotbench.timing.ratios import Ratio, paired_ratio, student_quantile


@pytest.mark.parametrize(
    ("degrees", "quantile"), [(1, 12.706), (1.5, 6.017), (2, 4.303), (5, 2.571), (120, 1.980)]
)
def test_students_quantiles_are_those_of_the_tables(degrees, quantile):
    assert student_quantile(degrees) == pytest.approx(quantile, abs=1e-3)


@pytest.mark.parametrize("pairs", [3, 5, 10, 40])
def test_the_interval_covers_the_true_ratio_on_a_drifting_machine(pairs):
    rng = np.random.default_rng(0)
    machine, noise = rng.lognormal(0, 1, (500, 1, pairs)), np.exp(0.05 * rng.standard_t(4, (500, 2, pairs)))
    covered = [paired_ratio(1.3 * first, second).includes(1.3) for first, second in machine * noise]
    assert 0.91 < np.mean(covered) < 0.99


def test_rounds_alternate_their_order():
    def turn(name):
        order.append(name)
        return Samples([1.0], 1)

    order = []
    *_, samples = alternate({name: partial(turn, name) for name in "ab"}, seconds=8)
    assert ("".join(order), len(samples["a"].by_round)) == ("abbaabba", 4)


@pytest.mark.parametrize(
    ("ratio", "words"),
    [
        ((4.2, 4, 4.4), "4.2× faster (4.0–4.4)"),
        ((0.8, 0.625, 0.9), "1.25× slower (1.11–1.60)"),
        ((2000, 1900, 2100), "2,000× faster (1,900–2,100)"),
        ((78, 0.9, 7000), "no clear difference"),
    ],
)
def test_a_ratio_is_shown_with_its_interval(ratio, words):
    assert report.comparison(Ratio(*ratio)) == words
