"""A small sample of the mutants of tools/mutants.py. results/mutants.md has the figures for a large one."""

import pytest

from rotbench.checks.records import Check, Topic
from tools import mutants


@pytest.fixture(autouse=True)
def _with_a_small_search_and_no_mutant_in_the_cache(monkeypatch):
    monkeypatch.setattr("rotloss.cpu.cache.write", lambda *_: None)
    monkeypatch.setattr(mutants, "_SEARCH_PAIRS", 200)


def test_no_mutant_of_a_small_sample_is_missed():
    # A mutant of the loops over pixels might never end, and this test has no child process to stop.
    chosen = [mutant for mutant in mutants.sample(30, seed=0) if mutant.program == "finish"]
    fates = [mutants.judge(mutant)[0] for mutant in chosen]
    assert mutants.MISSED not in fates
    assert fates.count(mutants.CAUGHT) >= len(fates) / 2


def test_a_mutant_that_verify_lets_through_counts_as_missed(monkeypatch):
    sample = [mutant for mutant in mutants.sample(150, seed=0) if mutant.loss == "l1"]
    caught = next(mutant for mutant in sample if mutants.judge(mutant) == (mutants.CAUGHT, "wrong"))
    monkeypatch.setattr(mutants, "check_kernel", lambda *_: Check("l1", Topic.KERNEL))
    assert mutants.judge(caught)[0] == mutants.MISSED
