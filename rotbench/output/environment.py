"""Describe the hardware and the software versions that a result was measured with."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name

from rotbench import __version__
from rotbench.output.wording import counted

_PACKAGES = ("torch", "triton", "llvmlite", "numpy", "shapely")


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    brand = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return f"{brand[1] if brand else platform.machine()} ({get_host_cpu_name()})"


def describe(device: str = "cpu", seed: int | None = None, packages: tuple[str, ...] = ()) -> dict[str, Any]:
    versions = {"rotbench": __version__, "python": platform.python_version()}
    for name in _PACKAGES + packages:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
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
    hardware, count = environment["hardware"], environment["threads"]
    where = hardware["gpu"] or f"{hardware['cpu']}, {counted(count, 'thread')}"
    versions = ", ".join(
        f"{name} {number}" for name, number in environment["versions"].items() if name != "python"
    )
    return f"{where}\n{versions}"


def memory_size() -> int:
    """Return the bytes of memory that the machine has, or the container's limit if that is lower."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**33
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdecimal():
        return min(size, int(limit))
    return size


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
