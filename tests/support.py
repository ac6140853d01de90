"""What several test files need."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from rotbench.boxes.families import family
from rotbench.cli import main
from rotbench.losses.catalogue import RECORDS

ROOT = Path(__file__).parent.parent
every_loss = pytest.mark.parametrize("name", RECORDS)


def recorded(name):
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())


def pairs(count=37, dtype=torch.float32, device="cpu", kind="ordinary"):
    pred, target = (
        torch.tensor(x, dtype=dtype, device=device) for x in family(kind, count, dtype=np.float32)
    )
    return pred.requires_grad_(), target


def cli(*words):
    return CliRunner().invoke(
        main, [str(word) for word in words], catch_exceptions=False, env={"COLUMNS": "200"}
    )


def copy_of_the_source(folder):
    """The copy includes the cached kernels, which must not hide a change."""
    for name in ("rotbench", "kernels", "reference"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.tmp*"))
    return folder


def python(*words, root=ROOT, **environment):
    """Python in a new process, on the packages under `root`."""
    paths = os.pathsep.join(str(root / part) for part in (".", "kernels", "reference"))
    env = os.environ | {"PYTHONPATH": paths} | environment
    return subprocess.run(
        [sys.executable, *map(str, words)], cwd=root, env=env, capture_output=True, text=True, timeout=600
    )
