"""The public API is documented, and the examples in the docstrings give the results that they show."""

import doctest
import inspect
import re
from importlib import import_module

import numpy as np
import pytest
import torch

import rotbench
import rotloss
import rotref
from tests.support import ROOT


def modules_with_examples(integrations):
    for source, package in (
        (ROOT, "rotbench"),
        (ROOT / "kernels", "rotloss"),
        (ROOT / "reference", "rotref"),
    ):
        for path in sorted((source / package).rglob("*.py")):
            if ">>> " in path.read_text() and ("integrations" in path.parts) == integrations:
                yield ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")


def run_examples(name):
    """The examples may use these packages without importing them."""
    packages = {"np": np, "torch": torch, "rotbench": rotbench, "rotloss": rotloss, "rotref": rotref}
    results = doctest.testmod(import_module(name), extraglobs=packages, verbose=False)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("name", list(modules_with_examples(integrations=False)))
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(name)


@pytest.mark.parametrize(
    "public",
    [getattr(module, name) for module in (rotloss, rotloss.assignment, rotbench) for name in module.__all__],
    ids=lambda public: public.__name__,
)
def test_every_public_name_has_an_example_and_describes_its_arguments(public):
    text = inspect.getdoc(public)
    assert ">>> " in text
    if inspect.isfunction(public):
        described = set(re.findall(r"^    \**(\w+): ", text, re.M))
        if "help(rotloss)" in text:
            described |= set(re.findall(r"^- `(\w+)`: ", rotloss.__doc__, re.M))
        assert set(inspect.signature(public).parameters) <= described
