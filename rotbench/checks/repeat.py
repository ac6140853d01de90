"""The command that shows a failure again, also when the run was started from Python."""

import os
import shlex
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rotbench.boxes.families import Boxes
from rotbench.checks.records import Check, Topic

_DEFAULTS = {"tsize": 50, "pairs": 500}


def saved_boxes(boxes: Boxes) -> dict[str, str]:
    """Save boxes in a temporary file, and return the options that read them."""
    with tempfile.NamedTemporaryFile(prefix="rotbench-boxes-", suffix=".npy", delete=False) as file:
        np.save(file, boxes)
    return {"boxes": file.name, "format": "radians"}


def command(spec: str, check: Check, options: Mapping[str, Any]) -> str:
    backend = "triton" if check.topic is Topic.COMPILE else check.backend
    options = dict(options) | ({"backend": backend} if backend else {})
    if (options["device"] == "cpu" and not torch.cuda.is_available()) or backend == "cpu":
        del options["device"]
    words = ["rotbench", "verify", "--loss", spec]
    for name, value in options.items():
        if value is True:
            words.append(f"--{name}")
        elif name == "seed" or (value and value != _DEFAULTS.get(name)):
            words += [f"--{name}", ",".join(value) if isinstance(value, list) else str(value)]
    return shlex.join(words)


def caller(options: Mapping[str, Any]) -> str:
    """Return the command that called `verify`, for a lambda or a local function, which --loss cannot name."""
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        return shlex.join(["pytest", test.rpartition(" ")[0]])
    script = hasattr(sys.modules["__main__"], "__file__") and "IPython" not in sys.modules
    if script or "-c" in sys.argv[:1]:
        return shlex.join(sys.orig_argv)
    keywords = "".join(f", {name}={value!r}" for name, value in options.items() if value and name != "like")
    like = ", like=reference" if options["like"] else ""
    return f"rotbench.verify(loss{like}{keywords})"
