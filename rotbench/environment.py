"""What a result was measured on."""

import os
import platform
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Any

import cpuinfo
import torch

from rotbench import __version__

_PACKAGES = ("torch", "triton", "numba", "numpy", "shapely")


@cache
def _processor() -> str:
    return cpuinfo.get_cpu_info().get("brand_raw") or platform.machine()


def describe(device: str = "cpu", seed: int | None = None) -> dict[str, Any]:
    versions = {"rotbench": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        versions |= {name: found.version for found in metadata.distributions(name=name)}
    gpu = torch.cuda.get_device_name(device) if device.startswith("cuda") else None
    return {
        "datetime": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "hardware": {"cpu": _processor(), "cores": os.cpu_count(), "gpu": gpu, "system": platform.system()},
        "device": device,
        "threads": torch.get_num_threads(),
        "seed": seed,
    }


def headline(environment: dict[str, Any]) -> str:
    hardware, threads = environment["hardware"], environment["threads"]
    where = hardware["gpu"] or f"{hardware['cpu']}, {threads} thread{'s' * (threads > 1)}"
    versions = ", ".join(f"{name} {number}" for name, number in environment["versions"].items() if name != "python")
    return f"{where}; {versions}"
